"""Checked by mypy, never run. An ignore that is not needed fails, so each one asserts an error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, assert_type

import torch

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
