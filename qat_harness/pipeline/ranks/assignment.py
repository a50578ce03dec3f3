"""What a training stage does, as plain data that every process of a run can carry out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch.distributed as dist
from pytorch_lightning.loggers import Logger
from torch import nn

from qat_harness.checkpoint import Snapshot
from qat_harness.nn.calling import copied
from qat_harness.nn.parts import recomputing
from qat_harness.nn.slots import quantizers
from qat_harness.nn.streaming import unstreamed
from qat_harness.numerics.paging import make_writable
from qat_harness.pipeline.config.schema import Training
from qat_harness.pipeline.setup.callbacks import stage_callbacks
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.pipeline.watching.progress import Advance
from qat_harness.training.callbacks import spare_broadcasts
from qat_harness.training.epochs import seed_all
from qat_harness.training.fitting import Outcome, Trainee, fit
from qat_harness.training.lora import adapting, share_equal_weights
from qat_harness.training.masters import with_masters
from qat_harness.training.module import QATModule
from qat_harness.training.own_module import trains_itself
from qat_harness.training.own_training import StageLogs, compiled, distilling, network_of
from qat_harness.training.resuming import State
from qat_harness.training.sharding import Sharded, SharedGradients

TRAINER_KEYS = {"precision", "gradient_clip_val", "accumulate_grad_batches", "limit_train_batches"}


@dataclass(frozen=True)
class Assignment:
    stage: str
    seed: int
    calibration_seed: int  # draws the batches that PTQ was calibrated on
    recipe: Training
    start_score: float | None
    teacher: Snapshot | None
    state: State | None  # after the last finished epoch of an earlier try
    state_path: Path
    lora_rank: int | None = None

    def _our_module(self, bench: Workbench, model: nn.Module) -> QATModule:
        config = bench.config
        options = self.recipe.model_dump(exclude={"epochs"})
        if self.stage == "qat":
            options |= config.qat.model_dump(include={"amax_lr", "distill", "temperature"})
        if self.teacher is not None:
            options["teacher"] = bench.unplaced(self.teacher)
        elif not bench.data.labelled:  # the starting model is the float model, and all that there is to learn from
            options = {"distill": 1.0} | options | {"teacher": bench.unplaced()}
        if self.lora_rank and "teacher" in options:
            share_equal_weights(options["teacher"], model)
        return QATModule(model, bench.task, prefix=f"{self.stage}/", compile=config.trainer.compile, **options)

    @contextmanager
    def _own_module(self, bench: Workbench, model: Any) -> Iterator[pl.LightningModule]:
        qat = bench.config.qat
        with ExitStack() as added:
            if self.teacher is not None and qat.distill:
                added.enter_context(
                    distilling(model, bench.task, bench.model(self.teacher), qat.distill, qat.temperature)
                )
            if bench.config.trainer.compile:
                added.enter_context(compiled(network_of(model, bench.task)))
            yield model

    def carry_out(
        self, bench: Workbench, model: nn.Module, logger: Logger | bool, advance: Advance, **placement: Any
    ) -> Outcome:
        """`placement` holds the `Trainer`'s arguments that say which processes train."""
        is_sharded = isinstance(placement.get("strategy"), Sharded)
        seed_all(self.seed)
        unstreamed(model)
        with ExitStack() as changes:
            if self.lora_rank:
                changes.enter_context(adapting(model, self.lora_rank))
            elif not is_sharded:
                changes.enter_context(with_masters(model))
            outcome = self._fit(bench, copied(model) if is_sharded else model, logger, advance, is_sharded, placement)
            assert outcome.best_state is not None
            if not is_sharded or dist.get_rank() == 0:  # the others have no whole weights, and need none
                make_writable(model)
                model.load_state_dict(outcome.best_state, strict=not self.lora_rank)
        model.zero_grad()
        return outcome

    def _fit(
        self,
        bench: Workbench,
        model: nn.Module,
        logger: Logger | bool,
        advance: Advance,
        is_sharded: bool,
        placement: dict[str, Any],
    ) -> Outcome:
        config, data, task, prefix = bench.config, bench.data, bench.task, f"{self.stage}/"
        options = config.trainer.model_dump(include=TRAINER_KEYS) | placement
        is_own = trains_itself(model) and data.labelled
        callbacks = stage_callbacks(config, self.stage, model, data.calibration, task)
        if is_sharded:
            callbacks.append(SharedGradients(options.pop("gradient_clip_val")))
        with (
            self._own_module(bench, model) if is_own else nullcontext(self._our_module(bench, model)) as module,
            recomputing(model) if config.trainer.checkpoint_activations else nullcontext(),
        ):
            if config.trainer.ranks > 1:
                fixed = [each for each in quantizers(model) if not each.moves]
                spare_broadcasts(module, (buffer for each in fixed for buffer in each.buffers()))
            seed_all(self.calibration_seed)  # for callbacks that read batches as fitting starts; epochs seed themselves
            return fit(
                Trainee(module, model, task, prefix, keeps_frozen=not self.lora_rank),
                (data.train, data.val),
                stage=self.stage,
                seed=self.seed,
                start_score=self.start_score,
                callbacks=[*callbacks, StageLogs(task, prefix, data.val)] if is_own else callbacks,
                progress=advance,
                state=self.state,
                state_path=self.state_path,
                max_epochs=self.recipe.epochs,
                accelerator=bench.device.type,
                logger=logger,
                **options,
            )
