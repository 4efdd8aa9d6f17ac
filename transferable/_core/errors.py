"""The library's exceptions, and its warning."""

import sys
import warnings
from types import FrameType

from transferable._core.paths import ROOT, Path

_LONGEST_PATH = 160


def show(path: Path) -> str:
    """A path as it appears in a message."""
    text, half = str(path), _LONGEST_PATH // 2
    return f"batch{text[:half]} ... {text[-half:]}" if len(text) > _LONGEST_PATH else f"batch{text}"


class TransferableError(Exception):
    """The base of the errors that this library raises.

    Attributes:
        path: The :class:`Path` to where it happened. It is empty for the batch as a whole.
    """

    path: Path = ROOT

    def __str__(self) -> str:
        message = super().__str__()
        return f"At {show(self.path)}: {message}" if len(self.path) else message


class StructureError(TransferableError, ValueError):
    """Batches, or the parts of one, do not fit together."""


class RebuildError(TransferableError, TypeError):
    """An object could not be put together again as its own class."""


class RegistrationError(TransferableError, TypeError):
    """A handler or a ``Keep`` annotation is incomplete, misspelt or in conflict."""


class LeftBehindError(TransferableError, RuntimeError):
    """A strict transfer found tensors that did not arrive."""


class DepthError(TransferableError, RecursionError):
    """A batch contains itself, or is nested more than 128 levels deep."""


class AmbiguityWarning(UserWarning):
    """A value can be read in two ways. The message says which was taken, and how to choose."""


def warn_of_ambiguity(message: str) -> None:
    warn(AmbiguityWarning(message))


def warn(warning: Warning) -> None:
    """The warning points at the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("transferable."):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
