"""The names of batch dimensions, which an object may have as a TensorDict does.

Such an object follows torch's convention for named dimensions: it has `names` and `refine_names`.
Flattening its dimensions and nesting them again would leave a name on the wrong one.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transferable._dispatch.cache import plan_of


def with_names(new: Any, old: Any, ndim: int, origins: Sequence[int | None]) -> Any:
    """`new`, which was just made from the first `ndim` dimensions of `old`, named to match.

    `origins` has, for each dimension that took their place, the one that it continues, or None.
    For `old[:, 0]` it is `[0]`, with an `ndim` of 2.
    """
    if not (_has_names(old) and _has_names(new)):
        return new
    known = list(old.names)
    names = [None if dim is None else known[dim] for dim in origins] + known[ndim:]
    if list(new.names) != names:
        new.names = names
    if plan_of(type(old)).children_have_rows:  # A child may have names that its parent lacks.
        olds, news = (plan_of(type(each)).form.open(each)[0] for each in (old, new))
        for key, child in news.items():
            with_names(child, olds.get(key), ndim, origins)
    return new


def _has_names(obj: object) -> bool:
    return hasattr(type(obj), "refine_names") and not isinstance(obj, Tensor)
