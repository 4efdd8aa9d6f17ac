"""`transfer` on the host and the meta device: casts, shared tensors, and an object's own `.to`."""

import functools
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from tests.samples import Box, Graph
from tests.support import t
from transferable import (
    BatchMixin,
    Keep,
    LeftBehindError,
    RebuildError,
    pin_memory,
    record_stream,
    transfer,
)

META = torch.device("meta")
# Runs a test with and without `keep=`, since rules turn some of a transfer's shortcuts off.
both_ways = pytest.mark.parametrize("keep", [None, {"unused?": Keep.DEVICE}])


@both_ways
@pytest.mark.parametrize("device", [None, "cpu", "meta"])
@pytest.mark.parametrize(
    ("dtype", "changed"),
    [(torch.bfloat16, 0), (torch.float8_e5m2, 0), (torch.complex128, 1)],
)
def test_only_tensors_of_the_dtypes_kind_are_cast(keep, device, dtype, changed):
    batch = [t(1.5), t(1 + 2j), t(30521), t(True)]
    expected = [dtype if index == changed else x.dtype for index, x in enumerate(batch)]
    assert [x.dtype for x in transfer(batch, device, dtype, keep=keep)] == expected


@pytest.mark.parametrize(
    "arguments",
    [(torch.long,), ("cpu", torch.bool), ("cpu", "half"), (torch.half, torch.half), ([],)],
)
def test_bad_targets(arguments):
    with pytest.raises(TypeError):
        transfer([], *arguments)


@both_ways
@pytest.mark.parametrize("target", [(), ("cpu",), ("cpu:0", torch.float), (torch.device("cpu"),)])
def test_a_tensor_that_needs_no_change_is_returned(keep, target):
    batch = [t(), nn.Parameter(t())]
    assert all(a is b for a, b in zip(transfer(batch, *target, keep=keep), batch, strict=True))


@both_ways
@pytest.mark.parametrize("target", [("meta",), (torch.half,), ("meta", torch.half)])
def test_shared_tensors_stay_shared(keep, target):
    x = t()
    result = transfer([x, {"a": x}, Graph(x, x)], *target, keep=keep)
    assert result[0] is result[1]["a"] is result[2].y
    assert result[0] is not x


def test_tensors_made_on_the_fly_are_not_mistaken_for_each_other():
    class Fleeting:
        def __transfer__(self, visit):
            self.seen = [visit(n, torch.tensor(float(n))).item() for n in range(20)]
            return self

    assert transfer(Fleeting(), torch.half).seen == list(range(20))


def test_autograd_flows_through():
    x = t().requires_grad_()
    transfer({"x": x}, torch.double)["x"].sum().backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_special_tensors_move_as_torch_moves_them():
    class Sub(torch.Tensor):
        def to(self, *args, **kwargs):
            return super().to(*args, **kwargs)

    rows = [t(1.0), t()]
    batch = [
        *(t().as_subclass(Sub), torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()),
        *(torch.nested.nested_tensor(rows), torch.nested.nested_tensor(rows, layout=torch.jagged)),
    ]
    for old, new in zip(batch, transfer(batch, torch.double, strict=True), strict=True):
        assert (type(new), new.layout, new.dtype) == (type(old), old.layout, torch.double)


def recorder(signature):
    """An object whose `.to` has this signature and returns the arguments that it got."""
    namespace = {}
    exec(
        f"def to({signature}): return {{k: v for k, v in locals().items() if k != 'self'}}",
        namespace,
    )
    return type("Recorder", (), {"to": namespace["to"]})()


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("self, device", {"device": META}),
        ("self, where, /", {"where": META}),
        ("self, *, device", {"device": META}),
        ("self, dtype, device", {"device": META, "dtype": torch.half}),
        ("self, device, non_blocking=False", {"device": META, "non_blocking": True}),
        ("self, *args, **kwargs", {"args": (META,), "kwargs": {"non_blocking": True}}),
        ("self, **kwargs", {"kwargs": {"device": META, "non_blocking": True}}),
    ],
)
def test_own_to_gets_what_its_signature_takes(signature, expected):
    assert transfer(recorder(signature), "meta", torch.half, non_blocking=True) == expected


def test_required_arguments_are_none_and_optional_ones_are_left_out():
    assert transfer(recorder("self, device, dtype"), "meta") == {"device": META, "dtype": None}
    got = transfer(recorder("self, device='own', dtype=None"), torch.half)
    assert got == {"device": "own", "dtype": torch.half}


@pytest.mark.parametrize("device", ["cpu", "mps:0"])
def test_own_to_blocks_for_the_host_and_mps(device):
    got = transfer(recorder("self, device, non_blocking"), device, non_blocking=True)
    assert got["non_blocking"] is False


class InPlace(Box):
    calls = 0

    def to(self, device):
        self.calls += 1
        self.x = self.x.to(device)


@both_ways
def test_own_to_runs_once_and_may_return_none(keep):
    obj = InPlace(t(), 0)
    assert transfer([obj, obj], "meta", keep=keep) == [obj, obj]
    assert obj.calls == 1


def test_a_type_error_inside_own_to_is_not_retried():
    obj = InPlace(type("Bad", (), {"to": lambda self: None})(), 0)
    with pytest.raises(TypeError):
        transfer(obj, "meta", non_blocking=True)
    assert obj.calls == 1


def test_the_cast_goes_through_the_structure_without_a_second_call():
    @dataclass
    class Outer:
        x: torch.Tensor
        inner: InPlace

        def to(self, device):
            return Outer(self.x.to(device), transfer(self.inner, device))

    result = transfer(Outer(t(), InPlace(t(1), 0)), "meta", torch.half)
    assert (result.x.device, result.x.dtype, result.inner.calls) == (META, torch.half, 1)


def test_a_field_called_to_is_no_method():
    @dataclass
    class Edge:
        to: object = print
        weight: object = None

    assert transfer(Edge(weight=t()), "meta").weight.is_meta


def test_an_inherited_to_must_keep_the_subclass():
    class Parent:
        def to(self, device):
            return Parent()

    with pytest.raises(RebuildError):
        transfer(type("Child", (Parent,), {})(), "meta")


def logged(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


@dataclass(frozen=True)
class Reentrant:
    x: torch.Tensor
    runs: int = 0
    next: object = None

    @logged
    def to(self, device):
        return replace(transfer(self, device), runs=self.runs + 1)


@dataclass(frozen=True)
class BySuper(BatchMixin):
    x: torch.Tensor
    runs: int = 0
    next: object = None

    def to(self, *args, **kwargs):
        return replace(super().to(*args, **kwargs), runs=self.runs + 1)


@pytest.mark.parametrize("cls", [Reentrant, BySuper])
@pytest.mark.parametrize("move", [lambda b: b.to("meta"), lambda b: transfer([b], "meta")[0]])
def test_a_to_that_calls_back_runs_once(cls, move):
    result = move(cls(t(), next=cls(t())))
    assert (result.runs, result.next.runs) == (1, 1)
    assert result.next.x.is_meta


@pytest.mark.parametrize("signature", [None, "*args, **kwargs", "device"])
def test_modules_move_and_cast_in_place(signature):
    class Net(nn.Linear):
        if signature == "device":

            def to(self, device):
                return super().to(device)
        elif signature:

            def to(self, *args, **kwargs):
                return super().to(*args, **kwargs)

    net = Net(1, 1)
    assert transfer([net], "meta", torch.half, strict=True)[0] is net
    assert (net.weight.device, net.weight.dtype) == (META, torch.half)


def test_a_module_is_cast_as_a_batch_is():
    class Overriding(nn.Linear):
        def to(self, *args, **kwargs):
            return super().to(*args, **kwargs)

    plain, overriding = nn.Linear(1, 1), Overriding(1, 1)
    for net in (plain, overriding):
        net.register_buffer("phase", t(1j))
    assert transfer(plain, torch.half).phase.item() == 1j
    assert transfer(plain, torch.cdouble).phase.dtype == torch.cdouble
    assert plain.weight.dtype == torch.half
    with pytest.raises(LeftBehindError, match=r"own \.to.*complex64.*\.half"):
        transfer([overriding], torch.half)
    assert overriding.phase.item() == 1j


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine can pin")
def test_pinning_without_an_accelerator_is_explained():
    with pytest.raises(RuntimeError, match="needs an accelerator"):
        pin_memory({"x": t()})
    assert record_stream({"x": t()}, None) is None
