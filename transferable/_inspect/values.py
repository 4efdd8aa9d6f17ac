"""What `describe(values=True)` says of each tensor, array and number."""

import re
from collections.abc import Iterable, Sequence
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transferable._arrays import components, has_own_kernels
from transferable._inspect.statistics import Fault, Statistics, statistics_of
from transferable._inspect.survey import Spot
from transferable._messages.errors import StructureError

# Other dtypes, such as float4 and bits8, are only storage: torch cannot convert them.
_READABLE_DTYPE = re.compile(r"torch\.(bool|(u?int|b?float|complex)(8|16|32|64|128)(_\w+)?)")


class Values(NamedTuple):
    """What is said of the numbers in one value."""

    # Such as "0 to 1, mean 0.5".
    text: str = ""
    # The least and the greatest finite element.
    span: tuple[float, ...] = ()
    # Which of "NaN", "inf" and "-inf" occur.
    faults: tuple[str, ...] = ()
    # Such as "2 NaN at [0,1], [4,0]".
    fault_text: str = ""


NO_VALUES = Values()
_UNREAD = Values("not read")


def values_of(spots: Iterable[Spot]) -> dict[int, Values]:
    """The `Values` of each tensor, array and number among `spots`, by the id of that value."""
    found, readable = dict[int, Values](), dict[int, tuple[str, Tensor]]()
    for key, spot in {id(spot.value): spot for spot in spots}.items():
        if not (spot.is_tensor or spot.plan.is_array):
            kind = spot.plan.leaf_kind
            if kind is not None and kind.is_numeric(spot.value):
                found[key] = _of_number(spot.value)
        elif (elements := _elements(spot)) is None:
            found[key] = _UNREAD
        elif elements[1].numel():
            readable[key] = elements
    measured = statistics_of([tensor for _, tensor in readable.values()])
    for (key, (label, tensor)), statistics in zip(readable.items(), measured, strict=True):
        found[key] = _of_tensor(label, tensor, statistics)
    return found


def span_text(span: Sequence[float]) -> str:
    """The range of some numbers, such as "0 to 1.5", or "" if there are none."""
    return f"{_number_text(min(span))} to {_number_text(max(span))}" if span else ""


def _elements(spot: Spot) -> tuple[str, Tensor] | None:
    """A label and a dense tensor for a tensor or an array, or None if it cannot be read."""
    if spot.is_tensor:
        return _elements_of_tensor(spot.value)
    assert spot.plan.leaf_kind is not None
    try:
        return "", spot.plan.leaf_kind.as_tensor(spot.value)
    except (StructureError, TypeError):  # The array has a mask, or a dtype that torch lacks.
        return None


def _elements_of_tensor(tensor: Tensor) -> tuple[str, Tensor] | None:
    """As `_elements`. The label says which part of the tensor is read, if not all."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    label, tensor = "", tensor.detach()
    if hasattr(tensor, "to_local"):  # Reducing a DTensor would wait for the other ranks.
        label, tensor = "local: ", tensor.to_local()
    if tensor.is_quantized or tensor.is_mkldnn:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_nested or tensor.layout is not torch.strided:
        label, tensor = "stored: ", tensor.values() if tensor.is_nested else components(tensor)[-1]
    if has_own_kernels(type(tensor)) or not _READABLE_DTYPE.fullmatch(str(tensor.dtype)):
        return None
    return label, tensor.as_subclass(Tensor)


def _of_tensor(label: str, tensor: Tensor, statistics: Statistics) -> Values:
    finite, faults, single = statistics
    if single is not None:
        text = _number_text(bool(single) if tensor.dtype is torch.bool else single)
    elif finite is None:
        text = "none finite"
    else:
        text = "abs " if tensor.is_complex() else ""
        text += f"{span_text(finite[:2])}, mean {_number_text(finite[2])}"
    fault_text = "; ".join(_fault_text(fault, tensor.shape) for fault in faults)
    names = tuple(fault.name for fault in faults)
    return Values(label + text, finite[:2] if finite else (), names, fault_text)


def _of_number(number: Any) -> Values:
    """The `Values` of Python's or NumPy's number. The table shows Python's real ones already."""
    text = "" if type(number) in (int, float, bool) else str(number)
    if not isinstance(number, Real):
        return Values(text)
    value: Any = number
    if -inf < value < inf:
        return Values(text, (value,))
    name = str(float(value)).replace("nan", "NaN")
    return Values(text, (), (name,), name)


def _fault_text(fault: Fault, shape: Sequence[int]) -> str:
    """Such as "5 NaN at [0,1], [0,2], [4,0], ...", or only "NaN" for a 0-dim tensor."""
    if not shape:
        return fault.name
    places = [_index_text(position, shape) for position in fault.first]
    more = ", ..." if fault.total > len(places) else ""
    return f"{fault.total} {fault.name} at {', '.join(places)}{more}"


def _index_text(position: int, shape: Sequence[int]) -> str:
    """The index, such as "[4,0]", of a position in the flattened tensor."""
    index = []
    for size in reversed(shape):
        position, each = divmod(position, size)
        index.append(str(each))
    return f"[{','.join(reversed(index))}]"


def _number_text(number: complex) -> str:
    """An integer in full, and any other number to four digits."""
    return str(number) if isinstance(number, Integral) else f"{number:.4g}"
