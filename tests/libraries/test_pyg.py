"""PyTorch Geometric's graphs and batches of graphs."""

import pickle

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.loader import DataLoader, DenseDataLoader, LinkLoader, TemporalDataLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.utils import add_remaining_self_loops

import transferable as tr
from tests.support import paths, run_python, same
from transferable.testing import assert_close, check_collection


def graph(n):
    edges = torch.tensor([[0] * n, list(range(n))])
    return Data(x=torch.rand(n, 2), edge_index=edges, y=torch.tensor([n]), name=f"g{n}")


def hetero(n):
    data = HeteroData(label=torch.rand(1))
    data["paper"].x, data["author"].x = torch.rand(n, 2), torch.rand(1, 2)
    data["author", "writes", "paper"].edge_index = graph(n).edge_index
    return data


def temporal(n):
    return TemporalData(torch.arange(n), torch.arange(n), torch.arange(n), torch.rand(n, 2))


def batch_of(make):
    return lambda n: Batch.from_data_list([make(size) for size in range(2, n + 2)])


every_type = pytest.mark.parametrize(
    "make", [graph, hetero, temporal, batch_of(graph), batch_of(hetero), batch_of(temporal)]
)


@every_type
def test_moves_casts_floats_and_leaves_its_input(make):
    data = make(3)
    before = tr.apply(torch.clone, data)
    check_collection(data)
    moved = tr.transfer(data, "meta", torch.half, strict=True)
    assert type(moved) is type(data)
    found = [value for store in moved.stores for value in store.values() if torch.is_tensor(value)]
    assert {(x.device.type, x.dtype) for x in found} == {("meta", torch.half), ("meta", torch.long)}
    assert all(store._parent() is moved for store in moved.stores)
    assert all(store._parent() is data for store in data.stores)
    assert same(data, before)


@every_type
def test_pickles_when_packed(make):
    data = make(3)
    assert same(pickle.loads(pickle.dumps(tr.pack(data))).unpack(), data)


def test_a_packed_batch_opens_in_a_process_that_has_made_no_batch(tmp_path):
    (tmp_path / "batch").write_bytes(pickle.dumps(tr.pack(batch_of(graph)(3))))
    code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb')).unpack()[2].x))"
    assert run_python("-c", code, tmp_path / "batch").strip() == "4"


@pytest.mark.parametrize("make", [graph, hetero])
def test_batches_come_apart_into_whole_graphs(make):
    graphs = [make(n) for n in (2, 5, 3)]
    batch = tr.collate(graphs)
    assert tr.batch_size({"graphs": batch, "y": torch.ones(3)}) == 3
    assert same(tr.uncollate(batch), batch.to_data_list())
    assert same(
        tr.transfer(batch, torch.double).to_data_list(),
        tr.transfer(batch.to_data_list(), torch.double),
    )
    assert same(tr.split(batch, 2), [tr.collate(graphs[:2]), tr.collate(graphs[2:])])
    assert same(tr.concat(tr.split(batch, 2)), batch)
    assert same(tr.concat(tr.split(graphs[0], 1) + graphs[1:]), batch)


def test_split_keeps_followed_attributes():
    batch = Batch.from_data_list([graph(2), graph(3)], follow_batch=["x"])
    assert tr.split(batch, 1)[1].x_batch.tolist() == [0, 0, 0]


def test_split_refuses_what_it_would_lose():
    batch = batch_of(graph)(2)
    with pytest.raises(tr.StructureError, match="cannot be empty"):
        tr.split(batch, [2, 0])
    batch.prediction = torch.ones(2)
    with pytest.raises(tr.StructureError, match="prediction"):
        tr.split(batch, 1)


def test_events_are_the_samples_of_temporal_data():
    assert [part.num_events for part in tr.split(temporal(5), 2)] == [2, 2, 1]


def test_paths_and_rules():
    assert paths(graph(2)) == [".x", ".edge_index", ".y"]
    assert paths(hetero(2))[:2] == ["['label']", "['paper'].x"]
    data = hetero(2)
    moved = tr.transfer(data, "meta", keep={"edge_index": tr.Keep.DEVICE, "paper": tr.Keep.AS_IS})
    assert (moved["author"].x.is_meta, moved["paper"].x.is_meta) == (True, False)
    assert moved["writes"].edge_index.is_cpu
    assert data["paper"]._parent() is data


def test_split_notices_resized_attributes_and_each_type_apart():
    batch, mixed = batch_of(graph)(2), batch_of(hetero)(2)
    batch.edge_index = batch.edge_index.repeat(1, 2)
    mixed["author"].label = torch.ones(2)
    for each in (batch, mixed):
        with pytest.raises(tr.StructureError, match="added or resized"):
            tr.split(each, 1)


def test_graphs_must_have_the_same_attributes():
    with pytest.raises(tr.StructureError, match=r"only some of the graphs have \['w'\]"):
        tr.collate([graph(2), graph(2).update({"w": torch.ones(1)})])


def test_a_sampled_subgraph_counts_its_seed_nodes():
    sampled = graph(5).update({"batch_size": 3})
    assert tr.batch_size(sampled) == 3
    with pytest.raises(tr.StructureError, match="one graph cannot be split"):
        tr.split(sampled, 1)


def test_a_put_replaces_graphs_of_other_sizes():
    def path(n):
        return Data(x=torch.rand(n, 1), edge_index=torch.tensor([[0], [n - 1]]))

    buffer = Batch.from_data_list([path(2), path(3)])
    tr.put(buffer, [0], Batch.from_data_list([path(5)]))
    assert (buffer.ptr.tolist(), buffer.edge_index.tolist()) == ([0, 5, 8], [[0, 5], [4, 7]])
    assert [graph.num_nodes for graph in buffer.to_data_list()] == [5, 3]


def test_events_collate_into_the_same_events():
    events = temporal(3)
    assert same(tr.collate(tr.uncollate(events)), events)
    assert tr.collate([events, events]).num_graphs == 2


def test_the_size_of_what_loaders_give():
    batch = next(iter(TemporalDataLoader(temporal(5), batch_size=3, neg_sampling_ratio=2.0)))
    assert tr.batch_size(batch) == 3

    class Whole(BaseSampler):
        """PyG's own samplers need its compiled extensions."""

        sample_from_nodes = None

        def sample_from_edges(self, edges, neg_sampling=None):
            labels = (edges.input_id, torch.stack([edges.row, edges.col]), edges.label, None)
            return SamplerOutput(
                torch.arange(5), *data.edge_index, torch.arange(5), metadata=labels
            )

    data = Data(x=torch.rand(5, 1), edge_index=graph(5).edge_index)
    assert [tr.batch_size(each) for each in LinkLoader(data, Whole(), batch_size=3)] == [3, 2]


@pytest.mark.parametrize("make", [graph, hetero])
def test_a_batch_of_arrays_is_not_cut_at_the_wrong_rows(make):
    batch = tr.collate([make(2), make(3)])
    with pytest.raises(tr.StructureError, match="before to_numpy"):
        tr.uncollate(tr.to_numpy(batch))


def test_graphs_that_hold_arrays_come_apart():
    graphs = [Data(x=torch.rand(n, 2), ids=torch.arange(n).numpy()) for n in (2, 3)]
    assert tr.uncollate(tr.collate(graphs))[1].ids.tolist() == [0, 1, 2]


def test_put_keeps_the_buffers_dtypes():
    def stamped(time, dtype=torch.float):
        return Data(x=torch.ones(2, 1, dtype=dtype), time=torch.tensor([time]))

    buffer = tr.collate([stamped(1700000001, torch.half)] * 2)
    tr.put(buffer, 1, stamped(5))
    assert (buffer.x.dtype, buffer.time.tolist()) == (torch.half, [1700000001, 5])
    with pytest.raises(tr.StructureError, match="change the buffer's dtypes"):
        tr.put(buffer, 1, stamped(5.5))


def test_a_refused_put_names_the_field_that_holds_the_graphs():
    def sample(label, width=1):
        graph = Data(x=torch.ones(2, width), y=torch.tensor([label]))
        return {"first": Data(x=torch.full((1, 1), float(label))), "second": graph}

    buffer = tr.collate([sample(0), sample(0)])
    with pytest.raises(tr.StructureError, match=r"At batch\['second'\]: .*dtypes"):
        tr.put(buffer, 1, sample(1.5))
    with pytest.raises(RuntimeError, match=r"raised at batch\['second'\]"):
        tr.put(buffer, 1, sample(1, width=2))
    assert not buffer["first"].x.any()


@pytest.mark.parametrize("order", [1, -1])
def test_graphs_must_have_the_same_relations(order):
    richer = hetero(2)
    richer["paper", "cites", "paper"].edge_index = graph(2).edge_index
    graphs = [hetero(2), richer][::order]
    for join in (tr.collate, tr.concat, lambda each: tr.concat([tr.collate([x]) for x in each])):
        with pytest.raises(tr.StructureError, match=r"only some of the graphs have .*cites"):
            join(graphs)


def dense(n):
    return Data(x=torch.rand(3, 2), adj=torch.rand(3, 3), y=torch.tensor([n]), name=f"g{n}")


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("loader", "make"), [(DataLoader, graph), (DataLoader, hetero), (DenseDataLoader, dense)]
)
def test_rows_are_what_the_loader_would_give(loader, make, size):
    graphs = [make(n + 1) for n in range(size)]

    def load(rows):
        return next(iter(loader([graphs[row] for row in rows], batch_size=9)))

    batch, backwards = load(range(size)), range(size)[::-1]
    assert tr.batch_size(batch) == size
    assert_close(tr.uncollate(batch), graphs)
    assert_close(tr.take(batch, backwards), load(backwards))
    assert_close(tr.concat(tr.split(batch, 1)[::-1]), load(backwards))
    tr.put(batch, 0, graphs[-1])
    assert_close(batch, load([-1, *range(1, size)]))


def test_a_dense_batch_can_be_empty_and_joins_only_its_like():
    batch = next(iter(DenseDataLoader([dense(0), dense(1)], batch_size=2)))
    assert tr.take(batch, []).adj.shape == (0, 3, 3)
    with pytest.raises(tr.StructureError, match="only with its like"):
        tr.concat([tr.collate([dense(0)]), batch])


def test_a_batch_that_was_put_together_by_hand_is_only_counted():
    batch = Batch(x=torch.rand(3, 2), batch=torch.tensor([0, 0, 1]))
    assert tr.batch_size(batch) == 2
    with pytest.raises(tr.StructureError, match="from_data_list"):
        tr.split(batch, 1)


def test_the_node_ids_of_a_temporal_loader_are_no_rows():
    batch = next(iter(TemporalDataLoader(temporal(5), batch_size=3)))
    taken = tr.take(batch, [2, 0])
    assert (taken.src.tolist(), taken.n_id.tolist()) == ([2, 0], [0, 1, 2])
    assert same(tr.concat(tr.split(batch, 2)), batch)


def test_a_batch_of_graphs_refuses_a_second_dimension():
    batch = {"graphs": tr.collate([Data(x=torch.ones(n, 1)) for n in (1, 2)])}
    for call in (
        lambda: tr.stack([batch, batch]),
        lambda: tr.reshape(batch, (2, 1)),
        lambda: tr.take(batch, (0, 0)),
    ):
        with pytest.raises(tr.StructureError, match=r"\['graphs'\]: .*has one batch dimension"):
            call()
    picked = tr.where([True, False], batch, tr.take(batch, [1, 0]))
    assert picked["graphs"].ptr.tolist() == [0, 1, 2]


def test_edges_that_were_reordered_are_not_given_to_other_graphs():
    graph = Data(x=torch.ones(2, 1), edge_index=torch.tensor([[0, 0, 1], [0, 1, 1]]))
    batch = tr.collate([graph, graph])
    batch.edge_index, _ = add_remaining_self_loops(batch.edge_index)
    with pytest.raises(tr.StructureError, match="edges were reordered"):
        tr.take(batch, [1, 0])
    batch.edge_index = batch.edge_index[:, :2]
    with pytest.raises(tr.StructureError, match="Resize no attribute"):
        tr.take(batch, [1, 0])


@pytest.mark.parametrize(
    ("fewer", "more"), [({"a": 1}, {"a": 2, "b": 3}), ([torch.ones(1)], [torch.ones(1)] * 2)]
)
def test_no_item_inside_an_attribute_is_lost(fewer, more):
    graphs = [Data(x=torch.ones(1, 1), notes=each) for each in (fewer, more)]
    for order in (graphs, graphs[::-1]):
        with pytest.raises(tr.StructureError, match=r"only some of the graphs have \['notes'\]"):
            tr.collate(order)
