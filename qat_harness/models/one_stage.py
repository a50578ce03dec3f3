"""torchvision's one-stage detectors, in two parts: the network that a file holds, and the code around it."""

import copy
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat_harness.errors import ConfigError

Size = tuple[int, int]  # height, width
Boxes = list[dict[str, Tensor]]  # for each image, as torchvision has them


def _detection_module() -> Any:
    return sys.modules.get("torchvision.models.detection")  # no model of it exists before it is imported


def is_one_stage(model: nn.Module) -> bool:
    known = _detection_module()
    return known is not None and isinstance(model, known.RetinaNet | known.FCOS | known.ssd.SSD)


def stacked(images: Sequence[Tensor]) -> Tensor:
    """Padded on the right and below."""
    height, width = (max(each.shape[axis] for each in images) for axis in (-2, -1))
    return torch.stack([F.pad(each, (0, width - each.shape[-1], 0, height - each.shape[-2])) for each in images])


def _feature_list(features: Any) -> list[Tensor]:
    return [features] if isinstance(features, Tensor) else list(features.values())


def _view(module: nn.Module, **attributes: Any) -> Any:
    """Another object with the module's code, in which these attributes or children are replaced."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), **attributes)
    vars(view).pop("forward", None)
    return view


class _Given:
    """Stands in for a part of the detector, and hands back a result that is known."""

    def __init__(self, result: Any, **methods: Any) -> None:
        self.result = result
        vars(self).update(methods)

    def __call__(self, *_: Any) -> Any:
        return self.result


class Heads(nn.Module):
    """From a batch of resized images, from 0 to 1, to the head's raw outputs. Its tensors have the detector's names.

    Anchors, box decoding, NMS and the loss are left to the detector's own code, which `finish` runs.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.head, transform = detector.backbone, detector.head, detector.transform
        for name, values in (("mean", transform.image_mean), ("std", transform.image_std)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)
        self.kind, self.multiple = type(detector).__name__, transform.size_divisible
        self.has_background = isinstance(detector, _detection_module().ssd.SSD)  # whose classes share a softmax
        self.resizing = SimpleNamespace(
            shortest=transform.min_size[-1], longest=transform.max_size, fixed=transform.fixed_size
        )
        self._detector = [detector]  # in a list, so that its parts are not counted twice
        self._outline: list[nn.Module] = []  # the backbone without its values
        self._feature_sizes: dict[Size, list[Size]] = {}
        self.train(detector.training)

    @property
    def decoding(self) -> str:
        return (
            "It takes resized RGB images from 0 to 1, and gives a row for each anchor. Anchors, box decoding and NMS "
            f"stay outside, as in torchvision's {self.kind}."
        )

    def _padded(self, height: int, width: int) -> Size:
        rows, columns = ((side + self.multiple - 1) // self.multiple * self.multiple for side in (height, width))
        return rows, columns

    def _features(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[-2:]
        rows, columns = self._padded(height, width)
        images = (images - self.mean) / self.std
        if self.multiple > 1:
            images = F.pad(images, (0, columns - width, 0, rows - height))
        return _feature_list(self.backbone(images))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.head(self._features(images))

    def resized(self, image: Tensor, size: int | None = None) -> Tensor:
        """One image at the size that the detector would give it, or with `size` for its shorter side."""
        own = self.resizing
        if own.fixed is not None:
            return F.interpolate(image[None], own.fixed[::-1], mode="bilinear")[0]
        factor = min(own.shortest / min(image.shape[1:]), own.longest / max(image.shape[1:]))
        factor *= (size or own.shortest) / own.shortest
        return F.interpolate(image[None], scale_factor=factor, mode="bilinear", recompute_scale_factor=True)[0]

    def _sizes_of_features(self, padded: Size) -> list[Size]:
        if not self._outline:
            self._outline.append(copy.deepcopy(self.backbone).to("meta").eval())
        if padded not in self._feature_sizes:
            with torch.autocast("cpu", enabled=False):
                features = _feature_list(self._outline[0](torch.empty(1, len(self.mean), *padded, device="meta")))
            self._feature_sizes[padded] = [(each.shape[-2], each.shape[-1]) for each in features]
        return self._feature_sizes[padded]

    def finish(self, outputs: dict[str, Tensor], size: Size, targets: Boxes | None = None) -> Any:
        """The detections for images of that size or, given `targets`, the losses. It is for a float model."""
        (detector,), padded, first = self._detector, self._padded(*size), next(iter(outputs.values()))

        def blank(shape: Size) -> Tensor:
            return first.new_zeros(()).expand(len(first), 3, *shape)

        images = _detection_module().image_list.ImageList(blank(padded), [size] * len(first))
        features = {str(level): blank(each) for level, each in enumerate(self._sizes_of_features(padded))}
        shell = _view(
            detector,
            training=targets is not None,
            transform=_Given((images, targets), postprocess=lambda detections, *_: detections),
            backbone=_Given(features),
            head=_Given(outputs, compute_loss=getattr(self.head, "compute_loss", None)),
        )
        return shell.forward(blank(size), targets)


def without_decoding(model: nn.Module) -> nn.Module:
    """The `Heads` of a torchvision detector, and any other model as it is."""
    known = _detection_module()
    if known is not None and isinstance(model, known.generalized_rcnn.GeneralizedRCNN):
        raise ConfigError(
            f"{type(model).__name__} is a two-stage detector, whose NMS lies between its layers and so cannot be left "
            "out of a file. Use RetinaNet, FCOS, SSD or a Hugging Face detector."
        )
    return Heads(model) if is_one_stage(model) else model
