"""Callbacks for calibration, masks and amax logging. They fill and keep state, and never restructure the model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer

from qat_harness.methods.driver import calibrate
from qat_harness.nn.calling import Forward
from qat_harness.nn.slots import quantizers
from qat_harness.pattern import Pattern
from qat_harness.sparsity.masks import MaskKeeper, masked_weights
from qat_harness.sparsity.prune import recompute_masks
from qat_harness.training.averaging import average_only_floats
from qat_harness.training.feeding import Feed
from qat_harness.training.histograms import log_histograms
from qat_harness.training.needs import MASK, QUANTIZER, STATIC_RANGE, ModelCallback

_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


class Calibrate(ModelCallback):
    """Calibrates on the first `num_batches` of a loader, unless the ranges are there already, as after a resume.

    A batch is `(inputs..., targets)`, a dict with `labels`, or what a `QATModule`'s task splits. For any other layout
    pass `forward(model, batch)`, which is given the LightningModule and a batch on its device.

    >>> loader = torch.utils.data.DataLoader(qh.example_data()[0], batch_size=64)
    >>> callbacks = [Calibrate(loader), KeepMasks(), LogAmax()]  # for pl.Trainer(callbacks=callbacks)
    >>> own_layout = Calibrate(loader, forward=lambda model, batch: model(batch["image"]))
    """

    needs = (QUANTIZER, STATIC_RANGE)

    def __init__(self, loader: Iterable[Any], num_batches: int = 8, forward: Forward | None = None) -> None:
        self._feed = Feed("Calibrate", loader, num_batches, forward)

    def _calibrate(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        static = [quantizer for quantizer in quantizers(pl_module) if quantizer.static]
        if static and not any(quantizer.calibrated for quantizer in static):
            calibrate(pl_module, self._feed.batches(pl_module), self._feed.run)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._warn_of_unmet_need(pl_module)
        average_only_floats(trainer)
        self._calibrate(trainer, pl_module)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit":  # which has warned at its start
            self._warn_of_unmet_need(pl_module)
        self._calibrate(trainer, pl_module)

    on_test_start = on_predict_start = on_fit_start


def spare_broadcasts(module: nn.Module, fixed: Iterable[Tensor]) -> None:
    """DDP would send these buffers at every step."""
    fixed = set(fixed)
    names = [name for name, each in module.named_buffers(remove_duplicate=False) if each in fixed]
    vars(module)[_DDP_IGNORES] = list({*vars(module).get(_DDP_IGNORES, ()), *names})


class KeepMasks(ModelCallback):
    """Keeps pruned weights at exactly zero. Gradients are masked before they are clipped."""

    needs = (MASK,)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        spare_broadcasts(pl_module, [mask for _, mask in masked_weights(pl_module.modules())])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        average_only_floats(trainer)
        if isinstance(trainer.model, nn.parallel.DistributedDataParallel):  # once, as the weights were
            for _, mask in masked_weights(pl_module.modules()):
                sent = mask.contiguous()
                torch.distributed.broadcast(sent.view(torch.uint8), 0)
                mask.copy_(sent)
        self._keeper = MaskKeeper(pl_module)
        self._hooks = [optimizer.register_step_post_hook(self._keeper.after_step) for optimizer in trainer.optimizers]

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        self._keeper.mask_gradients()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for hook in self._hooks:
            hook.remove()


class RecomputeMasks(ModelCallback):
    """Chooses the masks anew every so many optimizer steps. Prune with `restorable=True`, or no weight can return."""

    needs = (MASK,)

    def __init__(self, every: int, pattern: str = "m4n2_1d", fraction: float = 0.5) -> None:
        self.every, self.pattern, self._step = every, Pattern.parse(pattern, fraction), 0

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if trainer.global_step % self.every == 0 and trainer.global_step != self._step:
            self._step = trainer.global_step
            recompute_masks(pl_module, self.pattern)


def log_amax(loggers: Iterable[Logger], model: nn.Module, step: int) -> None:
    found = {q.name: amax.cpu().numpy().ravel() for q in quantizers(model) if (amax := q.amax) is not None}
    histograms = {f"amax/{name}": np.histogram(amax.astype(float), min(amax.size, 32)) for name, amax in found.items()}
    if not found:
        return
    for logger in loggers:
        logger.log_metrics({f"amax_max/{name}": float(amax.max()) for name, amax in found.items()}, step)
        log_histograms(logger, histograms, step)


class LogAmax(ModelCallback):
    """Logs each quantizer's amax before training and after each epoch: its largest, and a histogram over channels."""

    needs = (QUANTIZER, STATIC_RANGE)

    def _log(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        log_amax(trainer.loggers, pl_module, trainer.global_step)

    on_train_start = on_train_epoch_end = _log
