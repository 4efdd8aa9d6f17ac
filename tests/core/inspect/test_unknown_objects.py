"""Tensors inside objects that no walk enters."""

import io
import logging
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch

import transferable as tr
from tests.samples import Box, Plain
from tests.support import TRACES_WHOLE, t
from transferable import Keep, LeftBehindError, detach, transfer

USES = {
    "move": lambda batch: transfer(batch, "meta"),
    "cast": lambda batch: transfer(batch, torch.half),
    "copy": lambda batch: transfer(batch, "meta", copy=True),
    "prefetch": lambda batch: next(iter(tr.prefetch([batch], "meta"))),
    "detach": detach,
    "to_numpy": tr.to_numpy,
}
every_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


class Blank:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def computed():
    return t().requires_grad_() * 2


def in_an_array(value):
    array = np.empty(1, dtype=object)
    array[0] = value
    return array


def in_a_structured_array(value):
    array = np.zeros(1, dtype=[("n", int), ("it", object)])
    array["it"][0] = value
    return array


def words():
    """More values than a search could be expected to look at one by one."""
    return [["word"] * 20 for _ in range(6_000)]


def in_state(value):
    record = Plain(t(), 0)
    record.helpers = [value]
    return record


@every_use
@pytest.mark.parametrize(
    ("hide", "path"),
    [
        (lambda x: Box(0, {"deep": [x]}), ".y['deep'][0]"),
        (lambda x: Box(dict.fromkeys(range(50_000)), [x]), ".y[0]"),
        (lambda x: Box([x] * 50_000, 0), ".x[0]"),
        (lambda x: Box([*range(900), x], 0), ".x[900]"),
        (lambda x: Box([["word"] * 20 for _ in range(64)], [x]), ".y[0]"),
        (lambda x: Box([*words(), ["word", x]], 0), ".x[6000][1]"),
        (lambda x: Box([*[(1, 2)] * 9, "a", {"k": [{x}]}], 0), ".x[10]['k'][0][0]"),
        (lambda x: Box([*[()] * 9, [[[[[[x]]]]]]], 0), ".x[9][0][0][0][0][0][0]"),
        (lambda x: Box([*[()] * 9, [*range(999), x]], 0), ".x[9][999]"),
        (lambda x: Box([*[Blank() for _ in range(9)], Blank(x=x)], 0), ".x[9].x"),
        (lambda x: in_state(Box(words(), [x])), ".helpers[0].y[0]"),
        (in_a_structured_array, "['it'][0]"),
        (lambda x: Box([Blank(), Blank(), Blank(x=x)], 0), ".x[2].x"),
        (lambda x: {x}, "[0]"),
        (lambda x: frozenset([x]), "[0]"),
        (lambda x: {"a": x}.values(), "[0]"),
        (lambda x: {"a": 0, "b": 0, "c": x}.items(), "[2][1]"),
        (in_an_array, "[0]"),
        (lambda x: in_state(Box(x, 0)), ".helpers[0].x"),
    ],
)
def test_a_tensor_that_would_have_to_change_is_refused(use, hide, path):
    with pytest.raises(LeftBehindError, match=r"Keep\.AS_IS") as caught:
        use({"x": t(), "it": hide(computed())})
    assert str(caught.value.path) == f"['it']{path}"


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda batch: tr.pack(batch).to("meta"), LeftBehindError),
        (lambda batch: tr.pack(in_state(batch["it"])).to("meta"), LeftBehindError),
        (lambda batch: tr.trim(batch, t(1, 0)[None], ["y"]), LeftBehindError),
        (lambda batch: tr.take(batch, [0]), tr.StructureError),
        (lambda batch: tr.collate([batch, batch]), tr.StructureError),
    ],
)
def test_other_functions_search_a_large_object_to_its_end(use, error):
    with pytest.raises(error, match="Box"):
        use({"x": torch.ones(1, 2), "it": Box(words(), [torch.ones(1, 2)])})


@every_use
def test_a_tensor_that_is_added_after_a_search_is_found(use):
    box = Box(words(), 0)
    use([box])
    box.x[-1][-1] = computed()
    with pytest.raises(LeftBehindError, match=r"\.x\[5999\]\[19\]"):
        use([box])


def test_containers_that_occur_many_times_or_hold_themselves_are_searched_once():
    loop, long = [], list(range(100_000))
    loop += [loop] * 30
    box = Box([loop] * 100_000, [long] * 100_000)
    assert transfer([box], "meta")[0] is box


def test_a_cycle_with_a_tensor_is_searched_for_each_object_that_leads_to_it():
    inner = Box(0, 0)
    outer = inner.x = Box(inner, t())
    with pytest.raises(LeftBehindError, match=r"\['b'\]\.x\.y"):
        transfer({"a": outer, "b": inner}, "meta", keep={"a": Keep.DEVICE})


def test_a_tensor_that_needs_no_change_is_passed_on():
    box = Box(t(1), t())
    assert transfer([box], "cpu", torch.float) == detach([box]) == [box]
    assert transfer({"box": box}, "meta", keep={"box": Keep.DEVICE}) == {"box": box}


@every_use
def test_what_holds_no_tensor_is_passed_on(use):
    others = [Box("a", [1]), Path("a"), date.today(), logging.getLogger(), io.BytesIO(), print]
    assert use([t(), *others])[1:] == others


@every_use
def test_each_cure_works(use, temporary):
    @dataclass
    class Kept:
        box: Annotated[Box, Keep.AS_IS]

    x = computed()
    described, leaf = (temporary(type(name, (Box,), {})) for name in ("Described", "Leaf"))
    tr.register_attributes(described)
    tr.register_leaf(leaf)
    result = use([described(x, 0), leaf(x, 0), in_state(leaf(x, 0)), Kept(Box(x, 0))])
    assert result[0].x is not x
    assert result[1].x is result[3].box.x is x
    assert torch.equal(result[2].helpers[0].x, x)


class InPlace(Box):
    def to(self, device):
        self.x = self.x.to(device)


@pytest.mark.parametrize("strict", [False, True])
def test_a_refused_transfer_changes_nothing(strict):
    layer, own = torch.nn.Linear(1, 1), InPlace(t(), 0)
    with pytest.raises(LeftBehindError, match=r"^At batch\['late'\]\[0\]\.x: .*Box"):
        transfer({"early": [own, layer], "late": [Box(t(), 0)]}, "meta", strict=strict)
    assert own.x.is_cpu
    assert layer.weight.is_cpu


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: tr.pack([x])])
def test_a_cast_that_an_own_to_cannot_do_is_refused_before_it_runs(wrap):
    own = InPlace(t(), 0)
    with pytest.raises(LeftBehindError, match="no argument dtype"):
        transfer(wrap(own), "meta", torch.half)
    assert own.x.is_cpu


def test_a_packed_batch_is_refused_as_its_batch_is():
    batch = {"x": t(), "box": Box(t(), 0)}
    with pytest.raises(LeftBehindError, match="Box"):
        tr.pack(batch).to("meta")
    layer, kept = torch.nn.Linear(1, 1), tr.pack(batch, keep={"box": Keep.DEVICE})
    assert transfer([layer, kept], "meta")[1].unpack()["box"] is batch["box"]


def test_the_drop_in_passes_unknown_objects_on():
    box, tensors = Box(t(), 0), {t()}
    x, *rest, record = tr.move_data_to_device([t(), box, tensors, in_state(box)], "meta")
    assert (x.is_meta, rest, record.helpers) == (True, [box, tensors], [box])


def test_a_module_does_not_move_away_from_its_batch():
    module = tr.DeviceDtypeModuleMixin()
    module.weight = torch.nn.Parameter(t())
    module.register_batch("prior", Box(t(), 0))
    with pytest.raises(LeftBehindError, match=r"prior'\]\.x"):
        module.to("meta")
    assert module.weight.is_cpu


def test_detach_calls_an_own_method_where_there_is_a_need():
    class Own(Box):
        def detach(self):
            return Own(self.x.detach(), 0)

    class CallingBack(Box):
        def detach(self):
            return detach(self)

    file, layer = io.TextIOWrapper(io.BytesIO()), torch.nn.Linear(1, 1)
    own, record, *rest = detach([Own(computed(), 0), in_state(Own(computed(), 0)), file, layer])
    assert not own.x.requires_grad
    assert not record.helpers[0].x.requires_grad
    assert (rest, file.closed, layer.weight.requires_grad) == ([file, layer], False, True)
    with pytest.raises(LeftBehindError, match="CallingBack"):
        CallingBack(computed(), 0).detach()


def test_compiled_code_refuses_too():
    def cast(batch):
        return transfer(batch, torch.half)

    torch.compiler.reset()
    whole = torch.compile(cast, fullgraph=TRACES_WHOLE, backend="eager")
    assert (
        whole([t(), Box(t(1), "a"), Path("a"), {1}, torch.half, np.ones(1), in_state(Box(0, 0))])[
            0
        ].dtype
        == torch.half
    )
    with pytest.raises(LeftBehindError, match="Box"):
        torch.compile(lambda batch: cast(batch), backend="eager")([t(), Box(t(), 0)])
