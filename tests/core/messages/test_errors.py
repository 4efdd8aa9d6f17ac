"""The classes of errors, the paths that they carry, and the errors for cycles and depth."""

import gc
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch

import transferable as tr
from tests.samples import MAKERS, Graph, Plain
from tests.support import paths, t
from transferable import DepthError, StructureError, apply

WALKS = {
    "apply": lambda b: apply(torch.neg, b),
    "zip": lambda b: apply(torch.add, b, b),
    "zip of three": lambda b: apply(lambda *x: x[0], b, b, b),
    "with path": lambda b: tr.apply_with_path(lambda _, x: x, b),
    "leaves": tr.leaves,
    "flatten": lambda b: tr.unflatten(*tr.flatten(b)[::-1]),
    "transfer": lambda b: tr.transfer(b, "meta"),
    "keep": lambda b: tr.transfer(b, "meta", keep={"z?": tr.Keep.DTYPE}, strict=True),
    "describe": tr.describe,
    "drop none": lambda b: tr.apply_to_collection(b, torch.Tensor, abs, include_none=False),
    "drop-in zip": lambda b: tr.apply_to_collections(b, b, torch.Tensor, torch.add),
    "record_stream": lambda b: tr.record_stream(b, None) or b,
    "split": lambda b: tr.split(b, 1),
    "collate": lambda b: tr.collate([b, b]),
    "concat": lambda b: tr.concat([b, b]),
    "pack": lambda b: tr.pack(b).unpack(),
}
NESTINGS = ["Fields", "tuple", "dict", "OrderedDict", "Frozen", "Slotted", "Graph", "ByHandler"]
every_walk = pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)


def nested(name, *children):
    return tr.Fields(children) if name == "Fields" else MAKERS[name](*children)


def nest(name, depth):
    batch = t()
    for _ in range(depth):
        batch = nested(name, batch, None)
    return batch


@every_walk
@pytest.mark.parametrize("name", NESTINGS)
def test_128_levels_work_and_129_do_not(walk, name):
    assert walk(nest(name, 128)) is not None
    with pytest.raises(DepthError, match="128 levels"):
        walk(nest(name, 129))


@pytest.mark.parametrize("name", ["list", "deque"])
def test_so_it_is_for_the_sequences_that_row_functions_would_refuse(name):
    for walk in (WALKS[key] for key in WALKS.keys() - {"split", "collate", "concat"}):
        assert walk(nest(name, 128)) is not None
        with pytest.raises(DepthError, match="128 levels"):
            walk(nest(name, 129))


@every_walk
def test_a_cycle_gives_the_short_path(walk):
    batch = {"x": t(), "loop": tr.Fields([Plain(None, None)])}
    batch["loop"][0].y = batch["loop"]
    with pytest.raises(DepthError, match=r"At batch\['loop'\]\[0\].y: .*cycle.* batch\['loop'\]\."):
        walk(batch)


def test_a_cycle_through_own_to():
    class Link:
        def to(self, device):
            return tr.transfer([self.next], device)

    link = Link()
    link.next = Link()
    link.next.next = link
    with pytest.raises(DepthError, match="cycle"):
        tr.transfer(link, "meta")


def test_a_callbacks_own_recursion_stays_its_own():
    def forever(x):
        return forever(x)

    with pytest.raises(RecursionError) as caught:
        apply(forever, [t()])
    assert not isinstance(caught.value, DepthError)


@dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("error", [KeyError, AttributeError, StopIteration, FrozenError])
def test_a_foreign_error_keeps_its_class_and_gains_the_path(make, error):
    def fail(leaf, *_):
        if leaf.item() == 2:
            raise error(3)
        return leaf

    batch = [make(t(1.0), t(2.0))]
    for others in ((), (batch,)):
        with pytest.raises(error) as caught:
            apply(fail, batch, *others)
        assert caught.value.__notes__ == [f"transferable: raised at batch{paths(batch)[1]}"]


def test_an_error_from_torch_gains_the_path():
    with pytest.raises(NotImplementedError) as caught:
        tr.transfer({"a": Graph(1, t().to("meta"))}, "cpu")
    assert "batch['a'].y" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("cls", "builtin"),
    [
        (tr.StructureError, ValueError),
        (tr.RebuildError, TypeError),
        (tr.RegistrationError, TypeError),
        (tr.LeftBehindError, RuntimeError),
        (tr.DepthError, RecursionError),
    ],
)
def test_hierarchy(cls, builtin):
    loaded = pickle.loads(pickle.dumps(cls("text")))
    assert isinstance(loaded, builtin)
    assert isinstance(loaded, tr.TransferableError)
    assert str(loaded) == "text"


def test_the_path_survives_pickle():
    with pytest.raises(StructureError) as caught:
        apply(torch.add, {"a": [t()]}, {"a": []})
    loaded = pickle.loads(pickle.dumps(caught.value))
    assert (str(loaded), str(loaded.path)) == (str(caught.value), "['a']")


@every_walk
def test_a_walk_leaves_no_cycles_and_keeps_no_tensor(walk):
    def make(x):
        return [nested(name, x, x) for name in NESTINGS]

    walk(make(t()))
    walk(make(t()))
    gc.collect()
    gc.disable()
    try:
        x = t()
        watched = weakref.ref(x)
        walk(make(x))
        del x
        assert watched() is None
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("function", [tr.apply, tr.apply_with_path])
def test_swapped_arguments(function):
    with pytest.raises(TypeError, match="function comes first and then the batch, but got a dict"):
        function({"x": t()}, torch.neg)


@pytest.mark.parametrize(
    ("other", "words"), [(1, "an int"), ("x", "a str"), (object(), "an object")]
)
def test_a_message_gives_a_class_its_article(other, words):
    with pytest.raises(StructureError, match=f"a dict cannot be paired with {words}\\."):
        tr.collate([{"x": t()}, other])
