"""Arrow's arrays, chunked arrays, tables and record batches."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NoReturn

from torch import Tensor

from transferable import Handler, StructureError, register_collection

from .releases import rows_since


@register_collection("pyarrow.Array")
@register_collection("pyarrow.ChunkedArray")
@register_collection("pyarrow.RecordBatch")
@register_collection("pyarrow.Table")
@rows_since("pyarrow", "16.0")
class Columns(Handler[Any]):
    """Row operations by Arrow's own functions. An array's rows are its values."""

    def batch_size(self, obj: Any) -> int:
        return len(obj)

    def take(self, obj: Any, indices: Tensor) -> Any:
        return obj.take(indices.cpu().numpy())

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        """Slice, since the default, a `take` for each part, would join all the chunks each time."""
        return [obj[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]

    def uncollate(self, obj: Any) -> list[Any]:
        names = getattr(obj, "column_names", ())
        if len(set(names)) < len(names):
            raise StructureError("this table's rows make no dicts. Give it distinct columns.")
        return list(obj.to_pylist())

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        import pyarrow as pa

        parts = [obj, *others]
        if any(
            type(each) is not type(obj) or _schema_or_type(each) != _schema_or_type(obj)
            for each in others
        ):
            raise StructureError("the parts differ in their class, type or schema. Cast them.")
        if isinstance(obj, pa.RecordBatch):
            rows = pa.concat_arrays([each.to_struct_array() for each in parts])
            return pa.RecordBatch.from_arrays(rows.flatten(), schema=obj.schema)
        if isinstance(obj, pa.ChunkedArray):
            return pa.chunked_array([chunk for each in parts for chunk in each.chunks], obj.type)
        return pa.concat_tables(parts) if isinstance(obj, pa.Table) else pa.concat_arrays(parts)

    def put(self, obj: Any, indices: Tensor, other: Any) -> NoReturn:
        raise StructureError("Arrow's data cannot be changed. Give the buffer arrays or lists.")


def _schema_or_type(obj: Any) -> object:
    return obj.schema if hasattr(obj, "schema") else obj.type
