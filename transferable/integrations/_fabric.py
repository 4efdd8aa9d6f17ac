"""A `Fabric` that moves and casts batches by this library's walks.

*Stock* means Lightning's own. `_CastingPrecision`, `_Module` and `_Loader` are mixins for the
plugin, the module wrapper and the loader that the stock Fabric makes (see `_subclassing.py`). To
*guard* a module is to hold the DDP and FSDP wrappers in it to the Keep rules (see `_wrappers.py`).
"""

from collections.abc import Iterator
from importlib.util import find_spec
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from transferable._devices.transfer import move_data_to_device
from transferable._private_torch import constant_when_compiled
from transferable._tree.apply import apply, leaves
from transferable.integrations._leniency import or_stock
from transferable.integrations._precision import (
    ArgumentCast,
    AutocastArgumentCast,
    Cast,
    cast_like,
    is_stock,
)
from transferable.integrations._subclassing import extend_in_place, extended
from transferable.integrations._wrappers import guard_wrappers
from transferable.integrations._write_back import watch_copies

if TYPE_CHECKING or find_spec("lightning"):
    from lightning.fabric import Fabric as StockFabric
    from lightning.fabric.utilities import move_data_to_device as stock_move
elif find_spec("lightning_fabric"):
    from lightning_fabric import Fabric as StockFabric
    from lightning_fabric.utilities import move_data_to_device as stock_move
else:
    raise ModuleNotFoundError(
        "transferable.integrations.fabric needs Lightning: pip install lightning, or install "
        "transferable with its 'lightning' extra.",
        name="lightning",
    )

import numpy

T = TypeVar("T")

# What Fabric's collectives turn into tensors.
_NUMERIC = (Tensor, int, float, numpy.ndarray)

# The modules that are set up and not called yet, by id. The user may still apply `fully_shard` to
# them, so they are guarded again at their first call.
_uncalled: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


@constant_when_compiled
def _guard_at_first_call(key: int) -> None:
    """Guard the module whose id is `key`, once. torch.compile runs this, and does not trace it."""
    if (module := _uncalled.pop(key, None)) is not None:
        guard_wrappers(module)


def _moved(batch: Any, device: torch.device) -> Any:
    return or_stock(
        lambda part: move_data_to_device(part, device), lambda part: stock_move(part, device), batch
    )


class _CastingPrecision:
    """Makes a precision plugin cast a module's arguments and results by a walk."""

    precision: str

    def convert_input(self, data: Any) -> Any:
        cast = AutocastArgumentCast if "mixed" in self.precision else ArgumentCast
        return self._convert_by("convert_input", data, cast)

    def convert_output(self, data: Any) -> Any:
        return self._convert_by("convert_output", data, Cast)

    def _convert_by(self, name: str, data: Any, cast: type[Cast]) -> Any:
        """Cast `data` as the plugin's method `name` would. A user's override is just called."""
        # torch.compile cannot tell where a method of `super()` comes from.
        method = getattr(type(self).__bases__[-1], name)
        if not is_stock(method):
            return method(self, data)

        def stock(part: Any) -> Any:
            return method(self, part)

        return or_stock(lambda part: cast_like(stock, part, cast), stock, data)


class _Module:
    """The mixin for the wrapper that `Fabric.setup` puts around a module."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The steps of the stock `forward`, whose walk of the output fails on frozen records."""
        _guard_at_first_call(id(self))
        precision, given = self._strategy.precision, (args, kwargs)
        args, kwargs = precision.convert_input(given)
        write_back = watch_copies(given, (args, kwargs))
        with precision.forward_context():
            output = self._forward_module(*args, **kwargs)
        write_back()
        output = precision.convert_output(output)
        # The hook only checks for `fabric.backward`, and would raise as soon as it was traced.
        # So a module that is compiled after `setup` goes without that check.
        if not is_dynamo_compiling():
            or_stock(lambda part: _hook_backward(self, part), lambda part: part, output)
        return output

    def __getattr__(self: Any, name: str) -> Any:
        found = super().__getattr__(name)  # type: ignore[misc]
        # The first call may be of another method than `forward`, such as `generate`.
        if type(found) is MethodType and id(self) in _uncalled:
            guard_wrappers(self)
        return found


def _hook_backward(module: Any, output: Any) -> Any:
    """Give each tensor in `output` the stock hook that checks for `fabric.backward`."""
    for tensor in leaves(output):
        module._register_backward_hook(tensor)
    return output


class _Loader:
    """Makes a loader move each batch by a walk, in place of the stock move."""

    _destination: torch.device

    @property
    def device(self) -> torch.device:
        return self._destination

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():  # type: ignore[misc]
            yield _moved(batch, self._destination)


class Fabric(StockFabric):
    """Lightning's ``Fabric``, for any batch that this library can open, such as a dataclass.

    It covers the inputs and outputs of modules, dataloaders, ``to_device``, ``all_gather`` and
    ``all_reduce``.

    Example:
        >>> import torch, transferable as tr
        >>> from dataclasses import dataclass
        >>> from transferable.integrations.fabric import Fabric
        >>> @dataclass(frozen=True)
        ... class Batch:
        ...     x: torch.Tensor
        >>> class Net(torch.nn.Module):
        ...     def forward(self, batch):
        ...         print(batch.x.dtype)
        >>> fabric = Fabric(accelerator="cpu", precision="bf16-true")
        >>> net = fabric.setup(Net())
        >>> net(fabric.to_device(Batch(torch.rand(3))))
        torch.bfloat16
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strategy.precision = extended(self.strategy.precision, _CastingPrecision)

    def setup(self, *args: Any, **kwargs: Any) -> Any:
        result = super().setup(*args, **kwargs)
        _extend_module(result[0] if isinstance(result, tuple) else result)
        return result

    def setup_module(self, *args: Any, **kwargs: Any) -> Any:
        return _extend_module(super().setup_module(*args, **kwargs))

    def setup_dataloaders(
        self, *dataloaders: Any, move_to_device: bool = True, **kwargs: Any
    ) -> Any:
        # On XLA, the strategy's own loader does the moving.
        if not move_to_device or self.device.type == "xla":
            return super().setup_dataloaders(*dataloaders, move_to_device=move_to_device, **kwargs)
        made: Any = super().setup_dataloaders(*dataloaders, move_to_device=False, **kwargs)
        loaders = [extended(each, _Loader) for each in (made if len(dataloaders) > 1 else [made])]
        for loader in loaders:
            loader._destination = self.device
        return loaders if len(loaders) > 1 else loaders[0]

    def to_device(self, obj: T) -> T:
        is_module = isinstance(obj, nn.Module)
        moved: T = super().to_device(obj) if is_module else _moved(obj, self.device)
        return moved

    def all_gather(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        gather = super().all_gather
        return apply(lambda leaf: gather(leaf, *args, **kwargs), data, on=_NUMERIC)

    def all_reduce(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        reduce = super().all_reduce
        return apply(lambda leaf: reduce(leaf, *args, **kwargs), data, on=_NUMERIC)


def _extend_module(wrapper: Any) -> Any:
    guard_wrappers(wrapper)
    _uncalled[id(wrapper)] = wrapper
    # In place, since Fabric has already handed the wrapper to callbacks.
    return extend_in_place(wrapper, _Module)
