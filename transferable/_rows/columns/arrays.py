"""The kinds of NumPy's arrays and numbers, and the column for its arrays.

NumPy is optional, and never imported here: a value of its kinds shows that it is loaded already.
"""

import sys
from collections.abc import Collection, Hashable, Sequence
from copy import deepcopy
from operator import attrgetter, countOf
from typing import Any

import torch
from torch import Tensor

from transferable._devices.accelerator import HOST
from transferable._dispatch.leaf_kind import LeafKind, register_kind
from transferable._messages.errors import StructureError
from transferable._rows.columns.dense import Dense
from transferable._rows.columns.items import copy_like, flat_items
from transferable._rows.indexing.grid import Choice
from transferable._rows.indexing.index import Picks
from transferable._rows.joining.dtypes import checked_cast, does_not_fit, mixed_dtypes
from transferable._rows.joining.numbers import NumberKind

_dtype_of = attrgetter("dtype")
# NumPy's codes for the kinds of dtype: bool, signed, unsigned, float and complex; strings.
_NUMBERS, _TEXTS = "biufc", "SUT"
# Its codes for the long doubles, which torch lacks.
_TOO_WIDE = "gG"


def _numpy() -> Any:
    return sys.modules["numpy"]


class Array(Dense):
    """NumPy joins and chooses by itself, since its arrays may hold text, objects or a mask."""

    __slots__ = ()

    @classmethod
    def joined(cls, values: Sequence[Any], dim: int) -> Any:
        return _module_for(values).concatenate(_promoted(values), dim)

    def new_rows(self, picks: Picks, source: Any) -> Any:
        target = self.value
        if target.dtype.kind != "O":
            needs_no_cast = type(source) is type(target) and source.dtype == target.dtype
            return source.copy() if needs_no_cast else super().new_rows(picks, source)
        if target.ndim > picks.ndim:
            return ARRAYS.fitted(source, target)
        # Each row is one object, which NumPy would take apart if it were a list or an array.
        old = target.flat[list(picks.positions())]
        items = list(map(copy_like, flat_items(source, picks.shape, like=target), old))
        return _numpy().fromiter(items, object, len(items)).reshape(picks.shape)

    def choose(self, choice: Choice, other: Any) -> Any:
        both = _promoted([self.value, other])
        mask = choice.mask_for(HOST, self.value.ndim - self.dim).numpy()
        return _module_for(both).where(mask, *both)

    def fill(self, choice: Choice, number: complex) -> Any:
        return self.choose(choice.opposite(), ARRAYS.fitted(number, self.value))


class ArrayKind(LeafKind):
    def as_tensor(self, value: Any) -> Tensor:
        if _is_masked(value):
            raise StructureError(
                "a tensor cannot hold this array's mask. Call .filled(), and keep the mask in a "
                "field of its own, or mark the field Keep.LIST in collate or allocate."
            )
        if value.flags.writeable:
            try:
                return torch.from_numpy(value)
            except ValueError:  # torch has no such strides or byte order.
                pass
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))

    def from_tensor(self, tensor: Tensor) -> Any:
        return tensor.numpy()

    def is_numeric(self, value: Any) -> bool:
        return value.dtype.kind in _NUMBERS

    def holds_objects(self, value: Any) -> bool:
        return bool(value.dtype.hasobject)

    def copy(self, value: Any) -> Any:
        # An array of objects is how NumPy holds ragged arrays, which its `copy` would share.
        return deepcopy(value)

    def compact(self, view: Any) -> Any:
        return view.copy()

    def spread(self, value: Any, places: Tensor, rows: int, fill: complex) -> Any:
        canvas = _numpy().zeros((rows, *value.shape[1:]), value.dtype)
        if fill:
            canvas[...] = fill
        canvas[places.numpy()] = value
        return canvas

    def is_writable(self, value: Any) -> bool:
        return bool(value.flags.writeable)

    def fitted(self, source: Any, target: Any) -> Any:
        if _is_masked(source) and not _is_masked(target) and _numpy().any(source.mask):
            raise StructureError("this has a mask, and the buffer's array has none to keep it in.")
        if isinstance(source, Tensor):
            source = (source.float() if source.dtype is torch.bfloat16 else source).numpy(
                force=True
            )
        try:
            given = _numpy().asanyarray(source, object if target.dtype.kind == "O" else None)
            new = given.copy() if given.dtype == target.dtype else _cast(given, target.dtype)
        except (TypeError, ValueError, OverflowError):
            new = None
        if new is None:
            raise does_not_fit(target.dtype)
        return new

    def stack_at_once(self, values: Sequence[Any]) -> Tensor | None:
        numpy, dtype, count = _numpy(), values[0].dtype, len(values)
        if countOf(map(type, values), numpy.ndarray) < count:
            return None
        if countOf(map(_dtype_of, values), dtype) < count or not dtype.isnative:
            return None
        try:
            return torch.from_numpy(numpy.array(values))
        except ValueError:  # The shapes differ.
            return None

    def element_type(self, value: Any) -> Hashable:
        """The dtype of an array of strings has the length of the longest, which does not count."""
        return str if value.dtype.kind in _TEXTS else super().element_type(value)

    def element_count(self, value: Any) -> int:
        return int(value.size)

    def column_class(self, value: Any) -> type[Array]:
        return Array


class _NumpyNumberKind(NumberKind):
    def tensor_of(self, values: Any, classes: Collection[type]) -> Tensor:
        return ARRAYS.as_tensor(_numpy().array(values))


ARRAYS = ArrayKind()
register_kind("numpy.ndarray", ARRAYS)
register_kind("numpy.number", _NumpyNumberKind())
register_kind("numpy.bool_", _NumpyNumberKind())
register_kind("numpy.timedelta64", None)  # NumPy counts it among the integers.


def _is_masked(value: object) -> bool:
    return hasattr(value, "mask") and isinstance(value, _numpy().ndarray)


def _module_for(arrays: Sequence[Any]) -> Any:
    """NumPy's plain functions would drop a mask."""
    return _numpy().ma if any(map(_is_masked, arrays)) else _numpy()


def _promoted(arrays: Sequence[Any]) -> Sequence[Any]:
    """The arrays in one dtype, as NumPy would promote them, if that changes no value."""
    dtypes = set(map(_dtype_of, arrays))
    if len(dtypes) < 2 or any(dtype.kind == "O" for dtype in dtypes):
        return arrays
    if len(set(map(_family, dtypes))) > 1:
        raise mixed_dtypes(arrays)
    if _family(arrays[0].dtype) != _NUMBERS:
        return arrays
    dtype = _numpy().result_type(*dtypes)
    cast = [each if each.dtype == dtype else _cast(each, dtype) for each in arrays]
    if any(each is None for each in cast):
        raise mixed_dtypes(arrays)
    return cast


def _family(dtype: Any) -> str:
    """NumPy would turn a number into a string, or a date into a number, to join the two."""
    return _NUMBERS if dtype.kind in _NUMBERS else "text" if dtype.kind in "UT" else dtype.kind


def _cast(array: Any, dtype: Any) -> Any:
    """A copy of `array` in another dtype, or None where the rule in `dtypes.py` refuses that."""
    if not array.size and dtype.kind != "V":
        return _numpy().empty_like(array, dtype)
    if array.dtype.kind == "O" and dtype.kind == "U" and {*map(type, array.flat)} == {str}:
        array = array.astype(str)  # pandas gives its strings as objects.
    # For a structured dtype, NumPy would pair the fields by their position.
    if _family(array.dtype) != _family(dtype) or dtype.kind == "V":
        return None
    if array.dtype.kind == dtype.kind == "f":
        return _rounded(array, dtype)
    if dtype.kind in _NUMBERS and not {array.dtype.char, dtype.char} & {*_TOO_WIDE}:
        numbers = array.filled(0) if _is_masked(array) else array
        torchs = ARRAYS.as_tensor(_numpy().empty(0, dtype)).dtype
        is_safe = checked_cast(ARRAYS.as_tensor(numbers), torchs) is not None
        return array.astype(dtype) if is_safe else None
    new = array.astype(dtype)
    return new if _numpy().array_equal(new, array, equal_nan=dtype.kind in "fcMm") else None


def _rounded(floats: Any, dtype: Any) -> Any:
    try:
        with _numpy().errstate(all="ignore", over="raise"):
            return floats.astype(dtype)
    except FloatingPointError:
        return None
