"""Checked by mypy and pyright, never run. A needless ignore fails, so each asserts an error."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypedDict, assert_type

import attrs
import msgspec
import numpy as np
import pydantic
import torch
from torch.utils.data import DataLoader, Dataset

import transferable as tr


@dataclass
class Batch(tr.BatchMixin):
    x: torch.Tensor

    def __transfer__(self, visit: tr.Visitor) -> Self:
        return type(self)(assert_type(visit("x", self.x), torch.Tensor))


class Other:
    pass


batch = Batch(torch.ones(1))
protocol: tr.Transferable = batch
not_protocol: tr.Transferable = Other()  # type: ignore[assignment]

assert_type(tr.transfer(batch, "cpu", keep={"x": tr.Keep.DTYPE, 0: tr.Keep.DEVICE}), Batch)
assert_type(tr.apply(torch.neg, [batch]), list[Batch])
assert_type(batch.to(torch.half).cpu().pin_memory(), Batch)
assert_type(tr.concat(tr.split(batch, 1)), Batch)
assert_type(tr.pack(batch).to("cpu").unpack(), Batch)
assert_type(next(iter(tr.prefetch([tr.pack(batch)], "cpu"))), Batch)
assert_type(tr.ops.batch_size(batch), int)


@tr.register_collection(Batch)
def right(obj: Batch, visit: tr.Visitor) -> Batch:
    return obj


@tr.register_collection(Other)  # type: ignore[arg-type]
def wrong(obj: Batch, visit: tr.Visitor) -> Batch:
    return obj


@tr.register_collection(Batch)
class Right(tr.Handler[Batch]):
    def children(self, batch: Batch) -> dict[str, Any]:
        return {"x": batch.x}

    def rebuild(self, batch: Batch, children: Mapping[str, Any]) -> Batch:
        return Batch(children["x"])


@tr.register_collection(Other)  # type: ignore[arg-type]
class Wrong(tr.Handler[Batch]):
    def children(self, batch: Other) -> dict[str, Any]:  # type: ignore[override]
        return {}


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Named(NamedTuple):
    x: torch.Tensor


@attrs.frozen
class WithAttrs:
    x: torch.Tensor


class Model(pydantic.BaseModel):
    x: Any


class Struct(msgspec.Struct):
    x: torch.Tensor


class Visited:
    def __transfer__(self, visit: tr.Visitor) -> Self:
        return self


class Labelled(TypedDict):
    label: int


x = torch.ones(1)
frozen = Frozen(x)
counts = {"label": 1}


def records_keep_their_class(model: Model) -> None:
    assert_type(tr.collate([frozen], pad=0), Frozen)
    assert_type(tr.collate(Named(x) for _ in range(2)), Named)
    assert_type(tr.collate([WithAttrs(x)]), WithAttrs)
    assert_type(tr.collate([model]), Model)
    assert_type(tr.collate([Struct(x)]), Struct)
    assert_type(tr.collate([Visited()]), Visited)
    assert_type(tr.collate([x]), torch.Tensor)
    assert_type(tr.uncollate(frozen), list[Frozen])
    assert_type(tr.allocate(frozen, (4, 2), device="cpu"), Frozen)
    assert_type(tr.to_torch(frozen, "cpu"), Frozen)


def dicts_keep_their_keys() -> None:
    assert_type(tr.collate([counts]), dict[str, Any])
    assert_type(tr.uncollate({"name": ["a"]}), list[dict[str, Any]])
    assert_type(tr.allocate(counts, 4), dict[str, Any])
    assert_type(tr.to_torch({"x": np.ones(1)}), dict[str, Any])


def types_that_change_are_not_claimed(labelled: Labelled) -> None:
    assert_type(tr.collate([1, 2]), Any)
    assert_type(tr.collate(["a", "b"]), Any)
    assert_type(tr.collate([(x, 1)]), Any)
    assert_type(tr.collate([labelled]), Any)
    assert_type(tr.collate([OrderedDict(counts)]), Any)
    assert_type(tr.allocate(OrderedDict(counts), 4), Any)
    assert_type(tr.uncollate((x, ["a"])), list[Any])
    assert_type(tr.allocate(1.0, 4), Any)
    assert_type(tr.to_torch(np.ones(1)), Any)
    assert_type(tr.to_numpy(frozen), Any)


def where_takes_a_number_on_either_side(mask: torch.Tensor) -> None:
    assert_type(tr.where(mask, frozen, frozen), Frozen)
    assert_type(tr.where(mask, 0, frozen), Frozen)
    assert_type(tr.where(mask, frozen, -1.5), Frozen)
    assert_type(tr.where(mask, False, (x, x)), tuple[torch.Tensor, torch.Tensor])


def collate_is_a_collate_fn(
    records: Dataset[Frozen], pairs: Dataset[tuple[torch.Tensor, int]]
) -> None:
    DataLoader(records, collate_fn=tr.collate)
    DataLoader(pairs, collate_fn=tr.collate)
    DataLoader(records, collate_fn=partial(tr.collate, pad=0))
    DataLoader(pairs, collate_fn=partial(tr.collate, pad={0: tr.Pad(side="left"), ...: 0}))
    padded = partial(tr.collate, pad=0)
    print(padded([frozen]).x, padded([counts])["label"], padded([(x, 1)])[1].shape)
    print([each["label"] for each in map(tr.collate, [[counts]])])
    print([each.shape for each in map(tr.collate, [[1, 2]])])


def every_other_function_keeps_the_class(mask: torch.Tensor) -> None:
    assert_type(tr.take(frozen, [0]), Frozen)
    assert_type(tr.reshape(tr.stack([frozen]), -1, ndim=2), Frozen)
    assert_type(tr.trim(frozen, mask), Frozen)
    assert_type(tr.unpad(frozen, mask), tuple[Frozen, tr.Sequences])
    assert_type(tr.unpad(frozen, mask)[1].pad(frozen), Frozen)
    assert_type(tr.detach(tr.pin_memory(frozen)), Frozen)
    assert_type(tr.move_data_to_device(frozen, "cpu"), Frozen)
    assert_type(tr.apply_with_path(lambda path, leaf: leaf, frozen), Frozen)
    assert_type(tr.distributed.all_gather(frozen), list[Frozen])
    assert_type(tr.distributed.all_reduce(frozen), Frozen)
    assert_type(tr.distributed.gather_rows(frozen), Frozen)
    assert_type(tr.distributed.broadcast(frozen), Frozen)


def a_structure_remembers_the_class(of_any_class: tr.Structure) -> None:
    leaves, structure = tr.flatten(frozen)
    assert_type(tr.unflatten(structure, leaves), Frozen)
    assert_type(tr.unflatten(of_any_class, leaves), Any)
    a_structure_remembers_the_class(structure)
    assert structure != tr.flatten(counts)[1]


def operations_keep_the_class() -> None:
    assert_type(tr.ops.rebuild(frozen, {"x": x}), Frozen)
    assert_type(tr.ops.map(frozen, lambda key, child: child), Frozen)
    assert_type(tr.ops.zip(frozen, [frozen], lambda key, child, other: child), Frozen)
    assert_type(tr.ops.transfer(frozen, target=tr.Target()), Frozen)
    assert_type(tr.ops.concat(frozen, [frozen]), Frozen)
    assert_type(tr.ops.take(frozen, [0]), Frozen)
    tr.ops.transfer(frozen, "cpu")  # type: ignore[arg-type]
