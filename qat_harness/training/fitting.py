"""One training stage on a Lightning `Trainer`: seeded by epoch, watched for divergence, ending on its best epoch."""

import copy
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor

from qat_harness.errors import RunError
from qat_harness.training.module import QATModule
from qat_harness.training.steps import ends_epoch

_STEPS_BETWEEN_CHECKS = 20  # reading the loss waits for the device


def seed_all(*parts: int) -> None:
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class _SeededEpochs:
    """Makes an epoch's order, augmentation and dropout depend only on the stage's seed and the epoch's number."""

    def __init__(self, loader: Iterable[Any], seed: int, trainer: pl.Trainer) -> None:
        self.loader, self.seed, self.trainer = loader, seed, trainer

    def __len__(self) -> int:
        if not isinstance(self.loader, Sized):
            raise NotImplementedError  # Lightning's sign for a stream
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        seed_all(self.seed, self.trainer.current_epoch)
        yield from self.loader


@dataclass
class Outcome:
    """`history` has each epoch's logged metrics. `best_epoch` 0 is the model that the stage began with."""

    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best_score: float | None = None
    best_state: dict[str, Any] | None = None


class _KeepBest(pl.Callback):
    def __init__(self, module: QATModule, start_score: float | None) -> None:
        self.module, self.outcome = module, Outcome()
        if start_score is not None:
            self._consider(0, start_score)

    def _consider(self, epoch: int, score: float) -> None:
        best, sign = self.outcome.best_score, 1 if self.module.task.higher_is_better else -1
        # Lightning logs in float32, and a tie goes to the later epoch.
        if best is None or math.isnan(best) or sign * np.float32(score) >= sign * np.float32(best):
            state = copy.deepcopy(self.module.model.state_dict())
            self.outcome = Outcome(self.outcome.history, epoch, score, state)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.outcome.history.append(metrics | {"step": trainer.global_step})
        self._consider(trainer.current_epoch + 1, metrics[f"{self.module.prefix}val_{self.module.task.metric}"])


class _Watch(pl.Callback):
    """Reports progress, and stops a run whose loss is no longer a number."""

    def __init__(self, stage: str, progress: Callable[[int, float | None], None]) -> None:
        self.stage, self.progress = stage, progress
        self.unchecked: list[tuple[int, Tensor]] = []

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.unchecked.append((trainer.global_step, outputs["loss"]))
        if len(self.unchecked) == _STEPS_BETWEEN_CHECKS or ends_epoch(trainer, batch_idx):
            for step, loss in self.unchecked:
                if not math.isfinite(loss.item()):
                    raise RunError(
                        f"The loss became {loss.item()} in the {self.stage} stage, at step {step}. Lower its lr."
                    )
            self.unchecked.clear()
        total = trainer.estimated_stepping_batches
        self.progress(trainer.global_step, total if 0 < total < math.inf else None)


def fit(
    module: QATModule,
    loaders: tuple[Iterable[Any], Iterable[Any]],
    *,
    stage: str,
    seed: int,
    start_score: float | None,
    callbacks: list[pl.Callback],
    progress: Callable[[int, float | None], None],
    **trainer_options: Any,
) -> Outcome:
    """Leaves the model at its best on validation. Given `start_score`, the model as it came competes too."""
    best = _KeepBest(module, start_score)
    trainer = pl.Trainer(
        callbacks=[*callbacks, _Watch(stage, progress), best],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        inference_mode=False,
        plugins=[LightningEnvironment()],  # each job is a run of its own, even under Slurm
        **trainer_options,
    )
    trainer.fit(module.train(), _SeededEpochs(loaders[0], seed, trainer), loaders[1])
    assert best.outcome.best_state is not None
    module.model.load_state_dict(best.outcome.best_state)
    module.model.zero_grad()
    return best.outcome
