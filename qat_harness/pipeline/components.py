"""Builds the data, the task and the float model that a config names."""

import inspect
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import InstantiationException
from torch import nn

from qat_harness.data import cifar, idx
from qat_harness.data.base import Data, ImageFormat, Sampling
from qat_harness.data.image_folder import image_folder
from qat_harness.data.in_memory import image_data
from qat_harness.data.text import as_bytes, text_data
from qat_harness.errors import ConfigError
from qat_harness.models import zoo
from qat_harness.models.recipe import Recipe, build
from qat_harness.pipeline.config import Buildable, ModelConfig, RunConfig
from qat_harness.pipeline.data_module import from_data_module
from qat_harness.pipeline.float_weights import load_float_weights
from qat_harness.training.tasks import TASKS, Task

_IMAGENET = ImageFormat(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_FORMATS = {
    "fashion_small": idx.FASHION_FORMAT,
    "fashion_mnist": idx.FASHION_FORMAT,
    "mnist": ImageFormat(None, (0.131,), (0.308,)),
    "cifar10": ImageFormat(None, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
    "cifar100": ImageFormat(None, (0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
    "image_folder": _IMAGENET,
}


def locate(config: Buildable, key: str) -> Any:
    try:
        return hydra.utils.get_object(str(config.target))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise ConfigError(
            f"{key}._target_: cannot import {config.target!r}: {type(cause).__name__}: {cause}"
        ) from error


def _instantiate(config: Buildable, key: str, offered: dict[str, Any]) -> Any:
    """Calls the `_target_` with its extra keys, and with those `offered` values that it has a parameter for."""
    parameters = inspect.signature(locate(config, key)).parameters
    arguments = {name: value for name, value in offered.items() if name in parameters and value is not None}
    try:
        return hydra.utils.instantiate(
            {"_target_": config.target} | arguments | (config.model_extra or {}), _convert_="all"
        )
    except InstantiationException as error:
        cause = error.__cause__ or error
        raise ConfigError(f"{key}._target_ {config.target} failed: {type(cause).__name__}: {cause}") from error


def _image_format(config: RunConfig) -> ImageFormat:
    model, name = config.model, str(config.dataset.name)
    wanted = _FORMATS[name]
    if model.target is None and model.source != "builtin":
        found = zoo.image_format(str(model.source), str(model.name))
        wanted = ImageFormat(found["size"], tuple(found["mean"]), tuple(found["std"]), found["crop"])
    elif model.target is None and name == "image_folder":
        wanted = replace(wanted, size=32)
    return replace(wanted, size=config.dataset.image_size or wanted.size)


def build_task(config: RunConfig) -> Task:
    if config.task.target is None:
        return TASKS[config.task.name or ("causal_lm" if config.dataset.name == "text" else "classification")]()
    task = _instantiate(config.task, "task", {})
    if not isinstance(task, Task) or not isinstance(getattr(task, "metric", None), str):
        raise ConfigError("task._target_ must make a qat_harness.training.Task that names its `metric`.")
    return task


def build_data(config: RunConfig, task: Task) -> Data:
    dataset = config.dataset
    given = {field.name: value for field in fields(Sampling) if (value := getattr(dataset, field.name)) is not None}
    if dataset.target is not None:
        offered = {key: value for key, value in dataset.plain().items() if key != "name"}
        return from_data_module(_instantiate(dataset, "dataset", offered), task, dataset.train_size, dataset.test_size)
    name, root, sampling = str(dataset.name), Path(dataset.root or "").expanduser(), Sampling(**given)
    if name == "text":
        own = config.model.target is not None or config.model.source != "huggingface"
        encode = as_bytes if own else zoo.tokenizer(str(config.model.name))
        return text_data(root, sampling, dataset.sequence_length or 128, encode)
    if name == "image_folder":
        return image_folder(root, sampling, _image_format(config))
    if name in cifar.SETS:
        splits, classes = cifar.read_cifar(name, root), cifar.SETS[name].classes
    else:
        splits, classes = idx.read_fashion_small() if name == "fashion_small" else idx.read_mnist(name, root), 10
    return image_data(*splits, classes, sampling, _image_format(config), flip=name != "mnist")


def _wants_pretrained(config: ModelConfig) -> bool:
    if config.pretrained is not None:
        return config.pretrained
    names_weights = config.source == "huggingface" or (config.source == "timm" and "." in str(config.name))
    return names_weights and config.checkpoint is None


def build_model(config: ModelConfig, data: Data) -> nn.Module:
    """With its starting weights."""
    if config.target is not None:
        offered = {"num_classes": data.num_classes, "pretrained": config.pretrained}
        model = _instantiate(config, "model", offered | ({"name": config.name} if config.source is None else {}))
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model._target_ made a {type(model).__name__}, not a torch.nn.Module.")
    else:
        found = {"shape": data.shape, "num_classes": data.num_classes, "options": config.options}
        model = build(Recipe.parse({"source": config.source, "name": config.name} | found), _wants_pretrained(config))
    if config.checkpoint is not None:
        load_float_weights(model, Path(config.checkpoint).expanduser())
    return model
