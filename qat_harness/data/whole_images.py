"""Batches of whole images with their masks or boxes. Images may keep their proportions, and so differ in size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from qat_harness.data import base
from qat_harness.data.base import Data, Sampling, Transform
from qat_harness.data.boxes import BoxedImage
from qat_harness.data.catalogue import IGNORED
from qat_harness.data.file_loader import FileLoader, Reading
from qat_harness.data.image_file import read_image
from qat_harness.data.masks import MaskedImage


@dataclass(frozen=True)
class Pixels:
    """How images become a model's inputs."""

    transform: Transform
    fill: Tensor | float
    has_mask: bool
    square: int | None  # the side to which each image is stretched first

    def __call__(self, image: Image.Image) -> Tensor:
        if self.square is not None:
            image = image.resize((self.square,) * 2, Image.Resampling.BILINEAR)
        return self.transform(image)

    @property
    def vary_in_size(self) -> bool:
        return len({self(Image.new("RGB", size)).shape for size in ((48, 32), (32, 48))}) > 1

    def batched(self, images: Sequence[Tensor]) -> Any:
        """Padded on the right and below."""
        height, width = (max(each.shape[axis] for each in images) for axis in (1, 2))
        batch = torch.zeros(len(images), len(images[0]), height, width) + self.fill
        mask = torch.zeros(len(images), height, width, dtype=torch.int64)
        for at, each in enumerate(images):
            batch[at, :, : each.shape[1], : each.shape[2]] = each
            mask[at, : each.shape[1], : each.shape[2]] = 1
        return {"pixel_values": batch, "pixel_mask": mask} if self.has_mask else batch


def _image(pixels: Pixels, sample: BoxedImage | MaskedImage, augment: bool) -> tuple[Tensor, bool]:
    image, mirror = read_image(sample.path), augment and bool(torch.rand(()) < 0.5)
    return pixels(ImageOps.mirror(image) if mirror else image), mirror


def _read_boxed(pixels: Pixels, outputs: Tensor, sample: BoxedImage, augment: bool) -> tuple[Tensor, Any]:
    image, mirror = _image(pixels, sample, augment)
    height, width = image.shape[1:]
    boxes = torch.from_numpy(sample.boxes) * (torch.tensor([width, height]) / torch.tensor(sample.size)).repeat(2)
    if mirror:
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    labels, crowd = outputs[torch.from_numpy(sample.labels)], torch.from_numpy(sample.crowd).long()
    return image, {"boxes": boxes, "labels": labels, "iscrowd": crowd}


def _read_masked(pixels: Pixels, outputs: Tensor, sample: MaskedImage, augment: bool) -> tuple[Tensor, Tensor]:
    image, mirror = _image(pixels, sample, augment)
    places = torch.from_numpy(sample.labels())
    mask = outputs[places.clamp_min(0)].where(places != IGNORED, IGNORED)
    return image, mask.flip(1) if mirror else mask


def _with_own_targets(pixels: Pixels, items: list[Any]) -> tuple[Any, list[Any]]:
    images, targets = zip(*items, strict=True)
    return pixels.batched(images), list(targets)


def _with_fitted_masks(pixels: Pixels, items: list[Any]) -> tuple[Any, Tensor]:
    """Each mask is resized and padded as its image is."""
    height, width = (max(image.shape[axis] for image, _ in items) for axis in (1, 2))
    masks = torch.full((len(items), height, width), IGNORED)
    for at, (image, mask) in enumerate(items):
        resized = F.interpolate(mask[None, None].float(), image.shape[1:], mode="nearest-exact")
        masks[at, : image.shape[1], : image.shape[2]] = resized[0, 0]
    return pixels.batched([image for image, _ in items]), masks


def _identity(sample: BoxedImage | MaskedImage) -> str:
    """Changes when the sample does, and not when its folder is moved."""
    files = [sample.path, sample.mask] if isinstance(sample, MaskedImage) else [sample.path]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    if isinstance(sample, MaskedImage):
        return base.digest(stamps, replace(sample, path=None, mask=None))  # type: ignore[arg-type]
    return base.digest(stamps, sample.boxes.tolist(), sample.labels.tolist(), sample.crowd.tolist())


def whole_image_data(splits: Sequence[list[Any]], sampling: Sampling, pixels: Pixels, outputs: Sequence[int]) -> Data:
    """`outputs` has the model's output for each class.

    Padding changes a model's result, so images of different sizes are scored one at a time. So are masks at their own.
    """
    train, val, test = splits
    has_masks, vary = isinstance(train[0], MaskedImage), pixels.vary_in_size
    pixels = pixels if vary else replace(pixels, has_mask=False)
    read: Callable[..., Any] = _read_masked if has_masks else _read_boxed
    scoring = Reading(partial(read, pixels, torch.tensor(outputs)), partial(_with_own_targets, pixels))
    training = scoring._replace(collate=partial(_with_fitted_masks, pixels)) if has_masks else scoring
    size, workers = sampling.batch_size, sampling.num_workers
    listing = [list(map(_identity, samples)) for samples in splits]
    return Data(
        train=FileLoader(train, training, size, workers, shuffle=True, augment=sampling.augment),
        calibration=FileLoader(train, training, size, workers, shuffle=True),
        val=FileLoader(val, scoring, 1 if vary else size, workers),
        test=FileLoader(test, scoring, 1 if vary else size, workers),
        fingerprint=base.digest(listing, list(outputs), base.signature(pixels), size, sampling.augment),
        shape=tuple(pixels(Image.new("RGB", train[0].size)).shape),
        dynamic_shapes="auto" if vary else None,
    )
