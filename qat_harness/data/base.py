"""What every data set provides, and how samples are split and capped."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat_harness.errors import DataError

_SPLIT_SEED = 2024  # fixed, so that every run seed has the same validation set


@dataclass(frozen=True)
class Data:
    train: Iterable[Any]  # shuffled and augmented by torch's global random state
    calibration: Iterable[Any]  # the training samples, shuffled but not augmented
    val: Iterable[Any]
    test: Iterable[Any]
    fingerprint: str  # changes when the samples do
    shape: tuple[int, ...] = ()  # of one input
    num_classes: int | None = None
    labelled: bool = True  # if not, what stands in the labels' place means nothing
    class_names: tuple[str, ...] = ()  # of the model's outputs, where the data gives them
    dynamic_shapes: Any = None  # what a file needs, if the inputs differ in size


@dataclass(frozen=True)
class Sampling:
    batch_size: int = 64
    train_size: int | None = None  # validation samples included
    test_size: int | None = None
    val_fraction: float = 0.1
    augment: bool = False
    num_workers: int = 0


@dataclass(frozen=True)
class ImageFormat:
    """The images for a model that brings no preprocessing of its own. `size` None keeps the data set's own."""

    size: int | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def normalize(self, images: Tensor) -> Tensor:
        """Standardizes pixels from 0 to 255, shaped `(..., channels, height, width)`."""
        mean, std = (torch.tensor(each)[:, None, None] * 255 for each in (self.mean, self.std))
        return (images - mean) / std


Transform = Callable[[Any], Tensor]  # a model's own, from Pillow's RGB image to `(channels, height, width)`
Preprocessing = ImageFormat | Transform


def transformed(pixels: np.ndarray, transform: Transform) -> Tensor:
    from PIL import Image  # which training on tensors does without

    return transform(Image.fromarray(pixels))


def signature(wanted: Preprocessing) -> ImageFormat | Tensor:
    """What tells one preprocessing from another. For a transform, that is what it makes of a fixed image."""
    if isinstance(wanted, ImageFormat):
        return wanted
    noise = torch.randint(256, (48, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return transformed(noise.numpy(), wanted)


def balanced_order(labels: Tensor) -> Tensor:
    """A fixed shuffle of the indices, every prefix of which holds the classes in their overall proportions."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(_SPLIT_SEED))
    order = order[labels[order].argsort(stable=True)]
    counts = labels.bincount()
    starts = counts.cumsum(0) - counts
    classes = labels[order]
    rank_in_class = torch.arange(len(labels)) - starts[classes]
    quantile = (rank_in_class + 0.5) / counts[classes]
    return order[quantile.argsort(stable=True)]


def hold_out(indices: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """The indices that stay, and at least one that is held out."""
    held = max(1, round(len(indices) * fraction))
    if held >= len(indices):
        raise DataError(f"{len(indices)} sample(s) are too few to split into training, validation and test sets.")
    return indices[held:], indices[:held]


def digest(*parts: Any, after_each: Callable[[Tensor], None] = lambda _: None) -> str:
    """A short hash of the parts: of a tensor's contents, and of anything else's repr."""
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            found.update(f"{part.dtype}{tuple(part.shape)}".encode())
            found.update(part.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
            after_each(part)
        else:
            found.update(repr(part).encode())
    return found.hexdigest()[:20]
