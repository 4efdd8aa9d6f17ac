"""The JSON that stands for a value, which is called its node.

A node is a JSON scalar, a list of nodes, or `{tag: content}`. Users' keys occur only within a
content, so no key can pass for a tag.
"""

from typing import Any, TypeAlias, TypeVar

Node: TypeAlias = Any
T = TypeVar("T")

# The key of the file's metadata under which the JSON lies, and the version of that JSON.
METADATA_KEY = "transferable"
FORMAT = 1


def expect(cls: type[T], content: object) -> T:
    """`content`, which a sound file has as exactly a `cls`."""
    if type(content) is not cls:
        raise TypeError(f"expected {cls.__name__}, but got {type(content).__name__}")
    return content
