"""PyTorch Geometric's graphs and batches of graphs."""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from transferable._core.anatomy import MAPPING, RECORD, Anatomy, Parts
from transferable._core.errors import StructureError
from transferable._core.paths import Attr
from transferable._core.register import register_collection
from transferable._types.indivisible import refuse_empty_parts
from transferable._types.layout import Layout

# What a batch needs to come apart again. It stays on the CPU, as it does under PyG's own `.to`.
_BOOKKEEPING = ("_slice_dict", "_inc_dict", "_num_graphs")
_UNCOUNTED = -1
_TYPED_STORES = ("_node_store_dict", "_edge_store_dict")


@register_collection("torch_geometric.data.storage.BaseStorage")
class Storage(Anatomy):
    """The attributes of a graph, or of one of its node or edge types."""

    kind = RECORD | MAPPING

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        parts = dict(vars(obj)["_mapping"])
        frame = {}
        for name, value in vars(obj).items():
            if name in (*_BOOKKEEPING, "_key"):
                frame[name] = value
            elif name not in ("_mapping", "_parent", "_cached_attr"):
                parts[Attr(name, True)] = value
        return parts, frame

    def assemble(self, parts: Parts, frame: Any) -> Any:
        new: Any = object.__new__(self.cls)
        items = {key: part for key, part in parts.items() if type(key) is not Attr}
        private = {key.name: part for key, part in parts.items() if type(key) is Attr}
        vars(new).update(frame, **private, _mapping=items)
        return new


@register_collection("torch_geometric.data.temporal.TemporalData")
class Stores(Anatomy):
    """The children are the main store's attributes, then each node or edge type's store."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.layout = Layout(cls)
        self.is_batch = any(base.__name__ == "Batch" and _is_pygs(base) for base in cls.__mro__)
        if self.is_batch and _is_pygs(cls) and len(cls.__bases__) == 2:
            self.token = (batch_class, cls.__bases__[1])
        if self.is_batch:
            # PyG's own operations know how edge indices shift from one graph to the next.
            vars(self).update(
                batch_size=_count, split=_split, concat=_join, collate=_nest, uncollate=_graphs
            )

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        state = self.layout.read(obj)
        home = "_store" if "_store" in state else "_global_store"
        store = state.pop(home)
        parts, store_frame = Storage(type(store)).parts(store)
        types = {name: tuple(state[name]) for name in _TYPED_STORES if name in state}
        for name in types:
            parts.update({_type_key(key, store): typed for key, typed in state.pop(name).items()})
        parts.update({Attr(name, True): value for name, value in state.items()})
        keys = {name: {key: _type_key(key, store) for key in keys} for name, keys in types.items()}
        return parts, (home, type(store), store_frame, keys, tuple(state))

    def assemble(self, parts: Parts, frame: Any) -> Any:
        home, store_class, store_frame, types, own_state = frame
        new = self.layout.allocate()
        state = {name: parts.pop(Attr(name, True)) for name in own_state}
        for name, keys in types.items():
            state[name] = {key: _adopt(parts.pop(child), new) for key, child in keys.items()}
        state[home] = _adopt(Storage(store_class).assemble(parts, store_frame), new)
        return self.layout.write(new, state)

    def label(self, key: Hashable) -> str:
        is_heterogeneous = hasattr(self.cls, "node_types") and type(key) is not Attr
        return f"[{key!r}]" if is_heterogeneous else super().label(key)

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        return _nest(obj, others)


@register_collection("torch_geometric.data.data.Data")
@register_collection("torch_geometric.data.hetero_data.HeteroData")
class Graph(Stores):
    """One graph is one sample, whereas the samples of a TemporalData are its events."""

    def batch_size(self, obj: Any) -> int:
        # A neighbour loader notes how many seed nodes its subgraph was sampled for.
        noted = [store.get("batch_size") for store in obj.stores]
        return next((size for size in noted if isinstance(size, int)), 1)

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        if len(sizes) > 1:
            raise StructureError("one graph cannot be split. Mark its field Keep.WHOLE.")
        return [self.assemble(*self.parts(obj))]

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        return _join(obj, others)


def batch_class(graph_class: type) -> type:
    """Stored pickles name this function, since PyG makes its batch classes at run time."""
    from torch_geometric.data import Batch

    return type(Batch(_base_cls=graph_class))


def _is_pygs(cls: type) -> bool:
    return cls.__module__ in ("torch_geometric.data.batch", "abc")


def _type_key(key: Any, main_store: Any) -> Hashable:
    return Attr(key, False) if key in vars(main_store)["_mapping"] else key


def _adopt(store: Any, parent: Any) -> Any:
    # A copy, since the store may be the caller's own, as under Keep.AS_IS.
    new = object.__new__(type(store))
    vars(new).update(vars(store), _mapping=dict(store._mapping), _parent=weakref.ref(parent))
    return new


def _count(batch: Any) -> int:
    return int(batch.num_graphs)


def _graphs(obj: Any) -> list[Any]:
    from torch_geometric.data import Batch

    if not isinstance(obj, Batch):
        return [obj]
    graphs: list[Any] = obj.to_data_list()
    made_by_pyg = {"batch", "ptr"}
    made_by_pyg |= {f"{key}_{suffix}" for key in _followed(obj) for suffix in ("batch", "ptr")}
    in_graphs: Counter[Any] = Counter()
    for graph in graphs:
        in_graphs.update(_contents(graph))
    lost = [
        name
        for (kind, name), count in _contents(obj).items()
        if name not in made_by_pyg and count not in (in_graphs.get((kind, name)), _UNCOUNTED)
    ]
    lost += sorted(set(obj.keys()) - made_by_pyg - {"num_nodes", *lost, *graphs[0].keys()})
    if lost:
        raise StructureError(
            f"{lost} were added or resized after this batch of graphs was made, so PyG cannot tell "
            "which graph has which rows. Set them on the graphs, or keep them beside the batch."
        )
    return graphs


def _contents(graph: Any) -> dict[tuple[Any, str], int]:
    """The number of elements in each attribute, by node or edge type and name."""
    return {
        (vars(store).get("_key"), name): value.numel() if _is_dense(value) else _UNCOUNTED
        for store in graph.stores
        for name, value in store.items()
    }


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _followed(batch: Any) -> list[str]:
    keys = batch.keys()
    return [key for key in keys if f"{key}_batch" in keys and f"{key}_ptr" in keys]


def _split(batch: Any, sizes: Sequence[int]) -> list[Any]:
    refuse_empty_parts(batch, sizes)
    graphs = iter(_graphs(batch))
    return [_batch_of([next(graphs) for _ in range(size)], like=batch) for size in sizes]


def _join(obj: Any, others: Sequence[Any]) -> Any:
    return _batch_of([graph for each in (obj, *others) for graph in _graphs(each)], like=obj)


def _nest(obj: Any, others: Sequence[Any]) -> Any:
    return _batch_of([obj, *others], like=None)


def _batch_of(graphs: list[Any], like: Any) -> Any:
    from torch_geometric.data import Batch

    for graph in graphs:
        if odd := set(graph.keys()) ^ set(graphs[0].keys()):
            raise StructureError(
                f"only some of the graphs have {sorted(odd)}. Set them on all or on none."
            )
    return Batch.from_data_list(graphs, follow_batch=None if like is None else _followed(like))
