"""The kinds of leaf that carry a batch's data: tensors, arrays and numbers.

A container has a form, which says how it comes apart. A leaf has a kind, which says how it is cut,
joined and copied. The plan of a class names its kind, so no operation tests for a library's types.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from transferable._dispatch import registry


class LeafKind:
    """What the operations need to know of one class of leaves.

    The defaults suit an array that has `shape`, `ndim`, `dtype`, `reshape`, `swapaxes` and NumPy's
    indexing. A kind for one implements `as_tensor` and `from_tensor`, and torch does the rest.
    """

    # False for a number, which has no rows until it is collated.
    has_shape = True

    def as_tensor(self, value: Any) -> Tensor:
        """A numeric value as a tensor, which may share its memory."""
        raise NotImplementedError

    def from_tensor(self, tensor: Tensor) -> Any:
        """The reverse of `as_tensor`."""
        raise NotImplementedError

    def is_dense(self, value: Any) -> bool:
        """Whether the value stores all its elements, unlike a sparse or a nested tensor."""
        return True

    def is_numeric(self, value: Any) -> bool:
        """Whether a tensor can hold the value's elements. One cannot hold text, for example."""
        return True

    def holds_objects(self, value: Any) -> bool:
        """Whether the value's elements are Python objects, which could be tensors."""
        return False

    def copy(self, value: Any) -> Any:
        """The value, with memory of its own."""
        return self.from_tensor(self.as_tensor(value).clone())

    def compact(self, view: Any) -> Any:
        """A slice of a value, with no gaps between its elements."""
        return self.copy(view)

    def spread(self, value: Any, places: Tensor, rows: int, fill: complex) -> Any:
        """A new value of `rows` rows, with those of `value` at `places` and `fill` in the rest."""
        tensor = self.as_tensor(value)
        canvas = tensor.new_full((rows, *tensor.shape[1:]), fill)
        canvas[places] = tensor
        return self.from_tensor(canvas)

    def is_writable(self, value: Any) -> bool:
        """Whether `value[index] = new` works. A kind that says so implements `fitted` too."""
        return False

    def fitted(self, source: Any, target: Any) -> Any:
        """A copy of `source`, in the kind and dtype of `target`. Only floats may round."""
        raise NotImplementedError

    def stack_at_once(self, values: Sequence[Any]) -> Tensor | None:
        """A shortcut for `collate`: the values as one tensor, or None to convert each in turn."""
        return None

    def element_type(self, value: Any) -> Hashable:
        """What must be equal in two values for the rule for rows to find them alike."""
        dtype: Hashable = value.dtype
        return dtype

    def element_count(self, value: Any) -> int:
        return torch.Size(value.shape).numel()

    def column_class(self, value: Any) -> Any:
        """The subclass of `Column` that cuts and joins the value, or None for the general one."""
        return None


def register_kind(subject: type | str, kind: LeafKind | None) -> None:
    """Give a kind to a class and its subclasses. None takes an inherited kind away."""
    operations = {registry.LEAF_KIND: kind}
    registry.add(subject, operations, owner=__name__, shipped=True, single=registry.LEAF_KIND)
