"""Type variables for the functions that turn samples into a batch, or a batch into samples.

Such a function keeps a record's class, but not every static type: `collate` makes one tensor of
ints, and a `dict[str, Tensor]` of several `dict[str, int]`. So each has three overloads. A `Record`
gives its own class, a dict gives a dict with values of any type, and all else gives `Any`.
"""

from typing import Any, ClassVar, Protocol, TypeVar

from torch import Tensor


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class AttrsClass(Protocol):
    __attrs_attrs__: ClassVar[Any]


class NamedTuple(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


class PydanticModel(Protocol):
    @property
    def model_fields_set(self) -> set[str]: ...


class MsgspecStruct(Protocol):
    __struct_fields__: ClassVar[tuple[str, ...]]


class HasTransfer(Protocol):
    def __transfer__(self, visit: Any, /) -> Any: ...


Record = TypeVar(
    "Record",
    bound=Dataclass
    | AttrsClass
    | NamedTuple
    | PydanticModel
    | MsgspecStruct
    | HasTransfer
    | Tensor,
)
Key = TypeVar("Key")


class PlainDict(Protocol[Key]):
    """A `dict`, and no subclass, whose own methods a result typed as `dict` would hide.

    The setter of `__class__` is what rules out a subclass, and `copy` gives the type of the keys.
    """

    @property  # type: ignore[override]
    def __class__(self) -> type[dict[Key, Any]]: ...
    @__class__.setter
    def __class__(self, cls: type[dict[Key, Any]], /) -> None: ...
    def copy(self) -> dict[Key, Any]: ...
