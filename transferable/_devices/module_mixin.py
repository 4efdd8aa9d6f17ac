"""`DeviceDtypeModuleMixin`: a module that knows its device and dtype, and can hold batches.

The *probe* is an empty tensor that goes through each of the module's moves and casts. A *replica*
is the copy of a module that `nn.DataParallel` makes for each device.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from transferable._devices.module_move import check_module_move, follow_module
from transferable._devices.transfer import transfer
from transferable._private_torch import is_replica, module_tables, tensors_in


class DeviceDtypeModuleMixin(nn.Module):
    """A module with read-only ``.device`` and ``.dtype`` that agree with its real tensors.

    It adds nothing to ``state_dict()`` or ``buffers()``.

    Example:
        >>> import torch, transferable as tr
        >>> class Net(tr.DeviceDtypeModuleMixin):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.linear = torch.nn.Linear(3, 1)
        ...         self.register_batch("stats", {"mean": torch.zeros(3)})
        >>> net = Net().to(torch.half)
        >>> net.device, net.dtype, net.stats["mean"].dtype
        (device(type='cpu'), torch.float16, torch.float16)
    """

    __jit_unused_properties__: ClassVar[list[str]] = ["device", "dtype"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Stored modules hold the attributes `_transferable_*`, so their names cannot change.
        # The probe tells the device and dtype of a module that has no parameters or buffers.
        self._transferable_probe = torch.empty(0)

    @property
    def device(self) -> torch.device:
        """The device of the first parameter, else of the first buffer, else of the last move."""
        return next(_tensors_then_probe(self)).device

    @property
    def dtype(self) -> torch.dtype:
        """Like :attr:`device`, among floating and complex tensors of at least 16 bits."""
        for tensor in _tensors_then_probe(self):
            if _is_for_computing(tensor.dtype):
                return tensor.dtype
        return torch.get_default_dtype()

    def register_batch(self, name: str, value: Any) -> None:
        """Hold any batch as the attribute `name`, which follows the module's moves and casts.

        Like a non-persistent buffer, it is not moved now and is not in ``state_dict()``.
        Assigning to the attribute later keeps it registered.
        """
        names = _batch_names(self)
        if not isinstance(name, str) or not name.isidentifier():
            raise KeyError(f"the name of a batch must be an identifier, not {name!r}.")
        if name not in names and hasattr(self, name):
            raise KeyError(f"attribute {name!r} already exists. Choose another name.")
        if isinstance(value, nn.Module | nn.Parameter):
            raise TypeError(f"{name!r} is a module or a parameter. Assign it as an attribute.")
        vars(self).update({name: value, "_transferable_batches": tuple({*names, name})})

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        before = torch.empty(0, device=self.device, dtype=self.dtype)
        batches = {name: vars(self)[name] for name in _batch_names(self)}
        old = _own_tensors(self) if batches else {}
        try:
            probe = fn(before)
        except NotImplementedError:
            # `load_state_dict(assign=True)` can leave the probe alone on the meta device.
            probe = fn(torch.empty_like(before, device="cpu"))
        if batches:
            check_module_move(batches, fn, probe.device)
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        if batches:
            # A batch that holds a parameter or a buffer stays tied to it.
            ties = [(old[name], new) for name, new in _own_tensors(self).items() if name in old]
            vars(self).update(follow_module(batches, fn, probe.device, ties))
        is_stored_only = probe.is_floating_point() and not _is_for_computing(probe.dtype)
        self._transferable_probe = probe.to(before.dtype) if is_stored_only else probe
        return self

    def _replicate_for_data_parallel(self) -> Self:
        replica: Self = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        if names := _batch_names(self):
            state = vars(replica)
            state["_transferable_unmoved"] = {name: state.pop(name) for name in names}
            replica.__class__ = _replica_class(cast(type, type(self)))
        return replica


@cache
def _replica_class(cls: Any) -> Any:
    """A subclass of `cls` that moves each registered batch when it is first read.

    A replica gets its device only after it is made, so its batches cannot be moved sooner.
    """

    def getattr_(replica: DeviceDtypeModuleMixin, name: str) -> Any:
        state = vars(replica)
        if name not in state["_transferable_unmoved"]:
            return cls.__getattr__(replica, name)
        state[name] = transfer(state["_transferable_unmoved"][name], replica.device)
        return state[name]

    return type(cls)(cls.__name__, (cls,), {"__getattr__": getattr_, "__module__": cls.__module__})


def _is_for_computing(dtype: torch.dtype) -> bool:
    """float8 and float4 only store weights. An input cast to float8 could turn 1000 into 448."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _batch_names(module: nn.Module) -> list[str]:
    """The names given to `register_batch`, without those that have been deleted since."""
    state = vars(module)
    return [name for name in state if name in state.get("_transferable_batches", ())]


def _tensors_then_probe(module: nn.Module) -> Iterator[Tensor]:
    """The tensors that tell the device and dtype, best first: parameters, buffers, the probe."""
    for table in module_tables(module):
        yield from tensors_in(module, table)
    probe = getattr(module, "_transferable_probe", None)
    if probe is not None and is_replica(module):
        # Each replica runs with its own device as the current one.
        probe = probe.new_empty(0, device=probe.device.type)
    yield torch.empty(0) if probe is None else probe
