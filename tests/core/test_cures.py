"""The errors of walks, rules, moves and descriptions are provoked, and their cures followed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from datetime import date
from functools import reduce
from typing import Annotated, TypedDict

import pytest
import torch
from torch import Tensor, nn

import transferable as tr
from tests.core.following import case, follow, plain
from tests.support import t
from transferable import Keep, RebuildError, RegistrationError, forms, transfer


def doubled(batch, **options):
    return tr.apply(lambda x: x * 2, batch, **options)


def cast(batch, **options):
    return transfer(batch, torch.half, **options)


def record(annotation, value):
    return make_dataclass("Record", [("x", annotation)])(value)


def deep(levels, width=1):
    return reduce(lambda inner, _: [inner] * width, range(levels), t())


class Box:
    def __init__(self, x):
        self.x = x


class Ruled(TypedDict):
    x: Annotated[Tensor, Keep.DTYPE]


class Unruled(TypedDict):
    x: Tensor


@dataclass
class Batch(tr.BatchMixin):
    x: Tensor


class Model(tr.DeviceDtypeModuleMixin):
    pass


def with_batch(name, value):
    model = Model()
    model.register_batch(name, value)
    return model


def with_attribute(value):
    model = Model()
    model.prior = value
    return model


def packed(*values, **options):
    return tr.pack({"x": t(*values)}, **options)


# fmt: off
CASES = [
    case("levels deep. Flatten it, or mark", lambda: cast({"x": deep(2000), "y": t()}),
         lambda: cast({"x": deep(2000), "y": t()}, keep={"x": Keep.AS_IS})["y"].dtype, torch.half),
    case("mark the field that shares them", lambda: cast({"x": deep(60, 2), "y": t()}),
         lambda: cast({"x": deep(60, 2), "y": t()}, keep={"x": Keep.AS_IS})["y"].dtype, torch.half),
    case("pad= maps field names", lambda: tr.collate([{"x": t(1)}, {"x": t(2, 3)}], pad="x"),
         lambda: tr.collate([{"x": t(1)}, {"x": t(2, 3)}], pad={"x": 9}), {"x": [[1, 9], [2, 3]]}),
    case("is not a CUDA device", lambda: Batch(t()).cuda("cpu"),
         lambda: Batch(t()).to("cpu"), {"x": [1, 2]}),
    case("Give the rule to the whole object",
         lambda: cast({"layer": nn.Linear(1, 1)}, keep={"weight": Keep.DTYPE}),
         lambda: cast({"layer": nn.Linear(1, 1)}, keep={"layer": Keep.DTYPE})["layer"].weight.dtype,
         torch.float),
    case("annotate the tuple, not one item",
         lambda: cast(record(tuple[Annotated[Tensor, Keep.DTYPE], Tensor], (t(), t()))),
         lambda: cast(record(Annotated[tuple[Tensor, Tensor], Keep.DTYPE], (t(), t()))).x[0].dtype,
         torch.float),
    case("Use a dataclass, or give the rule in keep=", lambda: cast(record(Ruled, Ruled(x=t()))),
         lambda: cast(record(Annotated[Tensor, Keep.DTYPE], t())).x.dtype, torch.float,
         lambda: cast(record(Unruled, Unruled(x=t())), keep={"x.x": Keep.DTYPE}).x["x"].dtype,
         torch.float),
    case("that is the class. Write a rule", lambda: cast(record(Annotated[Tensor, Keep], t())),
         lambda: transfer(record(Annotated[Tensor, Keep.DEVICE], t()), "meta"), {"x": [1, 2]}),
    case("keep= maps field names", lambda: transfer({"x": t()}, "meta", keep=["x"]),
         lambda: transfer({"x": t()}, "meta", keep={"x": Keep.DEVICE}), {"x": [1, 2]},
         lambda: transfer({"x": t()}, "meta", keep=Keep.DEVICE), {"x": [1, 2]}),
    case("For any other cast, use apply", lambda: transfer([t()], dtype=torch.long),
         lambda: tr.apply(Tensor.long, [t()])[0].dtype, torch.long),
    case("the batch first and then the device", lambda: transfer("meta", [t()]),
         lambda: transfer([t()], "meta")[0].is_meta, True),
    case("Choose another name", lambda: with_batch("training", [t()]),
         lambda: with_batch("prior", [t()]).half().prior[0].dtype, torch.half),
    case("Assign it as an attribute", lambda: with_batch("prior", nn.Parameter(t())),
         lambda: with_attribute(nn.Parameter(t())).half().prior.dtype, torch.half),
    case("Pass a list of its items, or one batch", lambda: cast(iter([t()])),
         lambda: cast(list(iter([t()]))), [[1, 2]],
         lambda: list(tr.prefetch(iter([t(), t(3)]), "cpu")), [[1, 2], [3]]),
    case("Hold the tensors in a list or a dict", lambda: cast({"x": slice(t(), None)}),
         lambda: cast({"x": [t(), None]})["x"][0].dtype, torch.half,
         lambda: cast({"x": slice(t(), None)}, keep={"x": Keep.AS_IS})["x"].start.dtype,
         torch.float),
    case(r"Call .unpack\(\) on both", lambda: tr.apply(torch.add, packed(1), packed(2, 3)),
         lambda: tr.apply(torch.add, packed(1).unpack(), packed(2, 3).unpack()), {"x": [3, 4]}),
    case("a Packed has no rows", lambda: tr.take(packed(), [1]),
         lambda: tr.take(packed().unpack(), [1]), {"x": [2]}),
    case(r"Give the rules to pack\(\)", lambda: cast(packed(), keep={"x": Keep.DTYPE}),
         lambda: cast(packed(keep={"x": Keep.DTYPE})).unpack()["x"].dtype, torch.float),
    case("Put one batch in a list, or call transfer", lambda: tr.prefetch({"x": t()}, "cpu"),
         lambda: list(tr.prefetch([{"x": t()}], "cpu")), [{"x": [1, 2]}]),
    case("the function comes first", lambda: tr.apply([t()], torch.neg),
         lambda: tr.apply(torch.neg, [t()]), [[-1, -2]]),
]
# fmt: on


@pytest.mark.parametrize(("words", "refused", "cures"), CASES)
def test_each_cure_gives_the_right_result(words, refused, cures):
    follow((tr.TransferableError, TypeError, ValueError, KeyError), words, refused, cures)


@pytest.fixture
def cls():
    """A new class with an attribute `x`, which nothing describes."""
    return type("Fresh", (Box,), {})


def describe(cls, **operations):
    methods = {name: lambda _, *args, fn=fn: fn(*args) for name, fn in operations.items()}
    tr.register_collection(cls, replace=True)(type("Handler", (tr.Handler,), methods))


def visit_x(obj, visit):
    return type(obj)(visit("x", obj.x))


def written_form(cls, open_=lambda obj: ({"x": obj.x}, None), close=None):
    return forms.Form(forms.Kind.RECORD, open_, close or (lambda children, _: cls(**children)))


def children(obj):
    return {"x": obj.x}


def rebuild(obj, children):
    return type(obj)(**children)


# fmt: off
HANDLERS = {
    "gave None. Return the new object": ({"map": lambda obj, visit: None}, {"map": visit_x}),
    r"Build the result with type\(obj\)": (
        {"map": lambda obj, visit: Box(visit("x", obj.x))}, {"map": visit_x}),
    "or both `children` and `rebuild`": (
        {"children": children}, {"children": children, "rebuild": rebuild}),
    "Make it from the class that `form` is given": (
        {"form": lambda cls: forms.record(Box)}, {"form": forms.record}),
    "must return a dict of children and then a frame": (
        {"form": lambda cls: written_form(cls, open_=children)}, {"form": written_form}),
    "Return a new object of the class": (
        {"form": lambda cls: written_form(cls, close=lambda *_: 0)}, {"form": written_form}),
    "must return a transferable.forms.Form": ({"form": lambda cls: None}, {"form": written_form}),
    "fields takes names": (
        {"form": lambda cls: forms.record(cls, "x")},
        {"form": lambda cls: forms.record(cls, ("x",))}),
    "starts with an underscore": (
        {"map": visit_x, "helper": print}, {"map": visit_x, "_helper": print}),
    "defines no operation": ({}, {"map": visit_x}),
}
# fmt: on


@pytest.mark.parametrize("words", HANDLERS)
def test_a_faulty_handler(cls, words):
    def use(operations):
        describe(cls, **operations)
        return doubled(cls(t()))

    faulty, cured = HANDLERS[words]
    with pytest.raises((RegistrationError, RebuildError), match=words):
        use(faulty)
    result = use(cured)
    assert (type(result), plain(result.x)) == (cls, [2, 4])


@pytest.mark.parametrize(
    "cure",
    [
        lambda cls: dataclass(type("Data", (cls,), {"__annotations__": {"x": Tensor}})),
        lambda cls: type("Own", (cls,), {"__transfer__": visit_x}),
        tr.register_attributes,
    ],
)
def test_a_mixin_with_no_structure(cure):
    cls = type("Batch", (Box, tr.BatchMixin), {})
    with pytest.raises(RegistrationError, match="Make it a dataclass"):
        cls(t()).to(torch.half)
    assert cure(cls)(t()).to(torch.half).x.dtype == torch.half


def test_a_to_that_leaves_tensors_behind(cls):
    cls.to = lambda self, device: self
    with pytest.raises(tr.LeftBehindError, match=r"Fix its \.to, or call register_attributes"):
        transfer(cls(t()), "meta", strict=True)
    tr.register_attributes(cls)
    assert transfer(cls(t()), "meta", strict=True).x.is_meta


def test_a_description_that_leaves_tensors_behind(cls):
    describe(cls, map=lambda obj, visit: cls(obj.x))
    with pytest.raises(tr.LeftBehindError, match=r"Hand them to visit.*with a Keep rule"):
        transfer({"it": cls(t())}, "meta", strict=True)
    assert transfer({"it": cls(t())}, "meta", strict=True, keep={"it": Keep.DEVICE})["it"].x.is_cpu
    describe(cls, map=visit_x)
    assert transfer(cls(t()), "meta", strict=True).x.is_meta


def test_an_attribute_that_a_join_would_lose(cls):
    def named(x, name):
        obj = cls(x)
        obj.name = name
        return obj

    samples = [named(t(1), "a"), named(t(2), "b")]
    describe(cls, map=lambda obj, visit: named(visit("x", obj.x), obj.name))
    with pytest.raises(tr.StructureError, match="Make it a child in the description"):
        tr.collate(samples)
    assert tr.collate([{"it": x} for x in samples], keep={"it": Keep.LIST}) == {"it": samples}
    describe(cls, map=lambda obj, visit: named(visit("x", obj.x), visit("name", obj.name)))
    assert plain(vars(tr.collate(samples))) == {"x": [[1], [2]], "name": ["a", "b"]}


@pytest.mark.parametrize(
    ("base", "form", "items"), [(dict, forms.mapping, {"x": t()}), (list, forms.sequence, [t()])]
)
def test_a_record_that_is_a_container(base, form, items):
    cls = type("Items", (base,), {})
    with pytest.raises(RegistrationError, match=r"with forms\.mapping, forms\.sequence"):
        forms.record(cls)
    describe(cls, form=form)
    assert plain(doubled(cls(items))) == plain(doubled(items))


def test_a_mapping_that_computes_its_items():
    class Negated(Box, Mapping):
        def __getitem__(self, key):
            return {"minus": -self.x}[key]

        def __iter__(self):
            return iter(["minus"])

        def __len__(self):
            return 1

    describe(Negated, form=forms.mapping)
    with pytest.raises(RegistrationError, match=r"with forms\.record, or write its Form"):
        doubled(Negated(t()))
    for form in (forms.record, written_form):
        describe(Negated, form=form)
        assert plain(doubled(Negated(t()))["minus"]) == [-2, -4]


def test_a_module_whose_own_to_would_drop_imaginary_parts():
    class Phased(nn.Linear):
        def to(self, *args, **options):
            return super().to(*args, **options)

    layer = Phased(1, 1)
    layer.register_buffer("phase", t(1j))
    with pytest.raises(tr.LeftBehindError, match=r"such as \.half\(\), and mark it Keep\.DTYPE"):
        cast({"layer": layer})
    cast({"layer": layer.half()}, keep={"layer": Keep.DTYPE})
    assert (layer.weight.dtype, layer.phase.item()) == (torch.half, 1j)


def step(model, optimizer):
    """Train for a step, which must change every parameter of `model`."""
    before = [x.clone() for x in model.parameters()]
    sum(x.sum() for x in model.parameters()).backward()
    optimizer.step()
    assert not any(map(torch.equal, before, model.parameters()))


def test_an_optimizer_goes_on_training_what_was_cast():
    parameter = nn.Parameter(t())
    optimizer = torch.optim.Adam([parameter])
    with pytest.raises(tr.LeftBehindError, match="such as a ParameterList"):
        transfer((parameter, optimizer), torch.double)
    model, optimizer = transfer((nn.ParameterList([parameter]), optimizer), torch.double)
    step(model, optimizer)
    with pytest.raises(tr.LeftBehindError, match="Cast the module alone"):
        transfer((model, optimizer), torch.float)
    transfer(model, torch.float)
    optimizer.load_state_dict(optimizer.state_dict())
    step(model, optimizer)
    state = optimizer.state[model[0]]
    assert (state["exp_avg"].dtype, state["step"]) == (torch.float, 2)


def test_a_module_that_gets_new_parameters_is_moved_before_its_optimizer_is_made(request):
    # With this option, torch replaces parameters in any move, as it always does on XLA.
    set_replacing = torch.__future__.set_overwrite_module_params_on_conversion
    request.addfinalizer(lambda: set_replacing(False))
    set_replacing(True)
    model = nn.Linear(1, 1)
    with pytest.raises(tr.LeftBehindError, match="Move the module first"):
        transfer((model, torch.optim.SGD(model.parameters())), "cpu")
    model = transfer(model, "cpu")
    step(model, torch.optim.SGD(model.parameters(), lr=1))


def test_two_children_under_one_key(cls):
    def describe_with(*keys):
        describe(cls, map=lambda obj, visit: cls(list(map(visit, keys, obj.x))))

    describe_with("x", "x")
    with pytest.raises(RegistrationError, match="Give each child a key of its own"):
        tr.flatten(cls([t(1), t(2)]))
    describe_with("first", "second")
    assert plain(tr.collate([cls([t(1), t(2)])]).x) == [[[1]], [[2]]]


def test_a_class_that_keeps_its_contents_in_c():
    class Weighted(float):
        pass

    def weighted(number, x):
        obj = Weighted(number)
        obj.x = x
        return obj

    with pytest.raises(RegistrationError, match=r"in C.*Describe it with register_collection"):
        tr.register_attributes(Weighted)
    describe(Weighted, map=lambda obj, visit: weighted(obj, visit("x", obj.x)))
    result = doubled(weighted(0.5, t()))
    assert (result, plain(result.x)) == (0.5, [2, 4])


def dated(cls, x):
    """An instance of a subclass of `date`, which is written in C, with the attribute `x`."""
    obj = cls(2000, 1, 2)
    obj.x = x
    return obj


def sequence_in_c():
    methods = {"__getitem__": lambda self, at: [self.x][at], "__len__": lambda self: 1}
    return type("Dated", (date, Sequence), methods)


def record_in_c():
    return make_dataclass("Dated", [("x", Tensor)], bases=(date,), init=False)


@pytest.mark.parametrize(
    ("make_class", "words"),
    [(sequence_in_c, "from its items"), (record_in_c, "without its constructor")],
)
def test_a_class_that_only_its_constructor_can_make(make_class, words):
    cls = make_class()
    obj = dated(cls, t())
    with pytest.raises(RebuildError, match=f"{words}.*with register_collection.*register_leaf"):
        doubled(obj)
    tr.register_leaf(cls)
    assert doubled(obj) is obj
    describe(cls, map=lambda obj, visit: dated(cls, visit("x", obj.x)))
    result = doubled(obj)
    assert (result.year, plain(result.x)) == (2000, [2, 4])


@pytest.mark.parametrize("builder", [forms.mapping, forms.sequence])
def test_a_collection_whose_items_are_out_of_reach(builder):
    cls = sequence_in_c()
    with pytest.raises(RegistrationError, match=r"contents in C.*Write its Form"):
        builder(cls)
    form = written_form(cls, close=lambda children, _: dated(cls, children["x"]))
    describe(cls, form=lambda cls: form)
    assert plain(doubled(dated(cls, t()))[0]) == [2, 4]


def test_a_record_that_is_a_set():
    cls = type("Tags", (frozenset,), {})
    with pytest.raises(RegistrationError, match=r"in C.*or register_collection"):
        forms.record(cls)
    describe(cls, map=lambda obj, visit: cls(visit(at, x) for at, x in enumerate(obj)))
    assert plain([*doubled(cls([t()]))]) == [[2, 4]]
