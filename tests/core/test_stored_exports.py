"""An export that a release saved opens in every later one. Never rewrite a file in `stored/`.

To store a release's export, run this module under that release, with its version as the argument.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Annotated

import pytest
import torch

import transferable as tr
from transferable import Keep

STORED = Path(__file__).with_name("stored")


@dataclass
class Input(tr.BatchMixin):
    x: torch.Tensor
    options: dict
    # Its bytes lie inside the stored structure.
    constant: Annotated[torch.Tensor, Keep.AS_IS]


def example():
    options = {"tags": {"a"}, "proxy": MappingProxyType({"w": torch.ones(2)})}
    batch = Input(torch.tensor([1.0, 2.0]), options, torch.tensor([7, 8]))
    batch.note = "text"
    return batch


class Doubling(torch.nn.Module):
    def forward(self, batch):
        return batch.x * 2 + batch.options["proxy"]["w"]


def store(release):
    program = torch.export.export(Doubling(), (example(),), strict=False)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names the folders of whoever ran this.
    with (STORED / f"export-constants-{release}.pt2").open("xb") as file:
        torch.export.save(program, file)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older ones cannot read what 2.13 wrote")
@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4"])
def test_an_export_with_constants(release):
    with torch.serialization.safe_globals([Input]):
        module = torch.export.load(STORED / f"export-constants-{release}.pt2").module()
    assert module(example()).tolist() == [3, 5]
    other = example()
    other.constant += 1
    with pytest.raises(ValueError, match="tree spec"):
        module(other)


if __name__ == "__main__":
    # Through the module's own name, by which the export must know its class.
    from tests.core.test_stored_exports import store as store_by_name

    store_by_name(sys.argv[1])
