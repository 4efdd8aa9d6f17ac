"""The rules that a field can have: `Pad`, `Keep` and `Axis`."""

import enum
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Number
from typing import Any, Literal, NamedTuple, TypeAlias


@dataclass(frozen=True)
class Pad:
    """How to fill out ragged tensors, in ``pad=`` or as ``Annotated[Tensor, Pad(-100)]``.

    Every ragged dimension is filled to the longest.

    Attributes:
        value: What to fill with. It must fit the result's dtype.
        side: Where the filling goes, ``"right"`` or ``"left"``.
        multiple_of: The size is rounded up to a multiple of this, even where all samples agree.
        length: A fixed size, before any rounding. A longer sample is an error.
        dim: The only dimensions that may be ragged, and those that `multiple_of` and `length`
            size, counted within a sample. By default any may be ragged, and the first is sized.
    """

    value: complex = 0
    _: KW_ONLY
    side: Literal["right", "left"] = "right"
    multiple_of: int = 1
    length: int | None = None
    dim: int | tuple[int, ...] | None = None
    # Makes Pad(-0.0) differ from Pad(0). Else a cache would hand out one for the other.
    _spelling: str = field(default="", init=False, repr=False)

    def __post_init__(self) -> None:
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


def override_pad(given: Pad, annotated: Pad | None) -> Pad:
    """The Pad for a field that a key of `pad=` names: `given`, or only its value if a number."""
    return replace(annotated, value=given.value) if annotated and type(given) is PadValue else given


def with_layout_of(general: Pad, annotated: Pad) -> Pad:
    """`annotated`, with the side and size of `general` where it has only the defaults.

    `general` is a `pad=` for the whole batch. Under `pad=Pad(side="left")`, labels that are
    annotated `Pad(-100)` are filled on the left too, and so stay in line with their tokens.
    """
    side = general.side if annotated.side == "right" else annotated.side
    is_unsized = annotated.multiple_of == 1 and annotated.length is None
    sized = general if is_unsized and annotated.dim == general.dim else annotated
    return replace(annotated, side=side, multiple_of=sized.multiple_of, length=sized.length)


class Keep(enum.Flag):
    """A rule for one field and everything beneath it. Combine rules with ``|``.

    Write ``Annotated[Tensor, Keep.DEVICE]`` on a field, or pass ``keep={"name": Keep.DEVICE}``.

    Attributes:
        DEVICE: Stays on its device.
        DTYPE: Is not cast.
        AS_IS: Is never entered or copied, by any function.
        WHOLE: Belongs to the whole batch: not counted, stacked or sliced.
        LIST: Has one item per sample, held as a list and never stacked.
    """

    DEVICE = 1
    DTYPE = 2
    AS_IS = 4
    WHOLE = 8
    LIST = 16


@dataclass(frozen=True)
class Axis:
    """A rule for where the samples of a field lie. It is written like a :class:`Keep`.

    It covers everything beneath its field, and the nearest one wins.

    Attributes:
        dim: The dimension that has the rows.
        counts: For several rows to a sample, the name of a sibling field that has one integer
            for each sample. Sample ``i`` owns the next ``counts[i]`` rows.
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
DEVICE, DTYPE, AS_IS, WHOLE, LIST = (rule.value for rule in Keep)
# The flags below are private, and share an int with those of Keep.
# Set with LIST if the rule is the class's own, so that later calls know it without `keep=`.
DECLARED = 32
# Set on a field that has a Pad of its own, from an annotation or from a key of `pad=`.
PADDED = 128
# Set with PADDED if a key of `pad=` gave the Pad, which then overrides the annotations beneath it.
PAD_IS_GIVEN = 256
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
        """The flags of both marks, and this mark's Axis and Pad where it has them."""
        return Mark(self.flags | outer.flags, self.axis or outer.axis, self.pad or outer.pad)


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
    return Mark(flags, axis)
