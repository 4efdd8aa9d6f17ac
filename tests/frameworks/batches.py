"""Batch types for the framework tests, importable by spawned processes."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated

import attrs
import torch

from transferable import BatchMixin, Keep


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: Annotated[torch.Tensor, Keep.DTYPE]


@attrs.define
class Attrs:
    x: torch.Tensor
    y: Annotated[torch.Tensor, Keep.DTYPE]


@dataclass(frozen=True)
class Output(BatchMixin):
    value: torch.Tensor
    name: str = "output"


def samples(cls=Frozen):
    """Five samples whose `y` has the mean 2, which unequal batches of 4 and 1 would distort."""
    return [cls(torch.rand(2), torch.tensor(float(n))) for n in range(5)]


def with_a_cycle():
    loop = SimpleNamespace()
    loop.again = loop
    return loop
