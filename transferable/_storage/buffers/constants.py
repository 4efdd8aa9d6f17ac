"""How a manifest remembers the values of the whole batch, so that a changed one is noticed."""

import hashlib
import re

import torch
from torch import Tensor

# The part of a default `repr` that differs from run to run.
_ADDRESS = re.compile(r" at 0x\w+")
# A string literal, a run of ordinary characters, or any other single character.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'"()\[\]{},]+|.""", re.DOTALL)
_KEYWORD = re.compile(r"\w+=")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


def constant_text(value: object) -> str:
    return _ADDRESS.sub("", repr(value))


def is_same_constant(first: str, second: str) -> bool:
    """Whether two results of `constant_text` differ at most in an order that has no meaning.

    `{'a', 'b'}` and `{'b', 'a'}` are the same constant. The texts are compared, and not the
    values, since the text is all that a manifest has.
    """
    return first == second or _in_order(first) == _in_order(second)


def _in_order(text: str) -> str:
    """A `repr` with the members of each dict and set sorted, and keyword arguments too."""
    # For each bracket that is open: the bracket, and the members within it so far.
    groups: list[tuple[str, list[str]]] = [("", [""])]
    for token in _TOKEN.findall(text):
        if token in _OPENING:
            groups.append((token, [""]))
        elif token == ",":
            groups[-1][1].append("")
        else:
            is_end = token in _CLOSING and len(groups) > 1
            piece = _joined(*groups.pop()) + token if is_end else token
            groups[-1][1][-1] += piece
    return "".join(_joined(*group) for group in groups)


def _joined(bracket: str, members: list[str]) -> str:
    members = [member.strip() for member in members]
    is_unordered = bracket == "{" or all(map(_KEYWORD.match, members))
    return bracket + ",".join(sorted(members) if is_unordered else members)


def bytes_of(tensor: Tensor) -> memoryview:
    """The elements of a tensor on any device, in row-major order."""
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().data


def digest_of(tensor: Tensor) -> str:
    return hashlib.sha256(bytes_of(tensor)).hexdigest()
