"""`batch_size`."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from transferable._core.depth import Depth
from transferable._core.errors import StructureError, show, warn_of_ambiguity
from transferable._core.form import SEQUENCE
from transferable._core.keep import KeepRules
from transferable._core.plan import Plan
from transferable._core.rules import Rules
from transferable._core.trail import locate
from transferable._engine.entry import entry_point
from transferable._engine.map_loops import folding
from transferable._engine.walk import Lanes, Step, leave
from transferable._ops.arguments import rules_for
from transferable._ops.rows.counts import counts_in
from transferable._ops.rows.items import is_text_tuple, items_of, plain_items_of, sure_items_of
from transferable._ops.rows.own import OwnCall, checked_size, enclosing
from transferable._ops.rows.roles import RowWalk, row_count, rows_in
from transferable._ops.rows.runs import Run, Tripwire
from transferable._ops.typos import check_keys

_UNKNOWN = (
    "the batch size is unknown, since no tensor has a leading dimension. Mark a list that has one "
    "item per sample Keep.LIST."
)


@entry_point
def batch_size(batch: Any, *, keep: KeepRules | None = None) -> int:
    """The number of samples in a batch.

    A type's own ``batch_size`` operation speaks for it, as for a batch of graphs. Otherwise it
    is the leading dimension of the tensors, which must agree. Where there is no tensor to ask, it
    is the length of the plain lists and arrays.

    Raises:
        StructureError: Two parts disagree, or nothing has a leading dimension.
    """
    return measure(batch, keep)[0]


def measure(batch: object, keep: KeepRules | None) -> tuple[int, Rules]:
    """How each function of one batch begins. It warns of what makes the size doubtful."""
    rules = rules_for(keep)
    if keep is not None:
        check_keys(batch, rules)
    tally = tally_of(batch, rules)
    size = tally.agreed()
    if size is None:
        size = _size_by_lists(batch, rules)
        if not is_dynamo_compiling():
            _question_texts(tally, size)
        return size, rules
    if len(tally.lists) > 1 and not is_dynamo_compiling():
        _question_lists(tally, size)
    return size, rules


def size_of(batch: object, rules: Rules) -> int:
    size = tally_of(batch, rules).agreed()
    return _size_by_lists(batch, rules) if size is None else size


def _size_by_lists(batch: object, rules: Rules) -> int:
    size = tally_of(batch, rules, counts_lists=True).agreed()
    if size is None:
        raise StructureError(_UNKNOWN)
    return size


def tally_of(batch: object, rules: Rules, *, counts_lists: bool = False) -> "Tally":
    return Tally.of(Sizes.of(counts_lists, rules).step(type(batch)), batch)


def derived_batch_size(obj: object) -> int:
    call = enclosing(obj, Sizes)
    for counts_lists in [call.walk.setting] if call.walk else (False, True):
        size = Tally.of(Sizes.of(counts_lists, call.rules).derived_step(type(obj)), obj).agreed()
        if size is not None:
            return size
    raise StructureError(_UNKNOWN)


class Tally(Run):
    def __init__(self, step: Step, batch: object) -> None:
        self.step = step
        self.batch = batch
        # The number of rows in each part, in the order of the walk. A 0-dim tensor has None.
        self.sizes: list[int | None] = []
        # Each sequence that is under no rule, and the ranges of `sizes` and `lists` within it.
        self.lists: list[tuple[Any, range, range]] = []

    @classmethod
    def of(cls, step: Step, batch: object) -> "Tally":
        tally = cls(step, batch)
        step(batch, tally, 0)
        return tally

    def agreed(self) -> int | None:
        distinct = set(self.sizes)
        distinct.discard(None)
        if len(distinct) < 2:
            return distinct.pop() if distinct else None
        first, odd, *_ = dict.fromkeys(size for size in self.sizes if size is not None)
        places = [self.place_of("sizes", self.sizes.index(size)) for size in (first, odd)]
        raise StructureError(
            f"the batch size is unclear: {places[0]} has {first} rows and {places[1]} has {odd}. "
            "Mark a field Keep.WHOLE if it belongs to the whole batch, Keep.LIST if it is a list "
            "with one item per sample, or give it an Axis."
        )

    def place_of(self, record: str, index: int) -> str:
        """A walk builds a path only for an error, so this walks again and raises one."""
        again = Tally(self.step, self.batch)
        setattr(again, record, Tripwire(index, StructureError()))
        try:
            self.step(self.batch, again, 0)
        except StructureError as error:
            locate(error)
            return show(error.path)
        return "one part"


class Sizes(RowWalk[bool]):
    """It fills a `Tally`. Its setting is whether plain lists count."""

    operations = ("batch_size",)

    def by_own_operation(self, plan: Plan) -> Step:
        def step(obj: object, tally: Tally, depth: Depth) -> None:
            call = OwnCall(obj, self)
            try:
                size = call(plan.operations["batch_size"])
            except StructureError as error:
                if call.was_derived and error.args == (_UNKNOWN,):
                    return  # The rest of the batch may know.
                raise
            if size is not NotImplemented:
                tally.sizes.append(checked_size(obj, size))

        return step

    def tensor(self, plan: Plan) -> Step:
        dim = self.rules.dim

        def step(tensor: Tensor, tally: Tally, depth: Depth) -> None:
            tally.sizes.append(row_count(tensor, dim) if tensor.ndim else None)

        return step if dim or plan.cls is not Tensor else _note_leading_dimension

    def items(self, plan: Plan) -> Step:
        dim = self.rules.dim
        return lambda obj, tally, depth: tally.sizes.append(len(sure_items_of(obj, dim)))

    def plain(self, plan: Plan) -> Step:
        return leave

    def fields(self, plan: Plan, lanes: Lanes) -> Step:
        loop = folding(plan, lanes)

        def noting_the_list(obj: object, tally: Tally, depth: Depth) -> None:
            sizes, lists = len(tally.sizes), len(tally.lists)
            loop(obj, tally, depth)
            tally.lists.append(
                (obj, range(sizes, len(tally.sizes)), range(lists, len(tally.lists)))
            )

        return noting_the_list if plan.kind == SEQUENCE and self.rules.axis is None else loop

    def counted(self, plan: Plan, name: str, rules: Rules) -> Step:
        def step(obj: object, tally: Tally, depth: Depth) -> None:
            counts = counts_in(tally.parent, name)
            check_counts(obj, counts, name, rules)
            tally.sizes.append(len(counts))

        return step

    def has_rows(self, obj: object, *context: object) -> bool:
        return self.setting and rows_in(obj, None, self.rules.dim) is not None


def check_counts(obj: object, counts: list[int], name: str, rules: Rules) -> None:
    rows = tally_of(obj, rules).agreed()
    if rows is None and (items := rows_in(obj, None, rules.dim)) is not None:
        rows = len(items)
    if rows not in (None, sum(counts)):
        raise StructureError(
            f"this has {rows} rows, but the counts in {name!r} add up to {sum(counts)}."
        )


def _note_leading_dimension(tensor: Tensor, tally: Tally, depth: Depth) -> None:
    try:
        tally.sizes.append(tensor.shape[0])
    except IndexError:
        tally.sizes.append(None)
    except RuntimeError:  # A strided nested tensor has no shape.
        tally.sizes.append(tensor.size(0))


def _question_lists(tally: Tally, size: int) -> None:
    """Warn if all the tensors lie in lists that are as long as a plain list beside them."""
    plain, index = set[int](), len(tally.lists) - 1
    while index >= 0:
        obj, inside, nested = tally.lists[index]
        items = None if inside else plain_items_of(obj)
        plain.update([] if items is None else [len(items)])
        index = index - 1 if items is None else nested.start - 1
    with_rows = {index for index, each in enumerate(tally.sizes) if each is not None}
    for length in {size} if size in plain else plain - {0, 1}:
        suspects = [
            (index, inside)
            for index, (obj, inside, _) in enumerate(tally.lists)
            if inside and _may_be_samples(obj, length, size)
        ]
        if with_rows <= {index for _, inside in suspects for index in inside}:
            warn_of_ambiguity(
                f"At {tally.place_of('lists', suspects[0][0])}: this list was read as {length} "
                f"fields of a batch of {size}, but could be {length} samples, like the plain list "
                "beside it. For samples, make it Rows or mark it Keep.LIST. For fields, give it "
                "Axis(0)."
            )


def _question_texts(tally: Tally, size: int) -> None:
    """Warn if a batch is nothing but what `default_collate` makes of tuples of strings."""
    tables = [(at, obj) for at, (obj, _, _) in enumerate(tally.lists) if not is_text_tuple(obj)]
    if len(tables) == 1 and type(table := tables[0][1]) is list and all(map(is_text_tuple, table)):
        lengths = set(map(len, table))
        if len(lengths) == 1 and lengths != {size} and len(tally.lists) == size + 1:
            warn_of_ambiguity(
                f"At {tally.place_of('lists', tables[0][0])}: this list was read as {size} "
                f"samples, but could be {size} fields of {min(lengths)} samples, as from "
                "`default_collate`. For samples, make it Rows. For fields, make each tuple Rows."
            )


def _may_be_samples(obj: object, length: int, size: int) -> bool:
    items = items_of(obj) or ()
    if len(items) != length or len(set(map(type, items))) > 1:
        return False
    # With as many fields as rows, the plain list shows nothing, but images of several sizes do.
    return length != size or (
        all(isinstance(item, Tensor) and item.ndim == 3 for item in items)
        and length == 3
        and len({item.shape for item in items}) > 1
    )
