"""Python's own containers and records, registered as users register theirs."""

import importlib

from transferable._core.registry import defer

# Among families the newest wins, so these go from the most general to the most specific.
for _name in ("extensions", "families", "leaves"):
    importlib.import_module(f"{__name__}.{_name}")

defer("torch", "transferable._adapters.torch")
defer("torch.distributions", "transferable._adapters.distributions")
defer("torch_geometric", "transferable._adapters.pyg")
defer("transformers", "transferable._adapters.transformers")
defer("tensordict", "transferable._adapters.tensordict")
defer("pydantic", "transferable._adapters.pydantic")
defer("msgspec", "transferable._adapters.msgspec")
defer("torchvision", "transferable._adapters.torchvision")
defer("monai", "transferable._adapters.monai")
defer("mmengine", "transferable._adapters.mmengine")
