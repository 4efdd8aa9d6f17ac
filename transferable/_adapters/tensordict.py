"""TensorDict, its lazy stacks, and tensorclasses."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from transferable._core.anatomy import MAPPING, SEQUENCE, Anatomy, Parts
from transferable._core.errors import StructureError
from transferable._core.paths import Attr
from transferable._core.protocols import Target
from transferable._core.register import Leaf, register_collection
from transferable._types.container import separate
from transferable._types.layout import Layout


class _Batched(Anatomy):
    """These types know their batch dimensions, so their own operations do the batching."""

    pads_children = True

    def batch_size(self, obj: Any) -> int:
        if not obj.batch_size:
            raise StructureError(
                f"this {type(obj).__qualname__} has an empty batch_size. Set one, as with "
                "auto_batch_size_(1), or mark its field Keep.WHOLE."
            )
        return int(obj.batch_size[0])

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        return list(obj.split(list(sizes)))

    def uncollate(self, obj: Any) -> list[Any]:
        return list(obj.unbind(0))

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        return torch.stack([obj, *others])

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        return torch.cat([obj, *others])


@register_collection(when=lambda cls: any(b.__name__ == "TensorDictBase" for b in cls.__mro__))
class Other(Leaf):
    """Parameters, views and stores are tied to something else, and only their own `.to` knows."""


@register_collection("tensordict.TensorDict")
class Entries(_Batched):
    kind = MAPPING

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        from tensordict import NonTensorData, TensorDict

        parts = {
            key: value.data if type(value) is NonTensorData else value for key, value in obj.items()
        }
        if self.cls is not TensorDict:
            stock = TensorDict()
            parts.update({Attr(k, True): v for k, v in vars(obj).items() if not hasattr(stock, k)})
        names = tuple(obj.names) if any(obj.names) else None
        return parts, (obj.device, tuple(obj.batch_size), names, obj.is_locked)

    def frame_after(self, frame: Any, target: Target) -> Any:
        return (target.device or frame[0], *frame[1:])

    def assemble(self, parts: Parts, frame: Any) -> Any:
        from tensordict import NonTensorData, TensorDict, is_tensor_collection

        device, batch_size, names, is_locked = frame
        parts, attributes = separate(parts, ())
        shaped = {
            key: part
            for key, part in parts.items()
            if isinstance(part, torch.Tensor) or is_tensor_collection(part)
        }
        placed = [part for part in shaped.values() if not _is_placeless(part)]
        batch_size = _batch_shape(batch_size, placed or shaped.values())
        if device is not None and placed:
            # A TensorDict moves its entries to its device, so it may only name a shared one.
            devices = {part.device for part in placed}
            device = devices.pop() if len(devices) == 1 else None
        entries = {
            key: part if key in shaped else NonTensorData(data=part, batch_size=batch_size)
            for key, part in parts.items()
        }
        new: Any = object.__new__(self.cls)
        names = names and list(names[: len(batch_size)])
        TensorDict.__init__(new, entries, batch_size, device, names or None, non_blocking=False)
        vars(new).update(attributes)
        return new.lock_() if is_locked else new


def _is_placeless(part: Any) -> bool:
    from tensordict.utils import is_non_tensor

    return bool(is_non_tensor(part))


def _batch_shape(old: tuple[int, ...], entries: Iterable[Any]) -> tuple[int, ...]:
    """The leading dimensions that the entries share, at most as many as before."""
    shapes = [(-1,) * len(old) if _is_ragged(entry) else entry.shape for entry in entries]
    shapes = [shape for shape in shapes if -1 not in shape[: len(old)]]
    if not shapes:
        return old
    shared = []
    for sizes in zip(old, *shapes, strict=False):
        if len(set(sizes[1:])) > 1:
            break
        shared.append(sizes[1])
    return tuple(shared)


def _is_ragged(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.is_nested and entry.layout is torch.strided


@register_collection("tensordict.LazyStackedTensorDict")
class LazyStack(_Batched):
    kind = SEQUENCE

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        frame = (obj.stack_dim, obj.names[obj.stack_dim], obj.is_locked, tuple(obj.batch_size))
        return dict(enumerate(obj.tensordicts)), frame

    def assemble(self, parts: Parts, frame: Any) -> Any:
        stack_dim, name, is_locked, batch_size = frame
        if not parts:
            member = batch_size[:stack_dim] + batch_size[stack_dim + 1 :]
            return self.cls(stack_dim=stack_dim, batch_size=member)
        stack_dim = min(stack_dim, len(parts[0].batch_size))
        new = self.cls(*parts.values(), stack_dim=stack_dim, stack_dim_name=name)
        return new.lock_() if is_locked else new


@register_collection(when=lambda cls: getattr(cls, "_is_tensorclass", False) is True)
class TensorClass(_Batched):
    """Its fields are the entries of an inner TensorDict."""

    outranks_own_methods = True

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.layout = Layout(cls)

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        from tensordict import TensorDict

        state = self.layout.read(obj)
        inner, plain = state.pop("_tensordict"), state.pop("_non_tensordict")
        if isinstance(inner, TensorDict):
            parts, frame = Entries(type(inner)).parts(inner)
        else:
            parts, frame = {Attr("_tensordict", False): inner}, None
        parts.update(plain)
        parts.update({Attr(name, True): value for name, value in state.items()})
        return parts, (frame, type(inner), tuple(plain), tuple(state))

    def frame_after(self, frame: Any, target: Target) -> Any:
        inner, inner_class, *rest = frame
        return (inner and Entries(inner_class).frame_after(inner, target), inner_class, *rest)

    def assemble(self, parts: Parts, frame: Any) -> Any:
        inner, inner_class, plain, own_state = frame
        state = {name: parts.pop(Attr(name, True)) for name in own_state}
        state["_non_tensordict"] = {name: parts.pop(name) for name in plain}
        state["_tensordict"] = (
            Entries(inner_class).assemble(parts, inner)
            if inner
            else parts[Attr("_tensordict", False)]
        )
        return self.layout.write(self.layout.allocate(), state)
