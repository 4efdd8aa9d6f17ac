"""What the library knows about particular types, registered as users register theirs."""

import importlib

from transferable._dispatch.registry import defer

# Among families the newest wins, so these go from the most general to the most specific.
for _name in (
    *("extensions", "wrappers", "records", "sequences", "mappings"),
    *("attributes", "plain", "torch_types"),
):
    importlib.import_module(f"{__name__}.{_name}")

defer("torch.distributions", "transferable._handlers.distributions")
defer("torch_geometric", "transferable._handlers.pyg")
defer("transformers", "transferable._handlers.transformers")
defer("tensordict", "transferable._handlers.tensordict")
defer("pydantic", "transferable._handlers.pydantic")
defer("msgspec", "transferable._handlers.msgspec")
