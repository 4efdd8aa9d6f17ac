"""Batches under accelerate and Hugging Face's Trainer."""

import os

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset

from tests.core.devices.test_batch_mixin import MIXED_IN, make
from tests.frameworks.batches import Output
from tests.ranks import on_two_ranks
from tests.support import all_meta
from transferable import collate, uncollate


@pytest.mark.parametrize("cls", MIXED_IN)
def test_accelerate_moves_a_mixin(cls):
    moved = send_to_device({"batch": make(cls)}, "meta", non_blocking=True)["batch"]
    assert all_meta(moved)
    assert (type(moved), moved.name) == (cls, "name")


class Stream(IterableDataset):
    def __init__(self, wrap=lambda sample: sample):
        self.wrap = wrap

    def __iter__(self):
        return (self.wrap(Output(torch.tensor([float(n)]), str(n))) for n in range(8))


def accelerator_for(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    config = DataLoaderConfiguration(dispatch_batches=False)
    return Accelerator(cpu=True, dataloader_config=config)


def read_by_the_recipe(rank):
    loader = accelerator_for(rank).prepare(DataLoader(Stream(), 2, collate_fn=collate))
    return [(batch.value.flatten().tolist(), batch.name) for batch in loader]


def evaluate_by_the_recipe(rank):
    accelerator, samples = accelerator_for(rank), []
    for batch in accelerator.prepare(DataLoader(list(Stream())[:5], 2, collate_fn=collate)):
        samples += accelerator.gather_for_metrics(uncollate(batch), use_gather_object=True)
    return collate(samples).name


@pytest.fixture(scope="module")
def by_rank():
    return on_two_ranks(read_by_the_recipe, evaluate_by_the_recipe)


def test_an_evaluation_counts_each_sample_once(by_rank):
    assert by_rank["evaluate_by_the_recipe"] == [list("01234")] * 2


def test_each_process_gets_its_share_of_a_stream(by_rank):
    assert by_rank["read_by_the_recipe"] == [
        [([0, 1], ["0", "1"]), ([4, 5], ["4", "5"])],
        [([2, 3], ["2", "3"]), ([6, 7], ["6", "7"])],
    ]


def test_hugging_faces_trainer_reads_a_stream(tmp_path):
    from transformers import Trainer, TrainingArguments  # Not in each rank, since it is slow.

    class Model(torch.nn.Linear):
        def forward(self, features):
            names.extend(features.name)
            return {"loss": super().forward(features.value).sum()}

    names, quiet = [], {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, accelerator_config={"dispatch_batches": False}, **quiet
    )
    Trainer(Model(1, 1), arguments, collate, Stream(lambda each: {"features": each})).train()
    assert names == list("01234567")
