"""`Form`: the one description of a type that the engine reads."""

import enum
from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from transferable._dispatch.protocols import Target
from transferable._messages.errors import RegistrationError
from transferable._rules.keep import KeepRules, Rule, mark_of

Children: TypeAlias = dict[Any, Any]
Open: TypeAlias = Callable[[Any], tuple[Children, Any]]
Close: TypeAlias = Callable[[Children, Any], Any]
# A class, or a picklable recipe `(function, *arguments)` for one that has no importable name.
ClassToken: TypeAlias = type | tuple[Any, ...]


class Kind(enum.IntFlag):
    """How a type pairs with others. A class can be of several kinds: a namedtuple is two.

    Attributes:
        SEQUENCE: By position. Its keys are 0, 1, 2 and so on, or its `fields`.
        MAPPING: By key.
        RECORD: By field name. Unlike the other two, it never loses a child.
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
        rules: Rules by field name, which hold besides those of the annotations.
        fields: The keys of a sequence whose items have names, in order.
        label: ``key -> str``: how a key reads in a path, if not as usual for the kind.
        is_transparent: A promise that `open` gives every tensor that is meant to move, and that
            `close` reads no tensor's values. It saves a strict transfer its search, and a copy
            to the host a wait.
        on_transfer: ``(frame, target) -> frame``, for a type that records its device.
        own_keep: ``(obj, keep) -> keep``, for instances that bring their own rules to a transfer.
        outranks_methods: Whether a family's form is used rather than its members' own ``.to``.
        is_updated_in_place: Whether models update it in place, so that a framework's cast must
            not hand them a copy.
        needs_tensors: Whether it cannot hold arrays, so that `to_numpy` makes it a dict.
        pads_children: Whether its children have its rows, although it batches itself. Then `pad=`
            applies to them before its own `collate` or `concat`. Unless it has its own `put`,
            `put` writes into them.
        row_state: The names of other instance state that is a list with one item per sample.
        stored_as: ``(function, *arguments)`` that returns the class, if pickle cannot find it.
    """

    kind: Kind
    open: Open
    close: Close
    _: KW_ONLY
    rules: Mapping[str, Rule] = field(default_factory=dict)
    fields: tuple[str, ...] = ()
    label: Callable[[Hashable], str] | None = None
    is_transparent: bool = False
    on_transfer: Callable[[Any, Target], Any] | None = None
    own_keep: Callable[[Any, Mapping[Any, Rule]], KeepRules] | None = None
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
            if not isinstance(name, str) or mark_of(rule) is None:
                raise RegistrationError(
                    "the rules of a Form map names to a Keep, an Axis or a tuple of them, but got "
                    f"{name!r}: {rule!r}."
                )


LEAF = Form(Kind(0), lambda obj: ({}, obj), lambda children, obj: obj)


def class_of(token: ClassToken) -> type:
    cls: type = token if isinstance(token, type) else token[0](*token[1:])
    return cls
