"""What the `Keep` rules do, from annotations and from `keep=`."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Annotated, Final, Literal, NamedTuple, NewType, TypeVar

import attrs
import pytest
import torch
from torch import Tensor
from typing_extensions import TypeAliasType

import transferable as tr
from tests.samples import Box, Graph, Plain, Point
from tests.support import paths, t
from transferable import Keep, RegistrationError, transfer

T = TypeVar("T")
OnHost = Annotated[Tensor, Keep.DEVICE]
Lazy = TypeAliasType("Lazy", Annotated[T, Keep.DEVICE], type_params=(T,))
Exact = NewType("Exact", Annotated[Tensor, Keep.DTYPE])
Tree = list["Tree"] | Tensor


def state(tensor):
    return tensor.device.type, tensor.dtype


def moved(batch, **options):
    return transfer(batch, "meta", torch.half, strict=True, **options)


@dataclass(frozen=True)
class AsDataclass:
    x: Annotated[Tensor, Keep.DEVICE]
    y: Annotated[Tensor, "note", Keep.DTYPE]


@dataclass(frozen=True)
class Inherited(AsDataclass):
    other: KeepAliveNotImported = None  # noqa: F821
    mode: Literal["Keep"] = "Keep"
    tree: Tree = None


class AsNamedTuple(NamedTuple):
    x: OnHost
    y: Exact | None


@attrs.frozen
class AsAttrs:
    x: Final[Lazy[Tensor]]
    y: Annotated[Tensor | None, Keep.DTYPE]


@attrs.define
class AsOldAttrs:
    x = attrs.field(type=OnHost)
    y = attrs.field(type=Annotated[Tensor, Keep.DTYPE])


class AsProtocol(Graph):
    x: OnHost
    y: Annotated[Tensor, Keep.DTYPE]


@tr.register_attributes
class AsAttributes(Box):
    x: OnHost
    y: Annotated[Tensor, Keep.DTYPE]


@pytest.mark.parametrize(
    "cls", [AsDataclass, Inherited, AsNamedTuple, AsAttrs, AsOldAttrs, AsProtocol, AsAttributes]
)
def test_annotations(cls):
    shared = t(1001.0)
    for result in (moved(cls(shared, shared)), moved(tr.pack(cls(shared, shared))).unpack()):
        assert (state(result.x), state(result.y)) == (("cpu", torch.half), ("meta", torch.float))
    assert transfer(cls(shared, shared), torch.bfloat16).y.item() == 1001


def test_a_subclass_can_lift_a_rule():
    @dataclass(frozen=True)
    class Lifted(AsDataclass):
        x: Tensor

    assert moved(Lifted(t(), t())).x.is_meta


def test_a_rule_on_the_items_covers_the_field():
    @dataclass
    class Many:
        items: tuple[OnHost, ...]

    assert moved(Many((t(),))).items[0].is_cpu


@pytest.mark.parametrize("text", ["Annotated[Tensor, Keep.DEVIC]", "tuple[Tensor, OnHost]"])
def test_a_rule_that_cannot_be_obeyed_is_an_error(text):
    cls = dataclass(type("Broken", (), {"__annotations__": {"x": text}, "__module__": __name__}))
    with pytest.raises(RegistrationError, match=r"batch\[0\].*Broken.x"):
        transfer([cls(t())], "meta")


def test_names_match_at_any_depth_and_cover_what_is_beneath():
    batch = [{"a": Plain({"deep": [t()]}, t())}, Graph(t(), t())]
    result = moved(batch, keep={"x": Keep.DEVICE, "deep": Keep.DTYPE})
    assert result[0]["a"].x["deep"][0] is batch[0]["a"].x["deep"][0]
    assert [leaf.is_meta for leaf in tr.leaves(result)] == [False, True, False, True]


def test_ints_match_the_outermost_sequence_only():
    for batch in ((t(), [t(), t()], {0: t()}), Point(t(), [t(), t(), t()])):
        result = moved(batch, keep={0: Keep.DEVICE})
        assert [leaf.is_meta for leaf in tr.leaves(result)] == [False, True, True, True]


def test_a_rule_on_an_object_with_its_own_to():
    class Own:
        def to(self, device):
            raise AssertionError("there is nothing to tell it")

    batch = {"own": Own()}
    assert transfer(batch, "meta", torch.half, keep={"own": Keep.DEVICE}) == batch


@dataclass
class WithContext:
    x: Tensor
    context: Annotated[object, Keep.AS_IS]


def test_as_is_is_never_entered_or_copied():
    context = [t(1.0, 2.0, 3.0)]
    context.append(context)
    batch = WithContext(t(), context)
    results = [
        *(moved(batch), tr.detach(batch), tr.apply(torch.add, batch, WithContext(t(), 0))),
        *(tr.unflatten(*tr.flatten(batch)[::-1]), tr.pack(batch).unpack()),
        *(tr.collate([batch, batch]), tr.concat([batch, batch]), *tr.split(batch, 1)),
        tr.apply_to_collection(batch, Tensor, abs, include_none=False),
    ]
    assert all(result.context is context for result in results)
    assert paths(batch) == [".x"]
    assert "Keep.AS_IS" in tr.describe(batch)


@pytest.mark.parametrize("keep", [["x"], {"x": "DEVICE"}, {1.5: Keep.DEVICE}, "DEVICE"])
def test_bad_rules(keep):
    with pytest.raises(TypeError, match="keep= maps field names"):
        transfer([], "cpu", keep=keep)


def test_the_signature_of_pad_shows_the_real_defaults():
    shown = {
        name: repr(each.default) for name, each in inspect.signature(tr.Pad).parameters.items()
    }
    assert shown == {name: repr(getattr(tr.Pad(), name)) for name in shown}
    assert (shown["side"], shown["multiple_of"]) == ("'right'", "1")
