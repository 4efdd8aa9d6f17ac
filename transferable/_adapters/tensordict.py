"""TensorDict, its lazy stacks, and tensorclasses.

- An *entry* is a value in a TensorDict. Its leading dimensions are the `batch_size`, and those that
  follow are its *features*.
- A *member* is one of the TensorDicts that a lazy stack holds.
- A *frame* is what it takes to rebuild an object besides its children. A TensorDict's is `(device,
  batch_size, names, is_locked, features)`, with the fewest feature dimensions that any entry has.
  Stored pickles hold frames.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from transferable import (
    Handler,
    Keep,
    Path,
    Rows,
    StructureError,
    Target,
    apply,
    apply_with_path,
    concat,
    forms,
    leaves,
    ops,
    put,
    register_collection,
)
from transferable.forms import Attr, Form, Kind

from .releases import is_older, rows_since

Children = dict[Any, Any]


@rows_since("tensordict", "0.14")
class _OwnBatching(Handler[Any]):
    """Row operations by TensorDict's own indexing and joins, which know the batch dimensions."""

    def batch_size(self, obj: Any) -> int:
        if not obj.batch_size:
            raise StructureError(
                f"this {type(obj).__qualname__} has an empty batch_size. If its entries have rows, "
                "set one, as with auto_batch_size_(1). If not, mark its field Keep.WHOLE."
            )
        return int(obj.batch_size[0])

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        return list(obj.split(list(sizes)))

    def uncollate(self, obj: Any) -> list[Any]:
        return list(obj.unbind(0))

    def take(self, obj: Any, indices: torch.Tensor) -> Any:
        _check_empty_take(obj, indices)
        can_index_entries = indices.is_cpu or all(x.device == indices.device for x in leaves(obj))
        return _without_shared_members(obj[indices if can_index_entries else indices.cpu()], [obj])

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        return _joined(torch.stack, [obj, *others])

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        return _joined(torch.cat, [obj, *others])


def _check_empty_take(obj: Any, indices: torch.Tensor) -> None:
    if not len(indices) and is_older("tensordict", "0.15") and _stacks_in(obj):
        raise StructureError("an empty stack of strings or other members needs tensordict 0.15.")


def _joined(join: Callable[[list[Any]], Any], batches: list[Any]) -> Any:
    _check_unbatched_agree(batches)
    with suppress(RuntimeError):
        return _without_shared_members(join(batches), batches)
    # A TensorDict that names its device, as after a transfer, does not join with one whose device
    # is None. So try again with no device named.
    unnamed = [each.clone(recurse=False).clear_device_() for each in batches]
    return _without_shared_members(join(unnamed), batches)


def _check_unbatched_agree(batches: Sequence[Any]) -> None:
    """Raise if the batches differ in an `UnbatchedTensor`, of which a join keeps only the first."""
    from tensordict import UnbatchedTensor

    firsts: dict[Path, Any] = {}

    def check(path: Path, entry: Any) -> Any:
        pair = [each.as_subclass(torch.Tensor) for each in (firsts.setdefault(path, entry), entry)]
        try:
            concat(pair, keep=Keep.WHOLE)
        except StructureError:
            raise StructureError("the unbatched tensors differ. Give each row its own.") from None
        return entry

    for batch in batches if leaves(batches[0], on=UnbatchedTensor) else ():
        apply_with_path(check, batch, on=UnbatchedTensor)


def _without_shared_members(result: Any, sources: list[Any]) -> Any:
    """`result`, cloned if it may share tensors with a lazy stack in `sources`.

    TensorDict's own operations put the very same members in a new lazy stack.
    """
    is_tied = any(
        _is_in_shared_memory(stack) or not _is_non_tensor(stack) for stack in _stacks_in(sources)
    )
    return apply(torch.Tensor.clone, result) if is_tied else result


def _stacks_in(batch: Any) -> list[Any]:
    from tensordict import LazyStackedTensorDict

    return leaves(batch, on=LazyStackedTensorDict)


def _is_in_shared_memory(obj: Any) -> bool:
    """Whether `obj` is shared or memory-mapped.

    A stack goes by its first member, since its own answer would scan them all, and raise if they
    differ.
    """
    if "tensordicts" in vars(obj):
        return any(map(_is_in_shared_memory, obj.tensordicts[:1]))
    return bool(obj.is_shared() or obj.is_memmap())


@register_collection(when=lambda cls: any(b.__name__ == "TensorDictBase" for b in cls.__mro__))
class Others(Handler[Any]):
    """Any other `TensorDictBase`, such as parameters or a view, is a leaf.

    Each is tied to something else, such as a module or a file, so only its own `.to` can move it.
    """

    def form(self, cls: type) -> Form:
        return forms.LEAF


@register_collection("tensordict.UnbatchedTensor")
class Unbatched(Handler[Any]):
    """An `UnbatchedTensor` has no rows, and belongs to the whole batch."""

    def batch_size(self, obj: Any) -> Any:
        return NotImplemented

    def take(self, obj: Any, indices: torch.Tensor) -> Any:
        return obj

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        _check_unbatched_agree([obj, *others])
        return obj

    collate = concat


@register_collection("tensordict.nn.params.TensorDictParams")
class Parameters(Handler[Any]):
    def transfer(self, obj: Any, target: Target) -> Any:
        """Move and cast by the object's own `.to`, but undo its cast of integers and the like."""
        moved = (
            obj
            if target.device is None
            else obj.to(target.device, non_blocking=target.non_blocking)
        )
        if target.dtype is None:
            return moved
        cast = moved.to(target.dtype)
        for key, entry in moved.items(include_nested=True, leaves_only=True):
            is_castable = (
                entry.is_complex() if target.dtype.is_complex else entry.is_floating_point()
            )
            if not is_castable:
                cast[key] = entry
        return cast


@register_collection("tensordict.typedtensordict.TypedTensorDict")
class Typed(_OwnBatching):
    """A `TypedTensorDict`, whose fields are the entries of an inner TensorDict or its like."""

    def form(self, cls: type) -> Form:
        return replace(_form_around_entries(cls, "_source"), kind=Kind.RECORD | Kind.MAPPING)


@register_collection("tensordict.TensorDict")
class TensorDicts(_OwnBatching):
    def sample(self, obj: Any, index: int) -> Any:
        return obj[index]

    def form(self, cls: type) -> Form:
        return Form(
            Kind.MAPPING,
            _open_entries,
            partial(_close_entries, cls),
            on_transfer=_frame_at_target,
            is_transparent=True,
            needs_tensors=True,
            pads_children=True,
        )


def _open_entries(obj: Any) -> tuple[Children, Any]:
    """A TensorDict's children and frame. A subclass's attributes are children too, as `Attr`."""
    from tensordict import NonTensorData, TensorDict

    # A NonTensorData is unwrapped, unless it holds a tensor, which would then seem to have rows.
    children = {
        key: entry.data
        if type(entry) is NonTensorData and not _is_tensor_or_collection(entry.data)
        else entry
        for key, entry in obj.items()
    }
    if type(obj) is not TensorDict:
        stock = TensorDict()
        children.update({Attr(k): v for k, v in vars(obj).items() if not hasattr(stock, k)})
    names = tuple(obj.names) if any(obj.names) else None
    ranks = [
        len(each.shape)
        for each in children.values()
        if _has_batch_dimensions(each) and not _is_ragged(each)
    ]
    features = min(ranks, default=len(obj.batch_size)) - len(obj.batch_size)
    return children, (obj.device, tuple(obj.batch_size), names, obj.is_locked, features)


def _frame_at_target(frame: Any, target: Target) -> Any:
    return (target.device or frame[0], *frame[1:])


def _inner_frame_at_target(frame: Any, target: Target) -> Any:
    """For a frame of `_form_around_entries`, which starts with the inner TensorDict's, or None."""
    return (frame[0] and _frame_at_target(frame[0], target), *frame[1:])


def _close_entries(cls: type, children: Children, frame: Any) -> object:
    """A TensorDict of class `cls`, whose batch size and device follow its new entries."""
    from tensordict import NonTensorData, TensorDict

    # A frame in an old pickle may lack `features`.
    device, old_size, names, is_locked = frame[:4]
    features = frame[4] if len(frame) > 4 else 0
    items, attributes = _items_and_attributes(children)
    shaped = {key: item for key, item in items.items() if _is_tensor_or_collection(item)}
    with_tensors = [item for item in shaped.values() if not _is_non_tensor(item)]
    batch_size = _batch_shape(
        old_size, features, filter(_has_batch_dimensions, with_tensors or shaped.values())
    )
    if device is not None and with_tensors:
        device = _common_device(with_tensors)
    entries = {
        key: item if key in shaped else NonTensorData(data=item, batch_size=batch_size)
        for key, item in items.items()
    }
    new: Any = object.__new__(cls)
    names = _remaining_names(names, old_size, batch_size)
    TensorDict.__init__(new, entries, batch_size, device, names, non_blocking=False)
    vars(new).update(attributes)
    return new.lock_() if is_locked else new


def _remaining_names(names: Any, old: tuple[int, ...], new: tuple[int, ...]) -> list[Any] | None:
    """The names for the batch size `new`. If dimensions are gone, the sizes must show which."""
    if not (names and new):
        return None
    are_the_first = len(new) == len(old) or old[: len(new)] == new != old[-len(new) :]
    return list(names[: len(new)]) if are_the_first else None


def _items_and_attributes(children: Children) -> tuple[Children, dict[str, Any]]:
    """Separate a TensorDict's entries from the attributes that a subclass adds."""
    items = {key: child for key, child in children.items() if type(key) is not Attr}
    return items, {key.name: child for key, child in children.items() if type(key) is Attr}


def _common_device(entries: list[Any]) -> torch.device | None:
    """A TensorDict moves its entries to the device that it names, so all must be there already."""
    devices = {entry.device for entry in entries}
    return devices.pop() if len(devices) == 1 else None


def _is_tensor_or_collection(entry: Any) -> bool:
    if isinstance(entry, torch.Tensor):
        return True
    from tensordict import is_tensor_collection

    return bool(is_tensor_collection(entry))


def _has_batch_dimensions(entry: Any) -> bool:
    from tensordict import UnbatchedTensor

    return _is_tensor_or_collection(entry) and not isinstance(entry, UnbatchedTensor)


def _is_non_tensor(part: Any) -> bool:
    from tensordict.utils import is_non_tensor

    return bool(is_non_tensor(part))


def _batch_shape(old: tuple[int, ...], features: int, entries: Iterable[Any]) -> tuple[int, ...]:
    """The new batch size: the leading dimensions that the entries share, at most as many as `old`.

    If a map takes entries of shapes `(4, 5, 3)` and `(4, 5, 7)` to `(4, 3)` and `(4, 7)`, a batch
    size of `(4, 5)` becomes `(4,)`.
    """
    shapes = [(-1,) * len(old) if _is_ragged(entry) else entry.shape for entry in entries]
    shapes = [shape for shape in shapes if -1 not in shape[: len(old)]]
    if not shapes:
        return old
    shared = []
    for sizes in zip(old, *shapes, strict=False):
        if len(set(sizes[1:])) > 1:
            break
        shared.append(sizes[1])
    # If the batch dimensions have changed, the last `features` dimensions do not join them.
    return (
        old if tuple(shared) == old else tuple(shared[: max(min(map(len, shapes)) - features, 0)])
    )


def _is_ragged(entry: Any) -> bool:
    """Whether `entry` is a nested tensor of the strided layout, which has no `shape`."""
    return isinstance(entry, torch.Tensor) and entry.is_nested and entry.layout is torch.strided


@register_collection("tensordict.LazyStackedTensorDict")
class LazyStacks(_OwnBatching):
    def form(self, cls: Any) -> Form:
        from tensordict import NonTensorStack

        def open_(obj: Any) -> tuple[Children, Any]:
            frame = (obj.stack_dim, obj.names[obj.stack_dim], obj.is_locked, tuple(obj.batch_size))
            return dict(enumerate(obj.tensordicts)), frame

        def close(members: Children, frame: Any) -> object:
            stack_dim, name, is_locked, batch_size = frame
            if not members:
                member_size = batch_size[:stack_dim] + batch_size[stack_dim + 1 :]
                return cls(stack_dim=stack_dim, batch_size=member_size)
            stack_dim = min(stack_dim, len(members[0].batch_size))
            new = cls(*members.values(), stack_dim=stack_dim, stack_dim_name=name)
            return new.lock_() if is_locked else new

        needs_tensors = not issubclass(cls, NonTensorStack)
        return Form(Kind.SEQUENCE, open_, close, is_transparent=True, needs_tensors=needs_tensors)

    def take(self, obj: Any, indices: torch.Tensor) -> Any:
        """Clone the picked members, which the stack's own indexing shares or makes dense."""
        _check_empty_take(obj, indices)
        if obj.stack_dim:
            return ops.map(obj, lambda _, member: ops.take(member, indices))
        members = [obj.tensordicts[index] for index in indices.tolist()]
        return apply(torch.Tensor.clone, ops.rebuild(obj, dict(enumerate(members))))

    def put(self, obj: Any, indices: torch.Tensor, other: Any) -> None:
        """Replace whole members, since other rows or stacks may hold the old ones."""
        if obj.stack_dim or _is_in_shared_memory(obj):
            raise StructureError(
                "a put cannot write into a stack of strings or other members that is shared, "
                "memory-mapped or along a later dimension. Use TensorDict's own assignment."
            )
        other = (
            _non_tensor_stack(other, obj)
            if isinstance(other, list)
            else apply(torch.Tensor.clone, other)
        )
        if _is_non_tensor(obj) != _is_non_tensor(other):
            raise StructureError("only one of the buffer and the new rows has tensors here.")
        if obj.batch_size[1:] != other.batch_size[1:]:
            raise StructureError(
                f"the picked rows have the batch size {list(obj.batch_size[1:])}, but got "
                f"{list(other.batch_size[1:])}. Nothing is broadcast."
            )
        positions = indices.tolist()
        # A put into Rows gives each new member the devices and dtypes of the old one.
        members = Rows(obj.tensordicts[at] for at in positions)
        put(members, slice(None), Rows(other.unbind(0)))
        for at, member in zip(positions, members, strict=True):
            old = obj.tensordicts[at]
            # A stack whose members name different devices can no longer be joined or indexed.
            named = member.clear_device_() if old.device is None else member.to(old.device)
            obj.tensordicts[at] = named.lock_() if old.is_locked else named


def _non_tensor_stack(values: list[Any], like: Any) -> Any:
    """A stack of plain `values`, such as strings, with the batch size of `like` after the rows.

    Each value holds for its whole row, except that a list runs along the next batch dimension.
    """
    from tensordict import NonTensorData, NonTensorStack

    def row(value: Any, size: Sequence[int]) -> Any:
        if size and isinstance(value, list):
            return NonTensorStack(*[row(each, size[1:]) for each in value])
        return NonTensorData(data=value, batch_size=size)

    return row(values, like.batch_size) if values else like[:0]


@register_collection(when=lambda cls: getattr(cls, "_is_tensorclass", False) is True)
class TensorClasses(_OwnBatching):
    """A tensorclass, whose fields are the entries of an inner TensorDict, or plain values."""

    def form(self, cls: type) -> Form:
        form = _form_around_entries(cls, "_tensordict", "_non_tensordict")
        return replace(form, outranks_methods=True)


def _form_around_entries(cls: type, inner_name: str, plain_name: str | None = None) -> Form:
    """The form of a class that keeps its fields in a TensorDict, in the attribute `inner_name`.

    `plain_name` is the attribute with a dict of further fields, if there is one. An inner object
    that is no plain TensorDict, such as a lazy stack, is not opened, and is one child.
    """
    from tensordict import NonTensorData, TensorDict

    attributes, whole = forms.record(cls), Attr(inner_name, is_state=False)
    is_one_value = issubclass(cls, NonTensorData)

    def open_(obj: Any) -> tuple[Children, Any]:
        state = dict(attributes.open(obj)[0])
        inner, plain = state.pop(inner_name), state.pop(plain_name, {})
        is_opened = isinstance(inner, TensorDict)
        children, frame = _open_entries(inner) if is_opened else ({whole: inner}, None)
        if is_one_value:  # In shared memory, a NonTensorData stores a wrapper around its value.
            plain = {**plain, "data": obj.data}
        children.update(plain)
        children.update({Attr(name): value for name, value in state.items()})
        return children, (frame, type(inner), tuple(plain), tuple(state))

    def close(children: Children, frame: Any) -> object:
        inner, inner_class, plain, own_state = frame
        state = {name: children.pop(Attr(name)) for name in own_state}
        if plain_name is not None:
            state[plain_name] = {name: children.pop(name) for name in plain}
        state[inner_name] = (
            _close_entries(inner_class, children, inner) if inner else children[whole]
        )
        return attributes.close(state, None)

    return replace(
        attributes,
        open=open_,
        close=close,
        on_transfer=_inner_frame_at_target,
        needs_tensors=not is_one_value,
        pads_children=True,
    )
