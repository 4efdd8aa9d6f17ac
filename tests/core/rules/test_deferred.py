"""Rules in annotations whose names are imported only under `TYPE_CHECKING`."""

import sys
from types import ModuleType

import pytest
import torch

from tests.support import t
from transferable import RegistrationError, transfer

IMPORTS = {
    "Annotated": "from typing import Annotated",
    "Sequence": "from collections.abc import Sequence",
    "Tensor": "from torch import Tensor",
    "torch": "import torch",
    "Keep": "from transferable import Keep",
    "Axis": "from transferable import Axis",
    "tr": "import transferable as tr",
    "K": "from transferable import Keep as K",
    "EXACT": "EXACT = transferable.Keep.DTYPE",
}
# Each way of putting an annotation off, and the oldest Python that has it.
SPELLINGS = {
    "a string": ((3, 11), "@dataclass\nclass Batch:\n    x: {annotation!r}"),
    "a type statement": ((3, 12), "type X = {annotation}\n@dataclass\nclass Batch:\n    x: X"),
    "a generic alias": ((3, 12), "type X[T] = {annotation}\n@dataclass\nclass Batch:\n x: X[int]"),
    "a dataclass": ((3, 14), "@dataclass\nclass Batch:\n    x: {annotation}"),
    "slots": ((3, 14), "@dataclass(slots=True)\nclass Batch:\n    x: {annotation}"),
    "attrs": ((3, 14), "@attrs.frozen\nclass Batch:\n    x: {annotation}"),
    "a named tuple": ((3, 14), "class Batch(NamedTuple):\n    x: {annotation}"),
}
AVAILABLE = {name: code for name, (since, code) in SPELLINGS.items() if sys.version_info >= since}


@pytest.fixture(params=AVAILABLE.values(), ids=AVAILABLE)
def cast(request, monkeypatch):
    """Gives the dtype of a field after a cast to half, in a module that lacks one name."""

    def cast(annotation, missing):
        module = ModuleType("users_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        lines = [
            "import attrs, transferable, typing",
            "from dataclasses import dataclass",
            "from typing import NamedTuple",
            "Exact = typing.Annotated[object, transferable.Keep.DTYPE]",
            *(line for name, line in IMPORTS.items() if name != missing),
            request.param.format(annotation=annotation),
        ]
        exec("\n".join(lines), vars(module))
        return transfer(module.Batch([t()]), torch.half).x[0].dtype

    return cast


@pytest.mark.parametrize(
    ("annotation", "missing"),
    [
        ("Sequence[Annotated[Tensor, Keep.DTYPE]]", None),
        ("Sequence[Annotated[Tensor, Keep.DTYPE]]", "Sequence"),
        ("Sequence[Annotated[Tensor, Keep.DTYPE]]", "Tensor"),
        ("Sequence[Annotated[Tensor, Keep.DTYPE]]", "Annotated"),
        ("Sequence[Annotated[torch.Tensor | None, tr.Keep.DTYPE, []]] | None", "torch"),
        ("Sequence[Annotated[Tensor, Keep.DTYPE, []]]", "Sequence"),
        ("Sequence[Exact]", "Sequence"),
    ],
)
def test_a_rule_is_obeyed_without_the_names_around_it(cast, annotation, missing):
    assert cast(annotation, missing) == torch.float


@pytest.mark.parametrize(
    ("annotation", "missing"),
    [
        ("Sequence[Annotated[Tensor, Keep.DTYPE]]", "Keep"),
        ("Annotated[Tensor, Keep.DTYPE | Keep.DEVICE]", "Keep"),
        ("Annotated[Tensor, tr.Keep.DTYPE]", "tr"),
        ("Annotated[Tensor, Keep.DTYPE, Axis(1)]", "Axis"),
        ("Annotated[Tensor, K.DTYPE]", "K"),
        ("Sequence[Annotated[Tensor, K.DTYPE | K.DEVICE]]", "K"),
        ("Annotated[Tensor, EXACT]", "EXACT"),
    ],
)
def test_a_rule_whose_own_name_is_missing_is_refused_until_it_is_imported(
    cast, annotation, missing
):
    message = rf"Batch\.x.*name '{missing}' is not defined.*outside `if TYPE_CHECKING`"
    with pytest.raises(RegistrationError, match=message):
        cast(annotation, missing)
    assert cast(annotation, None) == torch.float


@pytest.mark.parametrize(
    ("annotation", "missing"),
    [("Sequence[Tensor]", "Sequence"), ("list[torch.Tensor]", "torch"), ("Tensor | Axis", "Axis")],
)
def test_an_annotation_with_no_rule_needs_none_of_its_names(cast, annotation, missing):
    assert cast(annotation, missing) == torch.half
