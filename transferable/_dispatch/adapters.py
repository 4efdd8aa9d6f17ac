"""Loading the adapter for a library, once someone else has imported that library.

An adapter registers types through the public names, as a user's module would. So the package knows
adapters only by name, and never imports one while it is being imported itself.
"""

import importlib
import sys

from transferable._dispatch.inlining import inline_only

# For each library, its module in `_adapters/`. An entry goes once that adapter has been loaded.
_waiting = {
    "torch": "torch",
    "torch.distributions": "distributions",
    "torch_geometric": "pyg",
    "transformers": "transformers",
    "diffusers": "diffusers",
    "tensordict": "tensordict",
    "pydantic": "pydantic",
    "msgspec": "msgspec",
    "torchvision": "torchvision",
    "monai": "monai",
    "mmengine": "mmengine",
    "pandas": "pandas",
    "pyarrow": "arrow",
    "torchrec": "refused",
    "scipy.sparse": "refused",
}


def load_adapters() -> None:
    """Import the adapter of each library that has been imported since the last call."""
    for library, name in list(_waiting.items()):
        if sys.modules.get(library) is not None:
            adapter = importlib.import_module(f"transferable._adapters.{name}")
            inline_only(adapter.__name__)
            _waiting.pop(library, None)
