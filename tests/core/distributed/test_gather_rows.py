"""`gather_rows` and `sync_grads`, on two and on three gloo ranks.

Starting ranks is slow, so the fixture `results` runs each function that takes `rank` in one launch.
The tests then read what each rank returned, under the function's name.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DistributedSampler

import transferable as tr
from tests.ranks import on_ranks
from tests.samples import Box
from tests.support import ROOT, same, t
from transferable import Axis, Keep, LeftBehindError, Rows, StructureError, TransferableError
from transferable.distributed import all_gather, all_reduce, gather_rows

SAMPLES = [{"id": n, "text": f"s{n}", "tokens": [n + 1] * (n + 1)} for n in range(5)]
SIZES = {2: [4, 1], 3: [2, 0, 3]}


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.image, self.text = torch.nn.Linear(3, 4).double(), torch.nn.Linear(3, 4)
        self.pairs = {"image": torch.rand(5, 3).double(), "text": torch.rand(5, 3)}

    def forward(self, pairs):
        return {"image": self.image(pairs["image"]), "text": self.text(pairs["text"])}

    def gradients(self):
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in self.parameters()]

    def share(self, rank):
        return tr.split(self.pairs, SIZES[dist.get_world_size()])[rank]


def contrastive(features):
    logits = features["image"].float() @ features["text"].T
    return sum(cross_entropy(each, torch.arange(len(each))) for each in (logits, logits.T))


def under_ddp(rank):
    model = Towers()
    wrapped = DistributedDataParallel(model)
    contrastive(gather_rows(wrapped(model.share(rank)), sync_grads=True)).backward()
    return model.gradients()


def field_by_field(rank):
    model = Towers()
    wrapped = DistributedDataParallel(model)
    features = wrapped(model.share(rank))
    gathered = {key: torch.cat(all_gather(x, sync_grads=True)) for key, x in features.items()}
    contrastive(gathered).backward()
    return model.gradients()


def with_placeholders(rank):
    """A rank with no rows does not run the model, so nothing of its own requires grad."""
    model = Towers()
    share = model.share(rank)
    features = model(share) if tr.batch_size(share) else {"image": t()[:0], "text": t()[:0]}
    (contrastive(gather_rows(features, sync_grads=True)) / dist.get_world_size()).backward()
    return all_reduce(model.gradients())


def with_no_batch(rank):
    """Rank 0 has no batch, and the other ranks share the rows."""
    model = Towers()
    shares = tr.split(model.pairs, parts=dist.get_world_size() - 1)
    features = model(shares[rank - 1]) if rank else None
    contrastive(gather_rows(features, sync_grads=True)).backward()
    return all_reduce(model.gradients(), dist.ReduceOp.AVG)


def by_autograd_grad(rank):
    """A rank with no rows runs the model too, as the error below advises."""
    model = Towers()
    loss = contrastive(gather_rows(model(model.share(rank)), sync_grads=True))
    return all_reduce(list(torch.autograd.grad(loss, [*model.parameters()])), dist.ReduceOp.AVG)


def moments(features):
    """Sums over the rows, in two dtypes."""
    image, text = features["image"], features["text"]
    return {"sum": image.sum(0), "squares": text.square().sum(0), "n": torch.tensor(len(text))}


def of_moments(totals):
    """A loss that is not linear in the sums, and so is no mean of the ranks' own losses."""
    return ((totals["sum"] / totals["n"]).square() * (totals["squares"] / totals["n"]).sqrt()).sum()


def statistic_under_ddp(rank):
    model, gradients = Towers(), []
    wrapped = DistributedDataParallel(model)
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        model.zero_grad()
        mine = moments(wrapped(model.share(rank)))
        mine = dict(reversed(mine.items())) if rank else mine
        of_moments(all_reduce(mine, op, sync_grads=True)).backward()
        gradients.append(model.gradients())
    return gradients


def statistic_with_constants(rank):
    """A rank with no rows adds zeros that do not require grad."""
    model = Towers()
    mine = moments(model(model.share(rank)))
    of_moments(all_reduce(mine if mine["n"] else tr.detach(mine), sync_grads=True)).backward()
    return [all_reduce(model.gradients(), dist.ReduceOp.AVG)]


def each_uses_another_total(rank):
    x, y, scale = (torch.ones(1, requires_grad=True) for _ in range(3))
    batch = {"x": x, "again": x, "y": y, "scale": scale, "fixed": t()}
    totals = all_reduce(batch, keep={"scale": Keep.WHOLE}, sync_grads=True)
    loss = totals["x"] + totals["again"] if rank else totals["y"] * 10
    (loss + totals["scale"]).backward()
    return x.grad.item(), y.grad.item(), scale.grad.item(), totals["fixed"].requires_grad


def greatest_by_a_gather(rank):
    x = t(float(rank)).requires_grad_()
    torch.stack(all_gather(x, sync_grads=True)).amax(0).backward()
    return x.grad.item()


STAND_INS = {
    "no batch": lambda: None,
    "a constant": lambda: torch.empty(0, 4),
    "a leaf": lambda: torch.empty(0, 4, requires_grad=True),
}


def partial_backward_with_a_stand_in(rank):
    model, errors = Towers(), {}
    for name, stand_in in STAND_INS.items():
        features = stand_in() if rank == 1 else model.text(model.pairs["text"])
        try:
            torch.autograd.grad(gather_rows(features, sync_grads=True).sum(), model.text.weight)
        except (RuntimeError, TransferableError) as error:
            errors[name] = str(error)
    return errors


def each_uses_another_field(rank):
    x, y = (torch.ones(rank + 1, requires_grad=True) for _ in range(2))
    batch = {"x": x, "again": x, "y": Rows(y.unbind()), "loss": y.sum(), "n": x.long()}
    gathered = gather_rows(batch, sync_grads=True)
    loss = (gathered["x"] + gathered["again"]).sum() if rank else sum(gathered["y"]) * 10
    (loss + gathered["loss"][0] * 100).backward()
    return x.grad.unique().item(), y.grad.unique().item()


def repeats_get_no_gradient(rank):
    x = torch.ones(2, requires_grad=True)
    gather_rows(x, ids=[9, rank], sync_grads=True).sum().backward()
    return x.grad.tolist()


def detached(rank):
    x = t().requires_grad_()
    with torch.no_grad():
        evaluated = gather_rows(x, sync_grads=True), all_reduce(x, sync_grads=True)
    unlinked = gather_rows(t(), sync_grads=True), all_reduce(t(), sync_grads=True)
    results = (gather_rows(x), *all_gather(x), all_reduce(x), *evaluated, *unlinked)
    return [each.requires_grad for each in results]


def with_a_sampler(rank):
    batch = tr.collate([SAMPLES[n] for n in DistributedSampler(SAMPLES)], pad={"tokens": 0})
    batch["rank"] = torch.full_like(batch["id"], rank)
    return gather_rows(batch, ids=batch["id"], pad={"tokens": 0}), batch["id"].tolist()


def first_rank_is_empty(rank):
    full = {"id": t(-rank), "text": [str(rank)], "task": "a"}
    batch = full if rank else {"id": torch.tensor([]), "text": [], "task": "a"}
    return gather_rows(batch), gather_rows(batch, ids=batch["id"])


def first_rank_has_no_batch(rank):
    batch = {"id": t(9, rank), "tokens": torch.ones(2, rank), "text": ["last", str(rank)], "w": t()}
    batch, options = batch if rank else None, {"pad": {"tokens": 0}, "keep": {"w": Keep.WHOLE}}
    with_ids = [gather_rows(batch, ids=[9, rank] if rank else no, **options) for no in (None, [])]
    return gather_rows(batch, **options), *with_ids


def no_rank_has_a_batch(rank):
    return gather_rows(None, ids=[] if rank else None, sync_grads=True)


def all_are_empty(rank):
    return gather_rows({"x": torch.ones(0, 2), "text": []}, ids=[])


def with_rules(rank):
    batch = {"state": torch.full((3, 1), rank), "loss": torch.tensor(rank), "w": t(), "own": rank}
    keep = [("state", Axis(1)), ("w", Keep.WHOLE), ("own", Keep.AS_IS)]
    return gather_rows(batch, keep=dict(keep[:: -1 if rank else 1]))


def in_a_subgroup(rank):
    group = dist.new_group([last := dist.get_world_size() - 1])
    if rank != last:
        return None
    x = t().requires_grad_()
    gather_rows(x, sync_grads=True, group=group).sum().backward()
    return x.grad.tolist()


def recipe():
    """The evaluation function of the manual."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
    names = {"torch": torch, "tr": tr, "gather_rows": gather_rows}
    exec(next(block for block in blocks if "def evaluate" in block), names)
    return names["evaluate"]


def labelled(count):
    torch.manual_seed(0)
    data = [{"id": n, "x": torch.rand(3), "label": n % 2, "name": f"s{n}"} for n in range(count)]
    return torch.nn.Linear(3, 2), data


def by_the_manual(rank):
    model, data = labelled(5)
    loader = torch.utils.data.DataLoader(
        data, 2, sampler=DistributedSampler(data), collate_fn=tr.collate
    )
    return recipe()(model, loader, "cpu")


def by_the_manual_with_one_sample(rank):
    model, data = labelled(1)
    loader = torch.utils.data.DataLoader(data[rank:], 2, collate_fn=tr.collate)
    return recipe()(model, loader, "cpu")


def grad_mode_differs(rank):
    with torch.set_grad_enabled(not rank):
        return gather_rows(torch.ones(0 if rank else 1, requires_grad=True), sync_grads=True)


REFUSALS = {
    "called gather_rows with sync_grads": lambda rank: gather_rows(t(), sync_grads=rank == 1),
    "called all_gather with sync_grads": lambda rank: all_gather(t(), sync_grads=rank == 1),
    "op=SUM with sync_grads": lambda rank: all_reduce(t(), sync_grads=rank == 1),
    "SUM and AVG, not MAX. For another, call all_gather": lambda rank: all_reduce(
        t(), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM, sync_grads=True
    ),
    "under no_grad": grad_mode_differs,
    "called gather_rows with ids": lambda rank: gather_rows(t(), ids=[0, 1] if rank else None),
    "pad=1": lambda rank: gather_rows(t(), pad=rank),
    "keep=": lambda rank: gather_rows({"x": t()}, keep={"x": Axis(0)} if rank else None),
    "pad= maps": lambda rank: gather_rows(t(), pad="zero" if rank else 0),
    "disagree at batch['x']: it requires grad on rank 1": lambda rank: gather_rows(
        {"x": t().requires_grad_(rank == 1)}, sync_grads=True
    ),
    "has 1 integers, but the batch has 2 rows": lambda rank: gather_rows(
        t(), ids=[0] if rank else [0, 1]
    ),
    "has 1 integers, but the batch has 0 rows": lambda rank: gather_rows(
        None if rank else t(1), ids=[rank]
    ),
    "has 0 integers": lambda rank: gather_rows(t(), ids=[] if rank else [0, 1]),
    "one integer for each row": lambda rank: gather_rows(t(), ids=t() if rank else [0, 1]),
    "At batch['loss']: this has one value for all the rows": lambda rank: gather_rows(
        {"x": t(1), "loss": t().mean()}, ids=[-rank]
    ),
    "At batch['w']: the values differ": lambda rank: gather_rows(
        {"x": t(), "w": t(rank)}, keep={"w": Keep.WHOLE}
    ),
    "At batch['step']: the values differ": lambda rank: gather_rows({"x": t(), "step": rank}),
    "At batch['x']": lambda rank: gather_rows({"x": torch.ones(1, rank + 1)}),
    "no batch passes None": lambda rank: gather_rows({} if rank else {"x": t()}),
    "the keys differ": lambda rank: gather_rows({f"x{rank}": t()}),
    "At batch['box']: a Box holds tensors": lambda rank: gather_rows(
        {"x": t(), "box": Box(t(), 0)}
    ),
    "At batch[0].x: this tensor": lambda rank: gather_rows(
        Rows([Box(t().requires_grad_(rank == 1), 0)]), sync_grads=True
    ),
    "A reduce needs the same tensors": lambda rank: all_reduce(t()[: rank + 1]),
    "plain dense": lambda rank: all_gather(t().to_sparse().requires_grad_(), sync_grads=True),
}


def refusals(rank):
    errors = {}
    for text, function in REFUSALS.items():
        try:
            function(rank)
        except (TransferableError, TypeError, ValueError) as error:
            errors[text] = "\n".join([str(error), *getattr(error, "__notes__", [])])
    return errors


def cures(rank):
    """For the advice in each of the refusals, a call that follows it."""
    x, sparse, ids = t().requires_grad_(rank == 1), t().to_sparse().requires_grad_(), [0, 1]
    return {
        "detach it on all": gather_rows(x.detach(), ids=ids, sync_grads=True),
        "or on none": gather_rows(x.detach().requires_grad_(), ids=ids, sync_grads=True).detach(),
        "Convert this one": all_gather(sparse.to_dense(), sync_grads=True)[0].detach(),
        "or detach it": all_gather(sparse.detach(), sync_grads=True)[0].to_dense(),
        "a value for each row": gather_rows({"x": t(), "loss": t()}, ids=ids)["loss"],
        "send it apart": gather_rows(t()[rank % 2])[:2],
        "passes None": gather_rows(None if rank else t()),
        "adds zeros": all_reduce(torch.zeros(2) if rank else t()),
        "Pass ids= on every rank": gather_rows(t(), ids=ids),
        "Use all_gather for batches that differ": all_gather(t()[: rank + 1])[1],
    }


@pytest.fixture(scope="module", params=[2, 3])
def results(request):
    return on_ranks(
        request.param,
        *(refusals, under_ddp, field_by_field, with_placeholders, each_uses_another_field),
        *(repeats_get_no_gradient, detached, with_a_sampler, first_rank_is_empty, all_are_empty),
        *(with_rules, in_a_subgroup, by_the_manual, cures),
        *(by_autograd_grad, partial_backward_with_a_stand_in, greatest_by_a_gather),
        *(statistic_under_ddp, statistic_with_constants, each_uses_another_total),
        *(
            with_no_batch,
            first_rank_has_no_batch,
            no_rank_has_a_batch,
            by_the_manual_with_one_sample,
        ),
    )


@pytest.mark.parametrize(
    "name",
    ["under_ddp", "field_by_field", "with_placeholders", "with_no_batch", "by_autograd_grad"],
)
def test_a_contrastive_loss_has_the_gradient_of_one_process(results, name):
    model = Towers()
    contrastive(model(model.pairs)).backward()
    for gradients in results[name]:
        assert_close(gradients, model.gradients(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["statistic_under_ddp", "statistic_with_constants"])
def test_a_loss_on_a_reduced_statistic_has_the_gradient_of_one_process(results, name):
    model = Towers()
    of_moments(moments(model(model.pairs))).backward()
    for by_op in results[name]:
        assert_close(by_op, [model.gradients()] * len(by_op), rtol=1e-4, atol=1e-6)


def test_a_summand_gets_the_sum_of_all_ranks_gradients(results):
    count = len(results["detached"])
    assert results["each_uses_another_total"] == [(2 * (count - 1), 10, 1, False)] * count
    assert results["greatest_by_a_gather"] == [0] * (count - 1) + [count]


@pytest.mark.parametrize("name", STAND_INS)
def test_autograd_grad_raises_on_all_ranks_if_one_sent_a_stand_in(results, name):
    errors = [each[name] for each in results["partial_backward_with_a_stand_in"]]
    assert "not have been used in the graph" in errors.pop(1)
    for error in errors:
        assert re.match(r"rank 1 did not compute.*backward\(\).*a batch of no rows", error)


def test_a_rank_gets_the_sum_of_all_ranks_gradients(results):
    count = len(results["detached"])
    x = 2 * (count - 1)
    assert results["each_uses_another_field"] == [(x, 10 + 100 * count)] + [(x, 10)] * (count - 1)
    assert results["repeats_get_no_gradient"] == [[count, count]] + [[0, count]] * (count - 1)
    assert results["in_a_subgroup"][-1] == [1, 1]


def test_results_are_otherwise_detached(results):
    assert {flag for flags in results["detached"] for flag in flags} == {False}


def test_five_samples_give_five_rows_in_order(results):
    gathered, shares = zip(*results["with_a_sampler"], strict=True)
    assert sum(map(len, shares)) == 6
    lowest = [next(rank for rank, ids in enumerate(shares) if n in ids) for n in range(5)]
    expected = {**tr.collate(SAMPLES, pad={"tokens": 0}), "rank": t(*lowest)}
    assert same(gathered, (expected,) * len(gathered))


def test_a_rank_may_have_no_rows(results):
    others = range(1, len(results["detached"]))
    expected = tuple(
        {"id": t(*[-rank for rank in ranks]), "text": list(map(str, ranks)), "task": "a"}
        for ranks in (others, others[::-1])
    )
    assert all(same(each, expected) for each in results["first_rank_is_empty"])
    assert all(same(each, {"x": torch.ones(0, 2), "text": []}) for each in results["all_are_empty"])


def test_a_rank_may_have_no_batch(results):
    others = range(1, len(results["detached"]))
    for plain, by_ids, by_empty_ids in results["first_rank_has_no_batch"]:
        assert plain["id"].tolist() == [n for rank in others for n in (9, rank)]
        assert by_ids["text"] == [*map(str, others), "last"]
        assert by_ids["tokens"].sum(1).tolist() == [*others, 1]
        assert same((by_empty_ids, plain["w"]), (by_ids, t()))
    assert set(results["no_rank_has_a_batch"]) == {None}


def test_rules_and_losses_are_as_in_concat(results):
    ranks = torch.arange(len(results["with_rules"]))
    expected = {"state": ranks.expand(3, -1), "loss": ranks, "w": t(), "own": 0}
    assert all(same(each, expected) for each in results["with_rules"])


@pytest.mark.parametrize("text", REFUSALS)
def test_every_rank_raises(results, text):
    for errors in results["refusals"]:
        assert text in errors[text]


def test_the_advice_of_each_refusal_works(results):
    for errors, cured in zip(results["refusals"], results["cures"], strict=True):
        for advice, result in cured.items():
            assert any(advice in error for error in errors.values()), advice
            assert same(result, t()), advice


@pytest.mark.parametrize(
    ("name", "count"), [("by_the_manual", 5), ("by_the_manual_with_one_sample", 1)]
)
def test_the_manuals_evaluation_has_the_loss_of_one_process(results, name, count):
    model, data = labelled(count)
    batch = tr.collate(data)
    for result in results[name]:
        assert result["name"] == batch["name"]
        assert_close(result["loss"].mean(), cross_entropy(model(batch["x"]), batch["label"]))


def test_the_manuals_evaluation_keeps_no_file_open_for_each_batch():
    model, data = labelled(100)
    counts = []
    model.register_forward_hook(lambda *_: counts.append(len(list(Path("/dev/fd").iterdir()))))
    loader = torch.utils.data.DataLoader(data, 2, num_workers=1, collate_fn=tr.collate)
    assert recipe()(model, loader, "cpu")["id"].tolist() == list(range(100))
    assert len(counts) == 50
    assert max(counts) - counts[0] < 15


@pytest.mark.parametrize(
    "ids", [[2, 0, 2], [*t(2, 0, 2)], t(2, 0, 2).int(), np.array([2, 0, 2], np.uint8)]
)
def test_a_world_of_one(ids):
    x = t(1.0, 2.0, 3.0).requires_grad_()
    batch = {"x": x, "each": list(x.unbind()), "scale": torch.tensor(2.0)}
    gathered = gather_rows(batch, ids=ids, keep={"scale": Keep.WHOLE}, sync_grads=True)
    assert same(gathered, {"x": x[[1, 0]], "each": [x[1], x[0]], "scale": batch["scale"]})
    gathered["x"].mul_(2).sum().backward()
    assert x.grad.tolist() == [2, 2, 0]
    with pytest.raises(StructureError, match=r"At batch\['loss'\]: this has one value"):
        gather_rows({"x": x, "loss": np.array(1.0)}, ids=ids)


def test_an_unknown_object_is_sent_only_if_its_tensors_need_no_change():
    assert same(gather_rows(Rows([Box(t(), 0)]))[0].x, t())
    for tensor in (t().requires_grad_() * 2, t().to("meta")):
        for function in (all_gather, gather_rows, tr.distributed.broadcast):
            with pytest.raises(LeftBehindError, match=r"At batch\[0\]\.x"):
                function(Rows([Box(tensor, 0)]))
        batch = {"x": t(), "box": Box(tensor, 0)}
        assert same(gather_rows(batch, keep={"box": Keep.AS_IS})["x"], t())


@pytest.mark.parametrize("ids", [t(True, False), t([0], [1]), ["a", "b"], "id", {0, 1}, 2])
def test_ids_are_integers(ids):
    with pytest.raises(StructureError, match="one integer for each row"):
        gather_rows({"id": t(0, 1)}, ids=ids)
