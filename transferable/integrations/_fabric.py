"""A Fabric whose walks are this library's."""

import threading
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from transferable._ops.apply import apply
from transferable._ops.drop_in import move_data_to_device
from transferable._ops.leaves import leaves
from transferable.integrations._precision import cast_like
from transferable.integrations._subclassing import extended, subclass

if TYPE_CHECKING or find_spec("lightning"):
    from lightning.fabric import Fabric as StockFabric
elif find_spec("lightning_fabric"):
    from lightning_fabric import Fabric as StockFabric
else:
    raise ModuleNotFoundError(
        "transferable.integrations.fabric needs Lightning: pip install lightning, or install "
        "transferable with its 'lightning' extra.",
        name="lightning",
    )

import numpy

# What Fabric's collectives turn into tensors.
_NUMERIC = (Tensor, int, float, numpy.ndarray)


class _Forwarding(threading.local):
    depth = 0


_forwarding = _Forwarding()


class _Output(list[Tensor]):
    """A module's output, as the list of its tensors.

    After the cast, Fabric's wrapper walks the output once more to hook its tensors, and that
    walk fails on frozen records.
    """

    value: Any


class _CastingPrecision:
    def convert_input(self, data: Any) -> Any:
        return cast_like(super().convert_input, data)  # type: ignore[misc]

    def convert_output(self, data: Any) -> Any:
        value = cast_like(super().convert_output, data)  # type: ignore[misc]
        if not _forwarding.depth:
            return value
        output = _Output(leaves(value))
        output.value = value
        return output


class _Module:
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _forwarding.depth += 1
        try:
            output = super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            _forwarding.depth -= 1
        return output.value if isinstance(output, _Output) else output


class _Loader:
    _destination: torch.device

    @property
    def device(self) -> torch.device:
        return self._destination

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():  # type: ignore[misc]
            yield move_data_to_device(batch, self._destination)


class Fabric(StockFabric):
    """Lightning's ``Fabric``, for any walkable batch.

    It covers the inputs and outputs of modules, dataloaders, ``to_device``, ``all_gather`` and
    ``all_reduce``.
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

    def to_device(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module):
            return super().to_device(obj)
        return move_data_to_device(obj, self.device)

    def all_gather(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        gather = super().all_gather
        return apply(lambda leaf: gather(leaf, *args, **kwargs), data, on=_NUMERIC)

    def all_reduce(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        reduce = super().all_reduce
        return apply(lambda leaf: reduce(leaf, *args, **kwargs), data, on=_NUMERIC)


def _extend_module(wrapper: Any) -> Any:
    # In place, since Fabric has already shown this wrapper to callbacks.
    object.__setattr__(wrapper, "__class__", subclass(_Module, wrapper.__class__))
    return wrapper
