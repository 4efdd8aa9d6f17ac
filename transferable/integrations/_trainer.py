"""`LightningMixin`, and the precision mixin, callback and hook that it installs in a Trainer.

*Stock* means Lightning's own, as opposed to ours or to a user's override.
"""

import importlib
from functools import partial, wraps
from typing import Any

import torch

from transferable._devices.transfer import move_data_to_device
from transferable.integrations._leniency import or_stock
from transferable.integrations._precision import LIGHTNING_PACKAGES, cast_like, is_stock
from transferable.integrations._subclassing import extended, subclass
from transferable.integrations._weights import weight_of
from transferable.integrations._wrappers import guard_wrappers

# The arguments of `LightningModule.log` that follow the name and the value.
_LOG_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist"),
    *("sync_dist_group", "add_dataloader_idx", "batch_size"),
)
_MEANS = ("mean", "avg", torch.mean)


class _CastingPrecision:
    """Makes a precision plugin cast a batch by a walk.

    No hook of the module could do so, since Lightning casts a batch before any of them sees it.
    """

    def convert_input(self, data: Any) -> Any:
        stock = super().convert_input  # type: ignore[misc]
        if not is_stock(stock):
            return stock(data)
        return or_stock(partial(cast_like, stock), stock, data)


class _CurrentBatch:
    """A callback that holds the batch in progress, and finds its size if a log needs it."""

    _batch: Any = None
    _size: int | None = None
    _is_first_batch = True

    def size(self) -> int | None:
        if self._batch is not None:
            self._batch, self._size = None, weight_of(self._batch)
        return self._size

    def setup(self, *_: Any, **__: Any) -> None:
        self._is_first_batch = True

    def forget(self, *_: Any, **__: Any) -> None:
        self._batch = self._size = None

    def on_train_batch_start(
        self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._batch, self._size = batch, None
        if self._is_first_batch:  # Every hook that could wrap the model has run by now.
            self._is_first_batch = False
            guard_wrappers(trainer.strategy.model)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start
    on_train_start = on_validation_start = on_test_start = forget
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = forget
    on_exception = teardown = forget

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _TransferHook:
    """`transfer_batch_to_device`, as a wrapper of the stock hook rather than an override.

    Lightning warns of an override whenever there is a DataModule.
    """

    def __get__(self, module: Any, owner: type) -> Any:
        stock = super(LightningMixin, owner if module is None else module).transfer_batch_to_device  # type: ignore[misc]
        if module is None or not is_stock(stock):
            return stock

        @wraps(stock)
        def hook(batch: Any, device: torch.device, dataloader_idx: int = 0) -> Any:
            if (current := _current_batch(module)) is not None:
                current.forget()  # So that the last batch's memory is free for this one.
            return or_stock(
                lambda part: move_data_to_device(part, device),
                lambda part: stock(part, device, dataloader_idx),
                batch,
            )

        return hook


class LightningMixin:
    """A mixin for a ``LightningModule``, which must come before that class among the bases.

    Any batch that this library can open is then moved and cast with its ``Keep`` rules obeyed, and
    epoch means are weighted by :func:`~transferable.batch_size`.

    Example:
        >>> import torch, transferable as tr
        >>> from dataclasses import dataclass
        >>> from lightning import LightningModule, Trainer
        >>> from transferable.integrations.lightning import LightningMixin
        >>> @dataclass(frozen=True)
        ... class Batch:
        ...     x: torch.Tensor
        >>> class Net(LightningMixin, LightningModule):
        ...     def predict_step(self, batch):
        ...         return batch.x.dtype
        >>> loader = torch.utils.data.DataLoader([Batch(torch.rand(3))], collate_fn=tr.collate)
        >>> trainer = Trainer(accelerator="cpu", precision="bf16-true", barebones=True)
        >>> trainer.predict(Net(), loader)
        [torch.bfloat16]
    """

    transfer_batch_to_device: Any = _TransferHook()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        base = _lightning_module_of(cls)
        if base is not None and cls.__mro__.index(base) < cls.__mro__.index(LightningMixin):
            raise TypeError(
                f"LightningMixin must come first: class {cls.__name__}(LightningMixin, ...)."
            )

    @property
    def trainer(self) -> Any:
        return super().trainer  # type: ignore[misc]

    # Being attached to a Trainer is the one event that no user's hook can forget to pass on.
    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        super(LightningMixin, type(self)).trainer.__set__(self, trainer)  # type: ignore[misc]
        if not hasattr(trainer, "strategy"):
            return
        strategy = trainer.strategy
        strategy.precision_plugin = extended(strategy.precision_plugin, _CastingPrecision)
        if _current_batch(self) is None:
            package = _lightning_module_of(type(self)).__module__.removesuffix(".core.module")
            callback = importlib.import_module(package).Callback
            trainer.callbacks.insert(0, subclass(_CurrentBatch, callback)())

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """``LightningModule.log``, with the true batch size unless one is given."""
        options = dict(zip(_LOG_OPTIONS, args, strict=False))
        if len(args) <= len(_LOG_OPTIONS) and not options.keys() & kwargs.keys():
            args, kwargs = (), {**options, **kwargs}
            current = _current_batch(self)
            if current is not None and _needs_size(value, kwargs, self.trainer):
                kwargs["batch_size"] = current.size()
        super().log(name, value, *args, **kwargs)  # type: ignore[misc]


def _needs_size(value: Any, options: dict[str, Any], trainer: Any) -> bool:
    """Whether a call of `log` adds to an epoch's mean, and has no `batch_size` to weight it by."""
    if options.get("batch_size") is not None or isinstance(value, torch.nn.Module):
        return False  # A torchmetrics Metric, which is a module, keeps its own count.
    on_epoch, reduce_fx = options.get("on_epoch"), options.get("reduce_fx", "mean")
    is_mean = (reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx) in _MEANS
    return is_mean and bool(not trainer.training if on_epoch is None else on_epoch)


def _current_batch(module: Any) -> _CurrentBatch | None:
    """The `_CurrentBatch` callback of the module's Trainer, if there is one."""
    try:
        callbacks = module.trainer.callbacks
    except (RuntimeError, AttributeError):  # The module is not attached to a Trainer.
        return None
    return next((each for each in callbacks if isinstance(each, _CurrentBatch)), None)


def _lightning_module_of(cls: type) -> type | None:
    """The `LightningModule` that `cls` inherits from, of whichever Lightning package."""
    for base in cls.__mro__:
        if (
            base.__name__ == "LightningModule"
            and base.__module__.partition(".")[0] in LIGHTNING_PACKAGES
        ):
            return base
    return None
