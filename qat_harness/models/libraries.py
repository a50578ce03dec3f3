"""Reaching torchvision, timm and Hugging Face, and what each knows of a named model before it is built."""

import importlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qat_harness.errors import ConfigError, suggestion


def library(name: str, needed_by: str = "This model") -> Any:
    try:
        imported = importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(f"{needed_by} needs {name}, which cannot be imported ({error}): pip install {name}") from None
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


def torchvision_weights(name: str) -> Any:
    models = library("torchvision").models
    if name not in (known := models.list_models(models)):
        raise ConfigError(f"model.name: torchvision has no classifier {name!r}.{suggestion(name, known)}")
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
