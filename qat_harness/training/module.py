"""The LightningModule around a float, pruned or quantized model."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DistributedSampler

from qat_harness.nn.calling import call, split_inputs, tensors_in
from qat_harness.nn.simulation import keeping_weights, reusing_weights
from qat_harness.nn.slots import quantizers
from qat_harness.numerics.paging import is_large
from qat_harness.numerics.precision import full_float32
from qat_harness.numerics.shards import is_sharded
from qat_harness.tasks.base import Mean, Task, overrides
from qat_harness.tasks.classification import Agreement, Classification
from qat_harness.tasks.metrics import merge_over_ranks, unsynced, value_of

_DECAYS = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def _lr_factor(schedule: str, warmup: float, steps: float, step: int) -> float:
    rising = round(warmup * steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    return _DECAYS[schedule]((step - rising) / max(steps - rising, 1))


def _real_samples(loader: Any, batch_idx: int, size: int) -> int:
    """A DistributedSampler repeats samples at the end, so that every rank has as many. Those must not be scored."""
    batches: Any = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(batches, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return size
    own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return max(0, min(size, own - batch_idx * batches.batch_size))


def _first(count: int, value: Any) -> Any:
    """The first samples of a batch's outputs or targets, be they stacked in tensors or listed one by one."""
    if isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
        return value[:count]
    return tree_map_only(Tensor, lambda tensor: tensor[:count] if tensor.ndim else tensor, value)


class _Scope(ExitStack):
    """Open from one hook to another. A copy of the module starts with none open."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Scope, ()


class QATModule(pl.LightningModule):
    """Trains `model` on `task`. Quantize and prune it first: Lightning builds the optimizer before callbacks run.

    `warmup` is a share of all steps. Learned ranges get `amax_lr` and no weight decay. With a `teacher`, the share
    `distill` of the loss comes from imitating it. `compile` runs the training steps through `torch.compile`. Metrics
    are logged as `{prefix}train_loss`, `{prefix}val_{task.metric}` and, if the task has a `loss`, `{prefix}val_loss`.

    >>> model = qh.quantize(nn.Linear(16, 4), "int8_per_channel", torch.randn(8, 16))
    >>> loader = torch.utils.data.DataLoader([(torch.randn(16), label) for label in range(4)], batch_size=4)
    >>> trainer = pl.Trainer(max_epochs=1, barebones=True, callbacks=[qh.training.Calibrate(loader)])
    >>> trainer.fit(QATModule(model, lr=1e-3), loader)
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task | None = None,
        *,
        optimizer: Literal["sgd", "adam", "adamw"] = "adamw",
        lr: float = 1e-4,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        schedule: Literal["constant", "linear", "cosine"] = "cosine",
        warmup: float = 0.0,
        amax_lr: float | None = None,
        teacher: nn.Module | None = None,
        distill: float = 0.5,
        temperature: float = 1.0,
        compile: bool = False,
        prefix: str = "",
    ) -> None:
        super().__init__()
        self.model, self.task, self.prefix = model, task or Classification(), prefix
        self._optimizer: Any = {
            "sgd": partial(torch.optim.SGD, momentum=momentum, nesterov=momentum > 0),
            "adam": partial(torch.optim.Adam, betas=(momentum, 0.999)),
            "adamw": partial(torch.optim.AdamW, betas=(momentum, 0.999)),
        }[optimizer]
        self._lr, self._weight_decay, self._amax_lr = lr, weight_decay, lr if amax_lr is None else amax_lr
        self._schedule = partial(_lr_factor, schedule, warmup)
        self.teachers = [] if teacher is None else [teacher]  # in a list, so that it is neither trained nor saved
        self._distill, self._temperature = distill, temperature
        self._score, self._loss = unsynced(self.task.new_metric()), unsynced(Mean())
        self._step, self._scoring = _Scope(), _Scope()
        self.ranks_share_batches = True  # if not, each scores them all
        self._compiled = [torch.compile(model)] if compile else []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self._step.close()

    def on_train_end(self) -> None:
        self._step.close()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        batches = self.trainer.accumulate_grad_batches
        if batches > 1 and batch_idx % batches == 0 and self._has_whole_weights():
            self._step.enter_context(keeping_weights(self.model))

    def _has_whole_weights(self) -> bool:
        return not any(map(is_sharded, self.model.parameters()))

    def on_train_start(self) -> None:
        for teacher in self.teachers:
            teacher.to(self.device).eval()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, targets = self.task.split(batch)
        with torch.no_grad():
            taught = [self.task.output_of(inputs, call(teacher, inputs)) for teacher in self.teachers]
        if isinstance(self.task, Agreement):
            targets = taught[0].argmax(1)
        model = self._compiled[0] if self._compiled and self.training else self
        loss, output = self.task.training_loss(model, inputs, targets)
        with torch.autocast(self.device.type, enabled=False):
            for wanted in taught:
                loss = loss.lerp(self.task.imitation_loss(output, wanted, self._temperature), self._distill)
        size = len(tensors_in(output)[0])
        self.log(f"{self.prefix}train_loss", loss, on_step=False, on_epoch=True, batch_size=size, sync_dist=True)
        return loss

    def _score_batch(self, batch: Any, batch_idx: int, loader: Any) -> None:
        inputs, targets = self.task.split(batch)
        args, kwargs = split_inputs(inputs)
        with torch.autocast(self.device.type, enabled=False), full_float32():  # as the deployed model computes
            output = self.task.output_of(inputs, self(*args, **kwargs))
            size = len(tensors_in(output)[0])
            if (kept := _real_samples(loader, batch_idx, size)) < size:
                output, targets = _first(kept, output), _first(kept, targets)
            if kept:
                self._score.update(output, targets)
            if kept and overrides(self.task, "loss"):
                self._loss.update(self.task.loss(output, targets).expand(kept))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._score_batch(batch, batch_idx, self.trainer.val_dataloaders)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._score_batch(batch, batch_idx, self.trainer.test_dataloaders)

    def _log_split(self, split: str) -> None:
        self._scoring.close()
        if self.trainer.world_size > 1 and self.ranks_share_batches:
            merge_over_ranks(self._score)
            merge_over_ranks(self._loss)
        self.log(f"{self.prefix}{split}_{self.task.metric}", value_of(self._score, self.task))
        if overrides(self.task, "loss"):
            self.log(f"{self.prefix}{split}_loss", float(self._loss.compute()))

    def on_validation_epoch_start(self) -> None:
        if self._has_whole_weights():
            self._scoring.enter_context(reusing_weights(self.model))
        self._score.reset()
        self._loss.reset()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def on_validation_epoch_end(self) -> None:
        self._log_split("val")

    def on_test_epoch_end(self) -> None:
        self._log_split("test")

    def configure_optimizers(self) -> Any:
        ranges = [quantizer.log_gain for quantizer in quantizers(self.model) if quantizer.log_gain is not None]
        learned = set(map(id, ranges))
        rest = [each for each in self.model.parameters() if each.requires_grad and id(each) not in learned]
        groups: list[dict[str, Any]] = [
            {"params": [each for each in rest if each.ndim > 1], "weight_decay": self._weight_decay},
            {"params": [each for each in rest if each.ndim <= 1], "weight_decay": 0.0},
            {"params": ranges, "weight_decay": 0.0, "lr": self._amax_lr},
        ]
        foreach = not (any(map(is_sharded, rest)) or is_large(self.model))  # it takes a copy of all at once
        optimizer = self._optimizer([group for group in groups if group["params"]], lr=self._lr, foreach=foreach)
        steps = self.trainer.estimated_stepping_batches
        factor = partial(self._schedule, steps) if 0 < steps < math.inf else None  # a stream's length is unknown
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step) if factor else 1.0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
