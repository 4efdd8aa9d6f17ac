"""Python's own containers and records, registered as users register theirs."""

from transferable._types import families as families
