"""The number of rows in a tensor or an array, and why some shapes cannot be joined."""

from collections.abc import Iterable, Sequence
from typing import Any

from transferable._messages.errors import StructureError
from transferable._messages.formatting import brief
from transferable._rules.rules import Rules

DROP_THE_ONE = (
    "If a sample's first dimension, of size 1, comes from a tokenizer or a processor, drop it in "
    "the dataset with take(output, 0)."
)


def are_batches_of_one(shapes: Iterable[Sequence[int]]) -> bool:
    """Whether samples of these shapes may each be a batch already, as `[1, tokens]` is."""
    return all(len(shape) > 1 and shape[0] == 1 for shape in shapes)


def row_count(data: Any, dim: int) -> int:
    """The size of a tensor or an array in `dim`, which its `Axis` names."""
    is_nested = getattr(data, "is_nested", False)
    if is_nested and dim:
        raise StructureError(
            "the rows of a nested tensor are its first dimension. Give it Axis(0)."
        )
    if not -data.ndim <= dim < data.ndim:
        raise StructureError(
            f"Axis({dim}) covers this {brief(data)}, which has no such dimension. Give its field "
            "an Axis of its own, or mark it Keep.WHOLE."
        )
    count: int = data.size(0) if is_nested else data.shape[dim]
    return count


def check_shapes(values: Sequence[Any], rows_dim: int | None, rules: Rules) -> None:
    """Say why some tensors or arrays cannot be joined, if their shapes are the reason.

    `rows_dim` is the dimension in which batches may differ. It is None for samples.
    """
    if rules.fill is not None:  # An empty sample can be padded to fit any other.
        values = [each for each in values if 0 not in each.shape] or values
    first = values[0]
    for other in values:
        if other.ndim != first.ndim:
            raise StructureError(
                f"{brief(first)} and {brief(other)} differ in their number of dimensions. "
                f"Reshape them, pass pad= if one is empty, or {_as_a_list(rows_dim)}."
            ) from None
    if rules.fill is None and not getattr(first, "is_nested", False):
        _refuse_ragged(values, rows_dim, rules)


def _as_a_list(rows_dim: int | None) -> str:
    return "mark the field Keep.LIST" if rows_dim is None else "make the field Rows"


def _refuse_ragged(values: Sequence[Any], rows_dim: int | None, rules: Rules) -> None:
    first = values[0]
    for other in values:
        if _sample_shape(other, rows_dim) != _sample_shape(first, rows_dim):
            add = "Add this field to pad=" if rules.pad else "Pass pad= for this field"
            lists = _as_a_list(rows_dim)
            is_batched = rows_dim is None and are_batches_of_one(x.shape for x in values)
            hint = f" {DROP_THE_ONE}" if is_batched else ""
            raise StructureError(
                f"the samples are ragged: {brief(first)} against {brief(other)}. {add}, or "
                f"{lists} to hold them in a list.{hint}"
            ) from None


def _sample_shape(data: Any, rows_dim: int | None) -> list[int]:
    shape = list(data.shape)
    if rows_dim is not None and shape:
        row_count(data, rows_dim)  # For its error, if the data lacks that dimension.
        del shape[rows_dim]
    return shape
