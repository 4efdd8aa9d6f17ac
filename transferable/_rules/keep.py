"""The rules that a field can have: `Pad`, `Keep` and `Axis`."""

import enum
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Number
from typing import Any, Literal, NamedTuple, TypeAlias


class _Default(enum.Enum):
    """Stands for an argument of `Pad` that was left out. `help` shows it as its value.

    torch.compile accepts an enum's member as a default, and no plain object.
    """

    SIDE = "right"
    MULTIPLE = 1

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Pad:
    """How to fill tensors of unequal sizes, so that they can be joined into one.

    Each *ragged* dimension, in which the sizes differ, is filled to the longest. Give a `Pad` for
    one call in the argument ``pad=``, or for every call in the annotation of a field, as in
    ``labels: Annotated[Tensor, Pad(-100)]``.

    ``pad=`` is one `Pad` for all fields, or a dict of them by key. A number stands for a `Pad` of
    that value, and the keys are those of ``keep=``, which :class:`transferable.Keep` explains::

        pad=0                            every ragged field
        pad=Pad(0, side="left")          the same, on the left
        pad={"labels": -100}             that field alone
        pad={"labels": -100, ...: 0}     that field, and 0 for all the others
        pad={"score?": -1}               a field that some samples lack, or have as None

    So that no mask is filled with a token's id, a value other than 0 needs a dict if several fields
    have a dimension, and fills an ``attention_mask`` only by that field's own key.

    A field's key wins over its annotation, which wins over the `Pad` for all fields.
    The side and the size come from the first of those three that gives them.

    Attributes:
        value: What to fill with. It must fit the result's dtype.
        side: Where the filling goes, ``"right"`` or ``"left"``. By default it goes on the right.
        multiple_of: The size is rounded up to a multiple of this, even where all samples agree.
        length: A fixed size, before any rounding. A longer sample is an error.
        dim: The only dimensions that may be ragged, and those that `multiple_of` and `length`
            size, counted within a sample. By default any may be ragged, and the first is sized.

    Example:
        >>> import torch, transferable as tr
        >>> samples = [{"ids": [5, 6], "labels": [6, 2]}, {"ids": [7], "labels": [2]}]
        >>> batch = tr.collate(samples, pad={"ids": 0, "labels": -100})
        >>> batch["ids"].tolist(), batch["labels"].tolist()
        ([[5, 6], [7, 0]], [[6, 2], [2, -100]])
        >>> tr.collate(samples, pad=tr.Pad(0, side="left", multiple_of=4))["ids"].tolist()
        [[0, 0, 5, 6], [0, 0, 0, 7]]
    """

    value: complex = 0
    _: KW_ONLY
    side: Literal["right", "left"] = _Default.SIDE  # type: ignore[assignment]
    multiple_of: int = _Default.MULTIPLE  # type: ignore[assignment]
    length: int | None = None
    dim: int | tuple[int, ...] | None = None
    # Makes Pad(-0.0) differ from Pad(0). Else a cache would hand out one for the other.
    _spelling: str = field(default="", init=False, repr=False)
    # Whether the user gave these, even as the defaults. Stored pickles hold both names.
    _has_side: bool = field(default=False, init=False, repr=False)
    _has_size: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        has_multiple = not isinstance(self.multiple_of, _Default)
        object.__setattr__(self, "_has_side", not isinstance(self.side, _Default))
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
    return pad._has_side or pad.side == "left"  # A Pad that 0.3 stored lacks `_has_side`.


def _first_side(*pads: Pad) -> Any:
    """The `side=` for a Pad that follows the first of `pads` that has a side."""
    return [*[pad.side for pad in pads if has_side(pad)], _Default.SIDE][0]


def takes_size_of(general: Pad, annotated: Pad) -> bool:
    """Whether `annotated` leaves its size open, and sizes the same dimensions as `general`."""
    return not annotated._has_size and annotated.dim == general.dim


class Keep(enum.Flag):
    """A rule that says how to treat one field of a batch, and everything beneath that field.

    Give a rule for one call in the argument ``keep=``, or for every call in the annotation of a
    field, as in ``lengths: Annotated[Tensor, Keep.DEVICE]``. Combine rules with ``|``. An
    :class:`Axis` is a rule too, and a tuple such as ``(Keep.DTYPE, Axis(1))`` gives a field both.

    ``keep=`` is one rule for the whole batch, or a dict of rules by key::

        keep=Keep.DTYPE                the whole batch
        keep={"boxes": rule}           each field or mapping key "boxes", at any depth
        keep={"target.boxes": rule}    "boxes" inside "target", with any lists between them
        keep={1: rule}                 that position in the outermost list or tuple
        keep={"labels?": rule}         a field that a batch may lack

    A key that names no field raises :class:`StructureError`, unless the key ends in ``?``.

    Attributes:
        DEVICE: The field stays on its device.
        DTYPE: The field is not cast.
        AS_IS: No function enters or copies the field.
        WHOLE: The field belongs to the whole batch, and is not counted, stacked or sliced.
        LIST: The field is a list with one item for each sample, and is never stacked.
        FIELDS: Each list or tuple of tensors or arrays in the field holds fields, and not
            samples. Of ``LIST`` and ``FIELDS``, the rule that is nearer to a list wins.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"x": torch.rand(2), "time": torch.tensor([1001.0, 1002.0])}
        >>> cast = tr.transfer(batch, torch.bfloat16, keep={"time": tr.Keep.DTYPE})
        >>> cast["x"].dtype, cast["time"].dtype
        (torch.bfloat16, torch.float32)

        A field's annotation needs no ``keep=``. Here, each image has its own number of boxes.

        >>> from dataclasses import dataclass
        >>> from typing import Annotated
        >>> @dataclass
        ... class Sample:
        ...     image: torch.Tensor
        ...     boxes: Annotated[torch.Tensor, tr.Keep.LIST]
        >>> batch = tr.collate([Sample(torch.rand(3, 8, 8), torch.rand(n, 4)) for n in (5, 1)])
        >>> batch.image.shape, [len(boxes) for boxes in batch.boxes]
        (torch.Size([2, 3, 8, 8]), [5, 1])
    """

    DEVICE = 1
    DTYPE = 2
    AS_IS = 4
    WHOLE = 8
    LIST = 16
    FIELDS = 32


@dataclass(frozen=True)
class Axis:
    """A rule for a field whose samples do not lie one to a row along its first dimension.

    The rule covers everything beneath its field, down to any field that has an `Axis` of its own.
    :class:`transferable.Keep` explains both ways to give it.

    Attributes:
        dim: The dimension that has the rows.
        counts: For several rows to a sample, the name of a sibling field that has one integer
            for each sample. Sample ``i`` owns the next ``counts[i]`` rows. If the sibling has
            several for each sample, as a grid of patches does, their product is the count.

    Example:
        >>> import torch, transferable as tr
        >>> batch = {"obs": torch.rand(4, 8), "hidden": torch.rand(2, 4, 16)}  # [layers, rows, 16]
        >>> tr.take(batch, [0, 1, 3], keep={"hidden": tr.Axis(1)})["hidden"].shape
        torch.Size([2, 3, 16])

        With `counts`, the first sample here has two points, and the second has one.

        >>> batch = {"n": torch.tensor([2, 1]), "points": torch.tensor([10, 11, 20])}
        >>> tr.take(batch, [1, 0], keep={"points": tr.Axis(counts="n")})
        {'n': tensor([1, 2]), 'points': tensor([20, 10, 11])}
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
# mypy takes the values of a dict that mixes a Keep and an Axis for objects, so any value passes.
KeepRules: TypeAlias = Rule | Mapping[Any, Any]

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
# Set on an attention mask that a value other than 0 reaches from above, as one for the ids may.
FILLS_A_MASK = 65536
# All the flags that a walk must carry in order to pad.
PAD_FLAGS = PADDED | PAD_IS_GIVEN | SIZED_FOR_ALL | FILLS_ALL | FILLS_A_MASK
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
