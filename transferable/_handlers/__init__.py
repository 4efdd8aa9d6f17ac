"""What the library knows about particular types, registered as users register theirs."""

from transferable._dispatch.registry import defer

# Among families the newest wins, so these go from the most general to the most specific.
from transferable._handlers import wrappers  # isort: skip
from transferable._handlers import records  # isort: skip
from transferable._handlers import sequences, mappings, attributes, plain, torch_types  # isort: skip

__all__ = ["attributes", "mappings", "plain", "records", "sequences", "torch_types", "wrappers"]

defer("torch.distributions", "transferable._handlers.distributions")
defer("torch_geometric", "transferable._handlers.pyg")
defer("transformers", "transferable._handlers.transformers")
defer("tensordict", "transferable._handlers.tensordict")
defer("pydantic", "transferable._handlers.pydantic")
defer("msgspec", "transferable._handlers.msgspec")
