"""What only CUDA can show."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

import transferable as tr
from tests.devices.test_accelerator import test_attention_takes_unpacked_tensors as check_attention
from tests.samples import Frozen


def test_the_kernel_that_demands_alignment_takes_an_unpacked_mask():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        check_attention("cuda", torch.half)


def test_a_graph_replays_on_what_was_put_into_its_inputs():
    def make():
        return Frozen(torch.rand(8, 4), {"scale": torch.rand(8, 1), "name": list("abcdefgh")})

    def step(batch):
        return batch.x * batch.y["scale"]

    static, graph = tr.transfer(make(), "cuda", copy=True), torch.cuda.CUDAGraph()
    step(static)
    with torch.cuda.graph(graph):
        output = step(static)
    for batch in (make(), make()):
        tr.put(static, slice(None), batch)
        graph.replay()
        torch.testing.assert_close(output.cpu(), step(batch))


def test_a_graph_captures_take_and_put():
    buffer, samples = tr.transfer([{"x": torch.zeros(n, 2)} for n in (8, 4)], "cuda")
    index, graph = torch.arange(4, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        tr.put(buffer, index, samples)
        return tr.take(buffer, index)

    step()
    with torch.cuda.graph(graph):
        taken = step()
    samples["x"].fill_(7)
    graph.replay()
    assert taken["x"].tolist() == [[7, 7]] * 4


def test_later_epochs_reserve_no_more_memory():
    loader, reserved = DataLoader(torch.rand(8, 1 << 20), pin_memory=True), []
    for _ in range(10):
        for batch in tr.prefetch(loader, "cuda"):
            batch.sum().item()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
