"""Describing a type by how it comes apart and goes together again, as the shipped handlers do.

A handler's ``form(cls)`` returns a :class:`Form`. ``LEAF`` is the form of a type that is never
entered.
"""

from transferable._dispatch.form import LEAF, Form, Kind
from transferable._messages.paths import Attr
from transferable._types.builders import mapping, record, sequence

__all__ = ["LEAF", "Attr", "Form", "Kind", "mapping", "record", "sequence"]
