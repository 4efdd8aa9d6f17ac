"""`pack` and `Packed`."""

from collections.abc import Hashable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

from transferable._core.anatomy import Anatomy, Parts
from transferable._core.cache import plan_of
from transferable._core.dense import byte_count
from transferable._core.errors import StructureError
from transferable._core.formatting import plural, size_text
from transferable._core.hidden import may_hide_tensors
from transferable._core.keep import AS_IS, DEVICE, DTYPE, KeepRules
from transferable._core.plan import Plan
from transferable._core.register import register_collection
from transferable._engine.entry import entry_point
from transferable._engine.scope import Scope, scope_for
from transferable._ops.devices.batch_mixin import BatchMixin
from transferable._ops.leaves import leaves
from transferable._ops.loading.buffers import Layout, fuse, is_dense, unfuse
from transferable._ops.structure import Structure, check_format, flatten_by, unflatten

T = TypeVar("T")

_FORMAT = 1
_BESIDE = "beside "
# From here on, copying a tensor into a buffer costs about what sending it alone does.
_LARGE = 1 << 20

# What a Packed holds besides tensors: the batch's structure, the buffers' layout, each leaf's
# index among the fused tensors (or ~index among those beside), and the rules for those beside.
_Manifest = tuple[Structure, Layout, list[int], dict[str, int]]


class Packed(BatchMixin, Generic[T]):
    """A batch whose small tensors lie in a few buffers. :func:`pack` makes one.

    Move, cast, pin or pickle it as you would the batch, and then :meth:`unpack` it.
    """

    __slots__ = ("_beside", "_buffers", "_manifest")

    def __init__(self, _buffers: list[Tensor], _beside: list[Any], _manifest: _Manifest) -> None:
        self._buffers = _buffers
        self._beside = _beside
        self._manifest = _manifest

    def unpack(self) -> T:
        """The batch again. Its tensors are views that keep their buffer alive."""
        structure, layout, places, _ = self._manifest
        pool = unfuse(self._buffers, layout) + self._beside[::-1]
        batch: T = unflatten(structure, [pool[place] for place in places])
        return batch

    @property
    def nbytes(self) -> int:
        """The size of the buffers and of the tensors beside them."""
        return sum(map(byte_count, {id(tensor): tensor for tensor in leaves(self)}.values()))

    def __repr__(self) -> str:
        counts = f"{plural(len(self._buffers), 'buffer')}, {len(self._beside)} beside"
        return f"Packed({counts}, {size_text(self.nbytes)})"

    def __getstate__(self) -> dict[str, Any]:
        contents = (self._buffers, self._beside, self._manifest)
        return {"format_version": _FORMAT, "contents": contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("Packed", state.get("format_version"), _FORMAT)
        self._buffers, self._beside, self._manifest = state["contents"]


@entry_point
def pack(batch: T, *, keep: KeepRules | None = None) -> Packed[T]:
    """Copy a batch's small tensors into one buffer for each dtype.

    Crossing a process or device boundary then costs a few copies instead of one for each tensor.
    Large, sparse, subclassed or grad-requiring tensors, those under a rule for device or dtype,
    and objects with their own transfer travel beside the buffers.

    Args:
        batch: Any nesting of supported types. It is not changed.
        keep: The :class:`Keep` rules for all later transfers of the result.
    """
    picker = _Picker(scope_for(keep), [])
    found, structure = flatten_by(picker, batch)
    fused, beside, places = list[Tensor](), list[Any](), list[int]()
    rules = {name: flags for name, flags in picker.scope.keep.items() if isinstance(name, str)}
    place_of: dict[int, int] = {}
    for leaf, flags in zip(found, picker.flags, strict=True):
        if flags or not _is_small(leaf):
            rules[_beside_key(len(beside))] = flags
            places.append(~len(beside))
            beside.append(leaf)
            continue
        if id(leaf) not in place_of:
            place_of[id(leaf)] = len(fused)
            fused.append(leaf)
        places.append(place_of[id(leaf)])
    buffers, layout = fuse(fused)
    return Packed(buffers, beside, (structure, layout, places, rules))


def _is_small(leaf: Any) -> bool:
    return is_dense(leaf) and not leaf.requires_grad and leaf.nbytes < _LARGE


def _beside_key(index: int) -> str:
    return f"{_BESIDE}{index}"


class _Picker:
    """Takes whatever a transfer could change, and notes the rules that each is under."""

    def __init__(self, scope: Scope, flags: list[int]) -> None:
        self.scope = scope
        self.flags = flags

    def takes(self, obj: Any) -> bool:
        plan = plan_of(type(obj))
        is_taken = plan.is_tensor or plan.moves_itself
        is_taken = is_taken or (may_hide_tensors(obj) if plan.is_leaf else plan.follows_target(obj))
        if is_taken:
            self.flags.append(self.scope.flags & (DEVICE | DTYPE))
        return is_taken

    def below(self, plan: Plan, key: Hashable) -> "_Picker | None":
        scope = self.scope.below(plan, key)
        if scope.flags & AS_IS:
            return None
        return self if scope is self.scope else _Picker(scope, self.flags)


@register_collection(Packed)
class _PackedParts(Anatomy):
    def parts(self, obj: Packed[Any]) -> tuple[Parts, Any]:
        parts = {f"buffer {index}": buffer for index, buffer in enumerate(obj._buffers)}
        parts.update({_beside_key(index): leaf for index, leaf in enumerate(obj._beside)})
        return parts, obj._manifest

    def assemble(self, parts: Parts, frame: _Manifest) -> Any:
        values, count = list(parts.values()), len(frame[1])
        return Packed(values[:count], values[count:], frame)

    def rules_within(self, obj: Packed[Any], keep: Mapping[Any, int]) -> Mapping[Any, int]:
        if any(not str(name).startswith(_BESIDE) for name in keep):
            raise TypeError("a Packed has no fields for keep= to match. Give the rules to pack().")
        return obj._manifest[3]

    def batch_size(self, *_: Any) -> Any:
        raise StructureError("a Packed has no rows. Call .unpack() first.")

    collate = split = concat = batch_size
