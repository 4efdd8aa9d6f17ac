"""Walks under torch.compile: traced whole where possible, and plain Python after a graph break."""

import inspect
import re
from collections import deque
from dataclasses import dataclass, make_dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import pytest
import torch
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.testing import CompileCounter

import transferable as tr
from tests.samples import MAKERS, Box, Frozen, Graph
from tests.support import TRACES_WHOLE, same, t
from transferable import Keep, apply, transfer

TRACEABLE = [
    *("list", "tuple", "deque", "namedtuple", "dict", "defaultdict", "UserDict", "Plain"),
    *("Frozen", "Slotted", "Derived", "Private", "Hashed", "Unslotted", "Namespace"),
    *("Graph", "ByFunction", "ByHandler", "ByAttributes", "list subclass", "dict subclass"),
    # torch 2.14 cannot read the attributes of one that is passed in, and breaks the graph.
    *(["OrderedDict"] if torch.__version__ < "2.14" else []),
]

# In eager code, the routes for so many keys are made on demand.
MANY_KEYS = {"0.x": Keep.DTYPE, **{f"absent{n}?": Keep.DTYPE for n in range(17)}}


def compiled(function, fullgraph=TRACES_WHOLE):
    torch.compiler.reset()
    counter = CompileCounter()
    return torch.compile(function, fullgraph=fullgraph, backend=counter), counter


def walks(batch):
    negated = apply(torch.neg, batch)
    return transfer(apply(torch.mul, batch, negated), "cpu", torch.double, non_blocking=True)


def walk_other_types():
    other = make_dataclass("Other", ["x"])
    tr.register_attributes(type("Registered", (), {}))
    transfer(apply(torch.neg, other(t())), "meta")


@pytest.mark.parametrize("name", TRACEABLE)
def test_one_graph_and_one_compile(name):
    function, counter = compiled(walks)
    # Older compilers read the `maxlen` of a deque that is passed in as None, in any code.
    loses_maxlen = name == "deque" and torch.__version__ < "2.16"
    make = (lambda x, y: deque([x, y])) if loses_maxlen else MAKERS[name]
    for _ in range(3):
        batch = make(torch.rand(2), make(torch.randint(9, (2,)), "text"))
        assert same(function(batch), walks(batch))
        walk_other_types()
    assert counter.frame_count == 1 or not TRACES_WHOLE


@dataclass(frozen=True)
class Rich(tr.BatchMixin):
    x: torch.Tensor
    exact: Annotated[torch.Tensor, Keep.DTYPE]

    def __post_init__(self):
        object.__setattr__(self, "derived", {"twice": self.x * 2})
        object.__setattr__(self, "note", "text")

    @cached_property
    def dtype(self):
        return self.x.dtype


@dataclass
class Own:
    x: torch.Tensor

    def to(self, device, dtype):
        return Own(transfer(self, device, dtype).x + 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda b: transfer(b, torch.half),
        lambda b: transfer(b, torch.half, keep={"0.x": Keep.AS_IS, 1: Keep.DTYPE}),
        lambda b: transfer(
            b, torch.half, keep={"0.x": Keep.DTYPE, "x": Keep.DTYPE, -1: Keep.AS_IS}
        ),
        lambda b: transfer(b, torch.half, keep=MANY_KEYS),
        lambda b: b[0].to(torch.half),
        lambda b: tr.detach(b),
        lambda b: tr.apply_to_collection(b, torch.Tensor, torch.add, 1),
        lambda b: tr.apply_to_collections(b, b, torch.Tensor, torch.add),
        lambda b: tr.leaves(b),
        lambda b: tr.apply_with_path(lambda path, x: x + len(path), b),
    ],
)
def test_rules_state_caches_and_own_to(use):
    function, counter = compiled(lambda batch, x: (use(batch), x + 1))
    for _ in range(2):
        batch = [Rich(torch.rand(2), torch.rand(2)), Own(torch.rand(2))]
        assert batch[0].dtype == torch.float
        assert same(function(batch, t())[0], use(batch))
    assert counter.frame_count == 1 or not TRACES_WHOLE


@pytest.mark.parametrize(
    "use",
    [
        lambda b: tr.split(b, 2),
        lambda b: tr.split(b, [1, 2], keep={"whole": Keep.WHOLE}),
        lambda b: tr.uncollate(b),
        lambda b: tr.concat([b, b]),
        lambda b: tr.take(b["x"], b["x"][0].argsort()),
        lambda b: tr.take(b["x"], b["x"][0].argsort().repeat(2, 1)),
        lambda b: tr.take(tr.stack([b["x"]] * 3), (b["x"][0].argsort(), b["x"][0].argsort())),
        lambda b: tr.reshape(b["x"], (1, -1)),
        lambda b: tr.where(b["x"][0] > 0.5, 0, b["x"]),
        lambda b: tr.take(b, slice(tr.batch_size(b) - 1)),
    ],
)
def test_row_functions(use):
    function, counter = compiled(lambda batch, x: (use(batch), x + 1))
    for _ in range(2):
        batch = {"x": (torch.rand(3),), "y": Frozen(torch.rand(3), ["a", "b", "c"]), "whole": 2}
        assert same(function(batch, t())[0], use(batch))
    assert counter.frame_count == 1 or not TRACES_WHOLE


def test_the_layout_of_unpadded_sequences_can_be_read():
    function, counter = compiled(lambda each: (each.offsets + 1, each.position_ids + 1))
    for _ in range(2):
        _, sequences = tr.unpad(tokens := t([1, 2], [3, 0]), tokens)
        assert [each.tolist() for each in function(sequences)] == [[1, 3, 4], [1, 2, 1]]
    assert counter.frame_count == 1


def test_a_shared_tensor_stays_shared():
    x = t()
    result = compiled(lambda b: transfer(b, torch.half))[0](Frozen(x, [x]))
    assert result.x is result.y[0]


def test_a_registration_reaches_compiled_code():
    cls = type("Late", (Box,), {})
    function, _ = compiled(lambda b: apply(torch.neg, b))
    batch = Graph(t(), cls(t(1.0), 0))
    assert function(batch).y.x.item() == 1
    tr.register_attributes(cls)
    assert function(batch).y.x.item() == -1


def test_a_state_dict_keeps_its_metadata():
    state = torch.nn.Linear(1, 1).state_dict()
    result = compiled(lambda b: transfer(b, torch.half), fullgraph=False)[0](state)
    assert (result["bias"].dtype, result._metadata) == (torch.half, state._metadata)


def test_the_functions_themselves_can_be_compiled():
    function, counter = compiled(transfer)
    assert function({"x": t()}, torch.half)["x"].dtype == torch.half
    assert counter.frame_count == 1 or not TRACES_WHOLE


def breaks_the_graph(x, *_):
    torch._dynamo.graph_break()
    return x + 1


def origin_of(code):
    """A function's file and name. What resumes a function after a graph break has the same."""
    return Path(code.co_filename), re.sub(r"torch_dynamo_resume_in_|_at_\d+$", "", code.co_name)


@pytest.mark.parametrize("name", ["list", "OrderedDict", "Frozen", "Graph", "AttributeMapping"])
def test_after_a_graph_break_the_walk_is_plain_python(name):
    def step(batch):
        zipped = apply(breaks_the_graph, batch, apply(breaks_the_graph, batch))
        return transfer(zipped, torch.double, strict=True), tr.describe(zipped)

    function, _ = compiled(step, fullgraph=False)
    for _ in range(2):
        batch = [MAKERS[name](torch.rand(2), "text"), Rich(torch.rand(2), torch.rand(2))]
        # A class that no other test has used, so that its plan is made after the graph break.
        batch.append(make_dataclass("Fresh", ["x"])(torch.rand(2)))
        assert same(function(batch), step(batch))

    compiled_alone = {origin_of(code) for ref in input_codes.seen if (code := ref()) is not None}
    assert origin_of(breaks_the_graph.__code__) in compiled_alone
    package = Path(tr.__file__).parent
    ours = {(file, function) for file, function in compiled_alone if file.is_relative_to(package)}
    public = [getattr(tr, each) for each in tr.__all__]
    assert origin_of(apply.__code__) in ours
    assert ours - {origin_of(each.__code__) for each in public if inspect.isfunction(each)} == set()


@pytest.mark.skipif(not TRACES_WHOLE, reason="needs torch 2.13")
def test_a_hidden_tensor_in_an_attribute_is_refused_in_compiled_code_too():
    batch = Rich(t(), t())
    object.__setattr__(batch, "extra", [Box(t(), 0)])
    function, _ = compiled(lambda batch: transfer(batch, torch.half), fullgraph=False)
    with pytest.raises(tr.LeftBehindError, match="inside a Box"):
        function(batch)


@pytest.mark.skipif(not TRACES_WHOLE, reason="needs torch 2.13")
@pytest.mark.parametrize("hide", [lambda x: [x], lambda x: {"a": (x,)}, lambda x: Box(0, [x])])
def test_a_tensor_deep_in_an_unknown_object_is_refused_in_compiled_code_too(hide):
    function, _ = compiled(lambda batch: transfer(batch, torch.half), fullgraph=False)
    with pytest.raises(tr.LeftBehindError, match="inside a Box"):
        function({"x": t(), "box": Box(hide(t()), 0)})


def test_an_unknown_object_that_links_back_to_itself_passes_in_compiled_code():
    config = Box({"sizes": [1, 2]}, None)
    config.y = Box([config], "name")
    function, _ = compiled(lambda batch: transfer(batch, torch.half))
    cast = function({"x": t(), "config": config})
    assert cast["x"].dtype is torch.half
    assert cast["config"] is config
