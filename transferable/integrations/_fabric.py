"""A Fabric whose walks are this library's."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from transferable._ops.apply import apply
from transferable._ops.drop_in import move_data_to_device
from transferable._ops.leaves import leaves
from transferable.integrations._arguments import ArgumentCast, AutocastArgumentCast
from transferable.integrations._precision import Cast, cast_like, is_lightnings
from transferable.integrations._subclassing import extended, subclass
from transferable.integrations._wrappers import guard_wrappers
from transferable.integrations._write_back import watch_copies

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


class _CastingPrecision:
    precision: str

    def convert_input(self, data: Any) -> Any:
        cast = AutocastArgumentCast if "mixed" in self.precision else ArgumentCast
        return self._convert_by("convert_input", data, cast)

    def convert_output(self, data: Any) -> Any:
        return self._convert_by("convert_output", data, Cast)

    def _convert_by(self, name: str, data: Any, cast: type[Cast]) -> Any:
        # torch.compile cannot tell where a method of `super()` comes from.
        method = getattr(type(self).__bases__[-1], name)
        if not is_lightnings(method):
            return method(self, data)
        return cast_like(lambda tensor: method(self, tensor), data, cast)


class _Module:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The steps of Fabric's own, which walks the output in a way that frozen records fail."""
        precision, given = self._strategy.precision, (args, kwargs)
        args, kwargs = precision.convert_input(given)
        write_back = watch_copies(given, (args, kwargs))
        with precision.forward_context():
            output = self._forward_module(*args, **kwargs)
        write_back()
        output = precision.convert_output(output)
        # The hook only checks for `fabric.backward`, and would raise as soon as it was traced.
        if not is_dynamo_compiling():
            for tensor in leaves(output):
                self._register_backward_hook(tensor)
        return output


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
    guard_wrappers(wrapper)
    # In place, since Fabric has already shown this wrapper to callbacks.
    object.__setattr__(wrapper, "__class__", subclass(_Module, wrapper.__class__))
    return wrapper
