"""Setting up a run whose model is a LightningModule with its own `training_step`."""

import warnings
from typing import Any

from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn

from qat_harness.errors import ConfigError, DataError, HarnessWarning
from qat_harness.nn.registry import kind_of
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.spec import QuantConfig
from qat_harness.tasks.base import Task
from qat_harness.tasks.classification import Classification
from qat_harness.training.own_module import LoggedMetric, scores_itself
from qat_harness.transform.observe import observe


class AnyLayout(Classification):
    """Reads a data module before it is known whether the model splits its batches itself."""

    def split(self, batch: Any) -> tuple[Any, Any]:
        try:
            return super().split(batch)
        except DataError:
            return batch, None


def may_score_itself(config: RunConfig) -> bool:
    return config.model.target is not None and config.task.target is None and config.task.name is None


def logged_metric(config: RunConfig, model: nn.Module, batch: Any) -> Task | None:
    """The model's own, unless the config names a task."""
    keys = config.task.own_keys()
    if may_score_itself(config) and scores_itself(model):
        return LoggedMetric(model, batch, keys.monitor, keys.mode)
    if keys.monitor or keys.mode:
        raise ConfigError(
            "task.monitor and task.mode are for a model._target_ that is a LightningModule with its own training_step "
            "and validation_step, and no task.name."
        )
    return None


def check_own_training(config: RunConfig, module: Any) -> None:
    name = type(module).__name__
    if not is_overridden("configure_optimizers", module):
        raise ConfigError(f"{name} has a training_step, but no configure_optimizers.")
    trainer = config.trainer
    unfit = {
        "qat.distill": config.qat.distill,
        "trainer.gradient_clip_val": trainer.gradient_clip_val,
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches > 1,
    }
    if not module.automatic_optimization and (key := next(filter(unfit.get, unfit), None)):
        raise ConfigError(f"{key} cannot reach into {name}, which steps its optimizers itself.")
    if config.dataset.target is None and is_overridden("train_dataloader", module):
        _warn(f"{name}'s own loaders are not used, but dataset={config.dataset.name}. Name it as dataset._target_ too.")
    _warn(
        f"{name} trains with its own optimizers. Under train, sparsity and qat, the keys optimizer, lr, amax_lr, "
        "weight_decay, momentum, schedule and warmup do nothing."
    )


def _warn(message: str) -> None:
    warnings.warn(message, HarnessWarning, stacklevel=3)


def sparing_helpers(config: RunConfig, module: nn.Module, example: Any) -> RunConfig:
    """With a rule that keeps float each part that only the steps use, such as a teacher or a perceptual loss."""
    reached = {name.partition(".")[0] for name in observe(module, example).entered}
    idle = [
        name
        for name, child in module.named_children()
        if name not in reached and any((kind := kind_of(each)) and not kind.optional for each in child.modules())
    ]
    ruled = {rule.match for rule in config.quant.rules}
    rules = [{"match": name, "enabled": False} for name in idle if name not in ruled]
    plain = config.quant.plain()
    return config.model_copy(update={"quant": QuantConfig.parse(plain | {"rules": [*rules, *plain["rules"]]})})
