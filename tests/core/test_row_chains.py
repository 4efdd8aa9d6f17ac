"""Random chains of row functions agree with the same steps on a plain list of samples."""

import pickle
import random
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from torch import Tensor

import transferable as tr
from tests.samples import Frozen, Graph, Point
from tests.support import same
from transferable import Axis, Keep


@dataclass
class Ruled:
    state: Annotated[Tensor, Axis(1)]
    n: Tensor
    points: Annotated[Tensor, Axis(counts="n")]
    masks: Annotated[Tensor, Keep.LIST]


def full(n, *shape):
    return torch.full(shape, float(n))


# Samples whose numbers are equal modulo 3 have equal counts, so one can take the other's place.
FIELDS = [
    lambda n: full(n, 3),
    lambda n: full(n),
    lambda n: f"text {n}",
    lambda n: [f"q{n}", f"a{n}"],
    lambda n: (f"q{n}", f"a{n}", f"c{n}"),
    lambda n: {"listed": full(n, 3, n % 4 + 1, 2)},
    lambda n: {"listed": (f"q{n}", f"a{n}")},
    lambda n: {"listed": [n] * (n % 3)},
    lambda n: {"listed": {"boxes": full(n, n % 3, 4)} if n % 2 else None},
    lambda n: Ruled(full(n, 2, 3), torch.tensor(n % 3), full(n, n % 3, 2), full(n, n % 2)),
]
CONTAINERS = [lambda *x: list(x), lambda *x: x, lambda x, y: {"x": x, "y": y}, Point, Frozen, Graph]


def draw_maker(rng, depth=0):
    if depth > 2 or rng.random() < 0.4:
        return rng.choice(FIELDS)
    container, left, right = (
        rng.choice(CONTAINERS),
        draw_maker(rng, depth + 1),
        draw_maker(rng, depth + 1),
    )
    return lambda n: container(left(n), right(n))


@pytest.mark.parametrize("seed", range(300))
def test_a_chain_agrees_with_a_list(seed):
    rng = random.Random(seed)
    make = draw_maker(rng)

    def batch_of(ids):
        batch = tr.collate([make(n) for n in ids or [0]], keep={"listed": Keep.LIST})
        return batch if ids else tr.take(batch, [])

    def some_ids(most):
        return [rng.randrange(12) for _ in range(rng.randint(0, most))]

    ids = some_ids(5)
    batch = batch_of(ids)
    for _ in range(8):
        step, size = (
            rng.choice(["take", "mask", "put", "split", "concat", "pack", "pickle"]),
            len(ids),
        )
        index = [rng.randrange(-size, size) for _ in range(rng.randint(0, 5) if size else 0)]
        if step == "take":
            batch, ids = tr.take(batch, index), [ids[at] for at in index]
        elif step == "mask":
            mask = torch.tensor([rng.random() < 0.7 for _ in ids], dtype=torch.bool)
            batch, ids = tr.take(batch, mask), [n for n, on in zip(ids, mask, strict=True) if on]
        elif step == "put":
            new = [ids[at] % 3 + 3 * rng.randrange(4) for at in index]
            tr.put(batch, index, batch_of(new))
            for at, n in zip(index, new, strict=True):
                ids[at] = n
        elif step == "split":
            cut = rng.randint(0, size)
            batch, ids = rng.choice(
                [*zip(tr.split(batch, [cut, size - cut]), (ids[:cut], ids[cut:]), strict=True)]
            )
        elif step == "concat":
            more = some_ids(5 - size)
            batch, ids = tr.concat([batch, batch_of(more)]), ids + more
        else:
            batch = tr.pack(batch).unpack() if step == "pack" else pickle.loads(pickle.dumps(batch))
        assert tr.batch_size(batch) == len(ids)
        assert same(tr.uncollate(batch), [make(n) for n in ids])
