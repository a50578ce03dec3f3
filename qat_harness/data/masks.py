"""Images with a mask each, whose pixel values are the classes."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from qat_harness.data.catalogue import IGNORED, Catalogue
from qat_harness.data.image_file import READ_ERRORS, check_image, upright_size
from qat_harness.data.listing import visible
from qat_harness.data.mask_layout import mask_pairs, read_lines, set_folder
from qat_harness.errors import DataError, HarnessWarning, first_few

_CLASS_FILES = ("classes.txt", "class_names.txt", "labelmap.txt")
_CVAT_COLOUR = re.compile(r":\d+,\d+,\d+:.*")  # follows each name in CVAT's labelmap.txt
_LARGEST_VALUE = 2**16 - 1
_WHITE = 255
_HOW_TO_SAVE = "Save it from its source as a greyscale or palette PNG whose values are the class numbers."


def _first_at(found: np.ndarray) -> str:
    row, column = np.unravel_index(found.argmax(), found.shape)
    return f"row {row}, column {column}"


def _read_values(mask: Path) -> np.ndarray:
    """(height, width), upright. A palette gives its indices."""
    try:
        with Image.open(mask) as opened:
            is_jpeg = opened.format in ("JPEG", "MPO")
            image = ImageOps.exif_transpose(opened)
            values = np.asarray(image)
    except READ_ERRORS as error:
        raise DataError(f"The mask {mask} cannot be read ({error}). Replace it, or remove it and its image.") from None
    if is_jpeg:
        raise DataError(f"The mask {mask} is a JPEG, whose compression changes the values. {_HOW_TO_SAVE}")
    if values.ndim == 3:
        channels = values[..., [band != "A" for band in image.getbands()]]
        values = channels[..., 0]
        coloured = (channels != values[..., None]).any(axis=2)
        if coloured.any():
            raise DataError(f"The mask {mask} is in colour, first at {_first_at(coloured)}. {_HOW_TO_SAVE}")
    if values.dtype.kind in "if" and not np.array_equal(values, values.clip(0, _LARGEST_VALUE).round()):
        raise DataError(f"The mask {mask} holds more than whole numbers from 0 to {_LARGEST_VALUE}. {_HOW_TO_SAVE}")
    return values.astype(np.int64)


@dataclass(frozen=True)
class MaskedImage:
    path: Path
    size: tuple[int, int]  # upright width and height
    mask: Path
    ignore_value: int | None = None
    binary: bool = False  # whether every value but 0 and the ignored one is class 1

    def labels(self) -> np.ndarray:
        """(height, width) int64 places in `Catalogue.classes`, and `IGNORED` where ignored. Reads the file."""
        values = _read_values(self.mask)
        labels = np.minimum(values, 1) if self.binary else values
        return labels if self.ignore_value is None else np.where(values == self.ignore_value, IGNORED, labels)


class _Scan(NamedTuple):
    path: Path
    size: tuple[int, int]
    mask: Path
    pixels: dict[int, int]  # how many hold each value that occurs


def _scan(pair: tuple[Path, Path]) -> _Scan:
    path, mask = pair
    try:
        check_image(path)
        width, height = upright_size(path)
    except READ_ERRORS as error:
        raise DataError(f"The image {path} cannot be read ({error}). Replace it, or remove it and its mask.") from None
    values = _read_values(mask)
    if values.shape != (height, width):
        raise DataError(
            f"The mask {mask} is {values.shape[1]}×{values.shape[0]}, but its image {path} is {width}×{height} when "
            "upright. Save both at one size, resizing the mask with nearest-neighbour sampling."
        )
    counts = np.bincount(values.ravel())
    return _Scan(path, (width, height), mask, {int(value): int(counts[value]) for value in counts.nonzero()[0]})


def _class_file(*folders: Path) -> Path | None:
    found = (
        path for folder in folders for name in _CLASS_FILES for path in visible(folder) if path.name.lower() == name
    )
    return next(found, None)


def _class_names(path: Path) -> list[str]:
    names = [_CVAT_COLOUR.sub("", line) for line in read_lines(path) if not line.startswith("#")]
    for value, name in enumerate(names):
        if not name or name in names[:value]:
            problem = f"repeats the name {name!r}" if name else "has a blank line"
            raise DataError(f"{path} {problem} for the value {value}. Give each value, from 0, a name of its own.")
    if len(names) < 2:
        raise DataError(f"{path} names fewer than two classes. Write one on each line, from that of the value 0.")
    return names


def _check_named(scans: list[_Scan], class_file: Path, count: int, ignore_value: int | None) -> None:
    for scan in scans:
        if beyond := [value for value in scan.pixels if value >= count and value != ignore_value]:
            place = _first_at(_read_values(scan.mask) == beyond[0])
            raise DataError(
                f"The mask {scan.mask} holds the value {beyond[0]}, first at {place}, but {class_file} names only "
                f"0 to {count - 1}. Name it there, or set dataset.ignore_value={beyond[0]} or dataset.binary=true."
            )


def _warn(message: str) -> None:
    warnings.warn(message, HarnessWarning, stacklevel=3)


def _warn_of_odd_numbers(root: Path, scans: list[_Scan], ignore_value: int | None) -> None:
    """Where the values of unnamed classes look like something other than class numbers."""
    held = [set(scan.pixels) - {ignore_value} for scan in scans]
    used = sorted(value for value in set().union(*held) if value is not None)
    each_counts_up = all(values == set(range(len(values))) for values in held)
    if each_counts_up and len(used) > 2 and len({len(values) for values in held if len(values) > 1}) > 1:
        _warn(
            f"Each mask in {root} counts from 0 up to a number of its own, as if it numbered objects and not classes. "
            "If so, set dataset.binary=true. If not, name the classes in a classes.txt."
        )
    elif used[-1] >= 10 * len(used):
        _warn(
            f"The masks in {root} hold only the values {first_few(list(map(str, used)))}, which makes "
            f"{used[-1] + 1} classes, most of them empty. Number the classes from 0, or set dataset.binary=true."
        )


def _warn_of_ignored_objects(root: Path, scans: list[_Scan]) -> None:
    """A black and white mask with soft edges is not binary by itself, so its white would go uncounted."""
    white = sum(scan.pixels.get(_WHITE, 0) for scan in scans)
    grey = sum(count for scan in scans for value, count in scan.pixels.items() if 0 < value < _WHITE)
    if white > grey > 0:
        _warn(
            f"Most pixels that are not 0 in the masks of {root} are {_WHITE}, and are ignored. "
            "If they are the object, set dataset.ignore_value=null and dataset.binary=true."
        )


def read_masks(root: Path, ignore_value: int | None = 255, binary: bool = False) -> Catalogue[MaskedImage]:
    """A class's place is its value in the masks. Masks that hold only 0 and 255 are binary, with 255 the object."""
    folder = set_folder(root)
    pairs = mask_pairs(folder)
    class_file = _class_file(root, folder)
    names = _class_names(class_file) if class_file else []
    with ThreadPoolExecutor() as pool:
        scanned = {split: list(pool.map(_scan, each)) for split, each in pairs.items()}
    scans = [scan for each in scanned.values() for scan in each]

    values = {value for scan in scans for value in scan.pixels}
    if values == {0, _WHITE}:
        binary = True
        ignore_value = None if ignore_value == _WHITE else ignore_value
    places = {min(value, 1) if binary else value for value in values if value != ignore_value}
    if len(places) < 2:
        raise DataError(
            f"The masks in {root} hold fewer than two classes: their values are {sorted(values)}, with "
            f"dataset.ignore_value={ignore_value} and dataset.binary={binary}. Check the masks and those settings."
        )
    if binary and len(names) > 2:
        raise DataError(f"{class_file} names {len(names)} classes, but the masks are read as binary. Name two.")
    if class_file and not binary:
        _check_named(scans, class_file, len(names), ignore_value)
    if not class_file and not binary:
        _warn_of_odd_numbers(root, scans, ignore_value)
    if ignore_value == _WHITE:
        _warn_of_ignored_objects(root, scans)

    splits = {
        split: [MaskedImage(scan.path, scan.size, scan.mask, ignore_value, binary) for scan in each]
        for split, each in scanned.items()
    }
    return Catalogue(names or [str(place) for place in range(max(places) + 1)], bool(names), splits)
