"""The parts of a batch into which a `put` must not write, since they are only partly views.

Such a part's tensors are views of the batch's, while its lists, or a value such as a distribution,
are its own. A write would reach the batch's tensors and miss the rest of its rows.
"""

from weakref import WeakValueDictionary

from transferable._private_torch import base_of
from transferable._tree.apply import leaves

# One tensor or array of each such part, by its id.
_views: WeakValueDictionary[int, object] = WeakValueDictionary()


def note_part(view: object) -> None:
    _views[id(view)] = view


def is_of_a_part(value: object) -> bool:
    return _views.get(id(value)) is value


def is_view_of(whole: object, part: object) -> bool:
    """Whether `part` has tensors, and all are views of those in `whole`."""
    bases, tensors = {id(base_of(each)) for each in leaves(whole)}, leaves(part)
    return bool(tensors) and all(id(base_of(each)) in bases for each in tensors)
