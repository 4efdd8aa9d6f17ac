"""The library's exceptions, and how any exception gets its path.

A walk that succeeds builds no path. When an exception unwinds through a container, that container's
loop calls `passed`, which adds to a *trail* on the exception. The public function then calls
`locate`, which turns the trail into a path.
"""

from collections.abc import Hashable

from transferable._messages.paths import ROOT, Path, extend, join

MAX_DEPTH = 128
_LONGEST_PATH = 160


def show(path: Path) -> str:
    """A path as it appears in a message, such as `batch['x'][0]`. A long one loses its middle."""
    text, half = str(path), _LONGEST_PATH // 2
    return f"batch{text[:half]} ... {text[-half:]}" if len(text) > _LONGEST_PATH else f"batch{text}"


class TransferableError(Exception):
    """The base of the errors that this library raises.

    Attributes:
        path: The :class:`Path` to where it happened. It is empty for the batch as a whole.

    Example:
        >>> import torch, transferable as tr
        >>> try:
        ...     tr.collate([{"ids": [5, 6]}, {"ids": [7]}])  # ragged, and there is no pad=
        ... except tr.TransferableError as error:
        ...     print(type(error).__name__, error.path)
        StructureError ['ids']
    """

    path: Path = ROOT

    def __str__(self) -> str:
        message = super().__str__()
        return f"At {show(self.path)}: {message}" if len(self.path) else message


def at(path: Path, error: TransferableError) -> TransferableError:
    """Give `error` its path and return it, for a problem that was not found inside a loop."""
    error.path = path
    return error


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


# The attribute of an exception that holds its trail, innermost container first.
_TRAIL = "_transferable_trail"
_NOTE = "transferable: raised at "
# A RecursionError this far into a batch is the batch's doing, not the callback's.
_SUSPICIOUS_DEPTH = 32


def passed(error: Exception, container: object, key: Hashable, label: str) -> None:
    """Record that `error` came out of `container`'s child `key`."""
    # Through vars(), since an exception class can be frozen too.
    vars(error).setdefault(_TRAIL, []).append((container, key, label))


def locate(error: Exception) -> None:
    """Turn the trail on `error` into its path, or into a note if the error is not ours.

    Raises:
        DepthError: In place of a RecursionError that a cycle or a very deep batch has caused.
    """
    trail = vars(error).pop(_TRAIL, [])
    path, seen = ROOT, dict[int, Path]()
    for container, key, label in reversed(trail):
        if isinstance(error, RecursionError) and id(container) in seen:
            problem = (
                f"the batch has a cycle: this is the same object as {show(seen[id(container)])}. "
                "Break the cycle, or mark the field that points back Keep.AS_IS."
            )
            raise at(path, DepthError(problem)) from None
        seen[id(container)] = path
        path = extend(path, key, label)

    if isinstance(error, TransferableError):
        error.path = join(path, error.path)
        return
    notes = vars(error).setdefault("__notes__", [])
    # Each call of ours that the error has already left, as in a `.to` that recurses, added a note.
    if isinstance(error, RecursionError) and len(path) + len(notes) >= _SUSPICIOUS_DEPTH:
        problem = (
            "Python's stack ran out. The batch has a cycle or is too deep, or a `.to` calls itself "
            "by passing transfer something other than `self`. Flatten the batch, mark the deep "
            "field Keep.AS_IS, or call transfer(self, ...) first and change its result."
        )
        raise at(path, DepthError(problem)) from None
    notes.append(_NOTE + show(path))
