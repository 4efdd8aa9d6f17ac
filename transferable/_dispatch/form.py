"""How a type describes its structure: by the protocol, by a `Form` or in a `Handler`.

A container comes apart into its *children*, by key, and its *frame*, which is all the rest, such
as a deque's `maxlen`. A *leaf* is a value that does not come apart.
"""

import enum
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NamedTuple,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    runtime_checkable,
)

import torch
from torch import Tensor

from transferable._messages.errors import RegistrationError
from transferable._rules.keep import Keep, KeepRules, Rule, mark_of

T = TypeVar("T")


class Target(NamedTuple):
    """Where a transfer is going. ``None`` means "as it is".

    Attributes:
        device: The device. An accelerator always has its index.
        dtype: The dtype for floating tensors, or for complex ones if it is complex.
        non_blocking: Whether it is safe to return before a copy is complete.

    Example:
        >>> import torch, transferable as tr
        >>> tr.ops.transfer({"x": torch.ones(1)}, tr.Target(torch.device("cpu"), torch.half))
        {'x': tensor([1.], dtype=torch.float16)}
    """

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    non_blocking: bool = False


class Visitor(Protocol):
    """What a type hands its children to: ``visit(key, child)`` returns the new child.

    Example:
        >>> import torch, transferable as tr
        >>> class Boxes:
        ...     def __init__(self, corners, dtype):
        ...         self.corners, self.dtype = corners, dtype
        ...     def __transfer__(self, visit: tr.Visitor):
        ...         dtype = (visit.target and visit.target.dtype) or self.dtype
        ...         return type(self)(visit("corners", self.corners), dtype)
        >>> tr.transfer(Boxes(torch.rand(2, 4), torch.float), torch.half).dtype
        torch.float16
    """

    @property
    def target(self) -> Target | None:
        """The destination while a transfer builds its result, else ``None``."""

    def __call__(self, key: Hashable, child: T, /, *others: Any) -> T:
        """Return the new child. Only a ``zip`` operation passes `others`."""


@runtime_checkable
class Transferable(Protocol):
    """A type that describes its own structure. It need not inherit from this class.

    Example:
        >>> import torch, transferable as tr
        >>> class Boxes:
        ...     def __init__(self, corners):
        ...         self.corners = corners
        ...     def __transfer__(self, visit):
        ...         return type(self)(visit("corners", self.corners))
        >>> tr.transfer(Boxes(torch.rand(2, 4)), torch.half).corners.dtype
        torch.float16
    """

    def __transfer__(self, visit: Visitor, /) -> Self:
        """Return a new object, each child replaced by ``visit(key, child)``.

        It must be pure, since one operation may call it more than once.
        """


Children: TypeAlias = dict[Any, Any]
Open: TypeAlias = Callable[[Any], tuple[Children, Any]]
Close: TypeAlias = Callable[[Children, Any], Any]
# A class, or a picklable recipe `(function, *arguments)` for one that has no importable name.
ClassToken: TypeAlias = type | tuple[Any, ...]
# A function that says what a plain list holds: Keep.LIST for samples, Keep.FIELDS for fields, or
# None to let the rule for rows decide.
ListRule: TypeAlias = Callable[[list[Any]], Keep | None]


class Kind(enum.IntFlag):
    """How a type pairs with others. A class can be of several kinds: a namedtuple is two.

    Attributes:
        SEQUENCE: By position. Its keys are 0, 1, 2 and so on, or its `fields`.
        MAPPING: By key.
        RECORD: By field name. Unlike the other two, it never loses a child.

    Example:
        >>> import torch, transferable as tr
        >>> tr.forms.Kind.MAPPING in tr.forms.mapping(dict).kind
        True
    """

    SEQUENCE = 1
    MAPPING = 2
    RECORD = 4


# Walks compare plain ints, which are faster than enum flags and which compile.
SEQUENCE, MAPPING, RECORD = map(int, Kind)


@dataclass(frozen=True, eq=False)
class Form:
    """How the instances of one class come apart and go together again.

    Most handlers get one from :func:`record`, :func:`mapping` or :func:`sequence`, and change
    what they need with ``dataclasses.replace``.

    Attributes:
        kind: A :class:`Kind`, or several joined with ``|``.
        open: ``obj -> (children, frame)``. The children are a dict, which is only read. The frame
            is the rest of the object: picklable, and with no leaves.
        close: ``(children, frame) -> obj``. It may keep or change the dict, but not the frame.
        rules: Rules by field name, which hold besides those of the annotations. A field that is
            only sometimes a list may have a function instead, which is like `list_rule`.
        list_rule: ``items -> Keep.LIST | Keep.FIELDS | None``: what a plain list of instances
            holds, where no other rule says.
        fields: The keys of a sequence whose items have names, in order.
        label: ``key -> str``: how a key reads in a path, if not as usual for the kind.
        is_transparent: A promise that `open` gives every tensor that is meant to move, and that
            `close` reads no tensor's values. Then a strict transfer does not search the object,
            and a transfer to the host does not wait for its copies before `close`.
        on_transfer: ``(frame, target) -> frame``, for a type that records its device.
        own_keep: ``(obj, keep) -> keep``, for instances that bring their own rules to a transfer.
        outranks_methods: Whether a family's form is used rather than its members' own ``.to``.
        is_updated_in_place: Whether models update an instance in place, so that a framework's
            cast must not hand them a copy.
        needs_tensors: Whether the class cannot hold arrays, so that `to_numpy` gives a dict.
        pads_children: For a type with its own row operations, whether its children have the same
            rows as the whole. Then `pad=` applies to the children before the type's own `collate`
            or `concat`, and `put` writes into the children unless the type has its own `put`.
        row_state: The names of the attributes that are no fields, and are lists with one item
            per sample.
        stored_as: ``(function, *arguments)`` that returns the class, if pickle cannot find it.

    Example:
        >>> import torch, transferable as tr
        >>> class Boxes:
        ...     def __init__(self, corners):
        ...         self.corners = corners
        >>> @tr.register_collection(Boxes)
        ... class BoxesHandler(tr.Handler[Boxes]):
        ...     def form(self, cls):
        ...         return tr.forms.Form(
        ...             tr.forms.Kind.RECORD,
        ...             open=lambda boxes: ({"corners": boxes.corners}, None),
        ...             close=lambda children, frame: cls(children["corners"]),
        ...         )
        >>> tr.transfer(Boxes(torch.rand(2, 4)), torch.half).corners.dtype
        torch.float16
    """

    # The types are quoted so that `help` prints the names of aliases.
    kind: "Kind"
    open: "Open"
    close: "Close"
    _: KW_ONLY
    rules: "Mapping[str, Rule | ListRule]" = field(default_factory=dict)
    list_rule: "ListRule | None" = None
    fields: tuple[str, ...] = ()
    label: "Callable[[Hashable], str] | None" = None
    is_transparent: bool = False
    on_transfer: "Callable[[Any, Target], Any] | None" = None
    own_keep: "Callable[[Any, Mapping[Any, Rule]], KeepRules] | None" = None
    outranks_methods: bool = False
    is_updated_in_place: bool = False
    needs_tensors: bool = False
    pads_children: bool = False
    row_state: tuple[str, ...] = ()
    stored_as: tuple[Any, ...] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.kind, Kind) and callable(self.open) and callable(self.close)):
            raise RegistrationError(
                "a Form takes a kind, such as forms.Kind.RECORD, and the functions open and close."
            )
        for name, rule in self.rules.items():
            if not isinstance(name, str) or (mark_of(rule) is None and not inspect.isroutine(rule)):
                raise RegistrationError(
                    "the rules of a Form map names to a Keep, an Axis or a tuple of them, but got "
                    f"{name!r}: {rule!r}."
                )


# The form of every leaf. Test for it with `is`.
LEAF = Form(Kind(0), lambda obj: ({}, obj), lambda children, obj: obj)


def class_of(token: ClassToken) -> type:
    cls: type = token if isinstance(token, type) else token[0](*token[1:])
    return cls


class Handler(Generic[T]):
    """The operations of a type that you do not own, for :func:`register_collection`.

    Define ``form(cls)``, which returns a :class:`~transferable.forms.Form` and is called for each
    class that the handler serves. Or define ``map``, or ``children`` and ``rebuild``. Add any
    others from :mod:`transferable.ops`. Names of helper methods start with an underscore.

    Example:
        >>> import torch, transferable as tr
        >>> class Boxes:
        ...     def __init__(self, corners):
        ...         self.corners = corners
        >>> @tr.register_collection(Boxes)
        ... class BoxesHandler(tr.Handler[Boxes]):
        ...     def children(self, boxes):
        ...         return {"corners": boxes.corners}
        ...     def rebuild(self, boxes, children):
        ...         return Boxes(children["corners"])
        >>> tr.transfer(Boxes(torch.rand(2, 4)), torch.half).corners.dtype
        torch.float16
    """

    # Declared for type checkers only: at run time, an operation exists if a subclass defines it.
    if TYPE_CHECKING:

        def form(self, cls: type[T], /) -> Form: ...
        def children(self, obj: T, /) -> Mapping[Any, Any]: ...
        def rebuild(self, obj: T, children: Mapping[Any, Any], /) -> T: ...
        def map(self, obj: T, visit: Visitor, /) -> T: ...
        def zip(self, obj: T, others: Sequence[Any], visit: Visitor, /) -> T: ...
        def transfer(self, obj: T, target: Target, /) -> T: ...
        def batch_size(self, obj: T, /) -> int: ...
        def collate(self, obj: T, others: Sequence[T], /) -> Any: ...
        def split(self, obj: T, sizes: Sequence[int], /) -> Sequence[T]: ...
        def concat(self, obj: T, others: Sequence[T], /) -> T: ...
        def uncollate(self, obj: T, /) -> Sequence[Any]: ...
        def sample(self, obj: T, index: int, /) -> Any: ...
        def take(self, obj: T, indices: Tensor, /) -> T: ...
        def put(self, obj: T, indices: Tensor, other: T, /) -> None: ...
