"""torch's real DDP and FSDP on two gloo ranks, compared with stock Lightning and Fabric.

Starting ranks is slow, so `run_cases` runs all of `CASES` in one launch. The tests read each case's
result, or the text of its error, from `by_rank`, or from `seen` for rank 0.
"""

import copy
import os
import pickle
import traceback
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple
from unittest import mock

import lightning
import pytest
import torch
from lightning import fabric as lf
from lightning import pytorch as pl
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.nn.parallel.distributed import _MixedPrecision
from torch.utils.data import DataLoader

from tests.frameworks.modules import trainer
from tests.ranks import on_two_ranks
from transferable import Keep, RegistrationError, leaves, ops, transfer
from transferable.integrations.fabric import Fabric
from transferable.integrations.lightning import LightningMixin

CPU = torch.device("cpu")
KEPT, LOW, MOVED = "cpu float32", "cpu bfloat16", "meta float32"


class Batch(NamedTuple):
    x: Tensor
    times: Annotated[Tensor, Keep.DTYPE]
    lengths: Annotated[Tensor, Keep.DEVICE]
    raw: Annotated[list, Keep.AS_IS]


@dataclass(frozen=True)
class Record:
    x: Tensor
    times: Annotated[Tensor, Keep.DTYPE]

    def __post_init__(self):
        assert self.x.shape == self.times.shape


class SelfMoving(NamedTuple):
    x: Tensor
    stays: Tensor

    def to(self, device=None, dtype=None):
        return SelfMoving(self.x.to(device, dtype), self.stays)


def batch():
    x, times = torch.rand(2), torch.tensor([1001.0, 1003.0])
    return {
        "tuple": Batch(x, times, torch.ones(2), [torch.ones(2)]),
        "record": Record(x, times),
        "own": SelfMoving(x, times),
        "plain": x,
    }


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1), []

    def forward(self, batch):
        self.seen.append({key: [place(x) for x in tensors(part)] for key, part in batch.items()})
        return self.layer(torch.ones(2, dtype=self.layer.weight.dtype)).sum()

    def generate(self, batch):
        return self.forward(batch)


def tensors(part):
    return leaves(tuple(part) if isinstance(part, tuple) else part)


def place(tensor):
    """The device and dtype of a tensor, such as "cpu bfloat16"."""
    return f"{tensor.device.type} {str(tensor.dtype).removeprefix('torch.')}"


class Module(LightningMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, index):
        return self.net(batch)

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), 0.1)


class OnHost:
    """Lightning's FSDP strategy wants a GPU only to name its device."""

    def _wrap(self, module):
        return FullyShardedDataParallel(
            module, mixed_precision=self.mixed_precision_config, device_id=CPU
        )

    def setup_module(self, module):
        return self._wrap(module)

    def _setup_model(self, model):
        return model if isinstance(model, FullyShardedDataParallel) else self._wrap(model)


class TrainerFSDP(OnHost, pl.strategies.FSDPStrategy):
    pass


class FabricFSDP(OnHost, lf.strategies.FSDPStrategy):
    pass


class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = Net(), torch.nn.Parameter(torch.ones(1))
        self.seen = self.net.seen

    def forward(self, batch):
        return self.scale * self.net(batch)


class BlockwiseFSDP(FabricFSDP):
    """The block casts its inputs too."""

    def setup_module(self, module):
        policy = MixedPrecision(param_dtype=torch.bfloat16, cast_forward_inputs=True)
        module.net = FullyShardedDataParallel(module.net, mixed_precision=policy, device_id=CPU)
        return super().setup_module(module)


def with_device_ids(ddp):
    """Make DDP move its inputs, as on a GPU. The weights stay on the host, for gloo."""
    ddp.device_type, ddp.device_ids = "meta", [0]
    ddp.use_side_stream_for_tensor_copies = False
    return ddp


class TrainerDDP(pl.strategies.DDPStrategy):
    def _setup_model(self, model):
        return with_device_ids(super()._setup_model(model))


class FabricDDP(lf.strategies.DDPStrategy):
    def setup_module(self, module):
        return with_device_ids(super().setup_module(module))


def under_trainer(strategy, precision, stages=("fit",), module=Module):
    seen = []
    for stage in stages:
        model = module()
        run = trainer(strategy=strategy(), precision=precision, use_distributed_sampler=False)
        getattr(run, stage)(model, DataLoader([batch()] * 2, None, collate_fn=lambda each: each))
        seen += model.net.seen
    return seen


def launched(strategy, precision="32-true", cls=Fabric):
    fabric = cls(accelerator="cpu", strategy=strategy, precision=precision)
    fabric._launched = True  # The process group is there already.
    return fabric


def under_fabric(strategy, precision, net=None, cls=Fabric):
    fabric = launched(strategy, precision, cls)
    model = fabric.setup_module(net or Net())
    fabric.backward(model(batch()))
    fabric.backward(model(batch=batch()))
    assert all(parameter.grad is not None for parameter in model.parameters())
    return model.seen


def sharded(net, dtype=torch.bfloat16, **options):
    policy = MixedPrecisionPolicy(param_dtype=dtype, **options)
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    return net


class ShardedInside(Module):
    def configure_model(self):
        sharded(self.net)


class ShardedLate(Module):
    def on_test_start(self):
        sharded(self.net)


class Cured(Module):
    def configure_model(self):
        sharded(self.net, cast_forward_inputs=False)

    def training_step(self, batch, index):
        return self.net(transfer(batch, torch.bfloat16))


def sharded_after_setup(call):
    net = Net()
    model = launched("auto").setup(net)
    register_fsdp_forward_method(sharded(net), "generate")
    call(model)(batch())


def by_a_registered_method():
    model = launched("auto").setup(net := sharded(Net()))
    register_fsdp_forward_method(net, "generate")
    model({"plain": torch.ones(2)})
    model.generate(batch())


def with_no_rule_at_stake():
    own = Casting(torch.ones(2))
    model = launched("auto").setup(sharded(Net()))
    model({"record": Record(torch.ones(2), torch.arange(2)), "own": own, "plain": own.x})
    return model.seen


class Casting(NamedTuple):
    x: Tensor

    def to(self, device=None, dtype=None):
        return Casting(self.x.to(device, dtype))


@dataclass
class Halving:
    x: Tensor

    def __post_init__(self):
        self.x = self.x / 2


class Echo(torch.nn.Linear):
    def forward(self, batch):
        return batch.x.tolist(), place(batch.x)


def with_a_constructor(make):
    return make(Echo(1, 1))(Halving(torch.tensor([16.0])))


class Coordinates(Tensor):
    """A tensor subclass that gets a transfer of its own, as torchvision's boxes have."""


def with_a_tensor_that_moves_itself():
    ops.transfer.register(Coordinates)(lambda tensor, target: tensor)
    model = launched(FabricFSDP(), "bf16-mixed").setup_module(Net())
    model({"boxes": torch.ones(4).as_subclass(Coordinates), "plain": torch.ones(2)})
    return model.seen


def by_forward():
    wrapper = launched(FabricFSDP(), "bf16-mixed").setup_module(Net())._forward_module
    policy = wrapper.mixed_precision
    wrapper.forward(batch())
    with pytest.raises(AttributeError):
        wrapper([batch()])
    assert wrapper.mixed_precision is policy
    wrapper({"plain": torch.ones(2)})
    return wrapper.seen


def in_full_precision_for_evaluation():
    with mock.patch.dict(os.environ, FSDP_USE_FULL_PREC_IN_EVAL="1"):
        model = launched(FabricFSDP(), "bf16-mixed").setup_module(Net())
    for is_training in (False, True):
        with torch.no_grad():
            model.train(is_training)(batch())
    return [call["record"] for call in model.seen]


def with_a_copied_ddp():
    wrapper = launched(FabricDDP()).setup(Net())._forward_module
    clones = [copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))]
    for clone in clones:
        clone(batch())
    return [clone.module.seen[0]["tuple"] for clone in clones]


def with_ddps_own_precision():
    strategy = lf.strategies.DDPStrategy(mixed_precision=_MixedPrecision(torch.bfloat16))
    with mock.patch("torch.Stream"):  # DDP asks for an accelerator's stream.
        launched(strategy).setup(Net())(batch())


def compiled_ddp():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Quiet(Net):
        def forward(self, batch):
            return self.layer(torch.ones(2)), batch["tuple"].x, batch["tuple"].lengths

    graphs, counts = [], []
    model = launched(FabricDDP()).setup(torch.compile(Quiet(), backend=backend))
    for _ in range(4):
        outputs = model(batch())
        counts.append(len(graphs))
    return {"places": [place(each) for each in outputs[1:]], "graphs": counts}


def with_a_cycle():
    @dataclass
    class Node:
        parent: object = None

    class Ignoring(torch.nn.Linear):
        def forward(self, node):
            return super().forward(torch.ones(1)), node.parent is node

    node = Node()
    node.parent = node
    return launched(FabricDDP()).setup(Ignoring(1, 1))(node)[1]


def hooks_left_behind():
    net = Net()
    under_fabric(FabricDDP(), "32-true", net)
    return len(net._forward_pre_hooks)


class Block(torch.nn.Linear):
    def forward(self, state):
        hidden = super().forward(state.x).tanh()
        hidden.register_hook(self.on_backward)
        return type(state)(hidden, state.times)


class Pair(NamedTuple):
    x: Tensor
    times: Annotated[Tensor, Keep.DTYPE]


class Blocks(torch.nn.Module):
    """Four blocks pass on a record. The model notes which are unsharded during backward."""

    def __init__(self, wrap, cls):
        super().__init__()
        torch.manual_seed(0)
        blocks, self.unsharded = [Block(2, 2) for _ in range(4)], []
        blocks[2].requires_grad_(False)  # Only its inputs tell FSDP when to reshard it.
        for block in blocks:
            block.on_backward = self.note
        self.first, self.cls = torch.nn.Linear(2, 2), cls
        self.blocks = torch.nn.Sequential(*map(wrap, blocks))

    def note(self, _):
        self.unsharded.append([is_unsharded(block) for block in self.blocks])

    def forward(self, batch):
        hidden = self.first(batch.x.to(self.first.weight.dtype))
        return self.blocks(self.cls(hidden, batch.times)).x.float().sum()


def is_unsharded(block):
    block = getattr(block, "_checkpoint_wrapped_module", block)
    if isinstance(block, FullyShardedDataParallel):
        return block._flat_param._full_param_padded.untyped_storage().size() > 0
    return not isinstance(block.weight, DTensor)


def fsdp(block):
    policy = MixedPrecision(torch.bfloat16, cast_forward_inputs=True)
    return FullyShardedDataParallel(block, mixed_precision=policy, device_id=CPU)


def uncast(block):
    return sharded(block, None)


# How each block and the root are wrapped, and Fabric's strategy and precision.
LAYOUTS = {
    "fully_shard": (uncast, uncast, "auto"),
    "fully_shard, checkpointed": (lambda b: uncast(checkpoint_wrapper(b)), uncast, "auto"),
    "fsdp": (fsdp, None, "fsdp"),
    "fsdp, checkpointed": (lambda b: fsdp(checkpoint_wrapper(b)), None, "fsdp"),
    "fsdp, root checkpointed": (fsdp, checkpoint_wrapper, "fsdp"),
    "ddp, checkpointed": (checkpoint_wrapper, None, "ddp"),
}
FRAMEWORKS = {"fabric": (Fabric, lightning.Fabric), "trainer": ((LightningMixin,), ())}


def trained(framework, layout, cls, variant):
    wrap, wrap_root, strategy = LAYOUTS[layout]
    net, precision = Blocks(wrap, cls), "bf16-mixed" if strategy == "fsdp" else "32-true"
    root, gradients = wrap_root(net) if wrap_root else net, []
    data = Pair(torch.full((2,), 1.0 + torch.distributed.get_rank()), torch.tensor([1001.0, 3.0]))

    def note_gradients(model):
        for grad in (each.grad for each in model.parameters() if each.requires_grad):
            gradients.append((grad.to_local() if isinstance(grad, DTensor) else grad).tolist())

    class Training(*variant if framework == "trainer" else (), pl.LightningModule):
        def training_step(self, batch, index):
            return self.root(batch)

        def on_after_backward(self):
            note_gradients(self.trainer.model)

        configure_optimizers = Module.configure_optimizers

    if framework == "fabric":
        fabric = launched(FabricFSDP() if strategy == "fsdp" else strategy, precision, variant)
        model = fabric.setup_module(root)
        for _ in range(2):
            fabric.backward(model(data))
            note_gradients(model)
    else:
        model = Training()
        model.root, strategy = root, TrainerFSDP() if strategy == "fsdp" else strategy
        run = trainer(strategy=strategy, precision=precision, use_distributed_sampler=False)
        run.fit(model, DataLoader([data] * 2, None, collate_fn=lambda each: each))
    return {"gradients": gradients, "unsharded": net.unsharded}


def beside_stock(framework, layout, cls):
    """The results of the same training with our classes and with Lightning's own."""
    return [trained(framework, layout, cls, variant) for variant in FRAMEWORKS[framework]]


COMPARISONS = {
    f"{framework}, {layout}, {cls.__name__}": partial(beside_stock, framework, layout, cls)
    for framework in FRAMEWORKS
    for layout in LAYOUTS
    for cls in (Record, Pair)
}
REFUSALS = {
    "trainer": lambda: under_trainer(lambda: "auto", "32-true", module=ShardedInside),
    "trainer, late": lambda: under_trainer(lambda: "auto", "32-true", ["test"], ShardedLate),
    "fabric": lambda: under_fabric("auto", "32-true", sharded(Net())),
    "method": by_a_registered_method,
    "late": lambda: sharded_after_setup(lambda model: model),
    "late method": lambda: sharded_after_setup(lambda model: model.generate),
    "late, compiled": lambda: sharded_after_setup(partial(torch.compile, backend="eager")),
}
STAGES = ("fit", "validate", "test", "predict")
CASES = {
    "trainer fsdp mixed": lambda: under_trainer(TrainerFSDP, "bf16-mixed", STAGES),
    "trainer fsdp true": lambda: under_trainer(TrainerFSDP, "bf16-true"),
    "trainer fully_shard": lambda: under_trainer(lambda: "auto", "32-true", module=Cured),
    "fabric fsdp mixed": lambda: under_fabric(FabricFSDP(), "bf16-mixed"),
    "fabric fsdp true": lambda: under_fabric(FabricFSDP(), "bf16-true"),
    "fabric fully_shard": lambda: under_fabric(
        "auto", "bf16-true", sharded(Net(), cast_forward_inputs=False)
    ),
    "fabric fsdp blocks": lambda: under_fabric(BlockwiseFSDP(), "bf16-mixed", Outer()),
    "fabric fsdp full": lambda: under_fabric(FabricFSDP(), "32-true"),
    "trainer ddp": lambda: under_trainer(TrainerDDP, "32-true"),
    "fabric ddp": lambda: under_fabric(FabricDDP(), "32-true"),
    "stock ddp": lambda: under_fabric(FabricDDP(), "32-true", cls=lightning.Fabric),
    "ddp precision": with_ddps_own_precision,
    "compiled ddp": compiled_ddp,
    "no rule": with_no_rule_at_stake,
    "forward": by_forward,
    "constructor": lambda: with_a_constructor(launched(FabricFSDP(), "bf16-mixed").setup_module),
    "sharded constructor": lambda: with_a_constructor(lambda x: launched("auto").setup(sharded(x))),
    "own tensor": with_a_tensor_that_moves_itself,
    "evaluation": in_full_precision_for_evaluation,
    "copied ddp": with_a_copied_ddp,
    "cycle": with_a_cycle,
    "hooks": hooks_left_behind,
    **COMPARISONS,
    **REFUSALS,
}


def run_cases(rank):
    warnings.simplefilter("ignore")
    results = {}
    for name, case in CASES.items():
        try:
            results[name] = case()
        except RegistrationError as error:
            results[name] = str(error)
        except Exception:
            results[name] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def by_rank():
    return on_two_ranks(run_cases)["run_cases"]


@pytest.fixture
def seen(by_rank):
    return by_rank[0]


@pytest.mark.parametrize("case", COMPARISONS)
def test_gradients_and_resharding_are_those_of_stock(by_rank, case):
    for results in by_rank:
        assert isinstance(results[case], list), results[case]
        ours, stock = results[case]
        assert ours == stock
        assert any(each.any() for each in map(torch.tensor, ours["gradients"]))


@pytest.mark.parametrize("layout", ["fully_shard", "fsdp"])
def test_the_last_blocks_are_resharded_before_backward_reaches_the_first(seen, layout):
    ours, _ = seen[f"fabric, {layout}, Pair"]
    assert ours["unsharded"][3][1:] == [False] * 3


@pytest.mark.parametrize("case", REFUSALS)
def test_a_cast_by_fully_shard_is_refused_with_its_option(seen, case):
    assert seen[case].startswith("At batch['tuple'].times: fully_shard would cast"), seen[case]
    assert "cast_forward_inputs=False" in seen[case]


def test_a_cast_by_ddp_is_refused_with_its_option(seen):
    assert seen["ddp precision"].startswith("At batch['tuple'].times: DDP"), seen["ddp precision"]
    assert "mixed_precision=" in seen["ddp precision"]


def test_fully_shard_casts_a_batch_whose_rules_allow_it(seen):
    assert seen["no rule"] == [{"record": [LOW, "cpu int64"], "own": [LOW], "plain": [LOW]}]


def test_a_cast_does_not_run_a_constructor_again(seen):
    assert seen["constructor"] == ([8], LOW)
    assert "__post_init__" in seen["sharded constructor"]
    assert "cast_forward_inputs=False" in seen["sharded constructor"]


def test_fsdp_leaves_a_tensor_subclass_to_its_own_transfer(seen):
    assert seen["own tensor"] == [{"boxes": [KEPT], "plain": [LOW]}]


def test_fsdp_may_evaluate_in_full_precision(seen):
    assert seen["evaluation"] == [[KEPT, KEPT], [LOW, KEPT]]


def test_a_copy_of_ddp_obeys_too(seen):
    assert seen["copied ddp"] == [[MOVED, MOVED, KEPT, KEPT]] * 2


def test_forward_obeys_too_and_leaves_the_option_as_it_was(seen):
    ruled, plain = seen["forward"]
    assert (ruled["record"], plain) == ([LOW, KEPT], {"plain": [LOW]})


@pytest.mark.parametrize(
    "case",
    [
        *("trainer fsdp mixed", "trainer fsdp true", "trainer fully_shard"),
        *("fabric fsdp mixed", "fabric fsdp true", "fabric fully_shard", "fabric fsdp blocks"),
    ],
)
def test_fsdp_casts_only_what_the_rules_allow(seen, case):
    right = {"tuple": [LOW, KEPT, LOW, KEPT], "record": [LOW, KEPT], "own": [LOW, KEPT]}
    assert seen[case] == [{**right, "plain": [LOW]}] * (8 if case == "trainer fsdp mixed" else 2)


def test_fsdp_in_full_precision_casts_nothing(seen):
    assert {x for call in seen["fabric fsdp full"] for part in call.values() for x in part} == {
        KEPT
    }


@pytest.mark.parametrize("case", ["trainer ddp", "fabric ddp"])
def test_ddp_moves_only_what_the_rules_allow(seen, case):
    # DDP enters no dataclass, and moving the batch is otherwise left to the framework.
    right = {"tuple": [MOVED, MOVED, KEPT, KEPT], "record": [KEPT, KEPT], "own": [MOVED, KEPT]}
    assert seen[case] == [{**right, "plain": [MOVED]}] * 2
    assert seen["stock ddp"][0]["tuple"] == [MOVED] * 4


def test_a_compiled_ddp_obeys_and_does_not_keep_compiling(seen):
    places, graphs = seen["compiled ddp"].values()
    assert places == [MOVED, KEPT]
    assert 0 < graphs[1] == graphs[-1]


def test_a_cycle_that_ddp_ignores_still_passes(seen):
    assert seen["cycle"] is True


def test_no_hook_stays_on_the_users_module(seen):
    assert seen["hooks"] == 0
