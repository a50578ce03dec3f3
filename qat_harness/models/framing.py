"""How a segmenter or a detector takes a whole picture: resized by its makers' code, and never cropped."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from qat_harness.errors import ConfigError
from qat_harness.models.libraries import (
    image_processor,
    is_huggingface,
    timm_config,
    torchvision_weights,
)
from qat_harness.models.one_stage import Heads
from qat_harness.models.recipe import recipe_of

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SIZE = 256  # of the square that a model with no size of its own gets


class Framing(NamedTuple):
    transform: Callable[[Image.Image], Tensor]  # from an RGB image to `(channels, height, width)`
    fill: Tensor | float = 0.0  # pads the smaller images of a batch
    has_mask: bool = False  # the model takes a `pixel_mask`, which marks what is no padding


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def _squared(size: int, mean: Any, std: Any, image: Image.Image) -> Tensor:
    pixels = _pixels(image.resize((size, size), Image.Resampling.BILINEAR))
    return (pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def _for_heads(model: Heads, size: int | None, image: Image.Image) -> Tensor:
    return model.resized(_pixels(image), size)


def _processed(processor: Any, options: dict[str, Any], image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt", **options)["pixel_values"][0]


def _huggingface(model: nn.Module, size: int | None) -> Framing:
    processor = image_processor(model)
    settings = processor.to_dict()
    options: dict[str, Any] = {key: False for key in ("do_pad", "do_center_crop") if settings.get(key)}
    if size is not None:
        edges = {edge: pixels for edge, pixels in settings["size"].items() if pixels}
        options["size"] = {edge: round(pixels * size / min(edges.values())) for edge, pixels in edges.items()}
    has_mask = bool(settings.get("do_pad")) and "pixel_mask" in inspect.signature(model.forward).parameters
    return Framing(partial(_processed, processor, options), has_mask=has_mask)


def framing_of(model: nn.Module, size: int | None) -> Framing:
    """`size` is that of the shorter side, or of both where the model takes squares."""
    if isinstance(model, Heads):
        if model.resizing.fixed is not None and size not in (None, *model.resizing.fixed):
            raise ConfigError(f"dataset.image_size: this detector's anchors are laid out for {model.resizing.fixed}.")
        return Framing(partial(_for_heads, model, size), fill=model.mean)
    if is_huggingface(model):
        return _huggingface(model, size)
    recipe, (mean, std) = recipe_of(model), _IMAGENET
    if recipe is not None and recipe.source == "torchvision":
        preset = torchvision_weights(recipe.name, recipe.task).transforms
        return Framing(preset() if size is None else preset(resize_size=size))
    if recipe is not None and recipe.source == "timm":
        config = timm_config(recipe.name)
        mean, std = config.mean, config.std
    return Framing(partial(_squared, size or _SIZE, mean, std))
