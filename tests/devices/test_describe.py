"""`describe(values=True)` on an accelerator."""

import re
from math import inf, nan

import pytest
import torch

import transferable as tr
from tests.devices.conftest import IS_SIMULATED
from tests.support import t


def detections():
    targets = [{"boxes": torch.full((3, 4), n / 2), "labels": t(n, 1, 2)} for n in range(12)]
    targets[9]["boxes"][2, 1] = nan
    others = {"mask": t(True, False), "bias": t(0.0, -inf).bfloat16(), "loss": torch.tensor(0.25)}
    return {"targets": tr.Rows(targets), "none": torch.ones(0), **others}


def cells(batch):
    """The table without its devices and its alignment."""
    return re.sub(r"cpu|\w+:0", "", tr.describe(batch, values=True)).split()


def test_the_values_are_the_hosts(device):
    found = cells(tr.transfer(detections(), device))
    assert found == cells(detections())
    assert "1 NaN at [2,1]" in " ".join(found)


if IS_SIMULATED:  # Only the simulator counts waits.
    from tests.devices.scheduling import STREAMS
    from tests.devices.simulated import WAITS

    @pytest.mark.parametrize(("values", "waits"), [(False, []), (True, ["a blocking d2h copy"])])
    def test_the_host_waits_once_for_all_values(device, values, waits):
        batch = tr.transfer([detections(), t().double(), t(1j, 2)], device)
        WAITS.clear()
        before = sum(stream.waits for stream in STREAMS)
        tr.describe([batch, t(nan)], values=values)
        assert (WAITS, sum(stream.waits for stream in STREAMS)) == (waits, before)
