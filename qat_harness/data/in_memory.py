"""Small sets, kept as tensors and batched and augmented a whole batch at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat_harness.data import base
from qat_harness.data.base import Data, ImageFormat, Preprocessing, Sampling, balanced_order, hold_out, transformed

_SHIFT = 2  # pixels


class Images(NamedTuple):
    pixels: Tensor  # (N, channels, height, width) uint8
    labels: Tensor  # (N,) int64


class Batches:
    """Each batch is `make(indices)`."""

    def __init__(self, indices: Tensor, make: Callable[[Tensor], Any], batch_size: int, shuffle: bool = False) -> None:
        self.indices = indices
        self.make = make
        self.batch_size = batch_size
        self.shuffle = shuffle

    def __len__(self) -> int:
        # A shuffled loader drops its short last batch, whose BatchNorm statistics would be noise.
        exact = len(self.indices) / self.batch_size
        return max(1, math.floor(exact)) if self.shuffle else math.ceil(exact)

    def __iter__(self) -> Iterator[Any]:
        return self.picked(slice(None))

    def picked(self, picks: slice) -> Iterator[Any]:
        indices = self.indices[torch.randperm(len(self.indices))] if self.shuffle else self.indices
        return map(self.make, indices.split(self.batch_size)[: len(self)][picks])


def shifted_and_flipped(pixels: Tensor, flip: bool) -> Tensor:
    """Moves each image by its own few pixels, and mirrors half of them."""
    count, _, height, width = pixels.shape
    rows = torch.arange(height) + torch.randint(2 * _SHIFT + 1, (count, 1))
    columns = torch.arange(width) + torch.randint(2 * _SHIFT + 1, (count, 1))
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = F.pad(pixels, (_SHIFT,) * 4)
    return padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def _prepared(pixels: Tensor, wanted: Preprocessing) -> Tensor:
    if not isinstance(wanted, ImageFormat):
        colours = pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
        return torch.stack([transformed(each, wanted) for each in colours])
    pixels = pixels.float()
    if wanted.size is not None and pixels.shape[2:] != (wanted.size, wanted.size):
        pixels = F.interpolate(pixels, (wanted.size, wanted.size), mode="bilinear", antialias=True)
    return wanted.normalize(pixels).contiguous()


def _image_batch(
    images: Images, wanted: Preprocessing, augment: bool, flip: bool, indices: Tensor
) -> tuple[Tensor, Tensor]:
    pixels = images.pixels[indices]
    if augment:
        pixels = shifted_and_flipped(pixels, flip)
    return _prepared(pixels, wanted), images.labels[indices]


def image_data(
    train: Images, test: Images, classes: int, sampling: Sampling, wanted: Preprocessing, flip: bool
) -> Data:
    fit, val = hold_out(balanced_order(train.labels)[: sampling.train_size], sampling.val_fraction)
    tested = balanced_order(test.labels)[: sampling.test_size].sort().values
    plain = partial(_image_batch, train, wanted, False, flip)
    size = sampling.batch_size
    augmentation = sampling.augment and (flip,)
    return Data(
        train=Batches(fit, partial(_image_batch, train, wanted, sampling.augment, flip), size, shuffle=True),
        calibration=Batches(fit, plain, size, shuffle=True),
        val=Batches(val, plain, size),
        test=Batches(tested, partial(_image_batch, test, wanted, False, flip), size),
        fingerprint=base.digest(*train, *test, fit, val, tested, base.signature(wanted), size, augmentation),
        shape=tuple(plain(fit[:1])[0].shape[1:]),
        num_classes=classes,
    )
