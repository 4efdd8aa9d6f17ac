"""Describing a type as the shipped handlers do."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass, replace
from functools import cached_property

import pytest
import torch

import transferable as tr
from tests.samples import Box, Frozen, Graph, Row, Wrapped
from tests.support import paths, same, t
from transferable import Handler, Keep, RebuildError, RegistrationError, forms, ops
from transferable.testing import check_collection


def described(cls, make_form):
    handler = type("Described", (Handler,), {"form": lambda self, cls: make_form(cls)})
    tr.register_collection(cls)(handler)
    return cls


def fresh(*bases, **namespace):
    return type("Fresh", bases, namespace)


class Sample:
    def __init__(self, x, n, *, token):
        self.x, self.n, self.note, self.extra = x, n, 7, t()

    @cached_property
    def device(self):
        return self.x.device


described(Sample, lambda cls: forms.record(cls, ("x", "n")))


def test_a_record_is_what_a_dataclass_would_be():
    sample = Sample(t(), 1, token=None)
    assert sample.device.type == "cpu"
    check_collection(sample)
    moved = tr.transfer(sample, "meta", strict=True)
    assert (moved.device.type, moved.extra.is_meta) == ("meta", True)
    counted = tr.apply(lambda n: n + 1, sample, on=int)
    assert (counted.n, counted.note) == (2, 7)
    assert tr.collate([sample, sample]).n.tolist() == [1, 1]
    assert same(pickle.loads(pickle.dumps(tr.pack(sample))).unpack(), sample)


def test_a_mapping_and_a_sequence_need_no_base_class():
    namespace = {name: vars(Wrapped)[name] for name in ("__init__", "__getitem__", "__iter__")}
    table = described(fresh(**namespace, __len__=Wrapped.__len__), forms.mapping)
    row = described(fresh(**namespace, __len__=Wrapped.__len__), forms.sequence)
    assert paths(table("tag", {"a": t()})) == ["['a']"]
    assert tr.apply(max, table("tag", {"a": 1, "b": 4}), {"b": 2, "a": 3}, on=int)["a"] == 3
    parts = tr.split({"x": t(), "names": row("tag", ["a", "b"])}, 1)
    assert [(list(part["names"]), part["names"].tag) for part in parts] == [
        (["a"], "tag"),
        (["b"], "tag"),
    ]


@pytest.mark.parametrize(
    ("cls", "make"), [(Frozen, lambda cls: forms.record(cls, "xy")), (int, forms.mapping)]
)
def test_bad_arguments_of_the_builders(cls, make):
    with pytest.raises(RegistrationError):
        make(cls)
    for attempt in (lambda: forms.record(dict), lambda: forms.mapping(list)):
        with pytest.raises(RegistrationError):
            attempt()
    with pytest.raises(RegistrationError, match="takes a class"):
        forms.sequence([])


METHODS = {name: vars(Wrapped)[name] for name in ("__getitem__", "__iter__", "__len__")}


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Box, "it has no __getitem__"),
        (fresh(__getitem__=Wrapped.__getitem__, __len__=Wrapped.__len__), "it has no __iter__"),
        (bytearray, "it keeps its contents in C"),
        (fresh(**METHODS, __slots__=()), "no attributes to hold the items"),
        (list, "no mapping"),
    ],
)
def test_a_class_that_is_no_wrapper_is_told_why(cls, reason):
    with pytest.raises(RegistrationError, match=reason):
        forms.mapping(cls)


def test_a_mapping_that_computes_its_items_is_refused_rather_than_its_rules_ignored():
    cls = fresh(Wrapped, __getitem__=lambda self, key: self._inner[key] * 2)
    assert paths(cls("tag", {"time": t()})) == ["._inner['time']"]
    described(cls, lambda cls: replace(forms.mapping(cls), rules={"time": Keep.DTYPE}))
    with pytest.raises(
        RegistrationError, match=r"At batch\[0\]: no attribute .* exactly the items"
    ):
        tr.transfer([cls("tag", {"time": t()})], torch.half)


def test_a_form_must_be_returned():
    with pytest.raises(RegistrationError, match="must return"):
        tr.leaves(described(fresh(Box), lambda cls: None)(1, 2))


@pytest.mark.parametrize("slots", [False, True])
def test_a_replaced_close_is_never_bypassed(slots):
    base = fresh(**{"__slots__": ("x",)} if slots else {})
    closed = []

    def make_form(cls):
        form = forms.record(cls, ["x"])
        return replace(form, close=lambda *both: closed.append(1) or form.close(*both))

    batch = described(base, make_form)()
    batch.x = t()
    tr.apply(abs, batch), tr.apply(torch.add, batch, batch), tr.transfer(batch, "meta")
    assert len(closed) == 3


def written_by_hand(cls, **options):
    def open_(box):
        return {"x": box.x}, box.y

    return forms.Form(forms.Kind.RECORD, open_, lambda new, y: cls(new["x"], y), **options)


def test_a_form_by_hand():
    cls = described(fresh(Box), lambda cls: written_by_hand(cls, rules={"x": Keep.DTYPE}))
    check_collection(cls(t(), "frame"))
    moved = tr.transfer(cls(t(), "frame"), "meta", torch.half)
    assert (moved.x.is_meta, moved.x.dtype, moved.y) == (True, torch.float, "frame")
    with pytest.raises(tr.LeftBehindError, match=r"batch\.y"):
        tr.transfer(cls(t(), t()), "meta", strict=True)


def test_a_frame_can_record_the_device():
    cls = described(fresh(Box), lambda c: written_by_hand(c, on_transfer=lambda _, to: to.device))
    for batch in (cls(t(), None), tr.pack(cls(t(), None))):
        moved = tr.transfer(batch, "meta")
        assert getattr(moved, "unpack", lambda moved=moved: moved)().y.type == "meta"


def test_a_registered_sequence_is_still_sliced():
    cls = fresh(Row)
    ops.children.register(cls)(lambda row: dict(enumerate(row)))
    ops.rebuild.register(cls)(lambda row, children: cls(*children.values()))
    batch = {"x": t(), "names": cls("a", "b")}
    parts = tr.split(batch, 1)
    assert [list(part["names"]) for part in parts] == [["a"], ["b"]]
    assert list(tr.concat(parts)["names"]) == ["a", "b"]


def test_a_sequence_whose_children_are_not_its_items():
    class Named(Sequence):
        def __init__(self, names):
            self.names = names

        __len__ = lambda self: len(self.names)  # noqa: E731
        __getitem__ = lambda self, index: self.names[index]  # noqa: E731

        def __transfer__(self, visit):
            return Named(visit("names", self.names))

    assert list(tr.split([t(), Named(["a", "b"])], 1)[1][1]) == ["b"]


def test_a_registered_mapping_drops_none():
    cls = fresh(Wrapped)
    ops.children.register(cls)(lambda mapping: dict(mapping))
    ops.rebuild.register(cls)(lambda mapping, children: cls(mapping.tag, dict(children)))
    result = tr.apply_to_collection(cls(0, {"a": 1, "b": "c"}), int, print, include_none=False)
    assert isinstance(result, Mapping)
    assert dict(result) == {"b": "c"}


def test_families_that_are_registered_in_a_loop_all_hold(temporary):
    classes = [fresh(Box), fresh(Box)]
    for cls in classes:

        @tr.register_collection(when=temporary(lambda k, c=cls: k is c))
        def handler(box, visit):
            return type(box)(visit("x", box.x), box.y)

    source = "for c in classes:\n  @register(when=keep(lambda k, c=c: k is c))\n"
    source += "  def named(box, visit): return type(box)(box.x, visit('y', box.y))"
    others = [fresh(Box), fresh(Box)]
    exec(source, {"classes": others, "register": tr.register_collection, "keep": temporary})
    assert [paths(cls(t(), t())) for cls in classes + others] == [[".x"]] * 2 + [[".y"]] * 2


@pytest.mark.parametrize(
    "walk",
    [
        lambda b: tr.apply(abs, b),
        lambda b: tr.apply(torch.add, b, b),
        lambda b: tr.apply_with_path(lambda _, x: x, b),
        lambda b: tr.transfer(b, "meta"),
        lambda b: tr.collate([b, b]),
        tr.leaves,
        tr.batch_size,
    ],
)
def test_every_function_refuses_a_key_that_is_used_twice(walk):
    cls = fresh(Box, __transfer__=lambda s, visit: type(s)(visit("x", s.x), visit(s.key, s.y)))
    good, bad = cls(t(), t()), cls(t(), t())
    good.key, bad.key, cls.key = "y", "x", "y"
    walk(good)
    with pytest.raises(RegistrationError, match="two children"):
        walk(bad)


BAD_OPERATIONS = {
    "size of 99": {"batch_size": lambda obj: 99},
    "size of None": {"batch_size": lambda obj: None},
    "no concat": {"batch_size": lambda obj: 99, "concat": lambda obj, others: None},
    "concat drops": {"concat": lambda obj, others: obj},
    "concat swaps": {"concat": lambda obj, others: ops.concat.dispatch(Graph)(others[0], [obj])},
    "split repeats": {"split": lambda obj, sizes: [obj for _ in sizes]},
    "collate drops": {"collate": lambda obj, others: obj},
    "uncollate drops": {"uncollate": lambda obj: [obj]},
}


@pytest.mark.parametrize("operations", BAD_OPERATIONS.values(), ids=BAD_OPERATIONS)
def test_check_collection_checks_the_batching_operations(operations):
    cls = fresh(Graph)
    for name, operation in operations.items():
        getattr(ops, name).register(cls, operation)
    with pytest.raises(AssertionError, match=r"'batching'|'same class'"):
        check_collection(cls(torch.rand(4), torch.rand(4)))


def picked(obj, indices):
    return tr.apply(lambda x: x[indices], obj)


def write(obj, indices, other):
    obj.x[indices] = other.x


ROW_OPERATIONS = {
    "batch_size": lambda obj: len(obj.x),
    "take": picked,
    "concat": lambda obj, others: tr.apply(lambda *parts: torch.cat(parts), obj, *others),
}
WRONG_ROWS = {
    "take gives all": {"take": lambda obj, indices: obj},
    "take gives the first": {"take": lambda obj, indices: picked(obj, slice(len(indices)))},
    "take sorts": {"take": lambda obj, indices: picked(obj, indices.sort().values)},
    "take drops repeats": {"take": lambda obj, indices: picked(obj, indices.unique())},
    "put does nothing": {"put": lambda obj, indices, other: None},
    "put sorts": {"put": lambda obj, indices, other: write(obj, indices.sort().values, other)},
    "put fills": {"put": lambda obj, indices, other: obj.x.fill_(other.x[0])},
}


@pytest.mark.parametrize("dtype", [torch.float, torch.long])
@pytest.mark.parametrize("wrong", WRONG_ROWS.values(), ids=WRONG_ROWS)
def test_check_collection_follows_the_rows_through_take_and_put(wrong, dtype):
    def sample(**operations):
        cls = fresh(Graph)
        for name, operation in {**ROW_OPERATIONS, **operations}.items():
            getattr(ops, name).register(cls, operation)
        return cls(torch.arange(4, dtype=dtype), None)

    check_collection(sample())
    check_collection(sample(put=write))
    with pytest.raises(AssertionError, match="'batching'"):
        check_collection(sample(**wrong))


@pytest.mark.parametrize("wrong", [None, {"x": 1}, Graph(1, 2)], ids=["None", "dict", "parent"])
def test_a_result_of_the_wrong_class_is_an_error(wrong):
    cls = fresh(Graph)
    ops.concat.register(cls)(lambda obj, others: wrong)
    ops.split.register(cls)(lambda obj, sizes: [wrong for _ in sizes])
    batch = {"k": cls(t(), t())}
    for call in (lambda: tr.concat([batch, batch]), lambda: tr.split(batch, 1)):
        with pytest.raises(RebuildError, match=r"At batch\['k'\]"):
            call()


def test_structures_differ_if_their_frames_do():
    cls = described(fresh(Box), written_by_hand)
    first, same_unit, other_unit = (tr.flatten(cls(t(), unit))[1] for unit in (1, 1, 1000))
    assert first == same_unit
    assert first != other_unit


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"close": lambda children, frame: None}, "returned a NoneType"),
        ({"close": lambda children, frame: Box(1, 2)}, "returned a Box"),
        ({"open": lambda box: {"x": box.x}}, "a dict of children and then a frame"),
        ({"open": lambda box: ([box.x], None)}, "a dict of children and then a frame"),
        ({"kind": "record"}, "takes a kind"),
        ({"rules": {"x": "dtype"}}, "map names to"),
        ({"rules": {0: Keep.DTYPE}}, "map names to"),
    ],
)
def test_mistakes_in_a_form_are_explained(change, complaint):
    cls = described(fresh(Box), lambda cls: replace(written_by_hand(cls), **change))
    with pytest.raises(tr.TransferableError, match=complaint):
        tr.transfer([cls(t(), 0)], "meta")


def test_a_form_belongs_to_its_class_and_its_handler():
    with pytest.raises(RegistrationError, match="another class"):
        tr.leaves(described(fresh(Box), lambda cls: forms.record(Box))(1, 2))
    with pytest.raises(RegistrationError, match="Return it from"):
        tr.register_collection(Box)(forms.record(Box))


@pytest.mark.parametrize("options", [{"is_transparent": True}, {"rules": {"typo": Keep.DTYPE}}])
def test_check_collection_does_not_take_a_forms_word(options):
    with pytest.raises(AssertionError, match="'complete form'"):
        check_collection(described(fresh(Box), lambda c: written_by_hand(c, **options))(t(), t()))


def pass_through(operation, cls):
    base = operation.dispatch(cls)
    operation.register(cls)(lambda *arguments: base(*arguments))


STRUCTURAL = [ops.children, ops.rebuild, ops.map, ops.transfer]


@pytest.mark.parametrize("operation", STRUCTURAL, ids=repr)
def test_an_old_implementation_serves_subclasses(operation):
    parent = make_dataclass("Parent", ["x"])
    child = make_dataclass("Child", ["y"], bases=(parent,))
    pass_through(operation, parent)
    assert tr.collate([child(t(), 1), child(t(), 2)]).y.tolist() == [1, 2]
    assert same(tr.transfer(child(t(), 1), torch.half), child(t().half(), 1))


@pytest.mark.parametrize("operation", STRUCTURAL, ids=repr)
def test_a_pass_through_keeps_the_own_to_and_the_target(operation):
    own = make_dataclass("Own", ["x"], namespace={"to": lambda self, device: type(self)("own")})
    aware = fresh(Box, __transfer__=lambda s, visit: type(s)(visit("x", s.x), visit.target))
    pass_through(operation, own)
    pass_through(operation, aware)
    assert tr.transfer(own(t()), "meta").x == "own"
    for batch in (aware(t(), None), tr.pack(aware(t(), None))):
        moved = tr.transfer(batch, "meta")
        assert getattr(moved, "unpack", lambda moved=moved: moved)().y.device.type == "meta"


def test_a_mapping_whose_rebuild_needs_every_child_keeps_them():
    cls = fresh(dict)
    ops.children.register(cls)(lambda pair: dict(pair))
    ops.rebuild.register(cls)(lambda pair, children: cls(x=children["x"]))
    assert tr.apply_to_collection(cls(x=1), int, print, include_none=False) == {"x": 1}


def test_a_named_child_of_a_list_reads_as_an_attribute():
    batch = fresh(list, __transfer__=lambda self, visit: (visit("w", t()), self)[1])()
    assert paths(batch) == [".w"]
