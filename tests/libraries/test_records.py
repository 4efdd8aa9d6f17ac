"""pydantic and msgspec, and how TensorDicts compare."""

import pickle
from functools import cached_property
from typing import Annotated

import msgspec
import pydantic
import pydantic.v1
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass
from torch import Tensor

import transferable as tr
from tests.support import paths, t
from transferable.testing import assert_close, check_collection

HOOKS = []


class Model(pydantic.BaseModel, frozen=True, extra="allow", arbitrary_types_allowed=True):
    x: Tensor
    lengths: Annotated[Tensor, tr.Keep.DEVICE]
    n: int = 0
    _private: Tensor = pydantic.PrivateAttr(default_factory=t)
    _count: int = 0

    @pydantic.model_validator(mode="after")
    def hook(self):
        HOOKS.append(self)
        return self

    @cached_property
    def device(self):
        return self.x.device


class Struct(msgspec.Struct, frozen=True, dict=True, cache_hash=True, kw_only=True):
    x: Tensor
    lengths: Annotated[Tensor, tr.Keep.DEVICE]
    n: int = 0

    def __post_init__(self):
        HOOKS.append(len(self.x))

    @cached_property
    def device(self):
        return self.x.device


@pytest.mark.parametrize("cls", [Model, Struct])
def test_records(cls):
    record = cls(x=t(), lengths=t(1, 2))
    assert record.device.type == "cpu"
    HOOKS.clear()
    check_collection(record)
    moved = tr.transfer(record, "meta", torch.half, strict=True)
    assert (moved.device.type, moved.x.dtype) == ("meta", torch.half)
    assert moved.lengths is record.lengths
    assert tr.apply(lambda n: n + 1, record, on=int).n == 1
    assert not HOOKS
    assert torch.equal(pickle.loads(pickle.dumps(tr.pack(record))).unpack().x, record.x)
    assert tr.collate([record, record]).x.shape == (2, 2)


def test_pydantic_extras_private_attributes_and_fields_set():
    model = Model(x=t(), lengths=t(), bonus=[t()])
    assert paths(model) == [".x", ".lengths", ".bonus[0]", "._private"]
    moved = tr.transfer(model, "meta")
    assert moved.bonus[0].is_meta
    assert moved._private.is_meta
    assert moved.model_fields_set == {"x", "lengths", "bonus"}
    assert moved.model_fields_set is not model.model_fields_set
    assert tr.apply(lambda n: n + 1, model, on=int)._count == 0


def test_pydantic_root_model():
    assert tr.apply(lambda n: -n, pydantic.RootModel[list[int]]([1]), on=int).root == [-1]


def test_msgspec_hash_and_other_state():
    class Counted(msgspec.Struct, frozen=True, dict=True, cache_hash=True):
        n: int

    record = Counted(1)
    vars(record)["extra"] = t()
    hash(record)
    assert hash(tr.apply(lambda n: n + 1, record, on=int)) == hash(Counted(2))
    assert tr.transfer(record, "meta").extra.is_meta


def test_pydantic_v1():
    class Old(pydantic.v1.BaseModel):
        x: object
        n: int = 0

    model = Old(x=t())
    moved = tr.transfer(model, "meta")
    assert (moved.x.is_meta, moved.__fields_set__) == (True, {"x"})
    assert moved.__fields_set__ is not model.__fields_set__


@tensorclass
class Step:
    x: Tensor


@pytest.mark.parametrize("cls", [TensorDict, Step])
def test_the_dimensions_of_tensordicts_are_compared(cls):
    def make(batch_size=(2,), names=None):
        return cls(x=torch.ones(2, 3), batch_size=batch_size, names=names)

    assert_close(make(), make().lock_())
    with pytest.raises(AssertionError, match=r"batch\.batch_size: got torch.Size\(\[2, 3\]\)"):
        assert_close(make((2, 3)), make())
    with pytest.raises(AssertionError, match=r"batch\.names: got \['time'\]"):
        assert_close(make(names=["time"]), make())


def test_lazy_stacks_of_the_same_members_differ_by_their_dimension():
    members = [TensorDict(x=t() + n, batch_size=[2]) for n in (0, 10)]
    with pytest.raises(AssertionError, match="stack_dim"):
        assert_close(*[LazyStackedTensorDict(*members, stack_dim=dim) for dim in (0, 1)])
