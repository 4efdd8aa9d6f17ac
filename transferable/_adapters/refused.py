"""Types whose insides look like rows and are not, so that the row functions refuse them."""

from typing import Any, NoReturn

from transferable import Handler, StructureError, forms, register_collection


@register_collection("torchrec.sparse.jagged_tensor.JaggedTensor")
@register_collection("torchrec.sparse.jagged_tensor.KeyedJaggedTensor")
class Jagged(Handler[Any]):
    """torchrec's jagged tensors, whose children hold the values of all rows end to end."""

    def batch_size(self, obj: object, _: object = None, /) -> NoReturn:
        raise StructureError(
            f"the rows of a {type(obj).__qualname__} are not those of its tensors. Cut or join it "
            "with torchrec, apart from the batch, or hold one for each sample in a Keep.LIST field."
        )

    collate = batch_size


@register_collection("scipy.sparse.dok_array")
@register_collection("scipy.sparse.dok_matrix")
class Matrices(Handler[Any]):
    """SciPy's DOK matrices subclass dict. As leaves, they are refused like its other matrices."""

    def form(self, cls: type) -> forms.Form:
        return forms.LEAF
