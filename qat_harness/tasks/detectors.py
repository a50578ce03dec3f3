"""What differs between the libraries' detectors: their raw outputs, how those become boxes, and their own loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.errors import ConfigError
from qat_harness.models.libraries import image_processor, is_huggingface, library
from qat_harness.models.one_stage import Boxes, Heads
from qat_harness.nn.calling import split_inputs, tensors_in
from qat_harness.tasks.base import outputs_by_name

Raw = dict[str, Tensor]  # a batch's outputs before decoding, the class logits first. Each is (batch, candidates, ...)


def image_sizes(inputs: Any) -> Tensor:
    """Each image's height and width in the batch: without the padding, if a mask marks that."""
    if isinstance(inputs, Mapping) and (mask := inputs.get("pixel_mask")) is not None:
        return torch.stack([mask.any(2).sum(1), mask.any(1).sum(1)], 1).cpu()
    images = tensors_in(inputs)[0]
    return torch.tensor(images.shape[-2:]).expand(len(images), 2)


class Detector(ABC):
    outputs: Sequence[str]  # the class logits first; a model may lack the last ones
    decoding: str  # how the outputs become boxes, for whoever deploys the file

    def raw(self, outputs: Any) -> Raw:
        found = outputs_by_name(outputs)
        return {name: found[name].float() for name in self.outputs if name in found}

    def probabilities(self, logits: Tensor) -> Tensor:
        """`(..., classes)`, with 0 for no object."""
        if (background := self.background(logits)) is None:
            return logits.sigmoid()
        return logits.softmax(-1).index_fill(-1, torch.tensor(background, device=logits.device), 0)

    def aligned(self, raw: Raw, like: Raw) -> Raw:
        """`raw`, with its candidates in the order of their counterparts in `like`."""
        return raw

    @abstractmethod
    def background(self, logits: Tensor) -> int | None:
        """The class that stands for no object, if the classes share a softmax."""

    @abstractmethod
    def detections(self, raw: Raw, sizes: Tensor) -> Boxes:
        """Each image's `boxes`, as corners in the input's pixels, with their `labels` and `scores`."""

    @abstractmethod
    def loss(self, model: Callable[..., Any], inputs: Any, targets: Boxes) -> tuple[Tensor, Any]:
        """The makers' own, and the model's outputs."""


class Torchvision(Detector):
    outputs = "cls_logits", "bbox_regression", "bbox_ctrness"

    def __init__(self, model: Heads) -> None:
        self.model, self.decoding = model, model.decoding

    def background(self, logits: Tensor) -> int | None:
        return 0 if self.model.has_background else None

    def detections(self, raw: Raw, sizes: Tensor) -> Boxes:
        return self.model.finish(raw, tuple(sizes[0].tolist()))

    def loss(self, model: Callable[..., Any], inputs: Any, targets: Boxes) -> tuple[Tensor, Any]:
        args, kwargs = split_inputs(inputs)
        outputs = model(*args, **kwargs)
        with torch.autocast(tensors_in(outputs)[0].device.type, enabled=False):
            losses = self.model.finish(self.raw(outputs), tuple(image_sizes(inputs)[0].tolist()), targets)
        return torch.stack(list(losses.values())).sum(), outputs


class _Output(dict[str, Tensor]):
    """Hugging Face's processors read attributes."""

    __getattr__ = dict.__getitem__


class HuggingFace(Detector):
    outputs = "logits", "pred_boxes"

    def __init__(self, model: Any) -> None:
        self.processor = image_processor(model)
        self.classes = model.config.num_labels
        self.decoding = (
            "pred_boxes holds each box's centre, width and height, as shares of the image. Scores and corners are left "
            f"to {type(self.processor).__name__}.post_process_object_detection."
        )

    def background(self, logits: Tensor) -> int | None:
        return self.classes if logits.shape[-1] > self.classes else None

    def aligned(self, raw: Raw, like: Raw) -> Raw:
        """Some choose their queries by score, so that the least change reorders them."""
        from scipy.optimize import linear_sum_assignment  # which other tasks do without

        own, other = (torch.cat([self.probabilities(each["logits"]), each["pred_boxes"]], -1) for each in (raw, like))
        costs = torch.cdist(other.detach(), own.detach(), p=1).nan_to_num().cpu()
        order = torch.stack([torch.as_tensor(linear_sum_assignment(cost)[1]) for cost in costs]).to(own.device)
        return {name: tensor.take_along_dim(order[..., None], 1) for name, tensor in raw.items()}

    def detections(self, raw: Raw, sizes: Tensor) -> Boxes:
        return self.processor.post_process_object_detection(_Output(raw), threshold=0, target_sizes=sizes)

    def loss(self, model: Callable[..., Any], inputs: Any, targets: Boxes) -> tuple[Tensor, Any]:
        convert, labels = library("torchvision").ops.box_convert, []
        for target, size in zip(targets, image_sizes(inputs), strict=True):
            shares = target["boxes"] / size.flip(0).repeat(2).to(target["boxes"])
            labels.append({"class_labels": target["labels"], "boxes": convert(shares, "xyxy", "cxcywh")})
        args, kwargs = split_inputs(inputs)
        outputs = model(*args, **kwargs, labels=labels)
        return outputs.loss.float(), outputs


def detector_of(model: nn.Module) -> Detector:
    if isinstance(model, Heads):
        return Torchvision(model)
    if is_huggingface(model):
        return HuggingFace(model)
    raise ConfigError(
        f"The detection task decodes torchvision's one-stage detectors and Hugging Face's, but not a "
        f"{type(model).__name__}. Give it a task._target_ with its own `training_loss` and `new_metric`."
    )
