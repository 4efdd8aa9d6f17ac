"""Batches from PyTorch Geometric's loaders."""

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataListLoader, DataLoader, DenseDataLoader

from tests.vision.census.cases import case, loaded, noise
from transferable import Keep


class Molecule(Data): ...


def graph(n, cls=Data):
    edges = torch.tensor([[0, 1], [1, n + 1]])
    return cls(x=noise(n, n + 2, 3), edge_index=edges, y=torch.tensor([n]), name=f"graph {n}")


def typed_graph(n):
    data = HeteroData()
    data["user"].x, data["film"].x = noise(n, n + 1, 2), noise(n, 2, 3)
    data["user", "saw", "film"].edge_index = torch.tensor([[n], [1]])
    return data


@case()
def graphs():
    return loaded(DataLoader, graph, follow_batch=["x"])


@case()
def typed_graphs():
    return loaded(DataLoader, typed_graph)


@case()
def dense_graphs():
    return loaded(DenseDataLoader, lambda n: Data(x=noise(n, 5, 2), adj=noise(n, 5, 5)))


@case()
def pairs_of_graphs():
    return loaded(DataLoader, lambda n: (graph(n), graph(n + 1)))


@case()
def a_list_of_graphs():
    return loaded(DataListLoader, graph)


@case()
def a_list_of_graphs_of_two_classes():
    return loaded(DataListLoader, lambda n: graph(n, Molecule if n % 2 else Data))


@case(keep=Keep.LIST)
def a_list_of_graphs_with_labels():
    return loaded(DataListLoader, lambda n: (graph(n), n))
