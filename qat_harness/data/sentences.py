"""Batches of labelled sentences, or of pairs of them, each padded to its longest."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qat_harness.data.base import Data, Sampling, digest
from qat_harness.data.in_memory import Batches
from qat_harness.data.table import Row


def _batch(rows: list[Row], tokenizer: Any, length: int, outputs: Sequence[int], indices: Tensor) -> dict[str, Tensor]:
    picked = [rows[at] for at in indices.tolist()]
    columns = map(list, zip(*(row.texts for row in picked), strict=True))
    inputs = tokenizer(*columns, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return {**inputs, "labels": torch.tensor([outputs[row.label] for row in picked])}


def sentence_data(
    splits: Sequence[list[Row]], sampling: Sampling, tokenizer: Any, length: int, outputs: Sequence[int]
) -> Data:
    """`outputs` has the model's output for each class. A text is cut after `length` tokens."""
    train, val, test = (
        Batches(
            torch.arange(len(rows)), partial(_batch, rows, tokenizer, length, outputs), sampling.batch_size, at == 0
        )
        for at, rows in enumerate(splits)
    )
    first = train.make(train.indices[: sampling.batch_size])
    contents = [[(row.texts, outputs[row.label]) for row in rows] for rows in splits]
    return Data(
        train=train,
        calibration=train,
        val=val,
        test=test,
        fingerprint=digest(contents, *first.values(), length, sampling.batch_size),
        shape=(length,),
        dynamic_shapes={name: {0: "auto", 1: {"max": length}} for name in first if name != "labels"},
    )
