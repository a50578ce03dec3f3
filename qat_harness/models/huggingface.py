"""Models and tokenizers from Hugging Face, loaded by its code and never by code that comes with a model."""

import json
from typing import Any

from torch import nn

from qat_harness.errors import suggestion
from qat_harness.models.libraries import fetching, huggingface_config, library
from qat_harness.models.pyramid import LEVELS, PyramidSegmenter
from qat_harness.models.zoo import Options, warn_of_fresh

_HEADS = {
    None: "ImageClassification",
    "segmentation": "SemanticSegmentation",
    "detection": "ObjectDetection",
    "text_classification": "SequenceClassification",
}


def has_head(config: Any, task: str | None) -> bool:
    """Whether its stored weights are of a model for the task. Any configuration has labels, if only two blank ones."""
    return task is None or any(each.endswith(_HEADS[task]) for each in config.architectures or ())


def _is_only_backbone(config: Any, task: str | None) -> bool:
    transformers = library("transformers")
    has_segmenter = type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING
    return task == "segmentation" and not has_segmenter and type(config) in transformers.MODEL_FOR_BACKBONE_MAPPING


def _auto_class(config: Any, task: str | None, num_classes: int | None) -> Any:
    transformers = library("transformers")
    if _is_only_backbone(config, task):
        return transformers.MODEL_FOR_BACKBONE_MAPPING[type(config)]
    return getattr(transformers, "AutoModelForCausalLM" if num_classes is None else f"AutoModelFor{_HEADS[task]}")


def _untrained(config: Any, task: str | None, num_classes: int | None, dtype: str) -> Any:
    auto = _auto_class(config, task, num_classes)
    if _is_only_backbone(config, task):
        return auto(config)
    return auto.from_config(config, dtype=dtype, trust_remote_code=False)


def _completed(loaded: Any, config: Any, task: str | None, num_classes: int | None) -> nn.Module:
    if _is_only_backbone(config, task):
        return PyramidSegmenter(loaded, loaded.channels, num_classes or 0)
    return loaded


def _settings(name: str, config: Any, task: str | None, num_classes: int | None) -> Options:
    settings: Options = {} if num_classes is None else {"num_labels": num_classes}
    if num_classes is None or (task == "text_classification" and hasattr(config, "use_cache")):
        settings["use_cache"] = False
    if task == "text_classification" and getattr(config, "pad_token_id", 0) is None:
        settings["pad_token_id"] = padding_tokenizer(name).pad_token_id  # a decoder classifies by its last real token
    if _is_only_backbone(config, task):
        settings["out_features"] = config.stage_names[1:][-LEVELS:]
    return settings


def model(
    name: str, task: str | None, num_classes: int | None, pretrained: bool, options: Options, dtype: str
) -> tuple[nn.Module, Options]:
    """The model and its configuration. With no task, it is an image classifier or, with no classes, predicts tokens."""
    config = huggingface_config(name)
    with fetching(name):
        if unknown := [key for key in options if not hasattr(config, key)]:
            raise ValueError(f"its configuration has no {unknown[0]!r}.{suggestion(unknown[0], config.to_dict())}")
        config.update(_settings(name, config, task, num_classes) | options)
        if pretrained:
            loaded, report = _auto_class(config, task, num_classes).from_pretrained(
                name,
                config=config,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
            heads = () if num_classes is None else (num_classes, num_classes + (task == "detection"))  # "no object"
            warn_of_fresh(name, [key for key, _, shape in report["mismatched_keys"] if shape[0] not in heads])
        else:
            loaded = _untrained(config, task, num_classes, dtype)
    return _completed(loaded, config, task, num_classes).train(), json.loads(config.to_json_string(use_diff=False))


def _may_download(key: str, value: Any) -> bool:
    is_address = key == "backbone" and any(sign in str(value) for sign in "/:")
    return is_address or key.startswith("_") or "implementation" in key


def _inert(stored: Any) -> Any:
    """Without the keys that can name code or a model to fetch, which a stored file must never do."""
    if not isinstance(stored, dict):
        return stored
    return {key: _inert(value) for key, value in stored.items() if not _may_download(key, value)}


def from_stored(task: str | None, num_classes: int | None, stored: Options, dtype: str) -> nn.Module:
    """With random weights, from the configuration that `model` gave."""
    with fetching(str(stored.get("model_type"))):
        config = library("transformers").AutoConfig.for_model(**_inert(stored))
        return _completed(_untrained(config, task, num_classes, dtype), config, task, num_classes)


def from_folder(folder: str) -> nn.Module:
    """The float model that `save_pretrained` wrote, in its own class and type."""
    config, transformers = huggingface_config(folder), library("transformers")
    with fetching(folder):
        cls = getattr(transformers, config.architectures[0], None)
        if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
            raise ValueError(f"Transformers has no {config.architectures[0]}")
        return getattr(cls, "from_pretrained")(folder, dtype="auto")  # noqa: B009


def load_tokenizer(name: str) -> Any:
    with fetching(name):
        return library("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def padding_tokenizer(name: str) -> Any:
    loaded = load_tokenizer(name)
    if loaded.pad_token is None:
        loaded.pad_token = loaded.eos_token
    return loaded
