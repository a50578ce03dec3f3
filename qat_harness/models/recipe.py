"""The plain data from which a shipped kind of model can be built again, with no download and no stored code."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qat_harness.errors import ConfigError, suggestion
from qat_harness.models import huggingface, small, zoo
from qat_harness.settings import Settings

_SMALL: dict[str, tuple[Callable[..., nn.Module], dict[str, Any]]] = {
    "resnet8": (small.ResNet, {"blocks": 1}),
    "resnet20": (small.ResNet, {"blocks": 3}),
    "lenet": (small.LeNet, {}),
    "mlp": (small.MLP, {}),
}
_SOURCES = {
    "text": ("huggingface",),
    "text_classification": ("huggingface",),
    "detection": ("torchvision", "huggingface"),
    "segmentation": ("torchvision", "timm", "huggingface"),
}


class Recipe(Settings):
    source: Literal["builtin", "torchvision", "timm", "huggingface"]
    name: str
    shape: tuple[int, ...]  # of one input
    num_classes: int | None  # None for a language model
    options: dict[str, Any] = {}
    # None: it classifies images or, with no classes, predicts tokens.
    task: Literal["segmentation", "detection", "text_classification"] | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"


def _cast_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())
    return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, (args, kwargs))


def in_dtype(model: nn.Module, dtype: str | None) -> nn.Module:
    """In bfloat16 it still takes float32 inputs. A library that has built it so may have kept some buffers wider."""
    if dtype == "bfloat16":
        if any(each.dtype == torch.float32 for each in model.parameters()):
            model.bfloat16()
        model.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
    return model


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Of the model's own Parameters. A learned range is a quantizer's."""
    return {name: tuple(each.shape) for name, each in model.named_parameters() if not name.endswith("log_gain")}


def remember(model: nn.Module, recipe: Recipe | None) -> None:
    model.__dict__.update(_recipe=recipe, _recipe_shapes=_shapes(model))


def recipe_of(model: nn.Module) -> Recipe | None:
    """None once the model is no longer what its recipe builds, as when it has been given another head."""
    return vars(model).get("_recipe") if vars(model).get("_recipe_shapes") == _shapes(model) else None


def _build_small(recipe: Recipe) -> nn.Module:
    if recipe.name not in _SMALL:
        raise ConfigError(f"model.name: there is no built-in model {recipe.name!r}.{suggestion(recipe.name, _SMALL)}")
    cls, options = _SMALL[recipe.name]
    return cls(recipe.shape, recipe.num_classes, **options | recipe.options)


def require_source(source: str, name: str, task: str | None) -> None:
    if task is not None and source not in _SOURCES[task]:
        choices = " or ".join(f"model={each}" for each in _SOURCES[task])
        raise ConfigError(f"{name} classifies images. For {task.replace('_', ' ')}, use {choices} or a model._target_.")


def build(recipe: Recipe, pretrained: bool) -> nn.Module:
    """The model, which remembers how `rebuild` can make its like."""
    name, classes, options, task = recipe.name, recipe.num_classes, recipe.options, recipe.task
    require_source(recipe.source, name, "text" if classes is None else task)
    try:
        if recipe.source == "builtin":
            model = _build_small(recipe)
        elif recipe.source == "torchvision" and task is not None:
            model, options = zoo.torchvision_dense_model(name, task, classes, pretrained, options)
        elif recipe.source == "timm" and task is not None:
            model = zoo.timm_segmenter(name, classes, pretrained, options)
        elif recipe.source == "torchvision":
            model = zoo.torchvision_model(name, classes, recipe.shape, pretrained, options)
        elif recipe.source == "timm":
            model = zoo.timm_model(name, classes, recipe.shape, pretrained, options)
        else:
            model, options = huggingface.model(name, task, classes, pretrained, options, recipe.dtype)
    except TypeError as error:
        raise ConfigError(f"model.options do not suit {name}: {error}") from error
    remember(model, recipe.changed(options=options))
    return in_dtype(model, recipe.dtype)


def rebuild(recipe: Recipe) -> nn.Module:
    """Builds the recipe's model with random weights."""
    if recipe.source != "huggingface":
        return build(recipe, pretrained=False)
    model = huggingface.from_stored(recipe.task, recipe.num_classes, recipe.options, recipe.dtype)
    remember(model, recipe)
    return in_dtype(model, recipe.dtype)
