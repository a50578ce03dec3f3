"""Lightning's `WeightAveraging` averages every buffer, which fails on masks and may cut a flag from 1 to 0."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn


def _of_one(average: Callable[..., Tensor], averaged: Tensor, current: Tensor, count: Any) -> Tensor:
    return average(averaged, current, count) if averaged.is_floating_point() else current


def _of_many(average: Callable[..., None], averaged: list[Tensor], current: list[Tensor], count: Any) -> None:
    if averaged[0].is_floating_point():  # they come sorted by type
        return average(averaged, current, count)
    for own, other in zip(averaged, current, strict=True):
        own.copy_(other)


def average_only_floats(trainer: pl.Trainer) -> None:
    for model in (each for callback in trainer.callbacks for each in vars(callback).values()):  # type: ignore[attr-defined]
        if isinstance(model, AveragedModel) and model.multi_avg_fn is not None:
            model.multi_avg_fn = partial(_of_many, model.multi_avg_fn)
        elif isinstance(model, AveragedModel):
            model.avg_fn = partial(_of_one, model.avg_fn or get_swa_avg_fn())
