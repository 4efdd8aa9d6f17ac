"""Each private torch API that the library uses. One of these fails when it changes."""

import io
import pickle

import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from tests.support import t
from transferable import _private_torch as private


def test_pytree_nodes():
    node = private.PYTREE_NODES[dict]
    assert node.unflatten_fn(*node.flatten_fn({"a": 1})) == {"a": 1}
    assert node.flatten_with_keys_fn({"a": 1})[0][0][0].key == "a"
    assert private.AttributeKey("real").get(3) == 3


def test_the_constant_mark_is_torchs():
    theirs = torch.compiler.assume_constant_result(lambda: 0)
    assert vars(private.constant_when_compiled(lambda: 0)) == vars(theirs)


def test_a_skipped_frame_is_inlined_but_never_compiled_alone():
    def skipped(x):
        return x + torch.compiler.is_dynamo_compiling()

    private.skip_frames_of(skipped.__code__)
    assert torch.compile(skipped, backend="eager")(t(0.0)) == 0
    assert torch.compile(lambda x: skipped(x), backend="eager", fullgraph=True)(t(0.0)) == 1


def test_coo_components():
    indices, values = private.coo_components(torch.eye(2).to_sparse())
    assert (indices.tolist(), values.tolist()) == ([[0, 1], [0, 1]], [1, 1])


def test_module_tables():
    module = nn.Sequential(nn.Sequential(nn.ReLU(), nn.BatchNorm1d(1)), nn.Linear(1, 1, bias=False))
    module.add_module("absent", None)
    for table, public in (("_parameters", module.parameters()), ("_buffers", module.buffers())):
        assert list(map(id, private.tensors_in(module, table))) == list(map(id, public))
    assert "_former_parameters" in torch.nn.parallel.replicate.__code__.co_names


def test_moves_go_through_apply():
    class Probe(nn.Module):
        def _apply(self, fn):
            self.seen = fn(t()).dtype

    assert nn.Sequential(Probe()).half()[0].seen == torch.half


def test_is_view():
    assert (private.is_view(t()[0]), private.is_view(t())) == (True, False)


def test_shared_empty():
    tensor = private.shared_empty((2, 3), torch.half)
    assert (tensor.is_shared(), tensor.shape, tensor.dtype) == (True, (2, 3), torch.half)


def test_collate_functions():
    stack = private.COLLATE_FUNCTIONS[torch.Tensor]
    assert stack([t()], collate_fn_map=private.COLLATE_FUNCTIONS).shape == (1, 2)
    assert stack.__module__.startswith("torch.utils.")


def test_copy_all():
    buffer = torch.zeros(2, 2)
    private.copy_all([buffer[0], buffer[1, :1]], [t(1.0, 2.0), t(3.0)])
    assert buffer.tolist() == [[1, 2], [3, 0]]


def test_default_safe_globals():
    allowed = private.default_safe_globals()
    assert (allowed["torch.Size"], "builtins.eval" in allowed) == (torch.Size, False)


def test_load_pickled_storage():
    _, (data,) = torch.tensor([1, 2], dtype=torch.uint8).__reduce_ex__(4)[1][0].__reduce__()
    assert private.load_pickled_storage(io.BytesIO(data), pickle).untyped().tolist() == [1, 2]


def test_is_in_dispatch_mode():
    with FakeTensorMode():
        assert private.is_in_dispatch_mode()
    assert not private.is_in_dispatch_mode()


def test_is_backward_partial():
    x, seen = t(1.0).requires_grad_(), []
    for run in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, x)):
        loss = x * 2
        loss.register_hook(lambda grad: seen.append(private.is_backward_partial()))
        run(loss)
    assert seen == [False, True]
