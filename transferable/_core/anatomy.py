"""The base of the shipped handlers."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from transferable._core.paths import Attr, field_label, item_label
from transferable._core.protocols import Handler, Target

# How a type pairs with others. A class can be of several kinds: a namedtuple is two.
SEQUENCE, MAPPING, RECORD = 1, 2, 4

Parts: TypeAlias = dict[Any, Any]
# A class, or a picklable recipe `(function, *arguments)` for one that has no importable name.
ClassToken: TypeAlias = type | tuple[Any, ...]


def class_of(token: ClassToken) -> type:
    cls: type = token if isinstance(token, type) else token[0](*token[1:])
    return cls


class Anatomy(Handler[Any]):
    """A handler that takes objects apart and assembles them without running their code.

    One is made for each class that it serves, so it can study the class ahead of time.
    `children`, `rebuild` and `map` follow from `parts` and `assemble`.
    """

    kind: int = RECORD
    # A family sets this to take over transfers from its members' own `.to`.
    outranks_own_methods: ClassVar[bool] = False
    # Whether its own `collate` and `concat` join its tensors row by row, so that padding applies.
    pads_children: ClassVar[bool] = False
    # Whether models update it in place, so that a framework's cast must not hand them a copy.
    is_updated_in_place: ClassVar[bool] = False
    # Rules that hold whatever the class's annotations say.
    rules: ClassVar[Mapping[str, int]] = {}
    # State that is a list with one item per sample, so that it follows the rows.
    per_sample_state: ClassVar[tuple[str, ...]] = ()

    # `(frame, target) -> frame`, for a type that records its own device.
    frame_after: Callable[[Any, Target], Any] | None = None
    # `obj -> samples`, for a type with its own `split` whose samples are not batches of one.
    uncollate: Callable[[Any], list[Any]] | None = None
    # `(obj, keep) -> keep`, for a type whose instances bring their own rules to a transfer.
    rules_within: Callable[[Any, Mapping[Any, int]], Mapping[Any, int]] | None = None

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.token: ClassToken = cls

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        """A new dict of all fields and other state, and a frame: the rest, with no leaves."""
        raise NotImplementedError

    def assemble(self, parts: Parts, frame: Any) -> Any:
        """A new object. It may take ownership of `parts`."""
        raise NotImplementedError

    def contents(self, obj: Any) -> Iterable[Any]:
        return self.parts(obj)[0].values()

    def columns(self, objs: Sequence[Any]) -> Parts | None:
        """Each key's children across `objs`, if there is a quick way and they all agree."""
        return None

    def from_columns(self, parts: Parts) -> Any:
        """A new object from the result of `columns`, each column replaced by one child."""
        raise NotImplementedError

    def is_state(self, key: Hashable) -> bool:
        """Whether `key` names other instance state, which is searched for tensors only."""
        return type(key) is Attr and key.is_state

    def label(self, key: Hashable) -> str:
        return field_label(key) if self.kind & RECORD else item_label(key)

    def position(self, key: Hashable) -> int | None:
        return key if type(key) is int else None

    def map_loop(self, table: Any) -> Callable[..., Any] | None:
        """A faster way to map one object, if there is one. See `table.py`."""
        return None

    def zip_loop(self, table: Any) -> Callable[..., Any] | None:
        """A faster way to zip two objects, if there is one."""
        return None
