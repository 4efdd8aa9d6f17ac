"""Rows of a Hugging Face `datasets` table, whose missing values are None."""

import math

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

import transferable as tr

ROWS = [
    {"input_ids": [5, 6], "score": None, "source": "web"},
    {"input_ids": [7], "score": 0.5, "source": None},
    {"input_ids": [8, 9, 10], "score": 0.25, "source": "book"},
]


def collate(rows):
    return tr.collate(rows, pad={"input_ids": 0, "score?": math.nan})


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_rows_with_a_nullable_score(format):
    table = Dataset.from_list(ROWS).with_format(format)
    (batch,) = DataLoader(table, 3, collate_fn=collate)
    assert batch["input_ids"].tolist() == [[5, 6, 0], [7, 0, 0], [8, 9, 10]]
    assert torch.nan_to_num(batch["score"], nan=-1).tolist() == [-1, 0.5, 0.25]
    assert batch["source"] == ["web", None, "book"]


def test_a_batch_with_no_score_joins_the_others():
    batches = list(DataLoader(Dataset.from_list(ROWS), 1, collate_fn=collate))
    joined = tr.concat(batches, pad={"input_ids": 0, "score?": -1})
    assert joined["score"].tolist() == [-1, 0.5, 0.25]
