"""The batches, each with hand-written code for its exact shape, and peers' registrations."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from operator import attrgetter
from typing import NamedTuple

import attrs
import jax
import optree
import torch
from torch.utils import _pytree as torch_pytree

from transferable import register_collection

NAMESPACE = "bench"


@dataclass
class Nested:
    image: torch.Tensor
    label: torch.Tensor
    ids: list
    extra: dict


@dataclass(frozen=True)
class Frozen:
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor
    d: torch.Tensor


@dataclass(slots=True)
class Slotted:
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor
    d: torch.Tensor


@attrs.define
class Attrs:
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor
    d: torch.Tensor


class Step(NamedTuple):
    state: torch.Tensor
    action: torch.Tensor
    reward: torch.Tensor


class Triple:
    def __init__(self, x, y, z):
        self.x, self.y, self.z = x, y, z


class Protocol(Triple):
    def __transfer__(self, visit):
        return Protocol(visit("x", self.x), visit("y", self.y), visit("z", self.z))


class Registered(Triple):
    pass


@register_collection(Registered)
def _(batch, visit):
    return Registered(visit("x", batch.x), visit("y", batch.y), visit("z", batch.z))


def _register_with_peers(cls, names):
    """Each peer gets its fastest way: JAX handles dataclasses in C++."""
    read = attrgetter(*names)

    def flatten(obj):
        return read(obj), None

    if is_dataclass(cls):
        jax.tree_util.register_dataclass(cls, data_fields=names, meta_fields=[])
    else:
        jax.tree_util.register_pytree_node(cls, flatten, lambda _, values: cls(*values))
    optree.register_pytree_node(cls, flatten, lambda _, values: cls(*values), namespace=NAMESPACE)
    torch_pytree.register_pytree_node(cls, flatten, lambda values, _: cls(*values))


for _cls in (Nested, Frozen, Slotted):
    _register_with_peers(_cls, [field.name for field in fields(_cls)])
_register_with_peers(Attrs, list("abcd"))
_register_with_peers(Protocol, list("xyz"))
_register_with_peers(Registered, list("xyz"))


class Workload(NamedTuple):
    batch: object
    by_hand: Callable  # (f, batch)
    zip_by_hand: Callable  # (f, batch, other)
    # Whether every leaf is a tensor, so that a pytree's function need not check.
    only_tensors: bool = True
    is_large: bool = False


def tensors(count):
    return [torch.rand(4, 4) for _ in range(count)]


def _record(cls):
    return Workload(
        cls(*tensors(4)),
        lambda f, r: cls(f(r.a), f(r.b), f(r.c), f(r.d)),
        lambda f, r, s: cls(f(r.a, s.a), f(r.b, s.b), f(r.c, s.c), f(r.d, s.d)),
    )


def _triple(cls):
    return Workload(
        cls(*tensors(3)),
        lambda f, t: cls(f(t.x), f(t.y), f(t.z)),
        lambda f, t, u: cls(f(t.x, u.x), f(t.y, u.y), f(t.z, u.z)),
    )


def _values(f, d):
    return {k: f(v) for k, v in d.items()}


def _zip_values(f, d, e):
    return {k: f(v, e[k]) for k, v in d.items()}


def workloads():
    layers = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(500)])
    targets = [dict(zip(("boxes", "labels", "area"), tensors(3), strict=True)) for _ in range(16)]
    extra = dict(zip(("mask", "weight"), tensors(2), strict=True))
    return {
        "pair": Workload(
            tuple(tensors(2)),
            lambda f, p: (f(p[0]), f(p[1])),
            lambda f, p, q: (f(p[0], q[0]), f(p[1], q[1])),
        ),
        "dict of 8": Workload(dict(zip("abcdefgh", tensors(8), strict=True)), _values, _zip_values),
        "nested dataclass": Workload(
            Nested(*tensors(2), [f"id{i}" for i in range(16)], extra),
            lambda f, n: Nested(f(n.image), f(n.label), list(n.ids), _values(f, n.extra)),
            lambda f, n, m: Nested(
                f(n.image, m.image),
                f(n.label, m.label),
                list(n.ids),
                _zip_values(f, n.extra, m.extra),
            ),
            only_tensors=False,
        ),
        "detection": Workload(
            (tensors(16), targets),
            lambda f, b: ([f(x) for x in b[0]], [_values(f, t) for t in b[1]]),
            lambda f, b, c: (
                list(map(f, b[0], c[0])),
                [_zip_values(f, t, u) for t, u in zip(b[1], c[1], strict=True)],
            ),
            is_large=True,
        ),
        "32 namedtuples": Workload(
            [Step(*tensors(3)) for _ in range(32)],
            lambda f, steps: [Step(f(a), f(b), f(c)) for a, b, c in steps],
            lambda f, steps, more: [Step(*map(f, s, t)) for s, t in zip(steps, more, strict=True)],
            is_large=True,
        ),
        "state dict of 1,000": Workload(
            layers.state_dict(),
            lambda f, d: OrderedDict([(k, f(v)) for k, v in d.items()]),
            lambda f, d, e: OrderedDict([(k, f(v, e[k])) for k, v in d.items()]),
            is_large=True,
        ),
        "32 lists of 128 ints": Workload(
            {"x": torch.rand(4, 4), "tokens": [list(range(128)) for _ in range(32)]},
            lambda f, b: {"x": f(b["x"]), "tokens": [list(row) for row in b["tokens"]]},
            lambda f, b, c: {"x": f(b["x"], c["x"]), "tokens": [list(row) for row in b["tokens"]]},
            only_tensors=False,
        ),
        "frozen dataclass": _record(Frozen),
        "slotted dataclass": _record(Slotted),
        "attrs class": _record(Attrs),
        "`__transfer__` class": _triple(Protocol),
        "registered class": _triple(Registered),
    }
