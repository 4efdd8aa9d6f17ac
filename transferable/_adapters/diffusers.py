"""The outputs of diffusers' models, and the distributions that its autoencoders return."""

from dataclasses import replace
from typing import Any

from transferable import Handler, Keep, forms, register_collection
from transferable.forms import Form

_BY_BLOCK = (
    "down_block_res_samples",
    "controlnet_block_samples",
    "controlnet_single_block_samples",
    "control_block_samples",
)
_AUTOENCODERS = "diffusers.models.autoencoders"


def _is_output(cls: type) -> bool:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    return ("diffusers", "BaseOutput") in names


# A family, like other mappings, so that a mixin's own `.to` counts in any order of bases.
@register_collection(when=_is_output)
class Outputs(Handler[Any]):
    def form(self, cls: type) -> Form:
        """A ControlNet gives one residual for each block, and each has all the rows."""
        return replace(forms.mapping(cls), rules=dict.fromkeys(_BY_BLOCK, Keep.FIELDS))


def _is_posterior(cls: type) -> bool:
    """Whether `cls` is a plain class such as `DiagonalGaussianDistribution`, or a subclass."""
    return any(
        base.__module__.startswith(_AUTOENCODERS) and base.__name__.endswith("Distribution")
        for base in cls.__mro__
    )


@register_collection(when=_is_posterior)
class Posteriors(Handler[Any]):
    def form(self, cls: type) -> Form:
        return forms.record(cls)
