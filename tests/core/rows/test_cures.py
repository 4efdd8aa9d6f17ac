"""Each error of the row functions is provoked, and then each cure that it names is followed."""

import io
from collections import deque
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch

import transferable as tr
from tests.core.following import ByRows, case, follow, plain
from tests.samples import Plain
from tests.support import t
from transferable import Axis, Fields, Keep, Pad, Rows, StructureError, collate, concat, stack, take

LISTED = {"x": Keep.LIST}
COUNTED = {"x": Axis(counts="n")}


def xs(*values):
    """A dict for each value, which holds it under "x"."""
    return [{"x": value} for value in values]


def listed(*values):
    """The values after a trip through a Keep.LIST field, by a join and a cut."""
    parts = [collate([sample], keep=LISTED) for sample in xs(*values)]
    return [each["x"] for each in tr.uncollate(concat(parts, keep=LISTED), keep=LISTED)]


def written(buffer, index, batch, **keep):
    tr.put(buffer, index, batch, **keep)
    return buffer


def allocated(sample, **keep):
    """A buffer of two rows, with `sample` in the first."""
    return written(tr.allocate(sample, 2, **keep), 0, sample, **keep)


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return np.load(io.BytesIO(file.getvalue()))


def second(x, rule=None):
    """What `take` leaves of `x`, in the second of two rows."""
    return take({"id": t(0, 1), "x": x}, [1], keep=rule and {"x": rule})["x"]


def grid():
    return t([1, 2], [3, 4])


def counted():
    return {"x": t(1, 2, 3), "n": t(1, 2)}


def masked():
    return np.ma.array([1, 2], mask=[False, True])


def sparse(*values):
    return t(*values).to_sparse()


def sparse_rows():
    return [t([1.0, 0.0]).to_sparse_csr(), t([0.0, 2.0]).to_sparse_csr()]


def nested():
    return torch.nested.nested_tensor([t(1.0), t(2.0, 3.0)], layout=torch.jagged)


def tokens(*lengths):
    return [{"ids": t(*[7] * n), "mask": t(*[1] * n)} for n in lengths]


class Tagged(torch.Tensor):
    pass


def tagged(tag, *values):
    tensor = t(*values).as_subclass(Tagged)
    tensor.tag = tag
    return tensor


class Dataset:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return [5, 6][index]


@dataclass
class Derived:
    x: torch.Tensor


def derived(longest):
    batch = Derived(t(1, 2))
    batch.longest = longest
    return batch


class WithProperty(Derived):
    longest = property(lambda self: int(self.x.max()))


class Named(dict):
    def __init__(self, names):
        super().__init__(x=t(1, 2))
        self.names = names


# fmt: off
READING = [
    case("could hold samples or fields", lambda: second([t(1, 2), t(3, 4)]),
         lambda: second(Rows([t(1, 2), t(3, 4)])), [[3, 4]],
         lambda: second(Fields([t(1, 2), t(3, 4)])), [[2], [4]]),
    case("could hold samples or be a constant", lambda: second((5, 6)),
         lambda: second(Rows((5, 6))), [6],
         lambda: second((5, 6), Keep.WHOLE), [5, 6],
         lambda: second(Fields((5, 6))), [5, 6]),
    case("in the outer list or in the inner", lambda: second([[1, 2], [3, 4]], Axis(1)),
         lambda: second(Rows([[1, 2], [3, 4]]), Axis(1)), [[3, 4]],
         lambda: second(Rows([Rows([1, 2]), Rows([3, 4])]), Axis(1)), [[2], [4]]),
    case("could have rows or be a constant", lambda: second(Dataset()),
         lambda: second(t(*Dataset())), [6],
         lambda: second(np.array(Dataset())), [6],
         lambda: second(Rows(Dataset())), [6],
         lambda: list(second(Dataset(), Keep.WHOLE)), [5, 6]),
    case("Make it a list, or take the rule off", lambda: second(t(5, 6), Keep.LIST),
         lambda: second(list(t(5, 6)), Keep.LIST), [6],
         lambda: second(t(5, 6)), [6]),
    case("the batch size is unclear", lambda: second(t([1, 2], [3, 4], [5, 6])),
         lambda: second(t([1, 2], [3, 4], [5, 6]), Axis(1)), [[2], [4], [6]],
         lambda: second(t(1, 2, 3), Keep.WHOLE), [1, 2, 3],
         lambda: take(counted(), [1], keep=COUNTED), {"x": [2, 3], "n": [2]}),
    case("an Axis of its own, or mark it Keep.WHOLE",
         lambda: take({"a": grid(), "x": t(5, 6)}, [1], keep=Axis(1)),
         lambda: take({"b": {"a": grid(), "x": t(5, 6)}}, [1], keep={"b": Axis(1), "x": Axis(0)}),
         {"b": {"a": [[2], [4]], "x": [6]}},
         lambda: take({"b": [grid(), t(5, 6)]}, [1], keep={"b": Axis(1), "b.1": Keep.WHOLE}),
         {"b": [[[2], [4]], [5, 6]]}),
    case(r"nested tensor are its first dimension. Give it Axis\(0\)",
         lambda: second(nested(), Axis(1)),
         lambda: second(nested(), Axis(0)).unbind(), [[2, 3]]),
    case("needs a field 'n' beside", lambda: take({"x": t(1, 2, 3)}, [1], keep=COUNTED),
         lambda: take(counted(), [1], keep=COUNTED)["x"], [2, 3]),
    case("on the meta device.*Keep.DEVICE",
         lambda: take(tr.transfer(counted(), "meta"), [1], keep=COUNTED),
         lambda: take(tr.transfer(counted(), "meta", keep={"n": Keep.DEVICE}), [1],
                      keep=COUNTED)["x"].shape, [2]),
    case("If a sample has several, give that field an Axis",
         lambda: collate([{"x": t(1, 2, 3), "n": t([1, 1], [1, 2])}], keep=COUNTED),
         lambda: collate([{"x": t(1, 2, 3), "n": t([1, 1], [1, 2]), "m": 2}],
                         keep={**COUNTED, "n": Axis(counts="m")}),
         {"x": [1, 2, 3], "n": [[1, 1], [1, 2]], "m": [2]}),
    case(r"cannot count its own rows. Give it Axis\(0\)",
         lambda: take(counted(), [1], keep={**COUNTED, "n": Axis(counts="n")}),
         lambda: take(counted(), [1], keep={**COUNTED, "n": Axis(0)}), {"x": [2, 3], "n": [2]}),
    case("If it does, make it Rows. If not, mark it Keep.WHOLE",
         lambda: take(Named(["a", "b"]), [1]),
         lambda: take(Named(Rows("ab")), [1]).names, ["b"],
         lambda: take(Named(["a", "b"]), [1], keep={"names": Keep.WHOLE}).names, ["a", "b"]),
    case("If it does, make it a property", lambda: take(derived(2), [0]),
         lambda: take(WithProperty(t(1, 2)), [0]).longest, 1,
         lambda: take(derived(2), [0], keep={"longest": Keep.WHOLE}).longest, 2),
    case("would keep only 2 of 3 rows. Use a list", lambda: take(deque("ab", 2), [0, 1, 0]),
         lambda: take(list("ab"), [0, 1, 0]), ["a", "b", "a"]),
]

JOINING = [
    case("sample 1 is None.*Leave it out", lambda: collate([t(1), None, t(2)]),
         lambda: collate([x for x in [t(1), None, t(2)] if x is not None]), [[1], [2]]),
    case("separate fields: to keep each sample's whole",
         lambda: collate(xs((t(1),), (t(2), t(3)))),
         lambda: listed((t(1),), (t(2), t(3))), [[[1]], [[2], [3]]]),
    case(r"Call .filled\(\)", lambda: collate(xs(masked(), masked())),
         lambda: collate([{"x": masked().filled(0), "mask": masked().mask}]),
         {"x": [[1, 0]], "mask": [[False, True]]},
         lambda: listed(masked(), masked()), [[1, None]] * 2),
    case("no padding can stand in.*in collate, mark it Keep.LIST",
         lambda: collate([{"id": 0, "x": sparse(5)}, {"id": 1}], pad={"x?": 0}),
         lambda: collate(xs(sparse(5), sparse(0)), pad={"x?": 0}), {"x": [[5], [0]]},
         lambda: collate([{"id": 0, "x": sparse(5)}, {"id": 1}], pad={"x?": 0}, keep=LISTED),
         {"id": [0, 1], "x": [[5], None]}),
    case("no padding can stand in.*in a batch, make it Rows",
         lambda: concat([{"id": t(0), "x": np.array(["a"])}, {"id": t(1)}], pad={"x?": 0}),
         lambda: concat([{"id": t(0), "x": Rows(np.array(["a"]))}, {"id": t(1)}], pad={"x?": 0}),
         {"id": [0, 1], "x": ["a", None]}),
    case("end its key with", lambda: collate([{"id": 0, "score": 5}, {"id": 1}]),
         lambda: collate([{"id": 0, "score": 5}, {"id": 1}], pad={"score?": 0}),
         {"id": [0, 1], "score": [5, 0]}),
    case("may be absent, use collate or concat",
         lambda: stack([{"id": t(0), "x": t(5)}, {"id": t(1)}]),
         lambda: concat([{"id": t(0), "x": t(5)}, {"id": t(1)}], pad={"x?": 0}),
         {"id": [0, 1], "x": [5, 0]}),
    case("where another has None", lambda: collate(xs(t(5), None)),
         lambda: collate(xs(t(5), None), pad={"x?": 0}), {"x": [[5], [0]]},
         lambda: concat([{"id": t(0), "x": None}, {"id": t(1), "x": t(5)}], pad={"x?": 0}),
         {"id": [0, 1], "x": [0, 5]},
         lambda: listed(t(5), None), [[5], None]),
    case("Call to_torch on the batch", lambda: concat(xs(t(1), np.array([2]))),
         lambda: concat([{"x": t(1)}, tr.to_torch({"x": np.array([2])})]), {"x": [1, 2]}),
    case("no dimension in one batch and 2 in another. Reshape",
         lambda: concat(xs(torch.tensor(1), t([2]))),
         lambda: concat(xs(torch.tensor(1), t([2]).reshape(()))), {"x": [1, 2]},
         lambda: concat(xs(torch.tensor(1).reshape(1, 1), t([2]))), {"x": [[1], [2]]}),
    case("differ in their layout", lambda: concat([t([1.0]).to_sparse(), t([2.0])]),
         lambda: concat([t([1.0]).to_sparse(), t([2.0]).to_sparse()]), [[1], [2]]),
    case(r"Call .to_sparse_coo\(\)", lambda: collate(sparse_rows()),
         lambda: collate([x.to_sparse_coo() for x in sparse_rows()]), [[[1, 0]], [[0, 2]]],
         lambda: listed(*sparse_rows()), [[[1, 0]], [[0, 2]]]),
    case("Tagged's attributes differ", lambda: collate([tagged("a", 1), tagged("b", 2)]),
         lambda: [(x.tag, x) for x in listed(tagged("a", 1), tagged("b", 2))],
         [["a", [1]], ["b", [2]]]),
    case("in a batch, make it Rows. To stack a loss", lambda: concat(xs(0.5, 1.5)),
         lambda: concat(xs(Rows([0.5]), Rows([1.5]))), {"x": [0.5, 1.5]},
         lambda: concat(xs(torch.tensor(0.5), torch.tensor(1.5))), {"x": [0.5, 1.5]}),
    case("Take any rule off the field",
         lambda: collate(xs("a", "b"), keep={"x": Keep.WHOLE}),
         lambda: listed("a", "b"), ["a", "b"]),
    case("must be one shared object", lambda: concat(xs(object(), object())),
         lambda: concat(xs(*[shared := object()] * 2))["x"] is shared, True),
    case("Make the inner lists of a sample equally long",
         lambda: collate(xs([[1], [2, 3]]), pad={"x": 0}),
         lambda: collate(xs([[1, 0], [2, 3]]), pad={"x": 0}), {"x": [[[1, 0], [2, 3]]]},
         lambda: collate(xs([[1], [2, 3]]), pad={"x": 0}, keep=LISTED), {"x": [[[1], [2, 3]]]}),
    case("Make the values strings", lambda: collate([2**64, 1]),
         lambda: collate([str(2**64), "1"]), [str(2**64), "1"]),
    case("Reshape them, pass pad= if one is empty", lambda: collate(xs(t([1, 2]), t(1)[:0])),
         lambda: collate(xs(t([1, 2]), t(1)[:0]), pad={"x": 0}), {"x": [[[1, 2]], [[0, 0]]]},
         lambda: listed(t([1, 2]), t(1)[:0]), [[[1, 2]], []]),
    case("ragged.*Pass pad= for this field", lambda: concat(xs(t([1]), t([2, 3]))),
         lambda: concat(xs(t([1]), t([2, 3])), pad={"x": 0}), {"x": [[1, 0], [2, 3]]},
         lambda: concat(xs(Rows(t([1])), Rows(t([2, 3])))), {"x": [[1], [2, 3]]}),
    case("Add this field to pad=", lambda: collate(tokens(1, 2), pad={"ids": 9}),
         lambda: collate(tokens(1, 2), pad={"ids": 9, "mask": 0})["mask"], [[1, 0], [1, 1]],
         lambda: collate(tokens(1, 2), pad={"ids": 9}, keep={"mask": Keep.LIST})["mask"],
         [[1], [1, 1]]),
]

PADDING = [
    case("Give a value for each field", lambda: collate(tokens(1, 2), pad=9),
         lambda: collate(tokens(1, 2), pad={"ids": 9, "mask": 0}),
         {"ids": [[7, 9], [7, 7]], "mask": [[1, 0], [1, 1]]},
         lambda: collate(tokens(1, 2), pad={...: 9}),
         {"ids": [[7, 9], [7, 7]], "mask": [[1, 9], [1, 1]]}),
    case("Give each a side",
         lambda: collate(tokens(1, 2), pad={"ids": Pad(2, side="left"), ...: 0}),
         lambda: collate(tokens(1, 2), pad={"ids": Pad(2, side="left"), ...: Pad(0, side="left")}),
         {"ids": [[2, 7], [7, 7]], "mask": [[0, 1], [1, 1]]}),
    case("An image's Pad needs a dim", lambda: collate(xs(t([[1]])), pad=Pad(0, multiple_of=2)),
         lambda: collate(xs(t([[1]])), pad={"x": Pad(0, multiple_of=2, dim=(1, 2)), ...: 0}),
         {"x": [[[[1, 0], [0, 0]]]]}),
    case("in the same sample. Name every field",
         lambda: collate([{"ids": t(7), "x": t(1, 2, 3)}], pad=Pad(0, multiple_of=2)),
         lambda: collate([{"ids": t(7), "x": t(1, 2, 3)}],
                         pad={"ids": Pad(0, multiple_of=2), ...: 0}),
         {"ids": [[7, 0]], "x": [[1, 2, 3]]}),
    case("Leave `dim` out, or list every", lambda: collate([t([1]), grid()], pad=Pad(0, dim=0)),
         lambda: collate([t([1]), grid()], pad=Pad(0)), [[[1, 0], [0, 0]], [[1, 2], [3, 4]]],
         lambda: collate([t([1]), grid()], pad=Pad(0, dim=(0, 1)))[0], [[1, 0], [0, 0]]),
    case("Truncate it", lambda: collate([t(1), t(2, 3, 4)], pad=Pad(0, length=2)),
         lambda: collate([t(1), t(2, 3, 4)[:2]], pad=Pad(0, length=2)), [[1, 0], [2, 3]]),
    case("cannot be padded with 0.5", lambda: collate([t(1), t(2, 3)], pad=0.5),
         lambda: collate([t(1.0), t(2.0, 3.0)], pad=0.5), [[1, 0.5], [2, 3]],
         lambda: collate([t(1), t(2, 3)], pad=-1), [[1, -1], [2, 3]]),
]

DIMENSIONS = [
    case("Pass a whole batch, such as a blank one. allocate makes one",
         lambda: tr.where([True, False], {"id": t(1, 2), "x": ["a", "b"]}, 0),
         lambda: tr.where([True, False], {"id": t(1, 2), "x": ["a", "b"]},
                          tr.allocate({"id": 1, "x": "a"}, 2)), {"id": [1, 0], "x": ["a", None]}),
    case("unless a field is counted", lambda: tr.where([False, True], counted(), 0, keep=COUNTED),
         lambda: tr.where([False, True], counted(), {"x": t(1)[:0], "n": t(0, 0)}, keep=COUNTED),
         {"x": [2, 3], "n": [0, 2]}),
    case("a counted field has one batch dimension", lambda: stack([counted()] * 2, keep=COUNTED),
         lambda: concat([counted()] * 2, keep=COUNTED), {"x": [1, 2, 3] * 2, "n": [1, 2] * 2},
         lambda: stack([collate(xs(t(1), t(2, 3)), keep=LISTED)] * 2, keep=LISTED),
         {"x": [[[1], [2, 3]]] * 2}),
    case("an Axis that counts from the start", lambda: stack([t([1, 2])] * 2, keep=Axis(-1)),
         lambda: stack([t([1, 2]), t([3, 4])], keep=Axis(1)), [[[1, 2], [3, 4]]]),
    case("Give it them. Only if it is a constant",
         lambda: take({"a": grid(), "x": t(5, 6)}, (1, 0)),
         lambda: take({"a": grid(), "x": t([5, 5], [6, 6])}, (1, 0)), {"a": 3, "x": 6},
         lambda: take({"a": grid(), "x": t(5, 6)}, (1, 0), keep={"x": Keep.WHOLE}),
         {"a": 3, "x": [5, 6]}),
    case(r"Give its field Axis\(0\)", lambda: stack(xs(["a"], ["b"]), keep=Axis(1)),
         lambda: stack(xs(["a"], ["b"]), keep={"x": Axis(0)}), {"x": [["a"], ["b"]]}),
    case("make it Rows of Rows", lambda: take([["a", "b"], ["c", "d"]], (1, 0)),
         lambda: take(Rows([Rows("ab"), Rows("cd")]), (1, 0)), "c",
         lambda: take([["a", "b"], ["c", "d"]], [1, 0]), [["c", "d"], ["a", "b"]]),
    case("Give it a value for each row, or stack it apart",
         lambda: stack([{"id": t(1, 2), "x": torch.tensor(n)} for n in (5, 6)], 1),
         lambda: stack([{"id": t(1, 2), "x": t(n, n)} for n in (5, 6)], 1)["x"], [[5, 6], [5, 6]],
         lambda: stack(xs(torch.tensor(5), torch.tensor(6))), {"x": [5, 6]}),
    case("and not batches, use collate", lambda: stack([{"a": t(1), "x": t(2, 3)}] * 2),
         lambda: collate([{"a": t(1), "x": t(2, 3)}] * 2), {"a": [[1]] * 2, "x": [[2, 3]] * 2}),
    case("differ in size, from 1 to 2. Use concat", lambda: stack([t(1), t(2, 3)]),
         lambda: concat([t(1), t(2, 3)]), [1, 2, 3]),
    case(r"Pass mask.bool\(\)", lambda: tr.where(t(1, 0), t(5, 6), 0),
         lambda: tr.where(t(1, 0).bool(), t(5, 6), 0), [5, 0]),
    case("Give the mask the batch dimensions alone",
         lambda: tr.where(t([True], [False]), grid(), 0),
         lambda: tr.where(t(True, False), grid(), 0), [[1, 2], [0, 0]],
         lambda: tr.where(t(True, False), t([1, 2]), 0, keep=Axis(1)), [[1, 0]]),
    case("Make it bool or int64", lambda: take(t(5, 6), t(1, 0).byte()),
         lambda: take(t(5, 6), t(1, 0).bool()), [5],
         lambda: take(t(5, 6), t(1, 0)), [6, 5]),
]

WRITING = [
    case(r"take off any Axis\(counts", lambda: allocated({"x": t(5), "n": 1}, keep=COUNTED),
         lambda: allocated({"x": t(5, 0), "n": 1}), {"x": [[5, 0], [0, 0]], "n": [1, 0]},
         lambda: allocated({"x": t(5), "n": 1}, keep=LISTED), {"x": [[5], None], "n": [1, 0]}),
    case("Make it a dense tensor", lambda: allocated({"x": sparse(5)}),
         lambda: allocated({"x": sparse(5).to_dense()}), {"x": [[5], [0]]},
         lambda: allocated({"x": sparse(5)}, keep=LISTED), {"x": [[5], None]}),
    case("Keep.LIST in collate or allocate", lambda: written({"x": grid()}, 0, {"x": masked()}),
         lambda: allocated({"x": masked()}, keep=LISTED), {"x": [[1, None], None]}),
    case("Give it one for each sample, as collate does",
         lambda: written({"id": t(1, 2), "x": "a"}, 0, {"id": 3, "x": "b"}),
         lambda: written(collate([{"id": n, "x": "a"} for n in (1, 2)]), 0, {"id": 3, "x": "b"}),
         {"id": [3, 2], "x": ["b", "a"]}),
    case("Give the buffer rows of that shape",
         lambda: written({"id": t(1, 2), "x": torch.tensor(0)}, [0], {"id": t(3), "x": t(4)}),
         lambda: written({"id": t(1, 2), "x": t(0, 0)}, [0], {"id": t(3), "x": t(4)}),
         {"id": [3, 2], "x": [4, 0]}),
    case("computes its items. Make it a dict", lambda: written(npz(x=[1, 2]), 0, {"x": 5}),
         lambda: written(dict(npz(x=[1, 2])), 0, {"x": 5}), {"x": [5, 2]}),
    case("cannot be changed in place. Make it a list",
         lambda: written({"x": ("a", "b")}, 0, {"x": "c"}),
         lambda: written({"x": ["a", "b"]}, 0, {"x": "c"}), {"x": ["c", "b"]}),
    case("could be taken for fields", lambda: written({"x": [None, None]}, 0, {"x": t(1)}),
         lambda: written({"x": Rows([None, None])}, 0, {"x": t(1)}), {"x": [[1], None]},
         lambda: written({"x": [None, None]}, 0, {"x": t(1)}, keep=LISTED), {"x": [[1], None]}),
    case("cannot resize a buffer: use take and concat",
         lambda: written(counted(), [0], {"x": t(8, 9), "n": t(2)}, keep=COUNTED),
         lambda: concat([{"x": t(8, 9), "n": t(2)}, take(counted(), [1], keep=COUNTED)],
                        keep=COUNTED), {"x": [8, 9, 2, 3], "n": [2, 2]}),
    case("Copy it first", lambda: written(t(1).expand(2), 0, 5),
         lambda: written(t(1).expand(2).clone(), 0, 5), [5, 1],
         lambda: written(tr.transfer(t(1).expand(2), copy=True), 0, 5), [5, 1]),
    case("Detach it", lambda: written(t(), [0], t(5.0).requires_grad_()),
         lambda: written(t(), [0], tr.detach(t(5.0).requires_grad_())), [5, 2]),
    case(r"collate with Pad\(length=", lambda: written(grid(), [0], collate([t(5)])),
         lambda: written(grid(), [0], collate([t(5)], pad=Pad(0, length=2))), [[5, 0], [3, 4]]),
    case("an int index takes one sample", lambda: written(grid(), 0, t([5, 6])),
         lambda: written(grid(), 0, t(5, 6)), [[5, 6], [3, 4]],
         lambda: written(grid(), [0], t([5, 6])), [[5, 6], [3, 4]]),
    case("one sample for each row", lambda: written(grid(), [1, 0], t([5, 6])),
         lambda: written(grid(), [1, 0], t([5, 6], [7, 8])), [[7, 8], [5, 6]]),
    case("shares memory with another field",
         lambda: written({"a": (x := t(1, 2, 3))[:2], "x": x[1:]}, 1, {"a": 8, "x": 9}),
         lambda: written({"a": (x := t(1, 2, 3))[:2].clone(), "x": x[1:]}, 1, {"a": 8, "x": 9}),
         {"a": [1, 8], "x": [2, 9]}),
    case("holds this in two fields", lambda: written(dict.fromkeys("ax", t()), 1, {"a": 8, "x": 9}),
         lambda: written({"a": (x := t()), "x": x.clone()}, 1, {"a": 8, "x": 9}),
         {"a": [1, 8], "x": [1, 9]}),
]

SEQUENCES = [
    case("Pass the mask itself", lambda: tr.trim({"x": t([5, 0])}, "x", "x"),
         lambda: tr.trim({"x": t([5, 0])}, t([5, 0]), "x"), {"x": [[5]]}),
    case("no field is named", lambda: tr.trim({"x": t([5, 0])}, t([1, 0])),
         lambda: tr.trim({"x": t([5, 0])}, t([1, 0]), fields=["x"]), {"x": [[5]]}),
    case("name only those that line up",
         lambda: tr.trim({"a": t(3), "x": t([5, 0])}, t([1, 0]), ["a", "x"]),
         lambda: tr.trim({"a": t(3), "x": t([5, 0])}, t([1, 0]), ["x"]), {"a": [3], "x": [[5]]}),
    case("out of reach. Unpack it", lambda: tr.trim(tr.pack({"x": t([5, 0])}), t([1, 0]), "x"),
         lambda: tr.trim(tr.pack({"x": t([5, 0])}).unpack(), t([1, 0]), "x"), {"x": [[5]]}),
]
# fmt: on


@pytest.mark.parametrize(
    ("words", "refused", "cures"), [*READING, *JOINING, *PADDING, *DIMENSIONS, *WRITING, *SEQUENCES]
)
def test_each_cure_gives_the_right_result(words, refused, cures):
    follow((StructureError, TypeError, IndexError), words, refused, cures)


def test_a_write_to_a_view_of_a_batch_with_lists():
    batch, new = {"id": t(1, 2), "x": ["a", "b"]}, {"id": 9, "x": "c"}
    part = take(batch, slice(1, 2))
    with pytest.raises(StructureError, match="Write to that batch, or to a copy"):
        tr.put(part, 0, new)
    assert plain(written(tr.transfer(part, copy=True), 0, new)) == {"id": [9], "x": ["c"]}
    assert plain(batch) == {"id": [1, 2], "x": ["a", "b"]}
    assert plain(written(batch, 1, new)) == {"id": [1, 9], "x": ["a", "c"]}


def test_an_unknown_object_with_tensors(temporary):
    class Box:
        def __init__(self, x):
            self.x = x

    box = Box(t(5, 6))
    with pytest.raises(StructureError, match="holds tensors, but has no known structure"):
        second(box)
    assert second(box, Keep.WHOLE) is box
    assert listed(box, other := Box(t(7))) == [box, other]
    tr.register_attributes(temporary(Box))
    assert plain(second(box).x) == [6]
    tr.register_collection(Box, replace=True)(ByRows)
    assert plain(concat([second(box), box]).x) == [6, 5, 6]


def test_samples_that_are_batches_of_several_rows(temporary):
    @dataclass
    class Graph:
        x: torch.Tensor

    tr.register_collection(temporary(Graph))(ByRows)
    samples = [Graph(t(1, 2)), Graph(t(3, 4))]
    with pytest.raises(StructureError, match="Use concat, or register a `collate`"):
        collate(samples)
    assert plain(concat(samples).x) == [1, 2, 3, 4]
    tr.ops.collate.register(Graph)(lambda obj, others: Graph(torch.stack([obj.x, others[0].x])))
    assert plain(collate(samples).x) == [[1, 2], [3, 4]]


def test_a_type_whose_own_operations_know_its_rows(temporary):
    @dataclass
    class Steps:
        steps: torch.Tensor

    tr.ops.batch_size.register(temporary(Steps))(lambda obj: len(obj.steps))
    tr.ops.take.register(Steps)(lambda obj, rows: Steps(obj.steps[rows]))
    with pytest.raises(StructureError, match=r"Give its field Axis\(0\)"):
        second(Steps(grid()), Axis(1))
    assert plain(second(Steps(grid()), Axis(0)).steps) == [[3, 4]]


def test_a_tensor_beside_a_subclass_that_joins_itself(temporary):
    class Joining(torch.Tensor):
        pass

    tr.ops.concat.register(temporary(Joining))(lambda obj, others: torch.cat([obj, *others]))
    first, other = t(1), t(2).as_subclass(Joining)
    with pytest.raises(StructureError, match="Give them one class, or keep the samples"):
        concat([first, other])
    assert plain(concat([first.as_subclass(Joining), other])) == [1, 2]
    assert list(map(type, listed(first, other))) == [torch.Tensor, Joining]


def test_values_that_differ_join_as_rows_once_their_annotation_is_off():
    @dataclass
    class Tagged:
        x: torch.Tensor
        meta: Annotated[object, Keep.AS_IS]

    with pytest.raises(StructureError, match="Take any rule off the field"):
        concat([Tagged(t(1), Rows([name])) for name in "ab"])
    assert concat([Plain(t(1), Rows([name])) for name in "ab"]).y == ["a", "b"]
