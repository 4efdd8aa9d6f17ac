"""Batches from torchvision's transforms, models and detection recipe."""

import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FeaturePyramidNetwork
from torchvision.transforms import v2

from tests.vision.census.cases import case, loaded, noise, noises, picture
from transferable import Keep


def detection(n):
    image = tv_tensors.Image(noise(n, 3, 8, 8 + n))
    boxes = tv_tensors.BoundingBoxes(noise(n, n + 1, 4), format="XYWH", canvas_size=(8, 8 + n))
    return image, {"boxes": boxes, "labels": torch.full((n + 1,), n), "image_id": n}


@case(keep={0: Keep.LIST, 1: Keep.LIST})
def zipped_detections():
    return loaded(DataLoader, detection, collate_fn=lambda found: tuple(zip(*found, strict=True)))


@case(keep=Keep.LIST)
def a_list_of_targets():
    return lambda ids: [detection(n)[1] for n in ids]


@case()
def an_image_list():
    transform = GeneralizedRCNNTransform(16, 32, [0.5] * 3, [0.2] * 3).eval()
    return lambda ids: transform([noise(n, 3, 8, 9 + n) for n in ids])[0]


@case(keep=Keep.FIELDS)
def five_crops():
    crop = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float), v2.FiveCrop(4)])
    return loaded(DataLoader, lambda n: (crop(picture(n)), n))


@case()
def a_feature_pyramid():
    pyramid = FeaturePyramidNetwork([2, 3], 4)
    return lambda ids: pyramid({"fine": noises(ids, 2, 8, 8), "coarse": noises(ids, 3, 4, 4)})
