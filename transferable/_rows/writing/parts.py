"""The parts that were cut from a batch with lists, into which a `put` must not write.

Such a part's tensors are views of the batch's, and its lists are its own. A write would reach the
batch's tensors and miss its strings.
"""

from weakref import WeakValueDictionary

from torch.compiler import is_dynamo_compiling

# One tensor or array of each such part, by its id.
_views: WeakValueDictionary[int, object] = WeakValueDictionary()


def note_part(view: object) -> None:
    if not is_dynamo_compiling():
        _views[id(view)] = view


def is_of_a_part(value: object) -> bool:
    return _views.get(id(value)) is value
