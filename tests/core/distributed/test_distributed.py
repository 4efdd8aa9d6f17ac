"""`all_gather`, `broadcast` and `all_reduce` on two gloo ranks.

Starting ranks is slow, so the fixture `results` runs each function that takes `rank` in one launch.
The tests then read what each rank returned, under the function's name.
"""

import re
import threading
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.core.devices.test_batch_mixin import Frozen as Mixed
from tests.core.devices.test_module_mixin import Noisy
from tests.core.loading.test_pack import assorted, owns_its_memory
from tests.ranks import on_two_ranks
from tests.samples import Box, Frozen, Graph
from tests.support import same, t
from transferable import (
    Keep,
    LeftBehindError,
    Packed,
    RebuildError,
    Rows,
    StructureError,
    TransferableError,
    describe,
    leaves,
    pack,
    register_collection,
)
from transferable._distributed import world as _world
from transferable.distributed import all_gather, all_reduce, broadcast, gather_rows


def uneven(rank):
    torch.manual_seed(rank)
    extra = assorted() if rank else torch.nn.Parameter(t())
    return Frozen(Graph(torch.rand(rank + 1, 2), f"rank {rank}"), {"extra": extra, "n": rank})


def gather_uneven(rank):
    return all_gather(uneven(rank))


def gather_odd_ones(rank):
    x = t(1.0, rank)
    gathered = all_gather([x, x, x.to_sparse()])[1]
    return gathered[0] is gathered[1], gathered[2].to_dense().tolist(), all_gather(rank)


class Marked(torch.Tensor):
    pass


def own_memory(rank):
    batch = [t(), t(3.0), torch.tensor(1.0), torch.ones(2, 3).T]
    with_view = [*batch, torch.ones(100).as_subclass(Marked)[:2]]
    results = [all_gather(with_view), broadcast(with_view), all_reduce(batch)]
    return [owns_its_memory(tensor) for tensor in leaves(results)]


def broadcast_uneven(rank):
    return broadcast(uneven(1) if rank == 1 else None, src=1)


def reduce_in_any_order(rank):
    batch = {"a": t(1.0, 2.0), "b": t(rank + 5), "c": torch.eye(2).T * 3, "note": str(rank)}
    batch = dict(reversed(batch.items())) if rank else batch
    ops = (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.AVG)
    return [all_reduce(batch, op) for op in ops], batch


def average_narrow_dtypes(rank):
    return all_reduce([t(True, rank == 0), t(40000.0).half()], dist.ReduceOp.AVG)


def reduce_other_shapes(rank):
    return all_reduce({"x": [torch.ones(rank + 1)]})


def reduce_other_keys(rank):
    return all_reduce({"x": t(), "y": t() if rank else None})


def reduce_a_number_on_one_rank(rank):
    return all_reduce({"correct": t(), "n": 4 if rank else None})


@dataclass
class Schedule:
    rate: Annotated[torch.Tensor, Keep.WHOLE]


def constants(rank):
    return {"epoch": torch.tensor(7), "sizes": [torch.ones(rank + 1)], "plan": Schedule(t(0.5))}


def reduce_beside_kept_values(rank):
    batch = {"correct": t(rank + 1), "step": rank, "own": t(rank), **constants(rank)}
    keep = {"step": Keep.WHOLE, "own": Keep.AS_IS, "epoch": Keep.WHOLE, "sizes": Keep.WHOLE}
    return all_reduce(batch, keep=keep)


def gather_unpicklable(rank):
    return all_gather([t(), threading.Lock() if rank else None])


def outcome(function, *arguments):
    """What the call returns, or the error that it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        return error


def one_rank_lacks_a_class(rank):
    """Rank 0 sends an instance of a class that rank 1 defines only for the second try."""
    cls = type("Late", (), {"__module__": __name__})
    batch = {"x": t(), "tags": Rows([None if rank else cls(), None])}
    with mock.patch.dict(globals(), {} if rank else {"Late": cls}):
        errors = [outcome(function, batch) for function in (all_gather, broadcast, gather_rows)]
        globals()["Late"] = cls
        return errors, type(broadcast(batch)["tags"][0]) is cls


class Fussy:
    """A container that cannot be rebuilt on rank 1."""

    def __init__(self, x):
        self.x = x


def one_rank_cannot_rebuild(rank):
    original = Fussy(t())

    @register_collection(Fussy)
    def rebuild(obj, visit):
        if rank and obj is not original:
            raise OSError("no room")
        return Fussy(visit("x", obj.x))

    return [outcome(function, [original]) for function in (all_gather, broadcast, all_reduce)]


def in_a_subgroup(rank):
    group = dist.new_group([1])
    return all_gather(t(), group=group), broadcast(t(), src=1, group=group)


def disagree_on_src(rank):
    return broadcast(t(), src=rank)


def disagree_on_op(rank):
    return all_reduce(t(), (dist.ReduceOp.SUM, dist.ReduceOp.AVG)[rank])


def disagree_on_the_call(rank):
    return (all_gather, broadcast)[rank](t())


def one_bad_src(rank):
    return broadcast(t(), src=7 * rank)


def one_bad_op(rank):
    return all_reduce(t(), "sum" if rank else dist.ReduceOp.SUM)


def fail_while_staging(rank):
    return all_reduce(t().to("meta" if rank else "cpu"))


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(t(), init_device_mesh("cpu", (2,)), [Shard(0)])


def send_shards(rank):
    return broadcast({"weight": sharded()})


def send_shards_as_advised(rank):
    weight = sharded()
    return broadcast(weight.full_tensor()), all_gather(weight.to_local())


def describe_a_shard(rank):
    weight = sharded()
    return describe(weight, values=True) if rank else None


def reduce_by_parameter(rank):
    state = {torch.nn.Parameter(t()): t(float(rank + n)) for n in (0, 10)}
    return [total.item() for total in all_reduce(state).values()]


def count_collectives(rank):
    counts = []
    for size in (2, 200):
        batch = [torch.ones(2, dtype=(torch.long, torch.float)[n % 2]) for n in range(size)]
        spies = {
            n: mock.Mock(wraps=getattr(dist, n)) for n in ("all_gather", "all_reduce", "broadcast")
        }
        with mock.patch.multiple(dist, **spies):
            all_gather(batch), all_reduce(batch), broadcast(batch)
        counts.append([spy.call_count for spy in spies.values()])
    return counts


class Wrapping(Noisy):
    def forward(self, x):
        return Mixed(super().forward(x), {}, "output")


def ddp_with_a_static_graph(rank):
    model = DistributedDataParallel(Wrapping().double(), static_graph=True)
    gradients = []
    for _ in range(3):
        model.zero_grad()
        model(t(rank, 1.0).double()).x.sum().backward()
        gradients.append(model.module.layer.weight.grad.tolist())
    return gradients


def fsdp2(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = fully_shard(Noisy(), mesh=init_device_mesh("cpu", (2,)))
    before = model.device.type
    model.to_empty(device="cpu")
    model(t()).sum().backward()
    return before, model.device.type, model.dtype, model.anchors[0].device.type


@pytest.fixture(scope="module")
def results():
    return on_two_ranks(
        *(gather_uneven, gather_odd_ones, broadcast_uneven, reduce_in_any_order),
        *(reduce_other_shapes, reduce_other_keys, gather_unpicklable, in_a_subgroup),
        *(average_narrow_dtypes, count_collectives, ddp_with_a_static_graph, fsdp2),
        *(disagree_on_src, disagree_on_op, disagree_on_the_call, one_bad_src, one_bad_op),
        *(fail_while_staging, send_shards, reduce_by_parameter, own_memory),
        *(reduce_a_number_on_one_rank, reduce_beside_kept_values),
        *(
            one_rank_lacks_a_class,
            one_rank_cannot_rebuild,
            send_shards_as_advised,
            describe_a_shard,
        ),
    )


def test_all_gather(results):
    expected = [uneven(0), uneven(1)]
    expected[0].y["extra"] = t()  # A parameter arrives as a plain tensor.
    assert same(results["gather_uneven"], [expected] * 2)
    assert results["gather_odd_ones"] == [(True, [1, 1], [0, 1])] * 2


def test_results_own_their_memory(results):
    assert results["own_memory"] == [[True] * 19] * 2


def test_broadcast(results):
    assert same(results["broadcast_uneven"], [uneven(1)] * 2)


def test_all_reduce(results):
    for rank, ((total, largest, mean), batch) in enumerate(results["reduce_in_any_order"]):
        assert (total["a"].tolist(), total["c"].tolist()) == ([2, 4], [[6, 0], [0, 6]])
        assert [each["b"].item() for each in (total, largest, mean, batch)] == [
            11,
            6,
            5.5,
            rank + 5,
        ]
        assert (list(total), total["note"]) == (list(batch), str(rank))


@pytest.mark.parametrize(
    ("name", "path"), [("reduce_other_shapes", "['x'][0]"), ("reduce_other_keys", "['y']")]
)
def test_every_rank_raises_the_same_error(results, name, path):
    first, second = results[name]
    assert type(first) is type(second) is StructureError
    assert str(first) == str(second)
    assert path in str(first)


def test_an_average_does_not_overflow(results):
    assert same(results["average_narrow_dtypes"], [[t(1.0, 0.5), t(40000.0).half()]] * 2)


def test_a_failure_on_one_rank_reaches_the_others(results):
    bystander, culprit = results["gather_unpicklable"]
    assert isinstance(culprit, TypeError)
    assert isinstance(bystander, TransferableError)
    assert "rank 1" in str(bystander)


def test_a_value_that_one_rank_cannot_unpickle_stops_all(results):
    (bystanders, is_cured), (culprits, is_cured_there) = results["one_rank_lacks_a_class"]
    assert [type(each) for each in culprits] == [RebuildError] * 3
    for bystander, culprit in zip(bystanders, culprits, strict=True):
        assert re.search("'Late'.*Define its class on every rank", str(culprit))
        assert str(bystander) == f"rank 1 could not rebuild the batch. RebuildError: {culprit}"
    assert (is_cured, is_cured_there) == (True, True)


def test_a_batch_that_one_rank_cannot_rebuild_stops_all(results):
    bystanders, culprits = results["one_rank_cannot_rebuild"]
    assert [type(each) for each in culprits] == [OSError] * 3
    assert set(map(str, bystanders)) == {"rank 1 could not rebuild the batch. OSError: no room"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("disagree_on_src", "rank 1 called broadcast with src=1"),
        ("disagree_on_op", "op=SUM, and rank 1 called all_reduce with op=AVG"),
        ("disagree_on_the_call", "rank 0 called all_gather"),
        ("one_bad_src", "src must be"),
        ("one_bad_op", "op must be"),
        ("reduce_a_number_on_one_rank", "At batch['n']: all_reduce reduces tensors only"),
        ("fail_while_staging", "meta"),
        ("send_shards", "At batch['weight']: each rank holds only its own part"),
    ],
)
def test_no_rank_goes_on_alone(results, name, text):
    assert [isinstance(e, Exception) and text in str(e) for e in results[name]] == [True, True]


def test_a_sharded_tensor_is_sent_whole_or_in_parts(results):
    assert same(results["send_shards_as_advised"], [(t(), [t(1.0), t(2.0)])] * 2)


def test_one_rank_alone_can_describe_its_shard(results):
    assert "local: 2\n" in results["describe_a_shard"][1]


def test_kept_values_stay_each_ranks_own(results):
    expected = [
        {"correct": t(3), "step": rank, "own": t(rank), **constants(rank)} for rank in range(2)
    ]
    assert same(results["reduce_beside_kept_values"], expected)


@pytest.mark.parametrize("value", [4, 0.5, True, np.float32(1), np.True_, np.ones(2), [1, 2]])
def test_a_number_or_an_array_is_not_passed_off_as_reduced(value):
    with pytest.raises(StructureError, match=r"At batch\['n'\].*Keep\.WHOLE"):
        all_reduce({"correct": t(), "n": value})
    assert np.array_equal(all_reduce({"n": value}, keep={"n": Keep.WHOLE})["n"], value)


def test_what_is_no_quantity_needs_no_rule():
    @dataclass
    class Metrics:
        loss: torch.Tensor
        epoch: Annotated[int, Keep.WHOLE]

    batch = [Metrics(t(), 3), "text", None, HTTPStatus.OK, torch.nn.BatchNorm1d(2).state_dict()]
    assert same(all_reduce(batch), batch)


def test_keys_that_print_alike_are_reduced_apart(results):
    assert results["reduce_by_parameter"] == [[1, 21]] * 2


def test_a_tensor_that_would_not_be_reduced_is_refused():
    batch = {"loss": t(), "meter": Box(t(), 0)}
    with pytest.raises(LeftBehindError, match=r"batch\['meter'\]\.x: .*would not be reduced"):
        all_reduce(batch)
    for rule in (Keep.AS_IS, Keep.WHOLE):
        assert all_reduce(batch, keep={"meter": rule})["meter"] is batch["meter"]


@pytest.mark.parametrize(
    ("value", "text", "cure"),
    [
        (t().to_sparse(), r"not a plain dense.*\.to_dense\(\)", torch.Tensor.to_dense),
        (pack(t()), r"Call \.unpack\(\)", Packed.unpack),
        ([1.0, 2.0], "Make it a tensor", torch.tensor),
    ],
)
def test_what_cannot_be_reduced_is_converted_or_kept(value, text, cure):
    with pytest.raises(StructureError, match=rf"At batch\['x'\].*{text}"):
        all_reduce({"x": value})
    assert same(all_reduce({"x": cure(value)}), {"x": t()})
    assert type(all_reduce({"x": value}, keep={"x": Keep.WHOLE})["x"]) is type(value)


def test_subgroups(results):
    outsider, member = results["in_a_subgroup"]
    assert "not a member" in str(outsider)
    assert same(member, ([t()], t()))


def test_collectives_depend_on_dtypes_only(results):
    # Each of the three calls also ends with one `all_reduce`, of the number of failures.
    assert results["count_collectives"] == [[[2, 2 + 3, 2]] * 2] * 2


def test_gradients_agree_under_a_static_graph(results):
    assert results["ddp_with_a_static_graph"] == [[[[0.5, 1]] * 2] * 3] * 2


@pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 does not run on the CPU")
def test_module_mixin_under_fsdp2(results):
    assert results["fsdp2"] == [("meta", "cpu", torch.float, "cpu")] * 2


def test_a_world_of_one():
    batch = uneven(1)
    keep = {"y": Keep.WHOLE}
    for result in (all_gather(batch)[0], broadcast(batch), all_reduce(batch, keep=keep)):
        assert same(result, batch)
        assert result.x.x.data_ptr() != batch.x.x.data_ptr()
    with pytest.raises(TypeError, match="ReduceOp"):
        all_reduce(batch, "mean")
    with pytest.raises(ValueError, match="src must be"):
        broadcast(batch, src=1)


@pytest.mark.parametrize(
    ("backends", "expected"),
    [("cuda:nccl", "cuda:3"), ("cpu:gloo,cuda:nccl", "cuda:3"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_buffers_go_where_the_backend_needs_them(backends, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert _world.buffer_device(backends) == torch.device(expected)


@pytest.mark.parametrize(
    ("current", "used", "expected"),
    [(0, [2], "cuda:2"), (0, [2, 0], "cuda:0"), (1, [0], "cuda:1"), (None, [], "cpu")],
    ids=["no set_device", "also the first", "set_device", "no GPU"],
)
def test_a_rank_finds_its_own_device(current, used, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: current is not None)
    used = [torch.device("cuda", index) for index in used]
    assert _world.buffer_device("cpu:gloo,cuda:nccl", used) == torch.device(expected)
