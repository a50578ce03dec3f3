"""Builds the task and the float model that a config names."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import InstantiationException
from torch import nn

from qat_harness.data.base import Data
from qat_harness.errors import ConfigError, HarnessWarning
from qat_harness.models.labels import own_labels
from qat_harness.models.one_stage import without_decoding
from qat_harness.models.recipe import Recipe, build, in_dtype
from qat_harness.pipeline.config.datasets import DATASET_TASKS
from qat_harness.pipeline.config.schema import Buildable, ModelConfig, RunConfig
from qat_harness.pipeline.setup.float_weights import load_float_weights, stored_classes
from qat_harness.pipeline.setup.head import random_parameters
from qat_harness.tasks.base import Task, require_complete, task_named
from qat_harness.tasks.classification import Classification
from qat_harness.tasks.detection import Detection
from qat_harness.tasks.segmentation import Segmentation

_SOME_CLASSES = 997  # a width that only a head would have
_NEEDS_WEIGHTS = "The images have no labels, so the run measures agreement with a trained classifier"
_GIVE_WEIGHTS = "Name a pretrained one, set model.pretrained=true or model.checkpoint=PATH, or use class folders."


def locate(config: Buildable, key: str) -> Any:
    try:
        return hydra.utils.get_object(str(config.target))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise ConfigError(
            f"{key}._target_: cannot import {config.target!r}: {type(cause).__name__}: {cause}"
        ) from error


def instantiate(config: Buildable, key: str, offered: dict[str, Any]) -> Any:
    """Calls the `_target_` with its extra keys, and with those `offered` values that it has a parameter for."""
    parameters = inspect.signature(locate(config, key)).parameters
    arguments = {name: value for name, value in offered.items() if name in parameters and value is not None}
    try:
        return hydra.utils.instantiate({"_target_": config.target} | arguments | config.model_extra, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        raise ConfigError(f"{key}._target_ {config.target} failed: {type(cause).__name__}: {cause}") from error


def from_library(config: ModelConfig) -> bool:
    return config.target is None and config.source != "builtin"


def _wants_pretrained(config: ModelConfig) -> bool:
    if config.pretrained is not None:
        return config.pretrained
    names_weights = config.source == "huggingface" or (config.source == "timm" and "." in str(config.name))
    return names_weights and config.checkpoint is None


def pretrained_labels(config: ModelConfig, task: str | None = None) -> list[str] | None:
    """The labels of the makers' head, if the run starts from the makers' weights."""
    if from_library(config) and _wants_pretrained(config) and config.checkpoint is None:
        return own_labels(str(config.source), str(config.name), task)
    return None


def build_task(config: RunConfig) -> Task:
    if config.task.target is None:
        return task_named(config.task.name or DATASET_TASKS.get(str(config.dataset.name), "classification"))
    task = instantiate(config.task, "task", {})
    if not isinstance(task, Task) or not isinstance(getattr(task, "metric", None), str):
        raise ConfigError("task._target_ must make a qat_harness.training.Task that names its `metric`.")
    require_complete(task)
    return task


def model_task(config: RunConfig, task: Task) -> str | None:
    """Which of a library's models a name stands for, as `Recipe.task` has it."""
    if isinstance(task, Detection | Segmentation):
        return "detection" if isinstance(task, Detection) else "segmentation"
    if config.model.target is not None or config.dataset.target is not None:
        return None
    by_dataset = {"coco": "detection", "segmentation_folder": "segmentation", "text_table": "text_classification"}
    return by_dataset.get(str(config.dataset.name))


def new_model(
    config: ModelConfig, shape: tuple[int, ...], num_classes: int | None, task: str | None = None
) -> nn.Module:
    if config.target is None:
        if task is not None and num_classes is None:
            raise ConfigError(f"To size the head of {config.name}, give the data module a `num_classes` attribute.")
        found = {"shape": shape, "num_classes": num_classes, "options": config.options, "task": task}
        found["dtype"] = config.dtype or "float32"
        return build(Recipe.parse({"source": config.source, "name": config.name} | found), _wants_pretrained(config))
    offered: dict[str, Any] = {"num_classes": num_classes, "pretrained": config.pretrained, "dtype": config.dtype}
    if config.source is None:
        offered["name"] = config.name
    model = instantiate(config, "model", offered)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model._target_ made a {type(model).__name__}, not a torch.nn.Module.")
    return in_dtype(without_decoding(model) if task == "detection" else model, config.dtype)


def _classes_of_weights(config: ModelConfig, shape: tuple[int, ...]) -> int | None:
    """Where the data has no classes, the head has as many outputs as the starting weights."""
    if config.checkpoint is not None:
        some_model = new_model(config, shape, _SOME_CLASSES)
        return stored_classes(some_model, _SOME_CLASSES, Path(config.checkpoint).expanduser())
    if config.target is not None:
        return None
    labels = pretrained_labels(config)
    if labels is None:
        raise ConfigError(f"{_NEEDS_WEIGHTS}, but {config.name} would start with random weights. {_GIVE_WEIGHTS}")
    if not labels:
        raise ConfigError(f"{_NEEDS_WEIGHTS}, but {config.name} comes with no classification head. {_GIVE_WEIGHTS}")
    return len(labels)


def _untrained_part(
    config: ModelConfig, model: nn.Module, data: Data, num_classes: int | None, task: str | None
) -> str | None:
    labels = pretrained_labels(config, task)
    if labels is not None and len(labels) != num_classes:
        return f"a new head for {num_classes} classes"
    with warnings.catch_warnings(action="ignore"):  # the first build gave them
        again = new_model(config, data.shape, num_classes, task)
    names = random_parameters(model, again)
    return names and f"random weights ({names})"


def _refuse_nan(model: nn.Module) -> None:
    """For weights that a library or the model's own code has loaded."""
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.isnan().any():
            raise ConfigError(f"The model starts with NaN in {name!r}. Check the weights that it loads or makes.")


def build_model(config: RunConfig, data: Data, task: Task) -> nn.Module:
    """Builds the model with its starting weights, and objects to parts that nothing will train."""
    wanted, kind = config.model, model_task(config, task)
    num_classes = data.num_classes if data.labelled else _classes_of_weights(wanted, data.shape)
    model = new_model(wanted, data.shape, num_classes, kind)
    if wanted.checkpoint is not None:
        load_float_weights(model, Path(wanted.checkpoint).expanduser())
        return model
    _refuse_nan(model)
    stays = config.train.epochs == 0 and isinstance(task, Classification | Detection | Segmentation)
    if stays and (part := _untrained_part(wanted, model, data, num_classes, kind)):
        if not data.labelled:
            raise ConfigError(f"{_NEEDS_WEIGHTS}, but this one has {part}. {_GIVE_WEIGHTS}")
        warnings.warn(
            f"The model has {part}, which train.epochs=0 leaves untrained, so its float score means nothing.",
            HarnessWarning,
            stacklevel=2,
        )
    return model
