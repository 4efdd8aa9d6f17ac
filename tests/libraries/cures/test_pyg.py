"""The cures that errors name for PyTorch Geometric."""

import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DenseDataLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.transforms import AddRemainingSelfLoops

import transferable as tr
from tests.libraries.cures.following import refused
from tests.support import t


def graph(n, **more):
    return Data(x=torch.full((2, 1), float(n)), edge_index=torch.tensor([[0], [1]]), **more)


def numbers(batch):
    return [each.x[0].item() for each in batch.to_data_list()]


def test_one_graph_is_not_split():
    class Seeds(BaseSampler):
        def sample_from_nodes(self, index):
            none = torch.zeros(0, dtype=torch.long)
            return SamplerOutput(index.node, none, none, none, metadata=(index.input_id, None))

        sample_from_edges = None

    def load(batch_size):
        return list(NodeLoader(graph(0), Seeds(), batch_size=batch_size))

    with refused("smaller batch_size, or collate separate graphs"):
        tr.split(load(2)[0], 1)
    assert [(tr.batch_size(each), each.n_id.tolist()) for each in load(1)] == [(1, [0]), (1, [1])]
    assert list(map(numbers, tr.split(tr.collate([graph(1), graph(2)]), 1))) == [[1], [2]]


def test_a_put_of_another_dtype():
    buffer = tr.collate([graph(n, time=t(n)) for n in (1, 2)])
    with refused("Cast them"):
        tr.put(buffer, 0, graph(3, time=t(3.0)))
    tr.put(buffer, 0, graph(3, time=t(3.0).long()))
    assert (numbers(buffer), buffer.time.tolist()) == ([3, 2], [3, 2])


def test_edges_that_were_changed_on_the_batch():
    graphs, add_loops = [graph(1), graph(2)], AddRemainingSelfLoops()
    for each in graphs:
        each.edge_index = torch.tensor([[0, 0, 1], [0, 1, 1]])
    with refused("Change them on the graphs"):
        tr.take(add_loops(tr.collate(graphs)), [1])
    taken = tr.take(tr.collate(map(add_loops, graphs)), 1)
    assert taken.edge_index.equal(add_loops(graphs[1]).edge_index)


def test_an_attribute_that_was_added_to_the_batch():
    batch = tr.collate([graph(1), graph(2)])
    with refused("Set them on the graphs, or keep them beside the batch"):
        tr.take(batch.clone().update({"score": t(1, 2)}), [1])
    assert tr.take(tr.collate([graph(n, score=t(n)) for n in (1, 2)]), [1]).score.tolist() == [2]
    taken = tr.take({"graphs": batch, "score": t(1, 2)}, [1])
    assert (numbers(taken["graphs"]), taken["score"].tolist()) == ([2], [2])


def test_a_batch_of_arrays():
    batch = tr.collate([graph(1), graph(2)])
    with refused("Take the batch apart before to_numpy"):
        tr.uncollate(tr.to_numpy(batch))
    assert [each.x.tolist() for each in tr.to_numpy(tr.uncollate(batch))] == [[[1]] * 2, [[2]] * 2]


def test_a_node_type_with_no_tensor():
    def make(n, **author):
        nodes = {"paper": {"x": graph(n).x}, "author": {"num_nodes": 1, **author}}
        edges = {("author", "writes", "paper"): {"edge_index": graph(n).edge_index}}
        return HeteroData({**nodes, **edges})

    with refused("give each node type a tensor, such as its ids"):
        tr.take(tr.collate([make(1), make(2)]), 1)
    taken = tr.take(tr.collate([make(n, ids=t(n)) for n in (1, 2)]), 1)
    assert (taken["author"].ids.tolist(), taken["writes"].edge_index.tolist()) == ([2], [[0], [1]])


def test_a_dense_batch_and_another():
    graphs = [Data(x=torch.full((2, 1), n), adj=torch.eye(2)) for n in (1.0, 2.0)]
    dense = list(DenseDataLoader(graphs))
    with refused("Use one loader"):
        tr.concat([tr.collate(graphs[:1]), dense[1]])
    assert tr.concat(dense).x[:, 0, 0].tolist() == [1, 2]


def test_an_empty_part():
    batch = tr.collate([graph(1), graph(2)])
    with refused("Give each part at least one row"):
        tr.split(batch, [2, 0])
    assert list(map(numbers, tr.split(batch, [1, 1]))) == [[1], [2]]


@pytest.mark.parametrize("order", [1, -1])
def test_an_attribute_that_some_graphs_lack(order):
    with refused("Set them on all, if need be with no rows"):
        tr.collate([graph(1), graph(2, boxes=torch.ones(1, 4))][::order])
    batch = tr.collate([graph(n + 1, boxes=torch.ones(n, 4)) for n in (0, 1)][::order])
    assert [len(each.boxes) for each in tr.uncollate(batch)][::order] == [0, 1]
