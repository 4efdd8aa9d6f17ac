"""Which tables can be unrolled, and what the generated source calls their places."""

from collections.abc import Hashable

from transferable._rows.places import Branch, Place
from transferable._rows.table import Table
from transferable._walk.depth import SHALLOW

# Compiling takes about 0.15 ms for each place.
MOST_PLACES = 256


def can_unroll(table: Table) -> bool:
    places = len(table.branches) + len(table.columns)
    return bool(table.branches) and places <= MOST_PLACES and all(map(_is_usual, table.branches))


def _is_usual(branch: Branch) -> bool:
    """Whether the generated source can tell if the reader would enter another value in this way."""
    # The items of a list can change its rules, and a computed mapping is read as another value.
    if branch.plan.cls is list or type(branch) is not Branch or type(branch.children) is not dict:
        return False
    # A mapping with no children may be empty this time, and compute its items the next.
    if not (branch.children or branch.plan.cls is dict):
        return False
    # An attribute is entered or not by what it holds, and any other key may be a tensor.
    return {str, int}.issuperset(map(type, branch.children)) and depth_of(branch) < SHALLOW


def depth_of(place: Place) -> int:
    """The number of containers around a place."""
    return depth_of(place.parent) + 1 if place.parent.index else 0


class Outline:
    """The places of a table in the order in which the reader met them, each with a number."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._at: dict[tuple[int, Hashable], Place] = {
            (place.parent.index, place.key): place for place in (*table.branches, *table.columns)
        }
        self.numbers: dict[Place, int] = {}
        self._add(table.branches[0])

    def _add(self, place: Place) -> None:
        self.numbers[place] = len(self.numbers)
        for child in self.beneath(place) if type(place) is Branch else ():
            self._add(child)

    def beneath(self, branch: Branch) -> list[Place]:
        return [self._at[branch.index, key] for key in branch.children]

    def value(self, place: Place) -> str:
        """The variable for the value at a place."""
        return f"value{self.numbers[place]}"
