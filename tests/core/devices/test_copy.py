"""`copy=True`, a tensor as the target, and optimizers."""

import io
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import transferable as tr
from tests.ranks import on_two_ranks
from tests.samples import MAKERS, Box, Frozen
from tests.support import TRACES_WHOLE, same, t
from transferable import Keep, leaves, transfer


def trained(optimizer_class=torch.optim.Adam, **options):
    """A model and its optimizer, which has state from training."""
    model = torch.nn.Linear(2, 1)
    optimizer = optimizer_class(model.parameters(), **options)
    train(model, optimizer)
    return model, optimizer


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones_like(model.weight)).square().sum().backward()
    optimizer.step()


def memory(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def test_a_snapshot_stands_still_while_training_goes_on():
    model, optimizer = trained()
    snapshot = transfer([model.state_dict(), optimizer.state_dict()], "cpu", copy=True)
    weight = model.weight.detach().clone()
    train(model, optimizer)
    assert snapshot[1]["state"][0]["step"] == 1
    assert torch.equal(snapshot[0]["weight"], weight)
    assert not torch.equal(model.weight, weight)


@pytest.mark.parametrize("dtype", [None, torch.half])
@pytest.mark.parametrize("keep", [None, Keep.DTYPE, Keep.DEVICE | Keep.DTYPE])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_copy_equals_the_move_and_shares_nothing(make, dtype, keep):
    batch = make(t(), [torch.arange(3), "text"])
    result = transfer(batch, "cpu", dtype, copy=True, keep=keep, strict=True)
    assert same(result, transfer(batch, "cpu", dtype, keep=keep))
    assert not memory(leaves(result)) & memory(leaves(batch))


def test_a_copied_sample_is_small_when_saved():
    sample, file = tr.take({"x": torch.rand(10_000, 8), "a": np.ones((10_000, 2))}, 3), io.BytesIO()
    copy = transfer(sample, copy=True)
    torch.save(copy, file)
    assert file.tell() < 5000
    assert copy["a"].base is None


def test_one_tensor_stays_one_and_autograd_flows():
    x = t().requires_grad_()
    first, second = transfer({"a": x, "b": x}, copy=True, keep={"b": Keep.DEVICE}).values()
    assert first is second is not x
    first.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_as_is_is_not_copied():
    x = t()
    assert transfer({"x": x}, copy=True, keep={"x": Keep.AS_IS})["x"] is x


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_cast_of_a_sparse_tensor_has_its_own_indices(layout):
    x = torch.eye(2).to_sparse(layout=layout)
    copy = transfer(x, torch.double, copy=True)
    indices = [y.indices() if y.is_sparse else y.col_indices() for y in (x, copy)]
    assert len(memory(indices)) == 2


def test_a_model_and_its_optimizer_are_copied_as_a_pair():
    model, optimizer = trained()
    model.last = model.weight * 2  # deepcopy refuses a computed tensor.
    twin, twins_optimizer = transfer((model, optimizer), "cpu", copy=True)
    train(twin, twins_optimizer)
    assert optimizer.state[model.weight]["step"] == 1
    train(model, optimizer)
    assert same(twin.state_dict(), model.state_dict())
    assert transfer(model, "meta", copy=True).weight.is_meta
    assert model.weight.is_cpu


class InPlace(Box):
    def to(self, device=None, dtype=None):
        self.x = self.x.to(device, dtype)


@dataclass
class InPlaceRecord:
    x: object
    y: object
    to = InPlace.to


@pytest.mark.parametrize("cls", [InPlace, InPlaceRecord])
def test_what_moves_in_place_is_copied_first(cls):
    obj = cls(t(), torch.arange(100)[:2])
    first, second = transfer([obj, obj], torch.half, copy=True)
    assert first is second
    assert (first.x.dtype, obj.x.dtype) == (torch.half, torch.float)
    assert first.y.untyped_storage().nbytes() == 16


def test_an_unknown_object_is_copied_only_if_it_holds_tensors():
    box, lock = Box(t(), 0), threading.Lock()
    new_box, same_lock = transfer([box, lock], copy=True)
    box.x.zero_()
    assert (new_box.x.tolist(), same_lock) == ([1, 2], lock)
    with pytest.raises(TypeError, match="lock") as caught:
        transfer({"box": Box(t(), lock)}, copy=True)
    assert "batch['box']" in caught.value.__notes__[0]


@dataclass(frozen=True)
class Mixed(tr.BatchMixin):
    x: object


@dataclass(frozen=True)
class Overriding(Mixed):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


@dataclass(frozen=True)
class CallingBack:
    x: object

    def to(self, device, copy=True):
        return transfer(self, device, copy=copy)


@pytest.mark.parametrize("cls", [Mixed, Overriding, CallingBack])
def test_methods_copy_too(cls):
    batch = cls(t())
    for copy in (batch.to("cpu", copy=True), transfer(batch, "cpu", copy=True)):
        assert same(copy, batch)
        assert len(memory([copy.x, batch.x])) == 2


@pytest.mark.skipif(not TRACES_WHOLE, reason="older compilers break the graph")
def test_a_copy_like_a_tensor_compiles():
    run = torch.compile(lambda b, x: transfer(b, x, copy=True), fullgraph=True, backend="eager")
    batch = {"x": t(), "n": torch.arange(2)}
    result = run(batch, t().half())
    assert same(result, transfer(batch, torch.half))
    assert result["n"] is not batch["n"]


def test_a_tensor_as_the_target():
    batch = Frozen(t(), torch.arange(2))
    like = torch.empty(1, device="meta", dtype=torch.half)
    for target, dtype in [(like, torch.half), (like.int(), torch.float)]:
        assert [(x.is_meta, x.dtype) for x in leaves(transfer(batch, target))] == [
            (True, dtype),
            (True, torch.long),
        ]
    assert Mixed(t()).to(like, torch.double).x.dtype == torch.double


def test_a_target_tensor_is_read_at_every_call():
    model = torch.nn.Linear(1, 1)
    assert transfer(t(), model.weight).dtype == torch.float
    assert transfer(t(), model.double().weight).dtype == torch.double


@pytest.mark.parametrize("first", ["cuda", "cuda:1", torch.device("cpu"), torch.half])
@pytest.mark.parametrize("batch", [{"x": t()}, t(), Frozen(t(), 0)])
def test_swapped_arguments_are_named(first, batch):
    with pytest.raises(TypeError, match="the batch first and then the device"):
        transfer(first, batch)


def test_a_bad_device_is_named():
    with pytest.raises(TypeError, match=r"device, the second argument.*got a list"):
        transfer(t(), ["cpu"])
    assert transfer("a name", t()) == "a name"


def test_an_optimizer_moves_in_place_and_is_never_cast():
    model, optimizer = trained(torch.optim.NAdam)
    assert transfer({"opt": optimizer}, "meta", torch.half, strict=True)["opt"] is optimizer
    state = optimizer.state[model.weight]
    assert {name for name, x in state.items() if x.is_meta} == {"exp_avg", "exp_avg_sq"}
    assert {x.dtype for x in state.values()} == {torch.float}
    assert model.weight.is_cpu


def test_a_fused_optimizer_takes_its_step_along():
    model, optimizer = trained(fused=True, lr=torch.tensor(0.1))
    transfer(optimizer, "meta")
    assert optimizer.state[model.weight]["step"].is_meta
    assert optimizer.param_groups[0]["lr"].is_meta


@dataclass
class WithArrays:
    x: torch.Tensor
    ragged: np.ndarray

    def __post_init__(self):
        self.view = self.x.numpy()


def test_arrays_in_other_state_and_in_object_arrays_are_copied():
    batch = WithArrays(torch.zeros(2), np.array([np.zeros(1), {"a": np.zeros(2)}], dtype=object))
    result = transfer(batch, copy=True)
    batch.x += 1
    batch.ragged[0] += 1
    batch.ragged[1]["a"] += 1
    assert (result.view.sum(), result.ragged[0].sum(), result.ragged[1]["a"].sum()) == (0, 0, 0)


def test_a_run_with_a_scheduler_moves_strictly_and_copies_as_one():
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    copy = transfer((model, optimizer, scheduler), copy=True)
    assert copy[2].optimizer is copy[1] is not optimizer
    assert transfer(scheduler, "meta", strict=True) is scheduler
    assert optimizer.state[model.weight]["exp_avg"].is_meta


def test_sets_undeclared_lists_and_what_hides_in_arrays_are_copied():
    x, ragged = t(), np.empty(1, dtype=object)
    ragged[0] = x
    record = WithArrays(t(), ragged)
    record.names, record.parts = [["a"]], [np.zeros(1)]
    batch = [record, {x}, {"tag"}, Box(np.zeros(1), 0)]
    new, tensors, tags, box = transfer(batch, copy=True)
    x.zero_()
    record.names[0].append("b")
    record.parts[0] += 1
    batch[2].clear()
    batch[3].x += 1
    assert (new.ragged[0].tolist(), tensors.pop().tolist()) == ([1, 2], [1, 2])
    assert (new.names, new.parts[0].item(), tags, box.x.item()) == ([["a"]], 0, {"tag"}, 0)


def test_a_copy_of_lbfgs_goes_on_as_the_original_does_with_its_hooks():
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(t()).pow(4).sum()).backward()
            return loss

        optimizer.step(closure)

    model, stepped = torch.nn.Linear(2, 1), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    optimizer.register_step_post_hook(lambda optimizer, *_: stepped.append(optimizer))
    step(model, optimizer)
    twin, twins_optimizer = transfer((model, optimizer), "cpu", copy=True)
    step(twin, twins_optimizer)
    assert not torch.equal(twin.weight, model.weight)
    step(model, optimizer)
    assert same(twin.state_dict(), model.state_dict())
    assert stepped == [optimizer, twins_optimizer, optimizer]


def test_a_copy_of_a_scheduled_optimizer_steps_only_the_copy():
    model, optimizer = trained()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    twin, twins_optimizer = transfer((model, optimizer), copy=True)
    train(twin, twins_optimizer)
    assert optimizer.state[model.weight]["step"] == 1
    assert twins_optimizer.state[twin.weight]["step"] == 2


def use_a_zero_redundancy_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(0)
    model, optimizer = trained(lambda p: ZeroRedundancyOptimizer(p, torch.optim.Adam))
    twin, twins_optimizer = transfer((model, optimizer), "cpu", copy=True)
    train(twin, twins_optimizer)
    is_apart = not torch.equal(twin.weight, model.weight)
    train(model, optimizer)
    transfer(optimizer, "meta", strict=True)
    (state,) = optimizer.optim.state.values()
    return is_apart, same(twin.state_dict(), model.state_dict()), state["exp_avg"].is_meta


def test_a_zero_redundancy_optimizer_copies_and_moves():
    (results,) = on_two_ranks(use_a_zero_redundancy_optimizer).values()
    assert results == [(True, True, True)] * 2


@pytest.mark.parametrize("options", [{"dtype": torch.double}, {"copy": True}])
def test_a_bare_parameter_is_not_parted_from_its_optimizer(options):
    parameter = torch.nn.Parameter(t())
    batch = (parameter, torch.optim.SGD([parameter]))
    with pytest.raises(tr.LeftBehindError, match=r"^At batch\[0\]: .*ParameterList"):
        transfer(batch, **options)
    assert transfer(batch, "cpu")[0] is parameter


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("target", "cure"), [("meta", "then make the optimizer"), (torch.double, "load_state_dict")]
)
def test_a_model_is_not_parted_from_its_optimizer(order, target, cure):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for other in (optimizer, scheduler):
        with pytest.raises(tr.LeftBehindError, match=cure):
            transfer((model, other)[::order], target)
    assert model.weight.dtype == torch.float
    assert all(x.is_cpu for x in [model.weight, *optimizer.state[model.weight].values()])


def test_a_model_is_cast_beside_an_optimizer_that_has_no_state_yet():
    model = torch.nn.Linear(2, 1)
    _, optimizer = transfer((model, torch.optim.Adam(model.parameters())), "cpu", torch.double)
    train(model, optimizer)
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.double
