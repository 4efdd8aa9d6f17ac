"""`Pad`."""

from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Number
from typing import Literal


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
    # Python finds -0.0 equal to 0, and a cache would hand out one for the other.
    _spelling: str = field(default="", init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelling", "-0.0" if str(self.value) == "-0.0" else "")
        if not isinstance(self.value, Number):
            raise TypeError(f"Pad takes a number to fill with, not {self.value!r}.")
        if self.side not in ("right", "left"):
            raise ValueError(f"side must be 'right' or 'left', not {self.side!r}.")
        for name, size, least in (("multiple_of", self.multiple_of, 1), ("length", self.length, 0)):
            if not (isinstance(size, Integral) and size >= least) and (least or size is not None):
                raise ValueError(f"{name} must be an int of at least {least}, not {size!r}.")
        dims = self.dim if type(self.dim) is tuple else [0 if self.dim is None else self.dim]
        if not all(type(dim) is int for dim in dims):
            raise TypeError(f"dim must be an int or a tuple of ints, not {self.dim!r}.")


def in_line_with(bare: Pad, annotated: Pad) -> Pad:
    """An annotation keeps its value. Where it is silent, its field lines up with the others."""
    side = bare.side if annotated.side == "right" else annotated.side
    is_unsized = annotated.multiple_of == 1 and annotated.length is None
    sized = bare if is_unsized and annotated.dim == bare.dim else annotated
    return replace(annotated, side=side, multiple_of=sized.multiple_of, length=sized.length)
