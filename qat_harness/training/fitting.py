"""One training stage on a Lightning `Trainer`: resumable, watched for divergence, ending on its best epoch."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from torch import Tensor

from qat_harness.errors import RunError
from qat_harness.nn.slots import slots
from qat_harness.numerics.paging import is_paged
from qat_harness.numerics.shards import local
from qat_harness.tasks.base import Task
from qat_harness.training.epochs import TrainingEpochs, ends_epoch, validation_batches
from qat_harness.training.module import QATModule
from qat_harness.training.resuming import SaveEachEpoch, State, StateIO
from qat_harness.training.sharding import Sharded, whole_state

_STEPS_BETWEEN_CHECKS = 20  # reading the loss waits for the device


@dataclass
class Outcome:
    """`history` has each epoch's logged metrics. `best_epoch` 0 is the model that the stage began with."""

    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best_score: float | None = None
    best_state: dict[str, Any] | None = None


class Trainee(NamedTuple):
    """A LightningModule that trains `model`, and logs `{prefix}val_{task.metric}` after each epoch."""

    module: pl.LightningModule
    model: torch.nn.Module
    task: Task
    prefix: str
    keeps_frozen: bool = True  # Parameters and ranges, in its best state

    def state(self) -> dict[str, Any]:
        """A copy."""
        state = self.model.state_dict()
        if not self.keeps_frozen:
            frozen = [
                name for name, each in self.model.named_parameters(remove_duplicate=False) if not each.requires_grad
            ]
            fixed = tuple(f"{slot}._" for slot, each in slots(self.model).items() if not each.moves)
            for name in {*frozen, *(name for name in state if name.startswith(fixed))}:
                del state[name]
        return copy.deepcopy(whole_state(state))


def log_history(loggers: Iterable[Logger], history: Iterable[dict[str, Any]]) -> None:
    for logger, epoch in product(loggers, history):
        logger.log_metrics({key: value for key, value in epoch.items() if key != "step"}, epoch["step"])


class _KeepBest(pl.Callback):
    def __init__(self, trainee: Trainee, start_score: float | None) -> None:
        self.trainee, self.outcome = trainee, Outcome()
        if start_score is not None:
            self._consider(0, start_score)

    def state_dict(self) -> dict[str, Any]:
        return vars(self.outcome)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.outcome = Outcome(**state_dict)

    def _consider(self, epoch: int, score: float) -> None:
        best = self.outcome.best_score
        sign = 1 if self.trainee.task.higher_is_better else -1
        # Lightning logs in float32, and a tie goes to the later epoch.
        if best is None or math.isnan(best) or sign * np.float32(score) >= sign * np.float32(best):
            self.outcome.best_state = None  # which is freed first
            self.outcome = Outcome(self.outcome.history, epoch, score, self.trainee.state())

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        log_history(trainer.loggers, self.outcome.history)  # the epochs before a resume

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.outcome.history.append(metrics | {"step": trainer.global_step})
        self._consider(trainer.current_epoch + 1, metrics[f"{self.trainee.prefix}val_{self.trainee.task.metric}"])


class Divergence(RunError):
    """Every process raises it at the same step."""


def _not_finite(model: torch.nn.Module) -> list[str]:
    tensors = {name: local(value) for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    tensors = {name: tensor for name, tensor in tensors.items() if not is_paged(tensor)}  # those do not train
    return [name for name, tensor in tensors.items() if tensor.is_floating_point() and not tensor.isfinite().all()]


class _Watch(pl.Callback):
    """Reports progress, and stops a run whose loss or weights are no longer numbers."""

    def __init__(self, model: torch.nn.Module, stage: str, progress: Callable[[int, float | None], None]) -> None:
        self.model, self.stage, self.progress = model, stage, progress
        self.unchecked: list[tuple[int, Tensor]] = []
        self.masks: list[str] = []  # tensors that hold an infinity from the start

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self.masks = _not_finite(self.model)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        """No loss follows the last step, and none depends on BatchNorm's running statistics."""
        damaged = [name for name in _not_finite(self.model) if name not in self.masks]
        if trainer.strategy.reduce_boolean_decision(bool(damaged), all=False):
            name = damaged[0] if damaged else "A tensor"
            where = f"in the {self.stage} stage, by step {trainer.global_step}"
            raise Divergence(f"{name} became NaN or Inf {where}. Lower its lr.")

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        last = (outputs or {}).get("loss", torch.zeros((), device=pl_module.device))  # a user's step may return none
        self.unchecked.append((trainer.global_step, last.float().mean()))
        if len(self.unchecked) == _STEPS_BETWEEN_CHECKS or ends_epoch(trainer, batch_idx):
            steps, losses = zip(*self.unchecked, strict=True)
            for step, loss in zip(steps, trainer.strategy.reduce(torch.stack(losses)).tolist(), strict=True):
                if not math.isfinite(loss):
                    raise Divergence(f"The loss became {loss} in the {self.stage} stage, at step {step}. Lower its lr.")
            self.unchecked.clear()
        total = trainer.estimated_stepping_batches
        self.progress(trainer.global_step, total if 0 < total < math.inf else None)


def fit(
    trainee: Trainee,
    loaders: tuple[Iterable[Any], Iterable[Any]],
    *,
    stage: str,
    seed: int,
    start_score: float | None,
    callbacks: list[pl.Callback],
    progress: Callable[[int, float | None], None],
    state: State | None,
    state_path: Path,
    environment: ClusterEnvironment | None = None,
    **trainer_options: Any,
) -> Outcome:
    """The outcome has the model's best state on validation. Given `start_score`, the model as it came competes too.

    It goes on from `state`, if given, and writes each new one to `state_path`.
    """
    module, model, best = trainee.module, trainee.model, _KeepBest(trainee, start_score)
    trainer = pl.Trainer(
        callbacks=[*callbacks, _Watch(model, stage, progress), best, SaveEachEpoch(state_path)],
        enable_model_summary=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        inference_mode=False,
        use_distributed_sampler=False,
        plugins=[environment or LightningEnvironment(), StateIO(state)],  # never Slurm's, which would resubmit the job
        **trainer_options,
    )
    train = TrainingEpochs(loaders[0], seed, trainer)
    val = loaders[1]  # nothing says that a user's module merges its logs over ranks
    if isinstance(module, QATModule):
        if not isinstance(trainer.strategy, Sharded):  # whose ranks must all make the same calls
            val = validation_batches(val, trainer)
        module.ranks_share_batches = val is not loaders[1]
    trainer.fit(module.train(), train, val, ckpt_path=None if state is None else state_path)
    return best.outcome
