"""`strict=True`, `describe` and `check_collection`."""

import functools
import textwrap
from dataclasses import dataclass

import pytest
import torch

from tests.samples import Box, ByFunction, Graph, Plain
from tests.support import t
from transferable import Keep, LeftBehindError, describe, ops, pack, transfer
from transferable.testing import check_collection


class Forgetful(Box):
    def __transfer__(self, visit):
        return type(self)(visit("x", self.x), self.y)


@dataclass
class ForgetfulTo:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device):
        return ForgetfulTo(self.x.to(device), self.y)


def test_strict_names_every_stray_and_the_remedy():
    with_state = Plain(t(), t())
    with_state.helper = Box(0, t())
    batch = {
        "unknown": Box(t(), {"deep": [functools.partial(print, t())]}),
        "set": {t()},
        "handler": Forgetful(t(), t()),
        "state": with_state,
    }
    with pytest.raises(LeftBehindError) as caught:
        transfer(batch, "meta", strict=True)
    lines = str(caught.value).splitlines()
    assert [line.split(":")[0].strip() for line in lines[:6]] == [
        "5 tensors did not arrive at meta",
        "batch['unknown'].x",
        "batch['unknown'].y['deep'][0].args[0]",
        "batch['set'][0]",
        "batch['handler'].y",
        "batch['state'].helper.y",
    ]
    assert "register_attributes(Box)" in lines[6]
    with pytest.raises(LeftBehindError, match=r"(?s)batch\[0\].y.*Fix its .to"):
        transfer([ForgetfulTo(t(), t())], "meta", strict=True)


def test_strict_checks_casts_and_packed_batches():
    with pytest.raises(LeftBehindError, match=r"\.x: f32\[2\] on cpu"):
        transfer(pack([Box(t(), t(1))]), torch.half, strict=True)
    assert transfer(Box(t(1), 0), torch.half, strict=True).x.item() == 1


def test_tensors_kept_on_purpose_are_exempt():
    class Choosy(Box):
        def __transfer__(self, visit):
            return Choosy(visit("x", self.x), self.y if visit.target else visit("y", self.y))

    class Registered(Box):
        pass

    ops.transfer.register(Registered)(lambda box, target: box)
    batch = [Choosy(t(), t()), Registered(t(), t()), {"mine": Box(t(), 0)}, Box(0, t())]
    keep = {"mine": Keep.DEVICE, 3: Keep.AS_IS}
    for result in (
        transfer(batch, "meta", keep=keep, strict=True),
        transfer(pack(batch, keep=keep), "meta", strict=True).unpack(),
    ):
        assert (result[0].x.is_meta, result[0].y.is_meta) == (True, False)


def test_strict_stays_out_of_a_registered_transfer():
    cls = type("Linked", (Plain,), {})
    ops.transfer.register(cls)(lambda linked, target: linked)
    linked = cls(t(), [])
    linked.y.append(linked)
    assert transfer([linked], "meta", strict=True)[0] is linked


def test_the_search_runs_no_code_and_survives_cycles():
    def explode(*_):
        raise AssertionError("user code ran")

    class Touchy:
        __slots__ = ("__dict__", "slot", "unset")
        __getattr__ = __repr__ = __iter__ = __len__ = explode
        lazy = __class__ = property(explode)

    obj = Touchy()
    obj.slot, obj.loop = t(), [obj]
    assert ".slot" in describe([obj])


def test_a_search_reaches_any_width_and_depth():
    chain = [t()]
    for _ in range(20_000):
        chain = [chain]
    wide = Box([*range(10**6), t()], 0)
    assert ".x[1000000]" in describe(wide)
    for large in (wide, Box(chain, 0)):
        with pytest.raises(LeftBehindError, match="no walk enters"):
            transfer(large, "meta")
        with pytest.raises(LeftBehindError, match="1 tensor did not arrive"):
            transfer(large, "meta", strict=True)
    assert transfer(wide, "cpu", strict=True) is wide
    while type(chain) is list:  # Freeing it all at once would need a deep stack on some Pythons.
        chain = chain.pop()


def test_describe():
    images = [torch.zeros(3, 32, 32) for _ in range(12)]
    images[7] = images[7].to("meta")
    batch = {
        "images": images,
        "ids": list(range(99)),
        "pair": Graph(t(1), "name"),
        "box": Box(t(), 0),
    }
    assert describe(batch) == textwrap.dedent("""\
        batch                      dict
          ['images']               list    12 items
            ['images'][0]          Tensor  f32[3,32,32]  cpu    12.0 KiB
            ['images'][1]          Tensor  f32[3,32,32]  cpu    12.0 KiB
            ['images'][7]          Tensor  f32[3,32,32]  meta   12.0 KiB  <-- OTHER DEVICE
            ... 9 more like these                        cpu   108.0 KiB
          ['ids']                  list    99 x int
          ['pair']                 Graph
            ['pair'].x             Tensor  i64[1]        cpu         8 B
            ['pair'].y             str     'name'
          ['box']                  Box
            ['box'].x              Tensor  f32[2]        cpu         8 B  <-- NOT REACHED
        total: 14 tensors, 144.0 KiB (13 on cpu, 1 on meta)
        No walk reaches some tensors in Box. Describe them with register_attributes, \
register_collection or __transfer__.""")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_describe_counts_stored_bytes_once():
    eye, rows = torch.eye(100), [t(1.0), t()]
    assert describe([eye, eye]).endswith("1 tensor, 39.1 KiB on cpu")
    assert "2.0 KiB" in describe(eye.to_sparse())
    assert "2.0 KiB" in describe(eye.to_sparse_csr())
    assert "2.0 KiB" in describe(eye.to_sparse_csc())
    assert "f32[2,ragged]  cpu  12 B" in describe(torch.nested.nested_tensor(rows))
    assert "36 B" in describe(torch.nested.nested_tensor(rows, layout=torch.jagged))
    assert describe(None).endswith("total: 0 tensors, 0 B")
    assert "moved only by its owner" in describe(torch.nn.Linear(1, 1))


def broken(transfer_method):
    return type("Broken", (Graph,), {"__transfer__": transfer_method})(t(1.0), t(2.0), "name")


def mutate(self, visit):
    self.x, self.y = visit("x", self.x), visit("y", self.y)
    return self


def rename(self, visit):
    self.name += "!"
    return Graph.__transfer__(self, visit)


@pytest.mark.parametrize(
    ("sample", "law"),
    [
        (Box(t(), t()), "known type"),
        (Forgetful(t(), t()), "nothing left behind"),
        (broken(mutate), "input unchanged"),
        (broken(rename), "input unchanged"),
        (type("Child", (ByFunction,), {})(t(), t()), "same class"),
        (broken(lambda s, visit: [visit("x", s.x)]), "same class"),
        (broken(lambda s, visit: type(s)(visit("y", s.y), visit("x", s.x))), "replacement"),
        (broken(lambda s, visit: type(s)(visit("x", s.x), visit("y", s.y))), "identity"),
        (broken(lambda s, visit: type(s)(visit(object(), s.x), s.y)), "stable keys"),
        (broken(lambda s, visit: type(s)(visit("x", s.x), visit("x", s.y))), "stable keys"),
    ],
)
def test_check_collection_names_the_broken_law(sample, law):
    with pytest.raises(AssertionError, match=f"breaks the law '{law}'"):
        check_collection(sample)


def test_check_collection_catches_a_bad_shortcut():
    cls = type("Crossed", (Graph,), {})
    ops.zip.register(cls)(lambda g, o, visit: cls(visit("x", g.x, o[0].y), visit("y", g.y, o[0].x)))
    with pytest.raises(AssertionError, match="'zip'"):
        check_collection(cls(t(1.0), t(2.0)))


def test_check_collection_accepts_unusual_children_and_spares_them():
    layer = torch.nn.Linear(1, 1)
    jagged = torch.nested.nested_tensor([t(1.0), t()], layout=torch.jagged)
    check_collection(Graph(layer, [t(float("nan")), jagged, t().to(torch.float8_e5m2)]))
    assert (layer.weight.is_cpu, layer.weight.dtype) == (True, torch.float)


def test_describe_a_lazy_module():
    assert "f32[lazy]" in describe(torch.nn.LazyLinear(2))
