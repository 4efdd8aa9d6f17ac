"""The weight of a batch in the mean that Lightning logs for an epoch."""

from transferable._dispatch.search import search
from transferable._messages.errors import DepthError, StructureError
from transferable._rows.operations import size_without_offers


def weight_of(batch: object) -> int:
    """The number of samples in `batch`.

    If `batch_size` refuses the batch, its tensors' first dimension is used, if they agree on it.
    """
    try:
        return size_without_offers(batch)
    except (StructureError, DepthError) as error:
        sizes = _first_dimensions(batch)
        if len(sizes) == 1:
            return sizes.pop()
        raise StructureError(
            f"self.log needs batch_size= to weight this batch in the epoch's mean. {error}"
        ) from None


def _first_dimensions(batch: object) -> set[int]:
    """The sizes of the first dimensions of the tensors in `batch`.

    The set is empty if a 3-D tensor lies in a sequence: it may be one image, with channels first.
    """
    found = search({"batch": batch}).tensors  # The batch itself may be a tensor.
    is_image = (x.ndim == 3 and any(type(key) is int for key, _ in steps) for steps, x in found)
    if not found or any(is_image):
        return set()
    return {x.size(0) for _, x in found if x.ndim} or {1}  # Scalars alone are one sample.
