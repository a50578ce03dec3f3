"""An image with its boxes, and what the readers of every format of box labels share."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qat_harness.data.image_file import READ_ERRORS, upright_size
from qat_harness.data.split_names import read_name
from qat_harness.errors import DataError, HarnessWarning

# Labelling tools round, so a box may pass an edge by the larger of these.
_SLACK_PIXELS = 1.5
_SLACK_FRACTION = 0.01


@dataclass(frozen=True)
class BoxedImage:
    path: Path
    size: tuple[int, int]  # upright width and height
    boxes: np.ndarray  # (n, 4) float32: x1, y1, x2, y2 in pixels. n may be 0
    labels: np.ndarray  # (n,) int64: places in the catalogue's classes
    crowd: np.ndarray  # (n,) bool


def warn(message: str) -> None:
    warnings.warn(message, HarnessWarning, stacklevel=3)


def split_named_by(names: Iterable[str]) -> str | None:
    """By the first of a path's `names` that names a split, where `val` goes before `test_tubes`."""
    surest_first = sorted(map(read_name, names), key=lambda name: not name.plain)
    return next((name.split for name in surest_first if name.split), None)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def image_size(path: Path) -> tuple[int, int]:
    try:
        return upright_size(path)
    except READ_ERRORS as error:
        raise DataError(f"{path} cannot be read as an image ({error}). Replace it or remove it.") from error


def checked_boxes(corners: list[list[float]], size: tuple[int, int], rows: list[str]) -> np.ndarray:
    """`corners` as an (n, 4) array, unclipped. `rows` says where each was written, for the message."""
    boxes = np.array(corners, dtype=np.float64).reshape(-1, 4)
    limit = np.array(size * 2)
    slack = np.maximum(_SLACK_PIXELS, _SLACK_FRACTION * limit)
    faults = {
        "has a value that is not a finite number": ~np.isfinite(boxes),
        "has a negative width or height": boxes[:, 2:] < boxes[:, :2],
        "reaches outside its image": (boxes < -slack) | (boxes > limit + slack),
    }
    for fault, wrong in faults.items():
        if wrong.any():
            at = int(wrong.any(axis=1).argmax())
            x1, y1, x2, y2 = boxes[at]
            raise DataError(
                f"{rows[at]}: the box {fault}. It runs from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) in an image of "
                f"{size[0]}×{size[1]} pixels. Correct it or remove it."
            )
    return boxes.astype(np.float32)
