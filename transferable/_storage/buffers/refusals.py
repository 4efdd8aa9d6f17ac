"""The error for a folder that cannot serve as the buffer, and the cures that several share."""

from pathlib import Path

from transferable._messages.errors import StructureError

OPEN_AS_MADE = "Open it with the sample and the shape that made it, or choose another folder."
RESTORE = "Restore it from a copy, or choose a missing or empty folder."


def refusal(folder: Path, problem: str, cure: str) -> StructureError:
    return StructureError(f"{str(folder)!r} {problem}. It is left as it is. {cure}")
