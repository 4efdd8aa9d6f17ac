"""Helpers that tests share."""

import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from tests.comparing import differences
from transferable import Axis, Fields, Keep, Rows, StructureError, apply, apply_with_path, leaves

ROOT = Path(__file__).parent.parent
# Older compilers break the graph at a walk. The result must be right all the same.
TRACES_WHOLE = torch.__version__ >= "2.13"


def t(*values):
    """A tensor of `values`, by default `[1.0, 2.0]`."""
    return torch.tensor(values or (1.0, 2.0))


def same(first, second):
    """Whether two batches are equal in classes, keys, order, attributes, and tensors' values.

    The differences are printed, so that pytest shows them beside a failure.
    """
    found = list(differences(first, second))
    for line in found:
        print(line)
    return not found


def unmarked(batch):
    """The batch with a plain list for each Rows and Fields."""
    return apply(lambda items: list(map(unmarked, items)), batch, on=(Rows, Fields))


def all_meta(batch):
    return {leaf.device.type for leaf in leaves(batch)} == {"meta"}


def paths(batch, **selection):
    """The path of each selected leaf, as text."""
    found = []
    apply_with_path(lambda path, leaf: found.append(str(path)) or leaf, batch, **selection)
    return found


def run_python(*arguments, timeout=300, **options):
    """Run a fresh interpreter, which must succeed, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **{"cwd": ROOT, **options},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_code(code):
    return run_python("-c", textwrap.dedent(code)).strip()


def offered(function, *arguments, **options):
    """The `keep=` arguments that a call's refusal offers, as a user would paste them."""
    try:
        function(*arguments, **options)
    except StructureError as error:
        lines = [line.strip() for line in str(error).splitlines()]
        names = {"Keep": Keep, "Axis": Axis}
        return [eval(x.removeprefix("keep="), names) for x in lines if x.startswith("keep=")]
    raise AssertionError("the call was not refused")
