"""Someone else's batch moves with no registration."""

import torch
from torch_geometric.data import Batch, Data

from transferable import move_data_to_device, transfer


def test_a_class_with_only_to_device():
    class Foreign:
        def __init__(self, x):
            self._x = x

        def to(self, device):
            return Foreign(self._x.to(device))

    assert move_data_to_device({"a": Foreign(torch.rand(2))}, "meta")["a"]._x.is_meta


def test_a_batch_of_graphs():
    graph = Data(x=torch.rand(2, 3), edge_index=torch.tensor([[0], [1]]))
    batch = Batch.from_data_list([graph, graph])
    moved = transfer(batch, "meta", non_blocking=True, strict=True)
    assert (type(moved), moved.num_graphs) == (type(batch), 2)
    assert all(moved[key].is_meta and batch[key].is_cpu for key in ("x", "edge_index", "batch"))
