"""The types of torchvision and diffusers open as a release stored them.

Never rewrite a file in `stored/`. To store a release's file, run this module under that release,
with its version as the argument.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torchvision import tv_tensors as tv
from torchvision.models.detection.image_list import ImageList

import transferable as tr
from tests.support import same, unmarked

STORED = Path(__file__).with_name("stored")

MAKERS = {
    "image": tv.Image,
    "mask": lambda x: tv.Mask(x.long()),
    "boxes": lambda x: tv.BoundingBoxes(x.flatten(1), format="XYWH", canvas_size=(4, 6)),
    "points": lambda x: tv.KeyPoints(x.flatten(1, 2), canvas_size=(4, 6)),
    "image list": lambda x: ImageList(x, [(1, 2)] * len(x)),
    # Its moments are exact, so they are the same on every machine.
    "posterior": lambda x: AutoencoderKLOutput(DiagonalGaussianDistribution(x, deterministic=True)),
    "residuals": lambda x: ControlNetOutput([x + 1, x + 2], x),
}


def rows():
    return torch.arange(12.0).view(3, 2, 1, 2)


def store(release):
    batches = {name: make(rows()) for name, make in MAKERS.items()}
    stored = {name: pickle.dumps((tr.flatten(b), tr.pack(b))) for name, b in batches.items()}
    with (STORED / f"types-{release}.pickle").open("xb") as file:
        pickle.dump(stored, file)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("release", ["0.4"])
def test_a_structure_and_a_packed_open(release, name):
    stored = pickle.loads((STORED / f"types-{release}.pickle").read_bytes())
    (found, structure), packed = pickle.loads(stored[name])
    for batch in (tr.unflatten(structure, found), packed.unpack()):
        assert same(batch, MAKERS[name](rows()))
        assert same(unmarked(tr.take(batch, [2, 0])), MAKERS[name](rows()[[2, 0]]))


if __name__ == "__main__":
    store(sys.argv[1])
