"""The library's exceptions."""

from transferable._messages.paths import ROOT, Path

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
    """A tensor would have to change, and lies where the operation cannot reach it."""


class DepthError(TransferableError, RecursionError):
    """A batch contains itself, or is nested more than 128 levels deep."""
