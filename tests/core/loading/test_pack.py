"""`pack` and `Packed`, and `prefetch` on devices that have no streams."""

import gc
import io
import pickle
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from tests.core.test_stored_formats import load
from tests.samples import Box, Frozen, Graph, Plain
from tests.support import same, t
from transferable import (
    Keep,
    LeftBehindError,
    Packed,
    StructureError,
    leaves,
    pack,
    prefetch,
    transfer,
)


def assorted():
    image = torch.rand(2, 3, 4, 5)
    return [
        *(torch.tensor(1.5), torch.tensor(2.5), torch.empty(0), torch.empty(2, 0), t(True, False)),
        *(
            t(1 + 2j).conj(),
            t(3, 4),
            t().bfloat16(),
            image,
            image.to(memory_format=torch.channels_last),
        ),
        *(image[0, 0].T, image[:, 1, ::2], t().expand(3, 2), torch.empty(0, dtype=torch.int8)),
    ]


def test_values_shapes_dtypes_and_formats_survive():
    batch = assorted()
    result = pack(batch).unpack()
    assert same(result, batch)
    assert [result[i].stride() for i in (8, 9, 10)] == [batch[i].stride() for i in (8, 9, 10)]
    assert len(leaves(pack(batch))) == len({tensor.dtype for tensor in batch})


def test_shared_tensors_are_stored_once_and_stay_shared():
    x = t()
    packed = pack({"a": x, "b": Graph(x, "name")})
    result = packed.unpack()
    assert result["a"] is result["b"].x
    assert (packed.nbytes, repr(packed)) == (8, "Packed(1 buffer, 0 beside, 8 B)")


def test_in_place_changes_touch_neither_siblings_nor_their_backward():
    batch = [t(), t(), torch.tensor(1.0), torch.tensor(2.0), torch.ones(2, 2).T, torch.ones(2, 2).T]
    for changed in range(len(batch)):
        result, weight = pack(batch).unpack(), torch.tensor(1.0, requires_grad=True)
        victim = result.pop(changed)
        loss = sum((weight * tensor).sum() for tensor in result)
        victim.add_(100)
        loss.backward()
        assert weight.grad == sum(tensor.sum() for tensor in result) < 100


def test_what_travels_beside():
    class Own(Box):
        def to(self, device, dtype):
            return Own(self.x.to(device, dtype), 0)

    special = [torch.rand(1 << 18), t().to_sparse(), torch.nn.Parameter(t()), t().requires_grad_()]
    batch = {"special": special, "own": Own(t(), 0), "kept": t(), "small": t()}
    packed = pack(batch, keep={"kept": Keep.DEVICE | Keep.DTYPE})
    assert all(a is b for a, b in zip(packed.unpack()["special"], special, strict=True))
    result = packed.to("meta", torch.half).unpack()
    assert result["kept"] is batch["kept"]
    assert result["own"].x.is_meta
    assert {(x.device.type, x.dtype) for x in [*result["special"], result["small"]]} == {
        ("meta", torch.half)
    }


def test_rules_go_to_pack():
    with pytest.raises(TypeError, match="Give the rules to pack"):
        transfer([pack([t()])], "meta", keep={"x": Keep.DEVICE})


class Aware(Box):
    def __transfer__(self, visit):
        return Aware(visit("x", self.x), visit.target)


def with_aware_objects():
    def aware():
        return Aware([t(), {"w": t(), "x": t()}], None)

    return {"a": aware(), "b": [aware(), t()], "c": aware()}


@pytest.mark.parametrize("key", [1, -1, 0, "a.x", "a.x.1", "b.0.x.-1", "1.w"])
def test_a_position_or_a_dotted_key_that_leads_into_such_a_type_is_refused(key):
    with pytest.raises(StructureError, match=r"^At batch\['[ab]'\].*a field of an Aware"):
        pack(with_aware_objects(), keep={key: Keep.DTYPE})


def test_a_position_holds_in_the_outermost_sequence_only():
    batch, keep = [Aware([t(), t()], None), t()], {1: Keep.DTYPE}
    result = pack(batch, keep=keep).to(torch.half).unpack()
    assert [leaf.dtype for leaf in leaves(result)] == [torch.half, torch.half, torch.float]


def test_an_error_shows_the_path_in_the_batch():
    packed = pack({"x": t(), "big": t().requires_grad_(), "more": Frozen(t(), [0, Box(t(), 0)])})
    for strict in (False, True):
        with pytest.raises(LeftBehindError, match=r"batch\[0\]\.unpack\(\)\['more'\]\.y\[1\]\.x:"):
            transfer([packed], "meta", strict=strict)


@pytest.mark.parametrize("key", ["w", "w?", "x.1.w", "b.0"])
def test_rules_reach_into_a_type_that_reads_the_target(key):
    batch, keep = with_aware_objects(), {key: Keep.DTYPE}
    packed = pickle.loads(pickle.dumps(pack(batch, keep=keep)))
    expected = [leaf.dtype for leaf in leaves(transfer(batch, torch.half, keep=keep))]
    assert set(expected) == {torch.half, torch.float}
    for copy in (False, True):
        result = transfer(packed, torch.half, copy=copy, strict=True).unpack()
        assert [leaf.dtype for leaf in leaves(result)] == expected
        assert result["a"].y.dtype == torch.half


def test_a_newer_format_is_refused():
    with pytest.raises(StructureError, match=r"format 2.*Upgrade"):
        object.__new__(Packed).__setstate__({"format_version": 2})


def test_pickles_and_saves():
    batch, file = Frozen(assorted(), Graph(t(), "name")), io.BytesIO()
    assert same(pickle.loads(pickle.dumps(pack(batch))).unpack(), batch)
    torch.save(pack(batch).unpack(), file)
    file.seek(0)
    assert same(torch.load(file, weights_only=False), batch)


def seeded_batch(seed):
    torch.manual_seed(seed)
    return Frozen(assorted(), seed)


def packed_batch(seed):
    return pack(seeded_batch(seed))


def test_through_a_worker():
    # The worker makes the batches, since torch drops a view's conjugation on the way to it.
    loader = DataLoader(range(3), None, collate_fn=packed_batch, num_workers=1, timeout=120)
    batches = list(map(seeded_batch, range(3)))
    assert same(list(prefetch(loader, "cpu")), batches)


def test_prefetch_without_streams_is_a_transfer():
    batches = prefetch([{"x": t(), "n": t()}] * 3, "meta", torch.half, keep={"n": Keep.DEVICE})
    assert len(batches) == len(list(batches)) == len(list(batches)) == 3
    first = next(iter(batches))
    assert (first["x"].is_meta, first["n"].is_meta, first["n"].dtype) == (True, False, torch.half)
    assert not hasattr(prefetch(iter([]), "cpu"), "__len__")


def test_prefetch_leaves_nothing_behind():
    watched, threads = [], threading.active_count()

    def source():
        while True:
            yield (lambda x: watched.append(weakref.ref(x)) or x)(t())

    next(iter(prefetch(source(), "cpu")))
    gc.collect()
    assert [ref() for ref in watched] == [None]
    assert threading.active_count() == threads


def test_prefetch_checks_its_arguments_at_once():
    with pytest.raises(ValueError, match="depth"):
        prefetch([], "cpu", depth=0)
    with pytest.raises(TypeError, match="dtype"):
        prefetch([], "cpu", torch.long)


def test_a_packed_inside_a_packed():
    inner = pack({"x": t(), "y": t()}, keep={"x": Keep.DEVICE})
    result = pack([inner]).to("meta").unpack()[0].unpack()
    assert (result["x"].is_cpu, result["y"].is_meta) == (True, True)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float8_e4m3fn, torch.cdouble])
def test_every_unpacked_tensor_is_aligned(dtype):
    odd_image = torch.rand(1, 3, 5, 7).to(memory_format=torch.channels_last)
    batch = [torch.rand(3), torch.rand(8, 2), odd_image, odd_image + 1, *assorted(), *assorted()]
    batch += [torch.ones(n, 3, dtype=d) for n in range(4) for d in (torch.bool, torch.long)]
    result = transfer(pack(batch), dtype).unpack()
    assert {tensor.data_ptr() % 16 for tensor in result} == {0}
    assert [x.tolist() for x in result] == [x.tolist() for x in transfer(batch, dtype)]
    assert result[3].stride()[1:] == odd_image.stride()[1:]


def owns_its_memory(tensor):
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def test_the_buffers_have_no_gaps():
    batch = [torch.rand(1, 10_001), torch.rand(3), *assorted()]
    assert pack(batch).nbytes == sum(tensor.nbytes for tensor in batch)


def test_unpacked_tensors_own_their_memory():
    batch = [*assorted(), *assorted()]
    packed = pack(batch)
    for tensor in packed.unpack():
        assert owns_its_memory(tensor)
        tensor.detach_().zero_()  # A view would refuse `detach_`.
    assert same(packed.unpack(), batch)


def test_tensors_that_were_stored_with_gaps_own_their_memory():
    assert all(map(owns_its_memory, load("uneven", "0.2").unpack()))


def test_prefetch_refuses_one_batch_for_a_source():
    with pytest.raises(TypeError, match="a dict yields its keys"):
        prefetch({"x": t()}, "cpu")


class Stopping:
    def to(self, device):
        return next(iter([]))


def test_a_stop_iteration_in_a_users_method_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(prefetch([t(), Stopping(), t()], "cpu"))


def test_prefetch_does_not_enter_what_is_kept_as_is():
    raw = [pack([t()])]
    raw.append(raw)
    (batch,) = prefetch([{"x": t(), "raw": raw}], "meta", keep={"raw": Keep.AS_IS})
    assert batch["raw"] is raw


def test_an_unknown_object_in_an_attribute_is_refused_as_it_is_unpacked_or_not():
    batch = Plain(t(), 0)
    batch.extra = Box(t(), 0)
    for each in (batch, pack(batch)):
        with pytest.raises(LeftBehindError, match="inside a Box"):
            transfer(each, "meta")
