"""SciPy's DOK matrices are dicts. As leaves, they are refused beside rows as its others are."""

from typing import Any

from transferable import Handler, forms, register_collection


@register_collection("scipy.sparse.dok_array")
@register_collection("scipy.sparse.dok_matrix")
class Matrices(Handler[Any]):
    def form(self, cls: type) -> forms.Form:
        return forms.LEAF
