"""Putting the `keep=` lines that fit a batch into the error that refuses it."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch.compiler import is_dynamo_compiling

from transferable._messages.errors import StructureError, TransferableError
from transferable._rows.advice.search import Settlement, count_axes, doubt, settlements
from transferable._rows.advice.spelling import as_argument, as_code, in_words
from transferable._rows.columns.own_calls import is_in_own_call
from transferable._rows.places import Top
from transferable._rows.reader import Reader
from transferable._rows.unclear import problem_of
from transferable._rules.arguments import rules_for
from transferable._rules.keep import KeepRules
from transferable._walk.keys import check_keys

# How many lines are offered, how many are tried, and how many batches of a join each is tried on.
_MOST_OFFERED, _MOST_TRIED, _MOST_BATCHES = 3, 8, 8
# Follows lines that all have an Axis, since the right line may need a field that the batch lacks.
_IF_NONE_IS_MEANT = (
    "Sizes can agree by chance. If a sample may have several rows of a field, or none, add a field "
    "that counts them, and name it in Axis(counts=...). Set aside what has no row for each "
    "sample, such as losses that concat has stacked, or the value after a rollout's last step."
)


def offer_readings(error: StructureError, batches: Sequence[Any], keep: KeepRules | None) -> None:
    """Replace the error's general cure with the lines that fit all of `batches`, if there are any.

    A line that fits may still have the wrong meaning, so each comes with its meaning in words.
    """
    problem = problem_of(error)
    if problem is None or is_dynamo_compiling() or is_in_own_call():
        return
    refused = next((at for at, batch in enumerate(batches) if _size(batch, keep) is None), None)
    if refused is None:
        return
    others = [batch for at, batch in enumerate(batches[:_MOST_BATCHES]) if at != refused]
    offers = list(islice(_offers(batches[refused], others, keep), _MOST_OFFERED))
    if not offers:
        return
    which = "this batch" if len(batches) == 1 else f"batch {refused}, and the others"
    heading = "These readings fit" if len(offers) > 1 else "This reading fits"
    lines = [f"{problem} {heading} {which}:", *(text for text, _ in offers)]
    if all(count_axes(settlement) for _, settlement in offers):
        lines.append(_IF_NONE_IS_MEANT)
    error.args = ("\n".join(lines),)


def _offers(
    batch: object, others: Sequence[Any], given: KeepRules | None
) -> Iterator[tuple[str, Settlement]]:
    """The text of each line that the real reader accepts, with the settlement that it spells."""
    found = [each for each in settlements(batch, _reader(batch, given)) if each[1]]
    # A batch usually has more rows than it has fields or channels.
    found.sort(key=lambda each: (doubt(each[1]), -each[0]))
    for size, settlement in found[:_MOST_TRIED]:
        keep = as_argument(settlement, given)
        if keep is None or _size(batch, keep) != size:
            continue
        if all(_size(other, keep, batch) is not None for other in others):
            yield f"    keep={as_code(keep)}\n        {in_words(size, settlement)}", settlement


def _size(batch: object, keep: KeepRules | None, beside: object = None) -> int | None:
    """The batch's number of rows by the real reader, or None if that refuses it."""
    try:
        reader = _reader(batch if beside is None else beside, keep)
        return reader.read(batch, Top()).count() or 0
    except (TransferableError, ValueError):  # A ValueError is a rule at odds with one given.
        return None


def _reader(batch: object, keep: KeepRules | None) -> Reader:
    return Reader.of(None, check_keys(batch, rules_for(keep)))
