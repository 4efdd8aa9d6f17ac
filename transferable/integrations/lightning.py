"""Any walkable batch under Lightning's Trainer, for ``lightning`` and ``pytorch_lightning``."""

from importlib.util import find_spec as _find_spec

from transferable.integrations._trainer import LightningMixin

if not (_find_spec("lightning") or _find_spec("pytorch_lightning")):
    raise ModuleNotFoundError(
        "transferable.integrations.lightning needs Lightning: pip install lightning, or install "
        "transferable with its 'lightning' extra.",
        name="lightning",
    )

__all__ = ["LightningMixin"]
