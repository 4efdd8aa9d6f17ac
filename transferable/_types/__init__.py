"""Python's own containers and records, registered as users register theirs."""

from transferable._dispatch.registry import defer
from transferable._types import families as families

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
defer("pandas", "transferable._types.libraries.pandas")
defer("pyarrow", "transferable._types.libraries.arrow")
defer("torchrec", "transferable._types.libraries.refused")
defer("scipy.sparse", "transferable._types.libraries.refused")
