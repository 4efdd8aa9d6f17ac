"""What a module that Fabric has set up receives, eagerly and when compiled."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import attrs
import lightning
import pytest
import torch
from tensordict import TensorDict
from torch.distributions import Bernoulli
from torch_geometric.data import Data, HeteroData
from transformers import DynamicCache

from tests.frameworks.batches import Attrs, Frozen, samples
from tests.libraries.ordinary import ORDINARY, alike
from transferable import leaves, transfer
from transferable.integrations.fabric import Fabric

PRECISIONS = ["32-true", "bf16-mixed", "bf16-true", "64-true"]


class Calling(torch.nn.Linear):
    def __init__(self, function):
        super().__init__(2, 1)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def set_up(function, precision, fabric=Fabric):
    return fabric(accelerator="cpu", precision=precision).setup(Calling(function))


def received(argument, precision):
    seen = []
    set_up(lambda net, *args, other: seen.extend(args), precision)(argument, other=torch.ones(1))
    return seen[0]


@attrs.define
class State:
    x: torch.Tensor
    step: int = 0


@dataclass
class Record:
    x: torch.Tensor
    step: int = 0

    @cached_property
    def twice(self):
        return 2 * self.x


class SelfMoving(Record):
    def to(self, device=None, dtype=None):
        return SelfMoving(
            self.x.to(device, dtype if self.x.is_floating_point() else None), self.step
        )


def advance(net, state):
    state.step += 1
    return torch.nn.functional.linear(state.x, net.weight)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cls", [State, Record, SelfMoving, SimpleNamespace, Data])
def test_an_attribute_that_forward_sets_is_kept(cls, precision):
    model, state = set_up(advance, precision), cls(x=(x := torch.rand(2)), step=0)
    model(state)
    model(state=state)
    assert state.step == 2
    assert state.x is x


@pytest.mark.parametrize(
    ("fabric", "precision"),
    [(lightning.Fabric, "bf16-mixed"), (Fabric, "bf16-mixed"), (Fabric, "bf16-true")],
)
def test_attributes_come_and_go_at_any_depth(fabric, precision):
    def embed(net, graphs):
        for store in (graphs["plain"], graphs["typed"]["paper"]):
            store.h = torch.nn.functional.linear(store.x, net.weight)
            del store.x

    plain, typed = Data(x=torch.rand(3, 2)), HeteroData(paper={"x": torch.rand(3, 2)})
    set_up(embed, precision, fabric)({"plain": plain, "typed": typed})
    for store in (plain, typed["paper"]):
        assert (list(store.keys()), store.h.requires_grad) == (["h"], True)


@attrs.frozen
class Slotted:
    x: torch.Tensor

    @cached_property
    def twice(self):
        return 2 * self.x


@pytest.mark.parametrize(
    ("cls", "name"), [(Record, "twice"), (Slotted, "twice"), (Bernoulli, "logits")]
)
def test_what_a_copy_has_cached_is_not_kept(cls, name):
    argument = cls(torch.rand(2))
    set_up(lambda net, argument: getattr(argument, name), "bf16-true")(argument)
    assert getattr(argument, name).dtype == torch.float


def test_a_frozen_record_that_is_changed_by_force():
    batch = samples()[0]
    set_up(lambda net, batch: object.__setattr__(batch, "note", 1), "bf16-true")(batch)
    assert batch.note == 1


@pytest.mark.parametrize("cls", [Data, SimpleNamespace])
def test_autocast_needs_no_copy_of_an_object(cls):
    argument = cls(x=torch.rand(2))
    assert received(argument, "bf16-mixed") is argument


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_argument_with_nothing_to_cast_is_passed_as_it_is(precision):
    ids = torch.arange(2)
    for argument in (
        *([], {"ids": [ids]}, State(ids), SelfMoving(ids), Data(x=ids)),
        *(TensorDict({"a": {"ids": ids}}, [2]), Frozen(ids, y=torch.rand(2))),
    ):
        assert received(argument, precision) is argument
        assert received({"x": torch.rand(2), "part": argument}, precision)["part"] is argument


@pytest.mark.parametrize("make", ORDINARY.values(), ids=ORDINARY)
def test_every_type_is_cast_or_spared_and_the_original_is_intact(make):
    x, ids = torch.rand(4, 2).bfloat16(), torch.arange(4)
    ready, argument = make(x, ids), make(x.float(), ids)
    before = leaves(argument)
    assert received(ready, "bf16-true") is ready
    right = argument if type(argument) is DynamicCache else transfer(argument, torch.bfloat16)
    assert alike(received(argument, "bf16-true"), right)
    assert [each.dtype for each in leaves(argument)] == [each.dtype for each in before]


@pytest.mark.parametrize("cls", [State, SelfMoving])
def test_a_shared_part_is_cast_wherever_it_is(cls):
    part = cls(torch.rand(2))
    found = received([[part], [part], [cls(part.x)]], "bf16-true")
    assert [each.x.dtype for (each,) in found] == [torch.bfloat16] * 3


def compiled(model):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend), graphs


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cls", [Frozen, Attrs])
def test_it_compiles_whole_and_once(cls, precision):
    def forward(net, batch, extra):
        hidden = torch.nn.functional.linear(batch.x + extra["shift"], net.weight)
        return Frozen(hidden, batch.y)

    eager = set_up(forward, precision)
    model, graphs = compiled(eager)
    for batch in samples(cls):
        mine, right = (each(batch, extra={"shift": torch.ones(2)}) for each in (model, eager))
        torch.testing.assert_close(vars(mine), vars(right))
    assert len(graphs) == 1


@dataclass
class Varied(Record):
    extras: object = None


Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    "make",
    [
        *(State, Record, Data),
        lambda x, step: Varied(x, step, {"a": [x, (1, 0.5)], "b": Pair(x, "b"), "c": {}}),
        lambda x, step: Varied(x, step, [OrderedDict(x=x), Record(x), {1}, torch.half, None]),
    ],
)
def test_compiled_code_keeps_attributes_too(make):
    state = make(x=torch.rand(2), step=0)
    model, _ = compiled(set_up(advance, "bf16-mixed"))
    for _ in range(3):
        model(state)
    assert (state.step, {x.dtype for x in leaves(state)}) == (3, {torch.float})


def test_a_graph_break_in_forward_loses_nothing():
    def forward(net, state):
        torch._dynamo.graph_break()
        return advance(net, state)

    torch.compiler.reset()
    model = torch.compile(set_up(forward, "bf16-true"), backend="eager")
    state = Varied(x := torch.rand(2), 0, [x])
    for _ in range(3):
        assert model(state).dtype == torch.float
    assert state.step == 3
    assert state.x is state.extras[0] is x
