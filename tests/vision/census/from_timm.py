"""Features from timm's models."""

import timm

from tests.vision.census.cases import case, forward, noises
from transferable import Keep


@case(keep=Keep.FIELDS)
def features_only():
    return forward(timm.create_model("test_resnet", features_only=True), 3, 32, 32)


@case(keep=Keep.FIELDS)
def intermediates():
    model = timm.create_model("test_vit", img_size=32).eval()
    return lambda ids: model.forward_intermediates(noises(ids, 3, 32, 32), indices=2)
