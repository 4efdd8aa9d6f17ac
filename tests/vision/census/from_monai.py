"""Batches from MONAI's loader and networks."""

import torch
from monai import transforms
from monai.data import DataLoader, MetaTensor
from monai.networks.nets import BasicUNetPlusPlus

from tests.vision.census.cases import case, forward, loaded, noise
from transferable import Keep


def scan(n):
    affine = torch.diag(torch.tensor([n + 1.0, 1, 1, 1]))
    return MetaTensor(noise(n, 1, 6, 6, 6), affine, {"filename_or_obj": f"{n}.nii"})


@case()
def transformed_scans():
    transform = transforms.Compose([transforms.Flipd("scan", 0), transforms.SpatialPadd("scan", 8)])
    return loaded(DataLoader, lambda n: transform({"scan": scan(n), "patient": f"p{n}", "age": n}))


@case(keep=Keep.FIELDS)
def scans_and_their_masks():
    return loaded(DataLoader, lambda n: (scan(n), scan(n).round()))


@case(keep=Keep.FIELDS)
def deep_supervision():
    return forward(BasicUNetPlusPlus(2, features=[2] * 6, deep_supervision=True), 1, 32, 32)
