"""PyTorch Geometric's graphs and batches of graphs.

A *store* is PyG's holder of attributes. Each graph has a main store, and a heterogeneous graph has
a *typed* store for each node or edge type as well. A *stacked* batch comes from a dense loader, and
its attributes have one row for each graph. Any other batch joins its graphs into one large graph.

A *frame* is what it takes to rebuild an object besides its children. Stored pickles hold frames.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from transferable import (
    Handler,
    Keep,
    Rows,
    StructureError,
    batch_size,
    collate,
    forms,
    leaves,
    ops,
    put,
    register_collection,
    take,
    uncollate,
)
from transferable.forms import Attr, Form, Kind

from .releases import rows_since

Children = dict[Any, Any]

# What a batch needs to come apart again. It stays on the CPU, as it does under PyG's own `.to`.
_BOOKKEEPING = ("_slice_dict", "_inc_dict", "_num_graphs")
# The element count of an attribute that is no dense tensor.
_UNCOUNTED = -1
# What the library does for a type without row operations of its own.
_derived_batch_size = ops.batch_size.dispatch(object)
_derived_collate = ops.collate.dispatch(object)
_TYPED_STORES = ("_node_store_dict", "_edge_store_dict")
_needs_release = rows_since("torch_geometric", "2.5")


@register_collection("torch_geometric.data.storage.BaseStorage")
class Storages(Handler[Any]):
    """The attributes of a graph, or of one of its node or edge types."""

    def form(self, cls: type) -> Form:
        return Form(
            Kind.RECORD | Kind.MAPPING,
            _open_store,
            lambda children, frame: _close_store(cls, children, frame),
            is_transparent=True,
        )


def _open_store(store: object) -> tuple[Children, Children]:
    children = dict(vars(store)["_mapping"])
    frame = {}
    for name, value in vars(store).items():
        if name in (*_BOOKKEEPING, "_key"):
            frame[name] = value
        elif name not in ("_mapping", "_parent", "_cached_attr"):
            children[Attr(name)] = value
    return children, frame


def _close_store(cls: type, children: Children, frame: Children) -> object:
    new: object = object.__new__(cls)
    items = {key: child for key, child in children.items() if type(key) is not Attr}
    private = {key.name: child for key, child in children.items() if type(key) is Attr}
    vars(new).update(frame, **private, _mapping=items)
    return new


class _StoreOwners(Handler[Any]):
    """The base for graphs. The children are the main store's attributes, then the typed stores."""

    def form(self, cls: type) -> Form:
        attributes = forms.record(cls)

        def open_(obj: object) -> tuple[Children, Any]:
            state = dict(attributes.open(obj)[0])
            main_name = "_store" if "_store" in state else "_global_store"
            store = state.pop(main_name)
            children, store_frame = _open_store(store)
            types = {}
            for name in filter(state.__contains__, _TYPED_STORES):
                typed = state.pop(name)
                types[name] = {key: _type_key(key, store) for key in typed}
                children.update(zip(types[name].values(), typed.values(), strict=True))
            children.update({Attr(name): value for name, value in state.items()})
            return children, (main_name, type(store), store_frame, types, tuple(state))

        def close(children: Children, frame: Any) -> object:
            main_name, store_class, store_frame, types, own_state = frame
            new: object = attributes.close(
                {name: children.pop(Attr(name)) for name in own_state}, None
            )
            for name, keys in types.items():
                vars(new)[name] = {
                    key: _with_parent(children.pop(at), new) for key, at in keys.items()
                }
            vars(new)[main_name] = _with_parent(
                _close_store(store_class, children, store_frame), new
            )
            return new

        is_made_at_run_time = _is_generated_batch_class(cls) and len(cls.__bases__) == 2
        return replace(
            attributes,
            open=open_,
            close=close,
            label=_type_label if hasattr(cls, "node_types") else None,
            stored_as=(batch_class, cls.__bases__[1]) if is_made_at_run_time else None,
        )

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        return _batch_of([obj, *others], like=None)


@register_collection("torch_geometric.data.temporal.TemporalData")
@_needs_release
class Events(_StoreOwners):
    """A `TemporalData`, whose rows are its events."""

    def form(self, cls: type) -> Form:
        """Keep `n_id` whole: a temporal loader adds these node ids, which are not one per event."""
        return replace(super().form(cls), rules={"n_id": Keep.WHOLE})

    def batch_size(self, obj: Any) -> Any:
        times: Any = obj.t if "t" in obj else None
        return len(times) if getattr(times, "ndim", 0) else _derived_batch_size(obj)

    def collate(self, obj: Any, others: Sequence[Any]) -> Any:
        """Stack single events without shifting their node ids, since they belong to one graph."""
        is_one_event = "src" in obj and obj.src.ndim == 0
        return _derived_collate(obj, others) if is_one_event else super().collate(obj, others)


@register_collection("torch_geometric.data.data.Data")
@register_collection("torch_geometric.data.hetero_data.HeteroData")
@_needs_release
class Graphs(_StoreOwners):
    """A `Data` or a `HeteroData`: one sample, unless a loader sampled it for several seeds."""

    def form(self, cls: type) -> Form:
        return replace(super().form(cls), list_rule=_what_graphs_are)

    def batch_size(self, obj: Any) -> int:
        # A neighbour loader notes how many seed nodes its subgraph was sampled for.
        noted = [store.get("batch_size") for store in obj.stores]
        # A link loader's subgraph has the edges that it was sampled for.
        for store in (store for store in obj.stores if "input_id" in store):
            labelled = store.get("edge_label_index", store.get("src_index"))
            noted.append(None if labelled is None else labelled.size(-1))
        return next((size for size in noted if isinstance(size, int)), 1)

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        if list(sizes) != [self.batch_size(obj)]:
            raise StructureError(
                "one graph cannot be split. Give its loader a smaller batch_size, or collate "
                "separate graphs into a Batch."
            )
        return [ops.rebuild(obj, {})]

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        return _join(obj, others)


@register_collection("torch_geometric.data.batch.Batch")
@_needs_release
class Batches(Handler[Any]):
    """Row operations that go through PyG, which knows how edge indices shift between graphs."""

    def batch_size(self, obj: Any) -> int:
        return batch_size(obj.to_dict()) if _is_stacked(obj) else int(obj.num_graphs)

    def split(self, obj: Any, sizes: Sequence[int]) -> list[Any]:
        graphs = iter(_graphs(obj))
        return [_batch_of([next(graphs) for _ in range(size)], like=obj) for size in sizes]

    def take(self, obj: Any, indices: torch.Tensor) -> Any:
        graphs = _graphs(obj)
        return _batch_of([graphs[index] for index in indices.tolist()], like=obj)

    def put(self, obj: Any, indices: torch.Tensor, other: Any) -> None:
        """Give the batch new stores, since a new graph need not have the size of the old one."""
        # A put into Rows gives each new graph the device and floating dtype of the old one.
        graphs = Rows(_graphs(obj))
        put(graphs, indices, Rows(_graphs(other)))
        new = _batch_of(graphs, like=obj)
        if Counter(x.dtype for x in leaves(new)) != Counter(x.dtype for x in leaves(obj)):
            raise StructureError("the new graphs would change the buffer's dtypes. Cast them.")
        for store in new.stores:
            vars(store)["_parent"] = weakref.ref(obj)
        vars(obj).update(vars(new))

    def uncollate(self, obj: Any) -> list[Any]:
        return _graphs(obj)

    def concat(self, obj: Any, others: Sequence[Any]) -> Any:
        return _join(obj, others)


def _what_graphs_are(items: list[Any]) -> Keep | None:
    """A list of graphs holds samples, and a list of batches of graphs holds fields, such as views.

    The subgraphs that a neighbour loader has sampled could be either, and have an `input_id`.
    """
    from torch_geometric.data import Batch, Data, HeteroData

    classes = set(map(type, items)) - {type(None)}
    batches = [cls for cls in classes if issubclass(cls, Batch)]
    if len(batches) == len(classes):
        return Keep.FIELDS
    are_graphs = not batches and all(issubclass(cls, Data | HeteroData) for cls in classes)
    first = next(item for item in items if item is not None)
    is_sampled = any("input_id" in store for store in first.stores)
    return Keep.LIST if are_graphs and not is_sampled else None


def _type_label(key: Hashable) -> str:
    return f".{key.name}" if type(key) is Attr else f"[{key!r}]"


def batch_class(graph_class: type) -> type:
    """Stored pickles name this function, since PyG makes its batch classes at run time."""
    from torch_geometric.data import Batch

    return type(Batch(_base_cls=graph_class))


def _is_generated_batch_class(cls: type) -> bool:
    """Whether PyG made `cls` at run time, from `Batch` and a graph's class, as with `DataBatch`."""
    modules = ("torch_geometric.data.batch", "abc")
    return cls.__module__ in modules and cls.__bases__[0].__name__ == "Batch"


def _type_key(key: Any, main_store: Any) -> Hashable:
    """The key of a typed store among the children: an `Attr` if a main attribute has its name."""
    return Attr(key, False) if key in vars(main_store)["_mapping"] else key


def _with_parent(store: Any, parent: Any) -> Any:
    """A copy of `store` that belongs to `parent`. Under Keep.AS_IS, `store` is the caller's own."""
    new = object.__new__(type(store))
    vars(new).update(vars(store), _mapping=dict(store._mapping), _parent=weakref.ref(parent))
    return new


def _is_stacked(obj: Any) -> bool:
    """Whether `obj` is a batch with none of PyG's notes on where each graph begins."""
    is_batch = hasattr(type(obj), "num_graphs")
    return is_batch and not (hasattr(obj, "_num_graphs") or {"ptr", "batch"} & set(obj.keys()))


def _graphs(obj: Any) -> list[Any]:
    """The graphs of a batch, or a lone graph in a list. What PyG would get wrong is refused."""
    from torch_geometric.data import Batch, Data

    if not isinstance(obj, Batch):
        return [obj]
    if _is_stacked(obj):
        return [Data.from_dict(sample) for sample in uncollate(obj.to_dict())]
    graphs = _to_data_list(obj)
    # An edge that has moved to a later graph's place gets a negative index there.
    if _has_negative_edges(graphs) and not _has_negative_edges([obj]):
        raise StructureError(
            "the edges were reordered after this batch of graphs was made, so PyG cannot tell "
            "which graph has which. Change them on the graphs, or keep them beside the batch."
        )
    if lost := _lost_attributes(obj, graphs):
        raise StructureError(
            f"{lost} were added or resized after this batch of graphs was made, so PyG cannot tell "
            "which graph has which rows. Set them on the graphs, or keep them beside the batch."
        )
    return graphs


def _to_data_list(batch: Any) -> list[Any]:
    """PyG's own `to_data_list`, with errors that name a cure."""
    if not hasattr(batch, "_slice_dict"):
        raise StructureError("PyG takes apart only a batch that Batch.from_data_list has made.")
    # PyG collates the graphs' arrays into a list, so it would take one array's rows for graphs.
    if any(type(x).__name__ == "ndarray" for store in batch.stores for x in store.values()):
        raise StructureError(
            "PyG cannot tell which rows of an array belong to which graph. Take the batch apart "
            "before to_numpy, and keep any other array beside it."
        )
    try:
        graphs: list[Any] = batch.to_data_list()
    except (KeyError, RuntimeError, ValueError) as problem:
        raise StructureError(
            f"PyG cannot take this batch apart: {problem!r}. Resize no attribute after collating, "
            "and give each node type a tensor, such as its ids."
        ) from None
    return graphs


def _lost_attributes(batch: Any, graphs: list[Any]) -> list[str]:
    """The attributes of `batch` that its `graphs` lack, or hold another number of elements of."""
    made_by_pyg = {"batch", "ptr"}
    made_by_pyg |= {
        f"{key}_{suffix}" for key in _followed_keys(batch) for suffix in ("batch", "ptr")
    }
    in_graphs: Counter[Any] = Counter()
    for graph in graphs:
        in_graphs.update(_per_attribute(graph))
    miscounted = [
        name
        for (kind, name), count in _per_attribute(batch).items()
        if name not in made_by_pyg and count not in (in_graphs.get((kind, name)), _UNCOUNTED)
    ]
    missing = set(batch.keys()) - made_by_pyg - {"num_nodes", *miscounted, *graphs[0].keys()}
    return miscounted + sorted(missing)


def _element_count(value: Any) -> int:
    return value.numel() if _is_dense(value) else _UNCOUNTED


def _per_attribute(
    graph: Any, of: Callable[[Any], Any] = _element_count
) -> dict[tuple[Any, str], Any]:
    """`of(value)` for each attribute, by `(node or edge type, name)`.

    The type is None for an attribute of the main store.
    """
    return {
        (vars(store).get("_key"), name): of(value)
        for store in graph.stores
        for name, value in store.items()
    }


def _has_negative_edges(graphs: list[Any]) -> bool:
    found = [store.get("edge_index") for graph in graphs for store in graph.edge_stores]
    return any(_is_dense(x) and x.is_cpu and x.numel() and x.min() < 0 for x in found)


def _nesting(value: Any) -> object:
    """The keys of a dict or the length of a list of tensors, on which all graphs must agree.

    PyG joins those item by item, and would drop any item that the first graph lacks.
    """
    if isinstance(value, Mapping):
        return {key: _nesting(item) for key, item in value.items()}
    is_joined = isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor)
    return len(value) if is_joined else None


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _followed_keys(batch: Any) -> list[str]:
    """The `follow_batch` that made `batch`: each key `x` that has an `x_batch` and an `x_ptr`."""
    keys = batch.keys()
    return [key for key in keys if f"{key}_batch" in keys and f"{key}_ptr" in keys]


def _join(obj: Any, others: Sequence[Any]) -> Any:
    if any(_is_stacked(each) != _is_stacked(obj) for each in others):
        raise StructureError("a dense loader's batch joins only with its like. Use one loader.")
    return _batch_of([graph for each in (obj, *others) for graph in _graphs(each)], like=obj)


def _batch_of(graphs: list[Any], like: Any) -> Any:
    """Collate `graphs` as the batch `like` was collated, or in PyG's default way if it is None."""
    from torch_geometric.data import Batch

    if _is_stacked(like):
        samples = [graph.to_dict() for graph in graphs]
        return ops.rebuild(like, collate(samples) if samples else take(like.to_dict(), []))
    if not graphs:
        raise StructureError("a batch of graphs cannot be empty. Give each part at least one row.")
    first = _per_attribute(graphs[0], _nesting)
    for graph in graphs:
        if (found := _per_attribute(graph, _nesting)) != first:
            odd = [key for key in {*first, *found} if first.get(key, ...) != found.get(key, ...)]
            names = sorted(name if kind is None else f"{kind}.{name}" for kind, name in odd)
            raise StructureError(
                f"only some of the graphs have {names}, or all of their items. Set them on all, "
                "if need be with no rows."
            )
    return Batch.from_data_list(graphs, follow_batch=None if like is None else _followed_keys(like))
