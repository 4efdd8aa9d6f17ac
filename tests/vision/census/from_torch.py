"""Batches from torch's DataLoader and its recurrent layers."""

from collections import namedtuple

import torch
from torch.utils.data import DataLoader

from tests.vision.census.cases import case, loaded, noise, noises
from transferable import Axis, Keep

Step = namedtuple("Step", "state reward done")


@case()
def inputs_and_classes():
    return loaded(DataLoader, lambda n: (noise(n, 3, 4, 4), n))


@case(keep=Keep.FIELDS)
def inputs_and_like_targets():
    return loaded(DataLoader, lambda n: (noise(n, 6), noise(n, 1)))


@case()
def nested_dicts_with_strings():
    return loaded(DataLoader, lambda n: {"x": noise(n, 2), "about": {"file": f"{n}.png", "n": n}})


@case()
def namedtuples():
    return loaded(DataLoader, lambda n: Step(noise(n, 3), n / 2, n == 1))


@case(keep={"size": Keep.FIELDS})
def a_pair_of_numbers_in_each_sample():
    return loaded(DataLoader, lambda n: {"x": noise(n, 2), "size": (n + 480, n + 640)})


@case(keep=Keep.FIELDS)
def two_views_and_a_class():
    return loaded(DataLoader, lambda n: ([noise(n, 3, 4, 4), noise(n + 9, 3, 4, 4)], n))


@case(keep={1: Axis(1)})
def an_lstm_of_five_layers():
    lstm = torch.nn.LSTM(2, 6, num_layers=5, batch_first=True)
    return lambda ids: lstm(noises(ids, 7, 2))
