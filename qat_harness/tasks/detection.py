"""Boxes around objects, scored by COCO's mean average precision."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from qat_harness.errors import ConfigError, DataError
from qat_harness.models.libraries import library
from qat_harness.models.one_stage import Boxes, stacked
from qat_harness.tasks.detectors import Detector, Raw, detector_of, image_sizes
from qat_harness.tasks.pictured import Drawing, Pictured

Output = dict[str, Any]  # the `raw` outputs, and the images' `sizes`

_CONFIDENT = 0.3  # a detection below this score is not drawn, and need not be found again
_SAME_PLACE = 0.5  # intersection over union
_TARGET_KEYS = "boxes", "labels", "iscrowd"


def _mean_average_precision(decode: Callable[[Output], Boxes], **options: Any) -> Metric:
    from torchmetrics.detection import MeanAveragePrecision

    class OfOutputs(MeanAveragePrecision):
        def update(self, output: Output, targets: Boxes) -> None:  # type: ignore[override]
            super().update(
                decode(output), [{key: each[key] for key in _TARGET_KEYS if key in each} for each in targets]
            )

        def compute(self) -> Tensor:  # type: ignore[override]
            value = super().compute()["map"]
            return value.where(value >= 0, math.nan)  # -1 stands for a split with no object

    # pycocotools' own. torchmetrics makes them in float32, so that a recall of 2 in 5 falls short of 0.4.
    thresholds: dict[str, Any] = {
        "iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(),
        "rec_thresholds": np.linspace(0, 1, 101).tolist(),
    }
    metric = OfOutputs(**thresholds, **options)
    metric.warn_on_many_detections = False  # the best 100 of an image count
    return metric


def _trainable(target: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without crowds and boxes of no area, as COCO's detectors are trained."""
    boxes = target["boxes"].reshape(-1, 4)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & (target.get("iscrowd", 0) == 0)
    return {"boxes": boxes[kept], "labels": target["labels"][kept]}


def _confident(found: Drawing) -> Drawing:
    """An image with no confident detection keeps its best one."""
    kept = found["scores"] >= found["scores"].max().clamp_max(_CONFIDENT) if len(found["scores"]) else slice(None)
    return {key: tensor[kept] for key, tensor in found.items()}


def _overlaps(found: Drawing, others: Drawing) -> Tensor:
    """Each confident detection's overlap with the nearest of `others` of its class and at least half its score."""
    own = _confident(found)
    overlap = library("torchvision").ops.box_iou(own["boxes"], others["boxes"]).nan_to_num(1)
    is_alike = (own["labels"][:, None] == others["labels"]) & (others["scores"] >= own["scores"][:, None] / 2)
    return F.pad(overlap * is_alike, (0, 1)).amax(1)


class Detection(Pictured):
    """A detector's own loss and decoding. An image's target is a dict of `boxes`, `labels` and perhaps `iscrowd`.

    Boxes are corners in the pixels of the model's input. `model` is the float model, which a run passes by itself.
    """

    metric = "mAP"

    def __init__(self, model: nn.Module | None = None) -> None:
        for package in ("torchvision", "pycocotools"):
            library(package, "Detection", extra="detection")
        self._detector = None if model is None else detector_of(model)

    def adapt_to(self, model: nn.Module) -> None:
        self._detector = detector_of(model)

    @property
    def detector(self) -> Detector:
        if self._detector is None:
            raise ConfigError("Detection needs the model whose outputs it decodes: Detection(model).")
        return self._detector

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The images may also be a list, as in torchvision's loaders."""
        inputs, targets = super().split(batch)
        if not isinstance(targets, list | tuple) or not all({"boxes", "labels"} <= set(each) for each in targets):
            raise DataError("Detection needs a list of targets, with a dict of `boxes` and `labels` for each image.")
        is_listed = isinstance(inputs, list | tuple) and all(each.ndim == 3 for each in inputs)
        return stacked(inputs) if is_listed else inputs, list(targets)

    def needed_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return [name for name in names if name in self.detector.outputs]

    def output_of(self, inputs: Any, outputs: Any) -> Output:
        return {"raw": self.detector.raw(outputs), "sizes": image_sizes(inputs)}

    def training_loss(self, model: Callable[..., Any], inputs: Any, targets: Boxes) -> tuple[Tensor, Output]:
        loss, outputs = self.detector.loss(model, inputs, list(map(_trainable, targets)))
        return loss, self.output_of(inputs, outputs)

    @torch.no_grad()
    def detections(self, output: Output) -> Boxes:
        return self.detector.detections(output["raw"], output["sizes"])

    def new_metric(self, **options: Any) -> Metric:
        return _mean_average_precision(self.detections, **options)

    def _class_divergence(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """Kullback-Leibler, for each candidate. Without a softmax, each class is a choice between two."""
        if self.detector.background(logits) is None:
            logits, wanted = (torch.stack([each, torch.zeros_like(each)], -1) for each in (logits, wanted))
        terms = F.kl_div(logits.log_softmax(-1), wanted.log_softmax(-1), reduction="none", log_target=True)
        return terms.flatten(2).sum(2)

    def imitation_loss(self, output: Any, teacher: Any, temperature: float) -> Tensor:
        """Every candidate's classes count, and its box as far as the teacher sees an object there."""
        raw: Raw = output["raw"]
        (logits, *boxes), (wanted, *wanted_boxes) = raw.values(), self.detector.aligned(teacher["raw"], raw).values()
        objects = self.detector.probabilities(wanted).amax(-1)
        classes = self._class_divergence(logits / temperature, wanted / temperature) * temperature**2
        places = (torch.cat(boxes, -1) - torch.cat(wanted_boxes, -1)).abs().sum(-1)
        return (classes + objects * places).sum() / objects.sum().clamp_min(1)

    def _mutual_overlaps(self, output: Output, other: Output) -> list[Tensor]:
        pairs = zip(self.detections(output), self.detections(other), strict=True)
        found = [torch.cat([_overlaps(own, others), _overlaps(others, own)]) for own, others in pairs]
        return [each if len(each) else each.new_ones(1) for each in found]  # two that find nothing agree

    def agrees(self, output: Any, other: Any) -> Tensor:
        """For each confident detection of either, whether the other has it too."""
        return torch.cat(self._mutual_overlaps(output, other)) >= _SAME_PLACE

    def drawings(self, output: Output) -> list[Drawing]:
        return list(map(_confident, self.detections(output)))

    def differences(self, output: Output, other: Output) -> list[float]:
        return [float(1 - each.mean()) for each in self._mutual_overlaps(output, other)]
