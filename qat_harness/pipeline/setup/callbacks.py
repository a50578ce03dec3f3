"""The callbacks that the config asks for, in each training stage."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch import nn

from qat_harness.errors import HarnessWarning
from qat_harness.nn.calling import Forward, call
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.tasks.base import Task
from qat_harness.training.callbacks import KeepMasks, LogAmax, RecomputeMasks
from qat_harness.training.late_start import QuantizeAfter
from qat_harness.training.needs import ModelCallback
from qat_harness.training.oscillation import Oscillation
from qat_harness.training.own_module import trains_itself
from qat_harness.training.settling import Freeze, ReestimateBatchNorm


def _forward(task: Task, module: nn.Module, batch: Any) -> Any:
    return call(module, task.split(batch)[0])


def _qat_methods(
    config: RunConfig, calibration: Iterable[Any], forward: Forward | None = None
) -> dict[str, ModelCallback]:
    """In the order in which they run, by the keys that ask for them."""
    qat = config.qat
    methods: dict[str, ModelCallback] = {}
    if qat.start_after:
        methods["qat.start_after"] = QuantizeAfter(qat.start_after, calibration, config.calibration.batches, forward)
    if qat.freeze_after is not None:
        methods["qat.freeze_after"] = Freeze(qat.freeze_after)
    if keys := [f"qat.{key}" for key in ("log_oscillation", "dampening", "freeze_oscillating") if getattr(qat, key)]:
        methods[" or ".join(keys)] = Oscillation(qat.dampening, qat.freeze_oscillating)
    if qat.reestimate_bn:
        methods["qat.reestimate_bn"] = ReestimateBatchNorm(calibration, qat.reestimate_bn, forward)
    return methods


def stage_callbacks(
    config: RunConfig, stage: str, model: nn.Module, calibration: Iterable[Any], task: Task
) -> list[pl.Callback]:
    """Only those that have something to do on this model."""
    sparsity = config.sparsity
    callbacks: list[ModelCallback] = [KeepMasks()]
    if stage == "sparse" and sparsity.recompute_every:
        callbacks.append(RecomputeMasks(sparsity.recompute_every, str(sparsity.pattern), sparsity.fraction))
    if stage == "qat":
        forward = partial(_forward, task) if trains_itself(model) else None  # a QATModule has its task
        callbacks += [*_qat_methods(config, calibration, forward).values(), LogAmax()]
    return [callback for callback in callbacks if callback.unmet_need(model) is None]


def warn_of_idle_keys(config: RunConfig, quantized: nn.Module) -> None:
    if not (config.quant.quantizes and config.qat.epochs):
        return
    for keys, callback in _qat_methods(config, ()).items():
        if need := callback.unmet_need(quantized):
            warnings.warn(f"Setting {keys} does nothing: the model has no {need.thing}.", HarnessWarning, stacklevel=2)
