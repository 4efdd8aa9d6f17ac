"""An ordinary instance of each supported type: the one that a user would write first.

Each maker takes a floating tensor `x` and an integer tensor `y` of the same length.
"""

from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from types import MappingProxyType, SimpleNamespace
from typing import Any

import attrs
import msgspec
import pydantic
import pydantic.v1
import torch
from tensordict import TensorClass, TensorDict, lazy_stack
from torch.nn.utils.rnn import pack_sequence
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from transformers import BatchEncoding, BatchFeature, DynamicCache
from transformers.modeling_outputs import CausalLMOutput

import transferable as tr
from tests import samples
from tests.support import same


@attrs.define
class Defined:
    x: Any
    y: Any


class Struct(msgspec.Struct):
    x: Any
    y: Any


class Model(pydantic.BaseModel):
    x: Any
    y: Any


class FirstVersionModel(pydantic.v1.BaseModel):
    x: Any
    y: Any


class Fields(TensorClass):
    x: torch.Tensor
    y: torch.Tensor


def _entries(x, y):
    return TensorDict(x=x, y=y, batch_size=[len(x)])


def _heterogeneous(x, y):
    graph = HeteroData()
    graph["paper"].x = x
    graph["paper", "cites", "paper"].edge_index = torch.stack([y, y]) % len(x)
    return graph


def _cache(x, y):
    cache = DynamicCache()
    cache.update(x[:, None, None], x[:, None, None] + 1, 0)
    return cache


# Each tensor of these has one row for each sample.
WITH_ROWS = {
    "dict": lambda x, y: {"x": x, "y": y},
    "list": lambda x, y: [x, y],
    "tuple": lambda x, y: (x, y),
    "deque": lambda x, y: deque([x, y]),
    "UserList": lambda x, y: UserList([x, y]),
    "defaultdict": lambda x, y: defaultdict(list, x=x, y=y),
    "mapping proxy": lambda x, y: MappingProxyType({"x": x, "y": y}),
    "BatchEncoding": lambda x, y: BatchEncoding({"x": x, "y": y}),
    "BatchFeature": lambda x, y: BatchFeature({"x": x, "y": y}),
    "ModelOutput": lambda x, y: CausalLMOutput(logits=x, hidden_states=(y,)),
    "return type": lambda x, y: torch.return_types.max((x, y)),
    "TensorDict": _entries,
    "tensorclass": lambda x, y: Fields(x=x, y=y, batch_size=[len(x)]),
    **{
        cls.__name__: lambda x, y, cls=cls: cls(x=x, y=y)
        for cls in (
            *(OrderedDict, UserDict, SimpleNamespace, Defined, Struct, Model, FirstVersionModel),
            *(samples.Point, samples.Plain, samples.Frozen, samples.Slotted),
            *(samples.Graph, samples.ByFunction, samples.ByHandler, samples.ByAttributes),
        )
    },
}

# The rows of these are not the first dimension of each tensor, so they have row operations.
WITH_OWN_ROWS = {
    "lazy stack": lambda x, y: lazy_stack(_entries(x, y).unbind(0)),
    "PackedSequence": lambda x, y: pack_sequence(list(x)),
    "PyG Batch": lambda x, y: Batch.from_data_list(
        [Data(x=row[:, None], y=label[None]) for row, label in zip(x, y, strict=True)]
    ),
}

WITHOUT_ROWS = {
    "PyG Data": lambda x, y: Data(x=x, y=y),
    "PyG HeteroData": _heterogeneous,
    "PyG HeteroData Batch": lambda x, y: Batch.from_data_list([_heterogeneous(x, y)]),
    "PyG TemporalData": lambda x, y: TemporalData(src=y, dst=y + 1, t=y + 2, msg=x),
    "cache": _cache,
    "distribution": lambda x, y: torch.distributions.Categorical(logits=x),
    "transformed distribution": lambda x, y: torch.distributions.LogNormal(x, x.exp()),
    "Packed": lambda x, y: tr.pack({"x": x, "y": y}),
}

ORDINARY = {**WITH_ROWS, **WITH_OWN_ROWS, **WITHOUT_ROWS}


def rows(start=0, stop=4):
    return torch.arange(start * 3.0, stop * 3.0).view(-1, 3), torch.arange(start, stop)


def alike(first, second):
    """Like `same`, but a tensorclass goes by its entries.

    TensorDict's own operations drop a private attribute of a tensorclass, which `same` would
    notice.
    """

    def unwrapped(batch):
        return tr.apply_with_path(lambda _, one: [Fields, one.to_tensordict()], batch, on=Fields)

    return same(unwrapped(first), unwrapped(second))
