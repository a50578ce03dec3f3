"""A class for each pixel, scored by the mean intersection over union."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import multiclass_stat_scores
from torchmetrics.utilities import dim_zero_cat

from qat_harness.errors import DataError
from qat_harness.tasks.base import divergence
from qat_harness.tasks.labels import IGNORED, check_range, class_indices
from qat_harness.tasks.pictured import Drawing, Pictured

Masks = Tensor | Sequence[Tensor]  # one for each image, of any size


def _at_mask_size(output: Tensor, targets: Masks) -> Iterator[tuple[Tensor, Tensor]]:
    """For each image, logits `(1, classes, height, width)` and labels `(1, height, width)`."""
    if output.ndim != 4 or len(output) != len(targets) or any(mask.ndim < 2 for mask in targets):
        raise DataError(
            f"Segmentation needs logits (batch, classes, height, width) and a mask for each image, but the model's "
            f"output is {tuple(output.shape)} and the first target {tuple(targets[0].shape)}."
        )
    for logits, mask in zip(output.split(1), targets, strict=True):
        if logits.shape[2:] != mask.shape[-2:]:
            logits = F.interpolate(logits, mask.shape[-2:], mode="bilinear")
        indices = class_indices(mask, logits, 1)
        check_range(indices, logits.shape[1])
        yield logits, indices


class _MeanIoU(Metric):
    """Over the pixels of the whole split, and over the classes that occur in its labels or are predicted."""

    full_state_update = False
    counts: list[Tensor]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("counts", [], dist_reduce_fx="cat")  # a list, since the number of classes comes with the logits

    def update(self, output: Tensor, targets: Masks) -> None:
        found = [
            multiclass_stat_scores(logits.argmax(1), indices, logits.shape[1], None, ignore_index=IGNORED)
            for logits, indices in _at_mask_size(output, targets)
        ]
        self.counts.append(torch.stack(found).sum(0, keepdim=True))

    def compute(self) -> Tensor:
        hits, false_alarms, _, misses, _ = dim_zero_cat(self.counts).sum(0).double().T
        return (hits / (hits + false_alarms + misses)).nanmean()


class Segmentation(Pictured):
    """Logits `(batch, classes, height, width)`, resized to each mask of class indices. Pixels of -100 are left out.

    >>> metric = Segmentation().new_metric()
    >>> metric.update(torch.tensor([[[[1.0, 0, 0]], [[0, 1, 1]]]]), torch.tensor([[[0, 0, 1]]]))
    >>> float(metric.compute())
    0.5
    """

    metric = "mIoU"

    def needed_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return names[:1]

    def loss(self, output: Tensor, targets: Masks) -> Tensor:
        pairs = list(_at_mask_size(output, targets))
        total = torch.stack([F.cross_entropy(logits, indices, reduction="sum") for logits, indices in pairs]).sum()
        return total / torch.stack([(indices != IGNORED).sum() for _, indices in pairs]).sum().clamp_min(1)

    def new_metric(self, **options: Any) -> Metric:
        return _MeanIoU(**options)

    def imitation_loss(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return divergence(output, teacher, temperature, 1)

    def agrees(self, output: Tensor, other: Tensor) -> Tensor:
        return output.argmax(1) == other.argmax(1)

    def drawings(self, output: Tensor) -> list[Drawing]:
        return [{"mask": mask} for mask in output.argmax(1)]

    def differences(self, output: Tensor, other: Tensor) -> list[float]:
        return (~self.agrees(output, other)).flatten(1).float().mean(1).tolist()
