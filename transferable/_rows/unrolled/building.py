"""Generating `Table.build` for one structure."""

from transferable._dispatch.form import SEQUENCE
from transferable._rows.places import Branch
from transferable._rows.table import UnrolledBuild
from transferable._rows.unrolled.outline import Outline
from transferable._rows.unrolled.source import Source, as_tuple


def unrolled_build(outline: Outline) -> UnrolledBuild:
    table = outline.table
    source = Source(["branches", "is_sample", *map(outline.value, table.columns)])
    for branch in table.branches[::-1]:
        new, place = _closed(branch, outline, source), f"branches[{branch.index - 1}]"
        if branch.plan.kind == SEQUENCE:
            new = f"{place}.marked({new}, is_sample)"
        source.add_with_path(f"{outline.value(branch)} = {new}", [f"{place}.blame(error)"])
    source.add("return value0")
    return source.function()


def _closed(branch: Branch, outline: Outline, source: Source) -> str:
    """The expression for a container like that of `branch`, around the new values."""
    beneath = outline.beneath(branch)
    if branch.plan.cls is tuple:
        return as_tuple(map(outline.value, beneath))
    items = ", ".join(f"{source.name(child.key)}: {outline.value(child)}" for child in beneath)
    if branch.plan.cls is dict:
        return f"{{{items}}}"
    return f"{source.name(branch.opener.close)}({{{items}}}, branches[{branch.index - 1}].frame)"
