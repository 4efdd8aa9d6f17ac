"""The outputs of diffusers' models, and the distribution that its autoencoders return."""

from dataclasses import replace
from typing import Any

from transferable import Handler, Keep, forms, register_collection
from transferable.forms import Form


def _is_output(cls: type) -> bool:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    return ("diffusers", "BaseOutput") in names


# A family, like other mappings, so that a mixin's own `.to` counts in any order of bases.
@register_collection(when=_is_output)
class Outputs(Handler[Any]):
    def form(self, cls: type) -> Form:
        """A ControlNet gives one residual for each block, and each has all the rows."""
        return replace(forms.mapping(cls), rules={"down_block_res_samples": Keep.FIELDS})


@register_collection("diffusers.models.autoencoders.vae.DiagonalGaussianDistribution")
class Gaussians(Handler[Any]):
    def form(self, cls: type) -> Form:
        return forms.record(cls)
