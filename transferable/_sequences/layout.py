"""Where the rows and the columns of a mask lie among the dimensions of a field.

`trim`, `unpad` and `Sequences.pad` all work on `[B, S, ...]` and `[total, ...]`. A `Layout` brings
a field into that order and back, so that position ids of `[3, B, S]` need no code of their own.
"""

from typing import Any, NamedTuple

from transferable._messages.errors import StructureError
from transferable._rows.data import kind_of
from transferable._rules.rules import Rules


class Layout(NamedTuple):
    """The dimensions of a padded field that have its rows and its columns."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        """The dimension that has the tokens once the field is unpadded, and lacks the columns."""
        return self.rows - (self.columns < self.rows)

    def sizes_of(self, field: Any) -> tuple[int, int]:
        """How many rows and columns a padded field has."""
        shape = field.shape
        return shape[self.rows], shape[self.columns]

    def padded_in_front(self, field: Any) -> Any:
        """A view of a padded field as `[B, S, ...]`."""
        return _moved(_moved(field, self.rows, 0), self._columns_after_rows_moved(), 1)

    def padded_in_place(self, grid: Any) -> Any:
        """The reverse of `padded_in_front`. What has to move is made contiguous."""
        field = _moved(_moved(grid, 1, self._columns_after_rows_moved()), 0, self.rows)
        return grid if field is grid else kind_of(field).compact(field)

    def flat_in_front(self, field: Any) -> Any:
        """A view of an unpadded field as `[total, ...]`."""
        return _moved(field, self.tokens, 0)

    def flat_in_place(self, tokens: Any) -> Any:
        """The reverse of `flat_in_front`. What has to move is made contiguous."""
        field = _moved(tokens, 0, self.tokens)
        return tokens if field is tokens else kind_of(field).compact(field)

    def _columns_after_rows_moved(self) -> int:
        return self.columns + (self.columns < self.rows)


def layout_of(rules: Rules, ndim: int) -> Layout | None:
    """The layout of a padded field of `ndim` dimensions, or None if it lacks one of the two.

    The rows lie in the field's `Axis`. The columns lie in its `Pad(dim=)`, which counts within a
    sample. Without that they follow the rows, or are the only other dimension, as in `[S, B]`.
    """
    if ndim < 2 or not -ndim <= rules.dim < ndim:
        return None
    rows, padded = rules.dim % ndim, _padded_dim(rules)
    if padded is None:
        columns = 1 - rows if ndim == 2 else rows + 1
        return Layout(rows, columns) if columns < ndim else None
    sample_dims = [dim for dim in range(ndim) if dim != rows]
    return Layout(rows, sample_dims[padded]) if 1 - ndim <= padded < ndim - 1 else None


def _padded_dim(rules: Rules) -> int | None:
    dim = None if rules.fill is None else rules.fill.dim
    if not isinstance(dim, tuple):
        return dim
    if len(dim) != 1:
        raise StructureError(
            f"this has Pad(dim={dim}), and the columns of a mask stand for one dimension. Give "
            "the Pad that one, or leave the field out and cut it yourself."
        )
    return dim[0]


def _moved(value: Any, source: int, target: int) -> Any:
    """`torch.movedim`, in terms of the one method for it that tensors and arrays share."""
    if source == target:
        return value
    step = 1 if source < target else -1
    for dim in range(source, target, step):
        value = value.swapaxes(dim, dim + step)
    return value
