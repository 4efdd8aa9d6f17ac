"""Registering and unregistering types, and which description of a class wins."""

import gc
import importlib
import sys
import threading
import weakref
from abc import ABC
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.utils import _pytree

import transferable as tr
from tests.samples import Box, ByFunction, ByHandler, Graph
from tests.support import paths, same, t
from transferable import (
    Handler,
    RebuildError,
    RegistrationError,
    apply,
    ops,
    register_attributes,
    register_collection,
    register_leaf,
    transfer,
    unregister,
)


def fresh(*bases, **namespace):
    return type("Fresh", bases or (Box,), namespace)


def only_x(box, visit):
    return type(box)(visit("x", box.x), box.y)


def only_y(box, visit):
    return type(box)(box.x, visit("y", box.y))


def walked(cls):
    return paths(cls(t(), t()))


def test_takes_effect_at_once_and_can_be_undone():
    cls = fresh()
    batch = [cls(t(), t())]
    assert tr.leaves(batch) == []
    assert register_collection(cls)(only_x) is only_x
    assert transfer(batch, "meta")[0].x.is_meta
    unregister(cls)
    unregister(cls)
    assert apply(torch.neg, batch)[0] is batch[0]


def test_protocol_is_runtime_checkable():
    assert isinstance(Graph(1, 2), tr.Transferable)
    assert not isinstance(Box(1, 2), tr.Transferable)


def test_target_is_set_only_while_a_transfer_builds():
    seen = []
    cls = fresh(__transfer__=lambda self, visit: seen.append(visit.target) or only_x(self, visit))
    batch = cls(t(), 1)
    apply(torch.neg, batch), apply(torch.add, batch, batch), tr.flatten(batch), tr.split(batch, 1)
    assert set(seen) == {None}
    transfer(batch, "meta", torch.half, non_blocking=True)
    assert seen[-1] == tr.Target(torch.device("meta"), torch.half, True)


def test_within_a_class_registration_then_protocol_then_to():
    cls = fresh(__transfer__=only_y, to=lambda self, device: "own")
    assert transfer(cls(t(), t()), "meta").y.is_meta
    register_collection(cls)(only_x)
    assert walked(cls) == [".x"]


def test_the_nearest_class_wins():
    parent = register_attributes(fresh())
    assert walked(fresh(parent, __transfer__=only_y)) == [".y"]
    child = fresh(parent, to=lambda self, device: "own")
    assert transfer(child(t(), t()), "meta") == "own"
    assert walked(child) == [".x", ".y"]
    assert transfer(register_attributes(fresh(child))(t(), t()), "meta").x.is_meta


def test_families_newest_first_asked_once_and_below_real_bases(temporary):
    cls, asked = dataclass(fresh(__annotations__={"x": object, "y": object})), []
    register_collection(when=temporary(lambda c: asked.append(c) or c is cls))(only_x)
    assert walked(cls) == [".x"]
    register_collection(when=temporary(lambda c: c is cls))(only_y)
    assert walked(cls) == [".y"]
    register_attributes(cls)
    assert walked(cls) == [".x", ".y"]
    assert asked.count(cls) == 1


def test_a_family_outranks_to_only_if_it_registers_transfer(temporary):
    cls = fresh(to=lambda self, device: "own")
    register_collection(when=temporary(lambda c: c is cls))(only_x)
    assert transfer(cls(1, 2), "meta") == "own"

    @register_collection(when=temporary(lambda c: issubclass(c, cls)))
    class Mover(Handler):
        def transfer(self, obj, target):
            return "family"

    assert transfer(cls(1, 2), "meta") == "family"
    assert walked(cls) == [".x"]


def test_virtual_subclasses_of_registered_abcs(temporary):
    older, newer, cls = temporary(fresh(ABC)), temporary(fresh(ABC)), fresh()
    register_collection(older)(only_x)
    register_collection(newer)(only_y)
    assert walked(cls) == []
    older.register(cls)
    assert walked(cls) == [".x"]
    newer.register(cls)
    assert walked(cls) == [".y"]


@pytest.mark.parametrize("keyed", [False, True])
def test_torchs_pytree_is_the_last_resort(keyed):
    cls = fresh()
    assert walked(cls) == []
    with_keys = (lambda box: ([(_pytree.GetAttrKey("x"), box.x)], box.y)) if keyed else None
    _pytree.register_pytree_node(
        cls, lambda box: ([box.x], box.y), lambda xs, y: cls(*xs, y), flatten_with_keys_fn=with_keys
    )
    assert walked(cls) == [".x" if keyed else "[0]"]
    assert transfer(cls(t(), 1), "meta").x.is_meta


def test_register_leaf_never_enters_and_never_calls_to():
    cls = register_leaf(dataclass(fresh(__annotations__={"x": object}, to=lambda *_: 1 / 0)))
    batch = cls(t())
    assert transfer([batch], "meta", strict=True)[0] is batch
    assert tr.leaves(batch) == []


def test_overriding_a_shipped_handler_is_silent_and_reversible(temporary):
    register_leaf(temporary(SimpleNamespace))
    assert paths(SimpleNamespace(x=t())) == []
    unregister(SimpleNamespace)
    assert paths(SimpleNamespace(x=t())) == [".x"]


def test_a_clash_needs_replace():
    cls = fresh()
    register_collection(cls)(only_x)
    register_collection(cls)(only_x)
    for clash in (lambda: register_collection(cls)(only_y), lambda: register_leaf(cls)):
        with pytest.raises(RegistrationError, match=r"only_x.*replace=True"):
            clash()
    assert walked(cls) == [".x"]
    register_collection(cls, replace=True)(only_y)
    assert walked(cls) == [".y"]
    ops.map.register(cls, only_x)
    with pytest.raises(RegistrationError):
        ops.map.register(cls, only_y)
    ops.map.register(cls, only_y, replace=True)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        names.add(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_a_dotted_name_imports_nothing_and_waits_for_its_library(write_module, temporary):
    write_module("late_inner", "from tests.samples import Box\nclass Batch(Box): pass")
    write_module("late", "from late_inner import Batch as Exported")
    register_collection(temporary("late.Exported"))(only_x)
    apply(torch.neg, [fresh()(1, 2)])
    assert "late" not in sys.modules
    cls = importlib.import_module("late").Exported
    assert walked(cls) == [".x"]
    with pytest.raises(RegistrationError):
        register_collection(cls)(only_y)


@pytest.mark.parametrize("subject", ["Foreign", "when=lambda c: c is Foreign"])
def test_a_reload_replaces_silently(write_module, subject):
    write_module("foreign", "from tests.samples import Box\nclass Foreign(Box): pass")
    text = (
        "from foreign import Foreign\nfrom transferable import register_collection\n"
        f"@register_collection({subject})\n"
        "def handler(box, visit): return Foreign(visit('KEY', box.x), box.y)"
    )
    write_module("handlers", text.replace("KEY", "old"))
    module = importlib.import_module("handlers")
    assert walked(module.Foreign) == [".old"]
    write_module("handlers", text.replace("KEY", "newer"))
    assert walked(importlib.reload(module).Foreign) == [".newer"]


def test_registration_from_many_threads():
    barrier = threading.Barrier(8)

    def work(_):
        barrier.wait()
        for _ in range(25):
            cls = fresh()
            batch = [{"k": cls(t(1.0), 0)}]
            assert apply(torch.neg, batch)[0]["k"].x.item() == 1
            register_collection(cls)(only_x)
            assert apply(torch.neg, batch)[0]["k"].x.item() == -1
        return True

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_a_registration_during_a_lookup_is_not_lost(temporary):
    cls = fresh()

    def register_meanwhile(candidate):
        if candidate is cls:
            register_collection(cls)(only_x)

    register_collection(when=temporary(register_meanwhile))(only_y)
    apply(torch.neg, cls(t(), t()))
    assert apply(torch.neg, cls(t(1.0), t())).x.item() == -1


def test_classes_made_on_the_fly_do_not_pile_up():
    watched = []
    for _ in range(800):
        cls = make_dataclass("Temporary", ["x"])
        transfer(apply(torch.neg, cls(t())), "meta")
        watched.append(weakref.ref(cls))
    gc.collect()
    assert sum(ref() is not None for ref in watched) <= 300


@pytest.mark.parametrize(
    ("namespace", "complaint"),
    [
        ({}, "no operation"),
        ({"children": lambda self, obj: {}}, "no `rebuild`"),
        ({"rebuild": lambda self, obj, children: obj}, "no `children`"),
        ({"map": lambda self, obj, visit: obj, "tranfer": lambda *_: 0}, "Did you mean `transfer`"),
        ({"map": lambda self, obj: obj}, "2 argument"),
    ],
)
def test_bad_handlers(namespace, complaint):
    with pytest.raises(RegistrationError, match=complaint):
        register_collection(fresh())(type("Bad", (Handler,), namespace))


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: register_collection(),
        lambda: register_collection(Box, when=bool),
        lambda: register_collection(when=Box),
        lambda: register_collection(only_x),
        lambda: register_collection("Box"),
        lambda: register_collection("os.getcwd"),
        lambda: register_collection(Box)(3),
        lambda: register_leaf(Box(1, 2)),
        lambda: tr.register_pytree("Box"),
    ],
)
def test_bad_arguments(attempt):
    with pytest.raises(RegistrationError):
        attempt()


def test_operations_can_be_registered_one_at_a_time():
    cls = fresh()
    ops.children.register(cls)(lambda box: {"y": box.y})
    with pytest.raises(RegistrationError, match="no `rebuild`"):
        apply(torch.neg, cls(t(), t()))
    ops.transfer.register(cls)(lambda box, target: "moved")
    ops.rebuild.register(cls)(lambda box, children: cls(box.x, children["y"]))
    assert walked(cls) == [".y"]
    ops.map.register(cls, only_y)
    assert transfer(cls(1, 2), "meta") == "moved"


@pytest.mark.parametrize("is_asked", [False, True])
def test_asking_for_an_implementation_changes_no_later_registration(is_asked):
    def with_own_to(*bases):
        cls = fresh(*bases, to=lambda self, device: "own")
        if is_asked:
            ops.map.dispatch(cls)
        return cls

    described, overridden, unknown = with_own_to(Graph), with_own_to(Graph), with_own_to()
    register_collection(described)(only_x)
    ops.map.register(overridden, only_x)
    ops.map.register(unknown, only_x)
    assert transfer(described(t(), 0), "meta").x.is_meta
    assert transfer(unknown(t(), 0), "meta").x.is_meta
    assert transfer(overridden(t(), 0), "meta") == "own"


def test_a_key_visited_twice_is_an_error():
    cls = fresh(__transfer__=lambda s, visit: type(s)(visit("x", s.x), visit("x", s.y)))
    with pytest.raises(RegistrationError, match="two children"):
        tr.flatten(cls(t(), t()))


def test_a_nearer_half_is_never_bypassed():
    cls, calls = fresh(Graph), []
    ops.zip.register(parent := fresh(Graph))(lambda *_: 1 / 0)
    for each in (cls, fresh(parent), dataclass(fresh(__annotations__={"x": 0, "y": 0}))):
        default = ops.rebuild.dispatch(each)
        ops.rebuild.register(each)(lambda o, c, default=default: calls.append(o) or default(o, c))
        batch = each(t(1.0), t())
        calls.clear()
        assert apply(torch.add, batch, batch).x.item() == 2
        assert apply(torch.neg, batch).x.item() == -1
        assert transfer(batch, "meta").y.is_meta
        assert len(calls) == 3


def test_a_handlers_inherited_map_yields_to_its_own_children():
    class Mapper(Handler):
        def map(self, box, visit):
            return only_y(only_x(box, visit), visit)

    class Narrower(Mapper):
        def children(self, box):
            return {"y": box.y}

    cls = fresh()
    register_collection(cls)(Narrower)
    assert walked(cls) == [".y"]


def test_narrower_children_keep_the_rest():
    cls = fresh(dict)
    ops.children.register(cls)(lambda obj: {"a": obj["a"]})
    result = transfer(cls(a=t(), b=t()), "meta")
    assert (result["a"].is_meta, result["b"].is_meta) == (True, False)


def test_a_registered_zip():
    cls = register_attributes(fresh())
    ops.zip.register(cls)(lambda box, others, visit: cls(visit("x", box.x, others[0].y), box.y))
    assert apply(torch.add, [cls(t(1.0), 0)], [cls(0, t(5.0))])[0].x.item() == 6
    with pytest.raises(tr.StructureError):
        apply(torch.add, cls(t(), 0), None)


@pytest.mark.parametrize("parent", [ByFunction, ByHandler])
def test_a_subclass_never_comes_back_as_its_parent(parent):
    batch = {"k": fresh(parent)(t(), t())}
    for walk in (
        lambda: apply(torch.neg, batch),
        lambda: apply(torch.add, batch, batch),
        lambda: transfer(batch, "meta"),
        lambda: tr.split(batch, 1),
        lambda: tr.pack(batch).unpack(),
    ):
        with pytest.raises(RebuildError, match=r"\['k'\].*parent class"):
            walk()


def test_a_missing_return_is_explained():
    with pytest.raises(RebuildError, match="None"):
        apply(torch.neg, fresh(__transfer__=lambda self, visit: None)(1, 2))


def test_operations_work_on_one_level():
    batch = Graph([t(1.0)], t(2.0))
    assert list(ops.children(batch)) == ["x", "y"]
    assert ops.children(3) == {}
    assert ops.map(None, lambda *_: 0) is None
    assert ops.rebuild({"a": 1}, {"a": 2}) == {"a": 2}
    assert ops.map([[1], 2], lambda key, child: (key, child)) == [(0, [1]), (1, 2)]
    assert ops.zip({"a": 1}, [{"a": 2}], lambda *seen: seen) == {"a": ("a", 1, 2)}
    assert ops.transfer(batch, tr.Target(torch.device("meta"))).x[0].is_meta
    assert ops.transfer(t(), tr.Target(dtype=torch.half)).dtype == torch.half
    batch.x = tr.Fields(batch.x)
    assert ops.batch_size(batch) == 1
    assert same(ops.split(ops.concat(batch, [batch]), [1, 1]), [batch, batch])
    assert ops.collate(batch, [batch]).y.shape == (2, 1)
    assert repr(ops.zip) == "<operation transferable.ops.zip>"


def test_a_family_holds_until_its_predicate_is_unregistered(temporary):
    wide, narrow = fresh(), fresh()
    register_collection(when=(earlier := temporary(lambda c: c in (wide, narrow))))(only_x)
    register_collection(when=temporary(lambda c: c is narrow))(only_x)
    assert walked(wide) == walked(narrow) == [".x"]
    unregister(earlier)
    assert (walked(wide), walked(narrow)) == ([], [".x"])
