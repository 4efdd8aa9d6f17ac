"""`pack` and `Packed`: a batch whose small tensors lie in a few buffers.

A leaf is either *fused*, which means copied into a buffer (see `buffers.py`), or it travels
*beside* the buffers as it is, as a large or sparse tensor does. A leaf's *place* says which: `i`
for fused tensor `i`, and `~i`, which is negative, for value `i` beside. The *manifest* holds the
places, and all else that `unpack` needs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from torch import Tensor, strided

from transferable._arrays import byte_count
from transferable._devices.batch_mixin import BatchMixin
from transferable._dispatch.form import Children, Form, Handler, Kind, Visitor
from transferable._dispatch.plan import Plan
from transferable._dispatch.register import register_collection
from transferable._dispatch.search import may_hide_tensors, search
from transferable._loading.buffers import Grouping, fuse, unfuse
from transferable._messages.errors import StructureError
from transferable._messages.formatting import plural, size_text
from transferable._messages.paths import item_label
from transferable._rows.operations import batch_size
from transferable._rules.arguments import rules_for
from transferable._rules.keep import AS_IS, DEVICE, DTYPE, Keep, KeepRules, Mark, Rule
from transferable._rules.patterns import has_value, members_of
from transferable._rules.rules import NO_RULES, Rules
from transferable._tree.apply import Leaves, Map, leaves
from transferable._tree.nodes import NEXT_LEAF
from transferable._tree.structure import (
    Flatten,
    Structure,
    check_format,
    paths_of_leaves,
    unflatten,
)
from transferable._walk.depth import Depth
from transferable._walk.keys import check_keys, refuse_keys_inside
from transferable._walk.selector import TENSORS
from transferable._walk.walk import Step, entry_point

T = TypeVar("T")

_FORMAT = 1
_BESIDE = "beside "
# From this many bytes on, copying a tensor into a buffer costs about what sending it alone does.
_LARGE = 1 << 20


class _Manifest(NamedTuple):
    """What a Packed holds besides tensors. Pickles and frames hold it as a plain tuple."""

    structure: Structure
    grouping: Grouping
    # The place of each leaf of the structure.
    places: list[int]
    # The Keep flags of the names in `keep=`, and then those of each value beside, by its key.
    flags: dict[Any, int]
    # The argument of `pack`, by which `batch_size` reads the unpacked batch.
    keep: KeepRules | None = None


class Packed(BatchMixin, Generic[T]):
    """A batch whose small tensors lie in a few buffers. :func:`pack` makes one.

    Move, cast, pin or pickle it as you would the batch, and then :meth:`unpack` it.

    Example:
        >>> import torch, transferable as tr
        >>> packed = tr.pack({"x": torch.ones(2), "ids": torch.tensor([5, 6])})
        >>> packed.to("cpu", torch.half).unpack()  # or "cuda"
        {'x': tensor([1., 1.], dtype=torch.float16), 'ids': tensor([5, 6])}
    """

    __slots__ = ("_beside", "_buffers", "_manifest")

    def __init__(self, _buffers: list[Tensor], _beside: list[Any], _manifest: _Manifest) -> None:
        self._buffers = _buffers
        self._beside = _beside
        self._manifest = _manifest

    def unpack(self) -> T:
        """Return the batch again. Each tensor that was in a buffer gets memory of its own."""
        manifest = self._manifest
        # Reversed, so that the negative place `~i` is the index of value `i` beside.
        pool = unfuse(self._buffers, manifest.grouping) + self._beside[::-1]
        batch: T = unflatten(manifest.structure, [pool[place] for place in manifest.places])
        return batch

    @property
    def nbytes(self) -> int:
        """The size of the buffers and of the tensors beside them."""
        return sum(map(byte_count, {id(tensor): tensor for tensor in leaves(self)}.values()))

    def __repr__(self) -> str:
        counts = f"{plural(len(self._buffers), 'buffer')}, {len(self._beside)} beside"
        return f"Packed({counts}, {size_text(self.nbytes)})"

    def __getstate__(self) -> dict[str, Any]:
        contents = (self._buffers, self._beside, tuple(self._manifest))
        return {"format_version": _FORMAT, "contents": contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("Packed", state.get("format_version"), _FORMAT)
        self._buffers, self._beside, manifest = state["contents"]
        self._manifest = _Manifest(*manifest)


_PACKED = (Packed, ())


@entry_point
def pack(batch: "T", *, keep: "KeepRules | None" = None) -> "Packed[T]":
    """Copy a batch's small tensors into one buffer for each dtype.

    Crossing a process or device boundary then costs a few copies instead of one for each tensor.
    Large, sparse, subclassed or grad-requiring tensors, those under a rule for device or dtype,
    and objects with their own transfer travel beside the buffers.

    Args:
        batch: Any nesting of supported types. It is not changed.
        keep: Rules for all later transfers of the result. See :class:`transferable.Keep`.

    Example:
        >>> import torch, transferable as tr
        >>> packed = tr.pack({"x": torch.ones(2), "y": torch.zeros(1), "name": "a"})
        >>> tr.transfer(packed, "cpu").unpack()  # or "cuda", with one copy for both tensors
        {'x': tensor([1., 1.]), 'y': tensor([0.]), 'name': 'a'}
    """
    walk, found = _Movables.of(TENSORS).under(check_keys(batch, rules_for(keep))), _FoundLeaves()
    _, structure = walk.flatten(batch, found)
    by_place = dict(zip(found.places, found, strict=True))
    beside = [by_place.pop(~index) for index in range(len(found.flags))]
    buffers, grouping = fuse(list(by_place.values()))
    # A name holds at any depth, so it may yet match inside a value that travels beside.
    patterns = members_of(walk.rules.keep)
    positions = {entry.key for entry in patterns if entry.is_position}
    flags = {e.key: e.value.flags & walk.obeys for e in patterns if e.key not in positions}
    if beside:
        flags.update(zip(_keys_of_beside(structure, found.places), found.flags, strict=True))
    given = dict(keep) if isinstance(keep, Mapping) else keep
    return Packed(buffers, beside, _Manifest(structure, grouping, found.places, flags, given))


@entry_point
def unpacked(batch: object, rules: Rules = NO_RULES) -> Any:
    """`batch` with each `Packed` in it unpacked, or `batch` itself if it holds no `Packed`."""
    found: list[object] = []
    Leaves.of(_PACKED).under(rules).walk(batch, found.append)
    return Map.of(_PACKED).under(rules).walk(batch, Packed.unpack) if found else batch


def _keys_of_beside(structure: Structure, places: list[int]) -> list[str]:
    """A key for each value beside, such as "beside 0:['image']".

    The key ends in the value's path in the batch, so that an error can show that path.
    """
    pairs = zip(places, paths_of_leaves(structure), strict=True)
    return [f"{_BESIDE}{~place}:{path}" for place, path in pairs if place < 0]


def _label(key: Any) -> str:
    """How a child of a `Packed` reads in a path: `.unpack()['image']` for a value beside."""
    _, has_path, path = key.partition(":")
    return f".unpack(){path}" if has_path else item_label(key)


class _FoundLeaves(list[Any]):
    """The leaves of a batch in order, with the place of each."""

    __slots__ = ("barren", "flags", "place_by_id", "places")

    def __init__(self) -> None:
        # The Keep flags of each value beside.
        self.flags: list[int] = []
        self.places: list[int] = []
        # The place of each fused tensor, so that one that occurs twice is stored once.
        self.place_by_id: dict[int, int] = {}
        # The objects in which a search has found no tensor.
        self.barren: dict[Any, object] = {}


class _Movables(Flatten):
    """The walk that flattens a batch for `pack`. Its leaves are all that a transfer may change."""

    obeys = AS_IS | DEVICE | DTYPE

    def test_for(self, plan: Plan) -> bool | Callable[[Any], bool]:
        if plan.is_leaf or plan.moves_itself:
            return plan.is_tensor or plan.moves_itself or may_hide_tensors(plan.cls)
        return plan.follows_target if plan.may_follow_target else False

    def inert(self) -> Step:
        """The step for an undeclared attribute, which travels beside if it hides a tensor."""
        beside, kept = self.at_leaf(), super().inert()

        def step(obj: object, found: _FoundLeaves, depth: Depth) -> object:
            return (beside if search(obj, (), found.barren).tensors else kept)(obj, found, depth)

        return step

    def at_leaf(self) -> Step:
        """The step that gives a leaf its place."""
        flags, node = self.rules.flags, (NEXT_LEAF,)
        # A position, or the rest of a dotted key, has its meaning only at this place in the batch.
        # A later transfer of the `Packed` could not apply such a key inside a value beside.
        local = tuple(group for group in self.rules.keep if group.has_begun or group.is_position)

        def is_for_transfer(mark: Mark) -> int:
            return mark.flags & self.obeys

        has_local_rules = has_value(local, is_for_transfer)

        def step(leaf: Any, found: _FoundLeaves, depth: Depth) -> object:
            found.append(leaf)
            # What `is_dense` tests is spelt out, since a call for each tensor would cost too much.
            if (
                not flags
                and type(leaf) is Tensor
                and leaf.layout is strided
                and not (leaf.is_nested or leaf.is_quantized or leaf.requires_grad)
                and leaf.nbytes < _LARGE
            ):
                place = found.place_by_id.setdefault(id(leaf), len(found.place_by_id))
            else:
                if has_local_rules:
                    refuse_keys_inside("keep", leaf, local, is_for_transfer)
                place = ~len(found.flags)
                found.flags.append(flags)
            found.places.append(place)
            return node

        return step


@register_collection(Packed)
class _PackedHandler(Handler[Packed[Any]]):
    """Shows a `Packed` to walks as a record of its buffers and the values beside them."""

    def form(self, cls: type) -> Form:
        return Form(
            Kind.RECORD,
            _open,
            _close,
            label=_label,
            is_transparent=True,
            own_keep=_rules_given_to_pack,
        )

    def zip(self, obj: Packed[Any], others: Sequence[Any], visit: Visitor) -> Packed[Any]:
        if any(
            type(other) is not Packed or _arrangement(other) != _arrangement(obj)
            for other in others
        ):
            raise StructureError(
                "a Packed pairs only with one whose fields lie in the same places. Call .unpack() "
                "on both first."
            )
        children, frame = _open(obj)
        twins = zip(*[_open(other)[0].values() for other in (obj, *others)], strict=True)
        return _close({k: visit(k, *each) for k, each in zip(children, twins, strict=True)}, frame)

    def batch_size(self, obj: Packed[Any]) -> int:
        return batch_size(obj.unpack(), keep=obj._manifest.keep)

    def split(self, *_: object) -> NoReturn:
        raise StructureError("a Packed has no rows. Call .unpack() first.")

    collate = concat = split


def _arrangement(packed: Packed[Any]) -> object:
    """What two `Packed` objects must share for their buffers to pair element by element."""
    manifest = packed._manifest
    return list(map(tuple, paths_of_leaves(manifest.structure))), manifest.grouping, manifest.places


def _open(packed: Packed[Any]) -> tuple[Children, tuple[Any, ...]]:
    children = {f"buffer {index}": buffer for index, buffer in enumerate(packed._buffers)}
    # The keys of the values beside are the last ones in `flags`.
    keys = list(packed._manifest.flags)
    children.update(zip(keys[len(keys) - len(packed._beside) :], packed._beside, strict=True))
    return children, tuple(packed._manifest)


def _close(children: Children, frame: tuple[Any, ...]) -> Packed[Any]:
    manifest = _Manifest(*frame)
    values, count = list(children.values()), len(manifest.grouping)
    return Packed(values[:count], values[count:], manifest)


def _rules_given_to_pack(packed: Packed[Any], keep: Mapping[Any, Rule]) -> KeepRules:
    """The rules for a transfer of `packed`. The transfer may bring no `keep` of its own."""
    if any(not str(name).startswith(_BESIDE) for name in keep):
        raise TypeError("a Packed has no fields for keep= to match. Give the rules to pack().")
    return {name: Keep(flags) for name, flags in packed._manifest.flags.items() if flags}
