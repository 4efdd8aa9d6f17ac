"""Python's own containers and records, registered as users register theirs."""

import importlib

from transferable._dispatch.registry import defer

# Among families the newest wins, so these go from the most general to the most specific.
for _name in ("extensions", "families", "leaves"):
    importlib.import_module(f"{__name__}.{_name}")

defer("torch", "transferable._types.libraries.torch")
defer("torch.distributions", "transferable._types.libraries.distributions")
defer("torch_geometric", "transferable._types.libraries.pyg")
defer("transformers", "transferable._types.libraries.transformers")
defer("tensordict", "transferable._types.libraries.tensordict")
defer("pydantic", "transferable._types.libraries.pydantic")
defer("msgspec", "transferable._types.libraries.msgspec")
defer("torchvision", "transferable._types.libraries.torchvision")
defer("monai", "transferable._types.libraries.monai")
defer("mmengine", "transferable._types.libraries.mmengine")
