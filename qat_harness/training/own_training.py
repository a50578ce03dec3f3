"""What a stage adds to a user's LightningModule while that trains: the stage's names for its logs, and a teacher."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from qat_harness.errors import ConfigError
from qat_harness.nn.calling import call, named_arguments
from qat_harness.nn.frames import WrappedForward
from qat_harness.tasks.base import Task
from qat_harness.tasks.scoring import evaluate
from qat_harness.training.own_module import LoggedMetric


def network_of(model: nn.Module, task: Task) -> nn.Module:
    return model.get_submodule(task.network) if isinstance(task, LoggedMetric) else model


class StageLogs(pl.Callback):
    """Logs each epoch's score and loss as a `QATModule` does. A task other than the module's own is scored on `val`."""

    def __init__(self, task: Task, prefix: str, val: Iterable[Any]) -> None:
        self.task, self.prefix, self.val = task, prefix, val
        self._losses: list[Tensor] = []

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if outputs and "loss" in outputs:
            self._losses.append(outputs["loss"].float().mean() * trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if isinstance(self.task, LoggedMetric):
            score = float(trainer.callback_metrics[self.task.monitor])
        else:
            score = evaluate(pl_module, self.val, self.task)
        logged = {f"{self.prefix}val_{self.task.metric}": trainer.strategy.broadcast(score)}
        if self._losses:
            logged[f"{self.prefix}train_loss"] = float(torch.stack(self._losses).mean())
        self._losses.clear()
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in logged.items()})
        for logger in trainer.loggers:
            logger.log_metrics(logged, trainer.global_step)


class _Imitating(WrappedForward):
    """Keeps, for each call in training, how far the network's output is from the teacher's."""

    def __init__(self, network: nn.Module, teacher: nn.Module, task: Task, temperature: float) -> None:
        super().__init__(network)
        self.teacher, self.task, self.temperature = teacher, task, temperature
        self.losses: list[Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.original(*args, **kwargs)
        if self.module.training and torch.is_grad_enabled():
            inputs = named_arguments(self.module, args, kwargs) if kwargs else args
            own = self.task.output_of(inputs, outputs)
            with torch.no_grad():
                wanted = self.task.output_of(inputs, call(self.teacher, inputs))
            self.losses.append(self.task.imitation_loss(own, wanted, self.temperature))
        return outputs


@contextmanager
def distilling(module: Any, task: Task, teacher: nn.Module, share: float, temperature: float) -> Iterator[None]:
    """That share of the loss which `training_step` returns comes from imitating the teacher."""
    imitating = _Imitating(network_of(module, task), network_of(teacher, task).eval(), task, temperature)
    own_step = module.training_step

    @functools.wraps(own_step)
    def training_step(*args: Any, **kwargs: Any) -> Any:
        imitating.losses.clear()
        imitating.teacher.to(module.device)
        returned = own_step(*args, **kwargs)
        if returned is None:
            return None
        if not imitating.losses:
            raise ConfigError(f"qat.distill: {type(module).__name__}.training_step does not call the exported network.")
        step = returned if isinstance(returned, dict) else {"loss": returned}
        return step | {"loss": (1 - share) * step["loss"] + share * torch.stack(imitating.losses).mean()}

    module.training_step = training_step
    try:
        yield
    finally:
        del module.training_step
        imitating.remove()


@contextmanager
def compiled(network: nn.Module) -> Iterator[None]:
    network.compile()
    try:
        yield
    finally:
        del network._compiled_call_impl
