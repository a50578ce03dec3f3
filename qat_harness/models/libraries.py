"""Reaching torchvision, timm and Hugging Face, and what each knows of a named model before it is built."""

import importlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qat_harness.errors import ConfigError, suggestion


def library(name: str, needed_by: str = "This model", extra: str | None = None) -> Any:
    try:
        imported = importlib.import_module(name)
    except ImportError as error:
        remedy = f"pip install {name}" if extra is None else f"install qat_harness with its `{extra}` extra"
        raise ConfigError(f"{needed_by} needs {name}, which cannot be imported ({error}): {remedy}") from None
    if name == "transformers":
        imported.logging.set_verbosity_error()
        imported.logging.disable_progress_bar()
    return imported


@contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise ConfigError(f"Cannot load the model {name!r}: {str(error).strip().splitlines()[0]}") from error


def torchvision_weights(name: str, task: str | None = None) -> Any:
    """Those of a classifier, or of a model in the module that the `task` names."""
    models = library("torchvision").models
    if name not in (known := models.list_models(models if task is None else getattr(models, task))):
        kind = "classifier" if task is None else f"{task} model"
        raise ConfigError(f"model.name: torchvision has no {kind} {name!r}.{suggestion(name, known)}")
    return models.get_model_weights(name).DEFAULT


def timm_config(name: str) -> Any:
    timm, name = library("timm"), name.removeprefix("timm/")
    if not timm.is_model(name):
        raise ConfigError(f"model.name: timm has no model {name!r}.{suggestion(name, timm.list_models())}")
    with fetching(name):
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def huggingface_config(name: str) -> Any:
    with fetching(name):
        return library("transformers").AutoConfig.from_pretrained(name, trust_remote_code=False)


def image_processor(model: Any) -> Any:
    """That of a Hugging Face model's folder or, if it was built from a configuration, its kind's default."""
    transformers = library("transformers")
    with fetching(model.name_or_path or model.config.model_type):
        if model.name_or_path:
            return transformers.AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
        kinds = transformers.IMAGE_PROCESSOR_MAPPING[type(model.config)]
        return next(filter(None, kinds.values() if isinstance(kinds, dict) else kinds))()


def is_huggingface(model: Any) -> bool:
    return any(each.__name__ == "PreTrainedModel" for each in type(model).__mro__)
