"""Images in folders, with or without classes."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from qat_harness.data import base
from qat_harness.data.base import Data, ImageFormat, Preprocessing, Sampling, Transform
from qat_harness.data.catalogue import three_splits
from qat_harness.data.file_loader import FileLoader, Reading
from qat_harness.data.image_file import READ_ERRORS, check_image, read_image
from qat_harness.data.layout import Samples, layout_of
from qat_harness.errors import DataError, HarnessWarning

_READER_VERSION = 2  # raise it when the same files give other pixels, so that caches are made anew


class _View(NamedTuple):
    share: float = 1  # of each side, that the crop keeps
    x: float = 0.5  # the crop's place from left to right
    y: float = 0.5  # and from top to bottom
    mirror: bool = False


def _random_view() -> _View:
    area, x, y, mirror = torch.rand(4).tolist()
    return _View(math.sqrt(1 - 0.5 * area), x, y, mirror < 0.5)


def _read_in_format(path: Path, wanted: ImageFormat, augment: bool) -> Tensor:
    assert wanted.size is not None
    image = read_image(path, 2 * wanted.size).convert("L" if len(wanted.mean) == 1 else "RGB")
    share, x, y, mirror = _random_view() if augment else _View()
    side = min(image.size) * share
    left, top = x * (image.width - side), y * (image.height - side)
    image = image.resize((wanted.size,) * 2, Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return wanted.normalize(pixels.flip(2) if mirror else pixels)


def _read_transformed(path: Path, transform: Transform, augment: bool) -> Tensor:
    image = read_image(path)
    if not augment:
        return transform(image)
    # The crop keeps the picture's proportions, so that the transform treats it as it does a whole one.
    share, x, y, mirror = _random_view()
    width, height = (math.ceil(side * share) for side in image.size)
    left, top = round(x * (image.width - width)), round(y * (image.height - height))
    image = image.crop((left, top, left + width, top + height))
    return transform(ImageOps.mirror(image) if mirror else image)


def _read(wanted: Preprocessing, sample: tuple[Path, int], augment: bool) -> tuple[Tensor, int]:
    path, label = sample
    if isinstance(wanted, ImageFormat):
        return _read_in_format(path, wanted, augment), label
    return _read_transformed(path, wanted, augment), label


def _check_header(path: Path) -> None:
    try:
        check_image(path)
    except READ_ERRORS as error:
        raise DataError(f"The image {path} cannot be read: {error}") from None


def _renumbered(samples: Samples, labels: Sequence[int] | None) -> Samples:
    return samples if labels is None else [(path, labels[place]) for path, place in samples]


def image_folder(root: Path, sampling: Sampling, wanted: Preprocessing, labels: Sequence[int] | None = None) -> Data:
    """`labels` gives each class, in sorted order, a label other than its place in that order."""
    layout = layout_of(root)
    for doubt in layout.doubts():
        warnings.warn(doubt, HarnessWarning, stacklevel=2)
    found = {split: layout.samples(split) for split in layout.splits}
    train, val, test = (_renumbered(each, labels) for each in three_splits(found, sampling, itemgetter(1)))

    listing = []
    for path, label in (*train, *val, *test):
        _check_header(path)
        listing.append((str(path.relative_to(root)), label, path.stat().st_size, path.stat().st_mtime_ns))
    loader = partial(
        FileLoader,
        reading=Reading(partial(_read, wanted)),
        batch_size=sampling.batch_size,
        workers=sampling.num_workers,
    )
    first, _ = next(iter(loader(train[:1])))
    settings = base.signature(wanted), sampling.batch_size, sampling.augment, _READER_VERSION
    return Data(
        train=loader(train, shuffle=True, augment=sampling.augment),
        calibration=loader(train, shuffle=True),
        val=loader(val),
        test=loader(test),
        fingerprint=base.digest(listing, len(train), len(val), *settings),
        shape=tuple(first.shape[1:]),
        num_classes=len(layout.classes) or None,
        labelled=bool(layout.classes),
    )
