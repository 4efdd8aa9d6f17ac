"""torchrec's jagged tensors. Their pytree nodes show flat values, which are not their rows."""

from typing import Any, NoReturn

from transferable import Handler, StructureError, register_collection


@register_collection("torchrec.sparse.jagged_tensor.JaggedTensor")
@register_collection("torchrec.sparse.jagged_tensor.KeyedJaggedTensor")
class Jagged(Handler[Any]):
    def batch_size(self, obj: object, _: object = None, /) -> NoReturn:
        raise StructureError(
            f"the rows of a {type(obj).__qualname__} are not those of its tensors. Cut or join it "
            "with torchrec, apart from the batch, or mark its field Keep.WHOLE or Keep.LIST."
        )

    collate = batch_size
