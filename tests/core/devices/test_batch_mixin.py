"""`BatchMixin` and `register_pytree`: the methods, torch's transforms, and saved exports."""

import io
import pickle
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Annotated

import attrs
import pytest
import torch
from torch.serialization import safe_globals
from torch.utils import _pytree

from tests.samples import Box, Graph
from tests.support import TRACES_WHOLE, all_meta, same, t
from transferable import (
    BatchMixin,
    Keep,
    LeftBehindError,
    RegistrationError,
    Rows,
    apply,
    concat,
    register_pytree,
    transfer,
)


@dataclass(frozen=True)
class Frozen(BatchMixin):
    x: torch.Tensor
    extra: dict
    name: str


@dataclass(slots=True)
class Slotted(BatchMixin):
    x: torch.Tensor
    extra: dict
    name: str


@attrs.frozen
class Attrs(BatchMixin):
    x: torch.Tensor
    extra: dict
    name: str


MIXED_IN = (Frozen, Slotted, Attrs)


def make(cls):
    return cls(torch.rand(3, 2), {"w": torch.rand(3, 2), "tag": "text"}, "name")


@pytest.fixture(params=MIXED_IN)
def batch(request):
    return make(request.param)


def test_methods(batch):
    assert all_meta(batch.to("meta", non_blocking=True, strict=True))
    assert batch.to(torch.half).x.dtype == torch.half
    assert same(batch.cpu(), batch)
    batch.x.requires_grad_()
    assert not batch.detach().x.requires_grad
    assert not hasattr(make(Slotted), "__dict__")


def test_cuda_goes_through_an_own_to():
    class Own(BatchMixin):
        def to(self, device, non_blocking):
            return device, non_blocking

    assert Own().cuda(1, non_blocking=True) == (torch.device("cuda:1"), True)
    with pytest.raises(ValueError, match="not a CUDA device"):
        Own().cuda("cpu")


def test_a_class_without_structure_is_explained():
    class Opaque(BatchMixin, Box):
        pass

    obj = Opaque(t(), t())
    for use in (obj.cpu, obj.detach, lambda: obj.to("meta"), lambda: _pytree.tree_leaves(obj)):
        with pytest.raises(RegistrationError, match="no known structure"):
            use()
    with pytest.raises(LeftBehindError, match="register_attributes"):
        transfer(obj, "meta")


def test_pytree_sees_tensors_only(batch):
    entries, spec = _pytree.tree_flatten_with_path([batch])
    assert [_pytree.keystr(path) for path, _ in entries] == ["[0].x", "[0].extra_w"]
    assert all(_pytree.key_get([batch], path) is leaf for path, leaf in entries)
    with safe_globals([type(batch)]):
        assert _pytree.treespec_loads(_pytree.treespec_dumps(spec)) == spec


class Model:
    class Mode(Enum):
        FAST = 1

    @dataclass
    class Input(BatchMixin):
        static: object
        constant: Annotated[object, Keep.AS_IS] = None


def stored_spec(batch):
    return _pytree.treespec_dumps(_pytree.tree_structure(batch))


def test_ordinary_static_values_load_with_only_the_users_classes_allowed():
    plain = [None, True, -1, 2**70, 0.5, 1j, "é" * 300, b"\xff", torch.half, torch.Size([2])]
    plain += [{"a"}, frozenset([1])]
    containers = [deque([t()], 2), defaultdict(list), OrderedDict(a=t()), SimpleNamespace(a=())]
    many = [*map(str, range(300))] * 2
    batch = Model.Input([*plain, *containers, many, Rows([t()]), Model.Mode.FAST], constant=t())
    batch.note = torch.device("cpu")
    allowed = set(torch.serialization.get_safe_globals())
    with safe_globals([Model.Input, Model.Mode]):
        assert _pytree.treespec_loads(stored_spec(batch)) == _pytree.tree_structure(batch)
    assert set(torch.serialization.get_safe_globals()) == allowed


CALLS = []


def note_a_call():
    CALLS.append("called")


class Calling:
    def __reduce__(self):
        return note_a_call, ()


def test_loading_calls_no_function_that_was_not_allowed():
    stored = stored_spec(Model.Input(Calling()))
    with safe_globals([Model.Input]), pytest.raises(pickle.UnpicklingError, match="note_a_call"):
        _pytree.treespec_loads(stored)
    assert not CALLS


class InPlaceOfAStorage:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Calling()),)


def test_the_pickle_of_a_tensors_bytes_is_restricted_too():
    stored = stored_spec(Model.Input(InPlaceOfAStorage()))
    with safe_globals([Model.Input]), pytest.raises(pickle.UnpicklingError, match="note_a_call"):
        _pytree.treespec_loads(stored)
    assert not CALLS


def test_our_own_functions_are_not_allowed_either():
    stored = stored_spec(Model.Input(transfer))
    with safe_globals([Model.Input]), pytest.raises(pickle.UnpicklingError, match="transfer,"):
        _pytree.treespec_loads(stored)


def test_a_refused_class_loads_once_it_is_allowed():
    batch = Model.Input(Model.Mode.FAST)
    cure = r"safe_globals\(\[Model.Mode\]\)"
    with safe_globals([Model.Input]), pytest.raises(pickle.UnpicklingError, match=cure):
        _pytree.treespec_loads(stored_spec(batch))
    with safe_globals([Model.Input, Model.Mode]):
        assert _pytree.treespec_loads(stored_spec(batch)) == _pytree.tree_structure(batch)


def test_register_pytree():
    cls = register_pytree(register_pytree(type("Foreign", (Graph,), {})))
    assert same(_pytree.tree_map(torch.neg, cls(t(1.0), "text")), cls(t(-1.0), "text"))


def test_vmap(batch):
    result = torch.func.vmap(lambda b: type(b)(b.x @ b.extra["w"], {}, b.name))(batch)
    assert result.name == "name"
    torch.testing.assert_close(result.x, (batch.x * batch.extra["w"]).sum(1))


def test_vmap_shows_no_placeholder_to_a_constructor():
    class Checked(BatchMixin, Graph):
        def __init__(self, x, y, name=None):
            super().__init__(x, y, x.dtype)

    result = torch.func.vmap(lambda b: Checked(b.x + b.y, b.y))(Checked(t(), t()))
    assert result.x.tolist() == [2, 4]


def test_export_with_a_dynamic_batch_size(batch):
    shapes, rows = torch.export.ShapesCollection(), torch.export.Dim("rows")
    shapes[batch.x] = shapes[batch.extra["w"]] = {0: rows}
    program = torch.export.export(Net(), (batch,), dynamic_shapes=shapes, strict=False)
    assert program.module()(concat([batch, batch])).x.shape == (6, 2)


@pytest.mark.skipif(not TRACES_WHOLE, reason="needs torch 2.13")
def test_vmap_inside_compile(batch):
    function = torch.func.vmap(lambda b: b.x @ b.extra["w"])
    assert same(torch.compile(function, fullgraph=True, backend="eager")(batch), function(batch))


def test_grad(batch):
    gradient = torch.func.grad(lambda b: (b.x * b.extra["w"]).sum())(batch)
    assert same(gradient, type(batch)(batch.extra["w"], {"w": batch.x, "tag": "text"}, "name"))


class Net(torch.nn.Module):
    def forward(self, batch):
        return apply(lambda x: x * batch.extra["w"], batch)


@pytest.mark.parametrize("strict", [False, True] if TRACES_WHOLE else [False])
def test_export(batch, strict):
    program, other = torch.export.export(Net(), (batch,), strict=strict), make(type(batch))
    assert same(program.module()(other), Net()(other))
    file = io.BytesIO()
    # Later releases of torch refuse example inputs of a class that they do not know.
    if torch.__version__ >= "2.10":
        program.example_inputs = None
    torch.export.save(program, file)
    file.seek(0)
    with safe_globals([type(batch)]):
        assert same(torch.export.load(file).module()(other), Net()(other))
