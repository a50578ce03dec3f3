"""Models from torchvision and timm, loaded by their makers' code, with their heads fitted."""

import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from qat_harness.errors import ConfigError, HarnessWarning
from qat_harness.models.libraries import fetching, library, timm_config, torchvision_weights
from qat_harness.models.one_stage import without_decoding
from qat_harness.models.pyramid import LEVELS, PyramidSegmenter

Options = dict[str, Any]

_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


@contextmanager
def _weights_only() -> Iterator[None]:
    """Keeps `torch.load` from running stored code. torchvision's builders have no argument for that."""
    before = os.environ.get(_WEIGHTS_ONLY)
    os.environ[_WEIGHTS_ONLY] = "1"
    try:
        yield
    finally:
        del os.environ[_WEIGHTS_ONLY]
        if before is not None:
            os.environ[_WEIGHTS_ONLY] = before


def warn_of_fresh(name: str, keys: Iterable[str]) -> None:
    if fresh := sorted(keys):
        warnings.warn(
            f"The weights of {name} do not fit {len(fresh)} tensor(s) of the model besides its head, such as "
            f"{fresh[0]!r}. Those start untrained. Check model.options.",
            HarnessWarning,
            stacklevel=2,
        )


def _trained(name: str, task: str | None) -> nn.Module:
    """The model that torchvision's builder loads, since only that knows each file's layout."""
    with fetching(name), _weights_only():
        return library("torchvision").models.get_model(name, weights=torchvision_weights(name, task), progress=False)


def _take_weights(model: nn.Module, trained: nn.Module, name: str, task: str | None, num_classes: int | None) -> None:
    models, stored = library("torchvision").models, trained.state_dict()
    trained_classes = len(torchvision_weights(name, task).meta["categories"])
    if isinstance(model, models.VisionTransformer):
        stored = models.vision_transformer.interpolate_embeddings(model.image_size, model.patch_size, stored)

    def is_head(own: Tensor, pretrained: Tensor) -> bool:
        """A detector's has each class once for each anchor."""
        is_by_class = len(own) * trained_classes == len(pretrained) * (num_classes or 0)
        return is_by_class and pretrained.shape[1:] == own.shape[1:]

    state, unfit = model.state_dict(), []
    for key, own in state.items():
        if key in stored and stored[key].shape == own.shape:
            state[key] = stored[key]
        elif key not in stored or not is_head(own, stored[key]):
            unfit.append(key)
    model.load_state_dict(state)
    warn_of_fresh(name, unfit)


def torchvision_model(
    name: str, num_classes: int | None, shape: tuple[int, ...], pretrained: bool, options: Options
) -> nn.Module:
    torchvision_weights(name)  # refuses a name that is no classifier's
    builder = library("torchvision").models.get_model_builder(name)
    taken = inspect.signature(inspect.signature(builder).return_annotation).parameters
    # One output, and the inputs that the weights were trained on, for the classes that have a say in these.
    offered = {
        "aux_logits": False,
        "init_weights": True,
        "transform_input": True,
        "image_size": shape[-1],
        "input_size": shape[1:],
    }
    options = {key: value for key, value in offered.items() if key in taken} | options
    try:
        model = builder(num_classes=num_classes, **options)
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"{name} cannot be built for inputs of shape {shape}: {error}") from error
    if pretrained:
        _take_weights(model, _trained(name, None), name, None, num_classes)
    return model


def _frozen_eps(model: nn.Module) -> float | None:
    frozen = library("torchvision").ops.FrozenBatchNorm2d
    return next((each.eps for each in model.modules() if isinstance(each, frozen)), None)


def _freeze_norms(backbone: nn.Module, eps: float) -> None:
    for name, module in list(backbone.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            backbone.set_submodule(name, library("torchvision").ops.FrozenBatchNorm2d(module.num_features, eps))


def torchvision_dense_model(
    name: str, task: str, num_classes: int | None, pretrained: bool, options: Options
) -> tuple[nn.Module, Options]:
    """A segmenter or a detector, and the options that build it again with no download.

    torchvision freezes a backbone's BatchNorm only along with loading weights. The option `frozen_eps` does so without.
    """
    torchvision_weights(name, task)  # refuses a name that is no such model's
    trained = _trained(name, task) if pretrained else None
    if trained is not None and (eps := _frozen_eps(trained)) is not None:
        options = {"frozen_eps": eps} | options
    own = {key: value for key, value in options.items() if key != "frozen_eps"}
    builder = library("torchvision").models.get_model_builder(name)
    with warnings.catch_warnings(action="ignore"):  # that no layer is frozen
        model = builder(num_classes=num_classes, **{"weights_backbone": None} | own)
    if options.get("frozen_eps") is not None:
        _freeze_norms(model.backbone, options["frozen_eps"])
    if trained is not None:
        _take_weights(model, trained, name, task, num_classes)
    return without_decoding(model), options


def timm_model(
    name: str, num_classes: int | None, shape: tuple[int, ...], pretrained: bool, options: Options
) -> nn.Module:
    if timm_config(name).fixed_input_size:
        options = {"img_size": shape[-1] if shape[-2] == shape[-1] else shape[1:]} | options
    with fetching(name):
        create = library("timm").create_model
        return create(
            name.removeprefix("timm/"), pretrained=pretrained, num_classes=num_classes, in_chans=shape[0], **options
        )


def timm_segmenter(name: str, num_classes: int | None, pretrained: bool, options: Options) -> nn.Module:
    """timm has only backbones, so the head is new."""
    timm_config(name)  # refuses an unknown name
    with fetching(name):
        create = library("timm").create_model
        backbone = create(name.removeprefix("timm/"), pretrained=pretrained, features_only=True, **options)
    return PyramidSegmenter(backbone, backbone.feature_info.channels()[-LEVELS:], num_classes or 0)
