"""Whether a stage's training did any good, and what to say if it did not."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.report import wording
from qat_harness.tasks.base import Task, overrides
from qat_harness.tasks.scoring import evaluate, predicting
from qat_harness.training.fitting import Outcome

_DIVERGED = 3  # times the lowest validation loss


class Start(NamedTuple):
    """How the model did on validation before the stage trained it."""

    score: float
    loss: float = math.inf


def measured_start(bench: Workbench, model: nn.Module) -> Start:
    task, losses = bench.task, []
    if not overrides(task, "loss"):
        return Start(evaluate(model, bench.data.val, task))
    with predicting(model) as predict:
        for inputs, targets in map(task.split, bench.data.val):
            on_device = tree_map_only(Tensor, lambda tensor: tensor.to(bench.device), targets)
            losses.append(float(task.loss(task.output_of(inputs, predict(inputs)), on_device)))
    return Start(evaluate(model, bench.data.val, task), float(np.mean(losses)))


def _no_gain(stage: str, task: Task, start: Start, outcome: Outcome) -> str | None:
    scores = [epoch[f"{stage}/val_{task.metric}"] for epoch in outcome.history]
    sign = 1 if task.higher_is_better else -1
    if math.isnan(start.score) or any(sign * np.float32(score) > sign * np.float32(start.score) for score in scores):
        return None
    began, ended = wording.score(start.score, task.metric), wording.score(scores[-1], task.metric)
    said = f"{stage} never beat its start: validation {task.metric} was {began} before it, and {ended} at its end."
    return said if outcome.best_epoch else f"{said} Its scores are those of the model that it began with."


def _divergence(stage: str, start: Start, outcome: Outcome) -> str | None:
    if f"{stage}/val_loss" not in outcome.history[-1]:  # the model computes its loss only in training
        return None
    *earlier, last = (epoch[f"{stage}/val_loss"] for epoch in outcome.history)
    lowest = min([start.loss, *earlier])
    if not 0 < lowest < math.inf or last <= _DIVERGED * lowest:
        return None
    said = f"{stage} diverged: its validation loss rose from {lowest:.3g} to {last:.3g}."
    return f"{said} Epoch {outcome.best_epoch} is kept." if outcome.best_epoch else said


def setback(stage: str, task: Task, start: Start, outcome: Outcome) -> str | None:
    found = _divergence(stage, start, outcome), _no_gain(stage, task, start, outcome)
    return " ".join(filter(None, found)) or None
