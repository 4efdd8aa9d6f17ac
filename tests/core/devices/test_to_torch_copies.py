"""`to_torch` copies, so that an environment may refill its arrays."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import transferable as tr
from tests.samples import Box


@dataclass
class MovesItself:
    x: Any

    def to(self, device):
        return MovesItself(self.x.to(device))


@dataclass
class Partly:
    exact: Annotated[Any, tr.Keep.DTYPE]
    given: Annotated[Any, tr.Keep.AS_IS]


class Copies(TorchDispatchMode):
    """Counts the copies that torch makes of tensors with elements."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_copy = function.overloadpacket in (torch.ops.aten.clone, torch.ops.aten._to_copy)
        self.count += is_copy and args[0].numel() > 0
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("target", [(), ("cpu",), (torch.double,), ("cpu", torch.float)])
def test_each_step_keeps_its_values(target):
    floats, ints, text, tensor = np.zeros(2), np.zeros(2, int), np.array(["", ""]), torch.zeros(2)
    steps = []
    for time in range(3):
        floats[:], ints[:], text[:], tensor[:] = time, time, str(time), time
        step = {"a": floats, "b": ints, "c": tensor, "d": MovesItself(floats), "text": text}
        steps.append(tr.to_torch({**step, "e": Partly(floats, None)}, *target))
    rollout = tr.stack(steps)
    assert [x[:, 0].tolist() for x in tr.leaves(rollout)] == [[0, 1, 2]] * 5
    assert rollout["text"][:, 0].tolist() == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("target", "without_copy"), [((), 0), (("cpu",), 0), ((torch.half,), 1), (("meta",), 1)]
)
def test_an_array_is_copied_once(target, without_copy):
    array = np.ones(3)
    for options, expected in (({}, 1), ({"copy": False}, without_copy)):
        with Copies() as copies:
            new = tr.to_torch({"x": array, "again": array}, *target, **options)
        assert (copies.count, new["x"] is new["again"]) == (expected, True)
        assert (new["x"].data_ptr() == array.ctypes.data) == (expected == 0)


def test_what_is_no_data_of_the_batch_is_passed_on():
    array, model, box = np.ones(1), torch.nn.Linear(1, 1), Box(torch.ones(1), None)
    kept, *others = tr.to_torch((Partly(array, array), model, box))
    assert (kept.given is array, others[0] is model, others[1] is box) == (True, True, True)
    with pytest.raises(tr.LeftBehindError, match=r"At batch\['box'\]"):
        tr.to_torch({"box": box}, torch.half)
