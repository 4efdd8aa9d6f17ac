"""What `keep=` can be, and what its keys match."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import torch

import transferable as tr
from tests.samples import Box, Frozen, Point
from tests.support import t
from transferable import Axis, Keep, Pad, StructureError, transfer

# So many keys that the routes for them are made on demand.
MANY = {f"{head}?": Keep.DEVICE for n in range(100, 140) for head in (n, f"absent{n}")}


def stayed(batch, keep):
    """The paths of the tensors that `keep` spares, which many more keys must not change."""
    paths = stayed_under(batch, keep)
    if isinstance(keep, dict):
        assert stayed_under(batch, {**keep, **MANY}) == paths
    return paths


def stayed_under(batch, keep):
    moved = transfer(batch, "meta", keep=keep)
    found = []
    tr.apply_with_path(lambda path, x: x.is_meta or found.append(str(path)), moved)
    return found


@dataclass
class Sealed:
    x: Annotated[dict, Keep.AS_IS]


def test_one_rule_for_the_whole_batch():
    moved = transfer({"x": t()}, "meta", torch.half, keep=Keep.DTYPE)
    assert (moved["x"].is_meta, moved["x"].dtype) == (True, torch.float)
    assert stayed([t()], (Keep.DEVICE, Axis(1))) == ["[0]"]
    assert tr.pack([t()], keep=Keep.DEVICE).to("meta").unpack()[0].is_cpu


def test_a_dotted_key_matches_keys_in_a_row():
    batch = {
        "pred": {"boxes": t()},
        "deep": {"target": Frozen({"boxes": t()}, t())},
        "target": {"boxes": t(), "more": {"boxes": t()}},
        "target.boxes": t(),
    }
    assert stayed(batch, {"target.boxes": Keep.DEVICE}) == [
        "['target']['boxes']",
        "['target.boxes']",
    ]
    assert stayed(batch, {"target.x.boxes": Keep.DEVICE}) == ["['deep']['target'].x['boxes']"]


def test_a_dotted_key_reaches_each_item_of_a_list():
    keep = {"target": Keep.LIST, "target.boxes": Keep.DTYPE}
    sample = {"target": {"boxes": t(1001.0), "score": t(0.5)}, "mask": None}
    cast = transfer(tr.collate([sample] * 2, keep=keep), torch.bfloat16, keep=keep)
    assert [x.dtype for x in tr.leaves(cast)] == [torch.float, torch.bfloat16] * 2
    assert stayed({"target": [{"boxes": t()}]}, {"target.boxes": Keep.DEVICE}) == [
        "['target'][0]['boxes']"
    ]


def test_a_dotted_key_can_hold_positions():
    batch = {"layers": [{"k": t()}, {"k": t()}, {"k": t()}]}
    assert stayed(batch, {"layers.1.k": Keep.DEVICE}) == ["['layers'][1]['k']"]
    assert stayed(batch, {"layers.-1": Keep.DEVICE}) == ["['layers'][2]['k']"]


def test_a_negative_position_counts_from_the_end():
    keep = {-1: Keep.DEVICE}
    assert stayed([t(), [t(), t()], t()], keep) == ["[2]"]
    assert stayed((t(),), keep) == ["[0]"]
    assert stayed({"a": Point(t(), t())}, keep) == ["['a'].y"]
    assert stayed([t()], {"-2?": Keep.DEVICE}) == []
    assert stayed([t(), t()], {"-2?": Keep.DEVICE}) == ["[0]"]
    assert tr.batch_size((t(), t(1.0)), keep={-1: Keep.WHOLE}) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda b, keep: transfer(b, "cpu", keep=keep),
        lambda b, keep: list(tr.prefetch([b], "cpu", keep=keep)),
        lambda b, keep: tr.pack(b, keep=keep),
        lambda b, keep: tr.batch_size(b, keep=keep),
        lambda b, keep: tr.split(b, 1, keep=keep),
        lambda b, keep: tr.collate([b], keep=keep),
        lambda b, keep: tr.concat([b], keep=keep),
    ],
)
def test_a_key_that_names_no_field_is_refused(call):
    batch = {"x": t(), "inner": Frozen(t(), {"lengths": t()})}
    call(batch, {"lengths": Keep.DEVICE, "absent?": Keep.DEVICE})
    for key in ("lenghts", "y.lenghts", "x.lengths", 5):
        with pytest.raises(StructureError, match=rf"names no field.*'{key}\?'"):
            call(batch, {key: Keep.DEVICE})


def test_a_key_that_matched_an_earlier_batch_is_still_checked():
    keep = {"masks": Keep.DEVICE}
    transfer({"masks": t()}, "cpu", keep=keep)
    with pytest.raises(StructureError, match="'masks'"):
        transfer({"mask": t()}, "cpu", keep=keep)


@pytest.mark.parametrize(
    ("key", "earlier", "later"),
    [
        ("a.b", {"a": [{"b": t()}]}, {"a": {0: {"b": t()}}}),
        ("a.-2", {"a": [t(), t()]}, {"a": [t()]}),
        ("a.-1.b", {"a": [{"b": t()}]}, {"a": [{"b": t()}, {"c": t()}]}),
        ("y.deep", {"a": Box(0, {"deep": t()})}, {"a": {"deep": t()}}),
        (1, {"a": [t(), t()]}, {"a": {1: t()}}),
        ("b", {"a": Frozen({"b": t()}, 0)}, {"a": Sealed({"b": t()})}),
        ("a.b", {"a": None}, {"a": {"c": t()}}),
        ("b", None, {"a": t()}),
    ],
)
def test_a_like_place_in_a_later_batch_is_no_match(key, earlier, later):
    transfer(earlier, "cpu", keep={key: Keep.DEVICE})
    with pytest.raises(StructureError, match="names no field"):
        transfer(later, "cpu", keep={key: Keep.DEVICE})


@pytest.mark.parametrize("vacant", [None, [], (), [None, 1], [[]]])
@pytest.mark.parametrize("key", ["target.boxes", "target.0", "target.deep.boxes"])
def test_a_dotted_key_may_pass_through_none_or_an_empty_list(vacant, key):
    assert stayed({"x": t(), "target": vacant}, {key: Keep.DEVICE}) == []


USES_OF_A_KEY = {
    "keep": lambda batch, key: transfer(batch, torch.bfloat16, keep={key: Keep.DTYPE}),
    "pad": lambda batch, key: tr.collate([batch, batch], pad={key: 0}),
    "fields": lambda batch, key: tr.trim(batch, t(1, 1)[None], ["times", key]),
}


@pytest.mark.parametrize("argument", USES_OF_A_KEY)
@pytest.mark.parametrize("vacant", [None, [], (), {"deep": None}])
@pytest.mark.parametrize("key", ["time", "other.time", "times.0.x"])
def test_none_or_an_empty_list_excuses_no_other_key(argument, vacant, key):
    use, batch = USES_OF_A_KEY[argument], {"times": t(1001.0, 1.0)[None], "loss": vacant}
    with pytest.raises(StructureError, match=rf"^{argument}= has '{key}'.*'{key}\?'"):
        use(batch, key)
    assert use(batch, "times")["times"].max() == 1001
    assert use(batch, f"{key}?").keys() == batch.keys()


def test_a_dotted_key_is_refused_if_its_rest_could_not_lie_at_the_none():
    with pytest.raises(StructureError, match="names no field"):
        transfer({"target": {"boxes": t(), "masks": None}}, "cpu", keep={"target.box": Keep.DTYPE})
    with pytest.raises(StructureError, match="names no field"):
        transfer({"x": t(), "rest": None}, "cpu", keep={0: Keep.DTYPE})


@pytest.mark.parametrize("batch", [None, [], ()])
def test_a_batch_with_nothing_in_it_passes_any_key(batch):
    assert transfer(batch, "meta", keep={"x": Keep.DTYPE, 1: Keep.DTYPE}) == batch


def test_an_empty_batch_excuses_no_key_in_a_join():
    with pytest.raises(StructureError, match="'time'"):
        tr.concat([[], ["a"]], keep={"time": Keep.WHOLE})


def test_a_key_matches_in_any_item_of_a_long_list():
    batch = {"items": [*range(50), None, {"a": t()}, {"late": t()}]}
    assert stayed(batch, {"late": Keep.DEVICE}) == ["['items'][52]['late']"]
    assert stayed(batch, {"items.late": Keep.DEVICE}) == ["['items'][52]['late']"]


@pytest.mark.parametrize("make", [list, tuple, tr.Rows])
def test_a_name_with_a_question_mark_counts_in_any_item(make):
    batch = {"ok": t(), "in": make([{}, {}, {"ok?": t()}])}
    assert stayed(batch, {"ok?": Keep.DEVICE}) == ["['in'][2]['ok?']"]


def test_a_name_with_a_question_mark_counts_in_any_sample():
    samples = [{"ok": t(), "notes": notes} for notes in ({}, {"ok?": 1})]
    batch = tr.collate(samples, keep={"notes": Keep.LIST, "ok?": Keep.LIST})
    assert batch["ok"].shape == (2, 2)


def test_a_question_mark_makes_a_key_optional_unless_it_is_part_of_a_name():
    keep = {"ok?": Keep.DEVICE}
    assert stayed({"x": t()}, keep) == []
    assert stayed({"x": t(), "ok": t()}, keep) == ["['ok']"]
    assert stayed({"ok": t(), "in": [{"ok?": t()}]}, keep) == ["['in'][0]['ok?']"]
    assert stayed({"a": {"ok": t()}, "ok": t()}, {"a.ok?": Keep.DEVICE}) == ["['a']['ok']"]
    assert tr.pack({"ok": t()}, keep=keep).to("meta").unpack()["ok"].is_cpu


def test_a_dotted_key_finds_a_container_that_occurs_twice():
    shared = {"x": t()}
    assert stayed({"a": shared, "b": shared}, {"b.x": Keep.DEVICE}) == ["['b']['x']"]


def test_a_key_can_excuse_a_tensor_in_an_unknown_object():
    box = Box(t(), 0)
    for strict in (False, True):
        assert transfer([box], "meta", keep={"x": Keep.DEVICE}, strict=strict) == [box]


@dataclass
class Own:
    time: torch.Tensor
    x: torch.Tensor

    def to(self, device):
        return Own(self.time.to(device), self.x.to(device))


@pytest.mark.parametrize("rule", [Keep.DEVICE, Keep.AS_IS])
def test_a_key_inside_an_object_that_moves_itself_is_refused(rule):
    with pytest.raises(StructureError, match=r"^keep= has 'time'.*Own.*whole object"):
        transfer(Own(t(), t()), "meta", keep={"time": rule})
    layer = torch.nn.Linear(1, 1)
    batch = {"layer": layer, "time": t(), "in": [Own(t(), t())]}
    for key, path in [("time", "['in'][0]"), ("bias", "['layer']")]:
        with pytest.raises(StructureError, match="do not reach") as caught:
            transfer(batch, "meta", keep={key: rule})
        assert str(caught.value.path) == path
    assert layer.weight.is_cpu


def test_a_key_for_what_an_own_to_does_not_do_is_obeyed():
    (moved,) = transfer([Own(t(), t())], "meta", torch.half, keep={"time": Keep.DTYPE})
    assert (moved.time.dtype, moved.x.dtype, moved.time.is_meta) == (torch.float, torch.half, True)


def test_an_annotated_pad_wins_over_a_bare_value_and_yields_to_a_key():
    @dataclass
    class Example:
        ids: torch.Tensor
        labels: Annotated[torch.Tensor, Pad(-100)]

    samples = [{"it": Example(t(*row), t(*row))} for row in ([1, 2], [3])]
    for pad, fills in [(0, [0, -100]), ({"ids": 0, "labels": 9}, [0, 9]), ({"it": 0}, [0, 0])]:
        assert [x[1, 1] for x in tr.leaves(tr.collate(samples, pad=pad))] == fills


@pytest.mark.parametrize("rule", [Keep, Axis])
def test_a_bare_class_is_no_rule(rule):
    @dataclass
    class Bare:
        x: Annotated[torch.Tensor, rule]

    with pytest.raises(tr.RegistrationError, match=r"Bare\.x"):
        transfer(Bare(t()), "cpu")


def test_bad_axes():
    with pytest.raises(TypeError, match="Axis takes"):
        Axis("n")
    with pytest.raises(TypeError, match="keep= maps"):
        transfer([], "cpu", keep={"x": (Axis(0), Axis(1))})


def test_a_key_may_name_a_field_of_any_sample():
    samples = [{"tools": None}, {"tools": {"args": t()}}]
    batch = tr.collate(samples, keep={"tools": Keep.LIST, "args": Keep.DTYPE})
    assert batch["tools"][0] is None


def test_a_rule_for_rows_does_not_reach_into_a_type_with_its_own():
    batch = {"policy": torch.distributions.Normal(t(), 1.0)}
    with pytest.raises(StructureError, match=r"At batch\['policy'\]: keep= has 'loc'"):
        tr.take(batch, [0], keep={"loc": Keep.WHOLE})
    with pytest.raises(StructureError, match=r"At batch\['policy'\]: pad= has 'loc'"):
        tr.collate([batch], pad={"loc": 0})
    assert tr.batch_size(tr.take(batch, [0], keep={"loc": Keep.DTYPE})) == 1


@pytest.mark.parametrize("more", [{}, dict.fromkeys(MANY, 5)])
def test_of_keys_for_one_field_a_dotted_one_wins_and_otherwise_the_last(more):
    samples = [{"a": Point(t(1), t(1))}, {"a": Point(t(1, 1), t(1, 1))}]
    for pad, fill in [({"y": 7, 1: 8}, 8), ({1: 8, "y": 7}, 7), ({"a.y": 9, "y": 7, 1: 8}, 9)]:
        batch = tr.collate(samples, pad={"x": 0, **pad, **more})
        assert (batch["a"].x[0, 1], batch["a"].y[0, 1]) == (0, fill)


def test_annotations_and_later_registrations_hold_among_many_keys(temporary):
    cls = temporary(type("Late", (Box,), {}))
    batch = {"a": Sealed(t()), "b": {"box": cls(t(1), 0)}}
    keep = {**MANY, "b": Keep.DEVICE}
    moved = transfer(batch, "meta", torch.half, keep=keep)
    assert (moved["a"].x.is_cpu, moved["b"]["box"]) == (True, batch["b"]["box"])
    tr.register_attributes(cls)
    batch["b"]["box"].y = t()
    assert transfer(batch, "meta", torch.half, keep=keep)["b"]["box"].y.dtype == torch.half
