"""Labels as people store them, made into class indices that cannot broadcast against the predictions."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from qat_harness.data.catalogue import IGNORED as IGNORED
from qat_harness.errors import DataError


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def class_indices(labels: Tensor, logits: Tensor, axis: int) -> Tensor:
    """One int64 for each prediction of `logits`, whose classes run along `axis`."""
    if logits.ndim < 2 or logits.shape[axis] < 2:
        raise DataError(
            f"The model's output has the shape {tuple(logits.shape)}, but this task needs a logit for each of at least "
            f"two classes along axis {axis}. For one logit or for regression, write a Task."
        )
    shape = logits.select(axis, 0).shape
    if _without_ones(labels.shape) != _without_ones(shape):
        raise DataError(
            f"The labels have the shape {tuple(labels.shape)}, but logits of the shape {tuple(logits.shape)} need "
            f"class indices of the shape {tuple(shape)}. Check the labels and the number of classes, or write a Task."
        )
    if labels.is_floating_point() and labels.frac().any():
        raise DataError("The labels are not all whole numbers. Give class indices, or write a Task for regression.")
    return labels.reshape(shape).long()


def check_range(indices: Tensor, classes: int) -> None:
    outside = indices[(indices != IGNORED) & ((indices < 0) | (indices >= classes))]
    if len(outside):
        raise DataError(
            f"There is a label {int(outside[0])}, but the model has the classes 0 to {classes - 1}. "
            f"Number the classes from 0, and give {IGNORED} to what should not count."
        )


def mean_cross_entropy(logits: Tensor, indices: Tensor) -> Tensor:
    """Over the labels that count. A batch with none gives 0, where torch's mean is NaN."""
    return F.cross_entropy(logits, indices, reduction="sum") / (indices != IGNORED).sum().clamp_min(1)
