"""The rules that a field can have: `Pad`, `Keep` and `Axis`."""

import enum
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Number
from typing import Any, Literal, NamedTuple, TypeAlias

# The default of an argument of Pad, until `__post_init__` has noted that it was left out.
_NOT_GIVEN: Any = None


@dataclass(frozen=True)
class Pad:
    """How to fill out ragged tensors, in ``pad=`` or as ``Annotated[Tensor, Pad(-100)]``.

    Every ragged dimension is filled to the longest. An annotation that gives no side, or no size,
    takes those of a ``pad=`` that is meant for all fields.

    Attributes:
        value: What to fill with. It must fit the result's dtype.
        side: Where the filling goes, ``"right"`` or ``"left"``. By default it goes on the right.
        multiple_of: The size is rounded up to a multiple of this, even where all samples agree.
        length: A fixed size, before any rounding. A longer sample is an error.
        dim: The only dimensions that may be ragged, and those that `multiple_of` and `length`
            size, counted within a sample. By default any may be ragged, and the first is sized.
    """

    value: complex = 0
    _: KW_ONLY
    side: Literal["right", "left"] = _NOT_GIVEN
    multiple_of: int = _NOT_GIVEN
    length: int | None = None
    dim: int | tuple[int, ...] | None = None
    # Makes Pad(-0.0) differ from Pad(0). Else a cache would hand out one for the other.
    _spelling: str = field(default="", init=False, repr=False)
    _has_side: bool = field(default=False, init=False, repr=False)
    _has_size: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        has_multiple = self.multiple_of is not _NOT_GIVEN
        object.__setattr__(self, "_has_side", self.side is not _NOT_GIVEN)
        object.__setattr__(self, "_has_size", has_multiple or self.length is not None)
        object.__setattr__(self, "side", self.side if self._has_side else "right")
        object.__setattr__(self, "multiple_of", self.multiple_of if has_multiple else 1)
        object.__setattr__(self, "_spelling", "-0.0" if str(self.value) == "-0.0" else "")
        if not isinstance(self.value, Number):
            raise TypeError(f"Pad takes a number to fill with, not {self.value!r}.")
        if self.side not in ("right", "left"):
            raise ValueError(f"side must be 'right' or 'left', not {self.side!r}.")
        _check_size("multiple_of", self.multiple_of, least=1)
        if self.length is not None:
            _check_size("length", self.length, least=0)
        dims = self.dim if type(self.dim) is tuple else [0 if self.dim is None else self.dim]
        if not all(type(dim) is int for dim in dims):
            raise TypeError(f"dim must be an int or a tuple of ints, not {self.dim!r}.")


def _check_size(name: str, size: Any, least: int) -> None:
    if not (isinstance(size, Integral) and int(size) >= least):
        raise ValueError(f"{name} must be an int of at least {least}, not {size!r}.")


class PadValue(Pad):
    """A plain number in `pad=`. Over an annotated Pad, it changes only the value to fill with."""


def override_pad(given: Pad, other: Pad | None) -> Pad:
    """The Pad for a field that a key of `pad=` names. A number changes only `other`'s value."""
    if other is None or type(given) is not PadValue:
        return given
    return replace(other, value=given.value, side=_first_side(other))


def with_layout_of(general: Pad, annotated: Pad) -> Pad:
    """`annotated`, with the side and size of `general` where it gives none.

    `general` is a `pad=` for the whole batch. Under `pad=Pad(side="left")`, labels that are
    annotated `Pad(-100)` are filled on the left too, and so stay in line with their tokens.
    """
    side = _first_side(annotated, general)
    sized = general if takes_size_of(general, annotated) else annotated
    return replace(annotated, side=side, multiple_of=sized.multiple_of, length=sized.length)


def has_side(pad: Pad) -> bool:
    """Whether the user gave the side, which is otherwise the right by default."""
    return pad._has_side


def _first_side(*pads: Pad) -> Any:
    return [*[pad.side for pad in pads if pad._has_side], _NOT_GIVEN][0]


def takes_size_of(general: Pad, annotated: Pad) -> bool:
    return not annotated._has_size and annotated.dim == general.dim


class Keep(enum.Flag):
    """A rule for one field and everything beneath it. Combine rules with ``|``.

    Write ``Annotated[Tensor, Keep.DEVICE]`` on a field, or pass ``keep={"name": Keep.DEVICE}``.

    Attributes:
        DEVICE: Stays on its device.
        DTYPE: Is not cast.
        AS_IS: Is never entered or copied, by any function.
        WHOLE: Belongs to the whole batch: not counted, stacked or sliced.
        LIST: Has one item per sample, held as a list and never stacked.
        FIELDS: Each list or tuple of tensors or arrays in it holds fields, and not samples. Of
            ``LIST`` and ``FIELDS``, the rule that is nearer to a list wins.
    """

    DEVICE = 1
    DTYPE = 2
    AS_IS = 4
    WHOLE = 8
    LIST = 16
    FIELDS = 32


@dataclass(frozen=True)
class Axis:
    """A rule for where the samples of a field lie, given in an annotation or in `keep=`.

    It covers everything beneath its field, down to any field that has an `Axis` of its own.

    Attributes:
        dim: The dimension that has the rows.
        counts: For several rows to a sample, the name of a sibling field that has one integer
            for each sample. Sample ``i`` owns the next ``counts[i]`` rows. If the sibling has
            several for each sample, as a grid of patches does, their product is the count.
    """

    dim: int = 0
    _: KW_ONLY
    counts: str | None = None

    def __post_init__(self) -> None:
        if type(self.dim) is not int or not isinstance(self.counts, str | None):
            raise TypeError(
                f"Axis takes a dimension and the name of a field, as in Axis(0, counts='n'), but "
                f"got {self!r}."
            )


Rule: TypeAlias = Keep | Axis | tuple[Keep | Axis, ...]
KeepRules: TypeAlias = Rule | Mapping[Any, Rule]

# Walks carry rules as plain ints, which are faster than enum flags and which compile.
DEVICE, DTYPE, AS_IS, WHOLE, LIST, FIELDS = (rule.value for rule in Keep)
# The flags below are private, and share an int with those of Keep.
# Set with LIST if the rule is the class's own, so that later calls know it without `keep=`.
LIST_BY_CLASS = 4096
# Set with AS_IS if the rule is the class's own. Unlike `keep=` in the call, such a rule does not
# say that a join may drop the values that differ from the first.
AS_IS_BY_CLASS = 8192
# Set on a field that has a Pad of its own, from an annotation or from a key of `pad=`.
PADDED = 128
# Set with PADDED if a key of `pad=` gave the Pad, which then overrides the annotations beneath it.
PAD_IS_GIVEN = 256
# Set where the Pad's `length` or `multiple_of` was given for all fields, and not for this one.
SIZED_FOR_ALL = 16384
# Set if the key `...` of `pad=` gave the Pad, which says that its value may fill any field.
FILLS_ALL = 32768
# All the flags that a walk must carry in order to pad.
PAD_FLAGS = PADDED | PAD_IS_GIVEN | SIZED_FOR_ALL | FILLS_ALL
# The row functions set the next four on attributes that are no ordinary fields.
# An attribute whose name starts with an underscore.
PRIVATE = 64
# A record's public attribute that its constructor does not take.
UNDECLARED = 512
# A public attribute of a mapping or a sequence.
BESIDE_ITEMS = 1024
# An attribute that the class's form names in `row_state`.
ROW_STATE = 2048


class Mark(NamedTuple):
    """All the rules on one field: its Keep and private flags, its Axis and its Pad."""

    flags: int = 0
    axis: Axis | None = None
    pad: Pad | None = None

    def over(self, outer: "Mark") -> "Mark":
        """The flags of both marks, and this mark's Axis and Pad where it has them.

        Where two flags conflict, as LIST and FIELDS do, this mark's wins.
        """
        outranked = LIST | LIST_BY_CLASS if self.flags & FIELDS else 0
        outranked |= FIELDS if self.flags & LIST else 0
        outranked |= AS_IS_BY_CLASS if self.flags & AS_IS else 0
        flags = self.flags | (outer.flags & ~outranked)
        return Mark(flags, self.axis or outer.axis, self.pad or outer.pad)


def check_one_reading(flags: int) -> None:
    if flags & LIST and flags & FIELDS:
        raise ValueError(
            "Keep.LIST says that a list holds samples, and Keep.FIELDS that it holds fields. Give "
            "a field only one of the two."
        )


def mark_of(rule: object) -> Mark | None:
    """The mark for a Keep, an Axis or a tuple of them. None for anything else, or for two axes."""
    flags, axis = 0, None
    for part in rule if isinstance(rule, tuple) else (rule,):
        if isinstance(part, Keep):
            flags |= part.value
        elif isinstance(part, Axis) and axis in (None, part):
            axis = part
        else:
            return None
    check_one_reading(flags)
    return Mark(flags, axis)
