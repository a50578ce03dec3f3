"""Models from torchvision, timm and Hugging Face, with their heads fitted and their preprocessing looked up."""

import importlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from qat_harness.errors import ConfigError, suggestion

Options = dict[str, Any]


def _library(name: str) -> Any:
    try:
        library = importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(f"This model needs {name}, which cannot be imported ({error}): pip install {name}") from None
    if name == "transformers":
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    return library


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"Cannot load the model {name!r}: {str(error).strip().splitlines()[0]}") from error


def _torchvision_weights(name: str) -> Any:
    models = _library("torchvision").models
    if name not in (known := models.list_models(models)):
        raise ConfigError(f"model.name: torchvision has no classifier {name!r}.{suggestion(name, known)}")
    return models.get_model_weights(name).DEFAULT


def torchvision_model(name: str, num_classes: int | None, pretrained: bool, options: Options) -> nn.Module:
    weights = _torchvision_weights(name)
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, "transform_input": True} | options
    model = _library("torchvision").models.get_model(name, num_classes=num_classes, **options)
    if pretrained:
        with _fetching(name):
            stored = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        own = model.state_dict()  # a head for other classes keeps its fresh weights
        model.load_state_dict(
            {k: own[k] if k in own and own[k].shape != v.shape else v for k, v in stored.items()}, False
        )
    return model


def _timm_config(name: str) -> Any:
    timm, name = _library("timm"), name.removeprefix("timm/")
    if not timm.is_model(name):
        raise ConfigError(f"model.name: timm has no model {name!r}.{suggestion(name, timm.list_models())}")
    with _fetching(name):
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def timm_model(
    name: str, num_classes: int | None, shape: tuple[int, ...], pretrained: bool, options: Options
) -> nn.Module:
    if _timm_config(name).fixed_input_size:
        options = {"img_size": shape[-1]} | options
    with _fetching(name):
        create = _library("timm").create_model
        return create(
            name.removeprefix("timm/"), pretrained=pretrained, num_classes=num_classes, in_chans=shape[0], **options
        )


def _auto_class(num_classes: int | None) -> Any:
    transformers = _library("transformers")
    return transformers.AutoModelForCausalLM if num_classes is None else transformers.AutoModelForImageClassification


def huggingface_model(
    name: str, num_classes: int | None, pretrained: bool, options: Options
) -> tuple[nn.Module, Options]:
    """A causal language model if there are no classes, else an image classifier; and its whole configuration."""
    auto, head = _auto_class(num_classes), {"use_cache": False} if num_classes is None else {"num_labels": num_classes}
    with _fetching(name):
        config = _library("transformers").AutoConfig.from_pretrained(name, trust_remote_code=False)
        if unknown := [key for key in options if not hasattr(config, key)]:
            raise ValueError(f"its configuration has no {unknown[0]!r}.{suggestion(unknown[0], config.to_dict())}")
        config.update(head | options)
        if pretrained:
            model = auto.from_pretrained(
                name, config=config, dtype="float32", ignore_mismatched_sizes=True, trust_remote_code=False
            )
        else:
            model = auto.from_config(config, dtype="float32", trust_remote_code=False)
    return model.train(), json.loads(config.to_json_string(use_diff=False))


def huggingface_from_config(num_classes: int | None, stored: Options) -> nn.Module:
    # Private keys and `attn_implementation` can name code to download, which a stored file must never do.
    safe = {key: value for key, value in stored.items() if not key.startswith("_") and "implementation" not in key}
    with _fetching(str(stored.get("model_type"))):
        config = _library("transformers").AutoConfig.for_model(**safe)
        return _auto_class(num_classes).from_config(config, dtype="float32", trust_remote_code=False)


def image_format(source: str, name: str) -> Options:
    """The `size`, `crop` share, `mean` and `std` of the images that a model was designed for."""
    if source == "torchvision":
        preset = _torchvision_weights(name).transforms()
        size, crop = preset.crop_size[0], preset.crop_size[0] / preset.resize_size[0]
        return {"size": size, "crop": crop, "mean": preset.mean, "std": preset.std}
    if source == "timm":
        config = _timm_config(name)
        return {"size": config.input_size[-1], "crop": config.crop_pct, "mean": config.mean, "std": config.std}
    with _fetching(name):
        found, _ = _library("transformers").ImageProcessingMixin.get_image_processor_dict(name)
    size = found.get("crop_size") or found.get("size", 224)
    return {
        "size": max(size.values()) if isinstance(size, dict) else size,
        "crop": found.get("crop_pct", 1.0),
        "mean": found.get("image_mean", [0.5] * 3),
        "std": found.get("image_std", [0.5] * 3),
    }


def tokenizer(name: str) -> Callable[[str], list[int]]:
    with _fetching(name):
        loaded = _library("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return lambda text: loaded(text, add_special_tokens=False, verbose=False)["input_ids"]
