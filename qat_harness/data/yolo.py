"""Boxes in YOLO's format: one text file for each image, with or without a YAML file that describes the set."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from qat_harness.data.boxes import BoxedImage, checked_boxes, image_size, read_text, split_named_by, warn
from qat_harness.data.catalogue import Catalogue
from qat_harness.data.image_file import is_image
from qat_harness.data.listing import files_under, named, visible
from qat_harness.data.split_names import read_name
from qat_harness.errors import DataError

YAML_SUFFIXES = (".yaml", ".yml")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_LABEL_FOLDER = {"images": "labels", "Images": "Labels", "JPEGImages": "labels"}
_MOST_UNNAMED = 100_000  # a larger class number is a mistake, and would fill the memory with classes
_SURELY_PIXELS = 2  # a smaller value is a fraction, of a box that may be outside its image


@dataclass(frozen=True)
class _Format:
    """What the rows of a set's label files may hold."""

    places: dict[int, int] | None  # of each class number among the classes, if those are declared
    keypoints: bool  # whether what follows the box is keypoints, rather than the rest of a polygon


def _parsed(file: Path) -> Any:
    try:
        return yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise DataError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error


def _describes_a_set(file: Path) -> bool:
    keys = rb"""(?m)(^\W{0,3}|[{,] ?)["']?(names|nc|train|val)["']? *:"""
    if not re.search(keys, file.read_bytes()) and file.stem not in ("data", "dataset"):
        return False
    settings = _parsed(file)
    if not isinstance(settings, dict):
        return False
    entries = [settings.get(key) for key in _SPLIT_KEYS]
    if any(isinstance(entry, dict) or str(entry).endswith(".json") for entry in entries):
        return False
    return "names" in settings or any(isinstance(entry, str | list) for entry in entries)


def description_in(root: Path) -> Path | None:
    """The YAML file in `root` that describes a data set."""
    files = [path for path in visible(root) if path.suffix.lower() in YAML_SUFFIXES and _describes_a_set(path)]
    files.sort(key=lambda file: file.stem != "data")
    if len(files) > 1:
        warn(f"{files[0]} is read, and not {named(files[1:])}. To choose, point dataset.root at the file.")
    return files[0] if files else None


def _names_in_folder(root: Path) -> dict[int, str] | None:
    patterns = [depth + name for depth in ("", "*/", "*/*/") for name in _NAME_FILES]
    file = next((path for pattern in patterns for path in sorted(root.glob(pattern))), None)
    if file is None:
        return None
    lines = [line.strip() for line in read_text(file).rstrip().splitlines()]
    if "" in lines:
        raise DataError(f"{file}, line {lines.index('') + 1} is empty, so the class numbers are in doubt. Remove it.")
    return dict(enumerate(lines)) or None


def _names_in_settings(settings: dict[str, Any], file: Path) -> dict[int, str]:
    names = settings["names"]
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(str(number).isdecimal() for number in names):
        raise DataError(f"{file}: 'names' must be a list of names, or map each class number to a name.")
    for number, name in names.items():
        if name is None or isinstance(name, bool | list | dict):
            raise DataError(f"{file}: YAML reads the name of class {number} as {name!r}. Put it in quotes.")
    if settings.get("nc") not in (None, len(names)):
        raise DataError(f"{file}: 'nc' is {settings['nc']!r}, but there are {len(names)} names. Correct one of them.")
    return dict(sorted((int(number), str(name)) for number, name in names.items()))


def _located(entry: str, bases: list[Path]) -> Path | None:
    """A path that was written on another machine, or from another folder, is found by its end."""
    parts = Path(os.path.expanduser(entry.replace("\\", "/"))).parts
    for start in range(max(len(parts), 1)):
        for base in bases:
            if os.path.exists(path := base.joinpath(*parts[start:])):
                return path
        # A shorter end could be another split's.
        if not parts or read_name(parts[start]).plain:
            break
        if len(parts) - start == 2 and not read_name(Path(parts[-1]).stem).plain and parts[start] != "..":
            break
    return None


def _images_under(folder: Path) -> list[Path]:
    return [path for path in files_under(folder) if path.suffix.lower() != ".txt" and is_image(path)]


def _listed_images(file: Path, bases: list[Path]) -> list[Path]:
    images = []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if entry := line.strip():
            image = _located(entry, bases)
            if image is None:
                raise DataError(f"{file}, line {number}: there is no image {entry!r}. Add it, or remove the line.")
            images.append(image)
    return images


def _source(entry: str, bases: list[Path], file: Path) -> Path | None:
    source = _located(entry, bases)
    inside = file.parent / entry.removeprefix("../")  # Roboflow writes ../train/images for a folder beside the file
    if source and entry.startswith("../") and inside.exists() and not inside.samefile(source):
        warn(f"{file}: {entry!r} could be {inside} or {source}. The first is read.")
        return inside
    return source


def _described_splits(settings: dict[str, Any], file: Path) -> dict[str, list[Path]]:
    bases = list(dict.fromkeys([file.parent / os.path.expanduser(str(settings.get("path") or ".")), file.parent]))
    splits: dict[str, list[Path]] = {}
    for key, split in _SPLIT_KEYS.items():
        entries = settings.get(key) or []
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            source = _source(entry, bases, file)
            if source is None and split == "test":  # exports name a test split whether or not they have one
                warn(f"{file}: {key} is left out, since there is no {entry!r}.")
                continue
            if source is None:
                raise DataError(f"{file}: {key} is {entry!r}, but there is no such folder or list in {file.parent}.")
            if source.is_dir():
                images = _images_under(source)
                _warn_of_lone_labels(images)
            else:
                images = _listed_images(source, list(dict.fromkeys([source.parent, *bases])))
            if not images:
                raise DataError(f"{file}: {key} is {source}, which has no images.")
            splits.setdefault(split, []).extend(images)
    return splits


def _splits_by_folder(root: Path) -> dict[str, list[Path]]:
    images = _images_under(root)
    parts = {folder: folder.relative_to(root).parts for folder in {image.parent for image in images}}
    # Beside an `images` folder, other pictures are masks or previews.
    kept = {folder for folder in parts if _LABEL_FOLDER.keys() & parts[folder]} or set(parts)
    split_of = {folder: split_named_by(parts[folder]) for folder in kept}
    if "train" not in split_of.values():
        split_of = {folder: split or "train" for folder, split in split_of.items()}

    splits: dict[str, list[Path]] = {}
    for image in images:
        if split := split_of.get(image.parent):
            splits.setdefault(split, []).append(image)
    if left_out := _label_files([image for image in images if not split_of.get(image.parent)]):
        warn(
            f"{len(left_out)} labelled image(s) in {root} are left out, as they are in no split's folder: "
            f"{named(list(left_out))}. Move them, or name their folder in a data.yaml."
        )
    lists = [
        path for path in root.glob("*.txt") if read_name(path.stem).plain and read_name(path.stem).split != "train"
    ]
    if lists and set(splits) == {"train"}:
        warn(f"{named(sorted(lists))} in {root} is not used as a split. To use it, name it in a data.yaml.")
    _warn_of_lone_labels(images)
    return splits


def _label_folders(folder: Path) -> list[Path]:
    """Where the labels of the images in `folder` may be. Links are not followed: the labels lie beside the link."""
    parts = folder.parts
    places = [at for at, part in enumerate(parts) if part in _LABEL_FOLDER]
    mirrored = [Path(*parts[:at], _LABEL_FOLDER[parts[at]], *parts[at + 1 :]) for at in places[-1:]]
    return [each for each in (*mirrored, folder, folder / "labels") if each.is_dir()]


def _texts_for(folder: Path) -> list[dict[str, Path]]:
    """The text files of each label folder, by stem."""
    return [{path.stem: path for path in each.glob("[!.]*.[tT][xX][tT]")} for each in _label_folders(folder)]


def _label_files(images: list[Path]) -> dict[Path, Path]:
    """Of the images that have one."""
    texts = {folder: _texts_for(folder) for folder in {image.parent for image in images}}
    found = {image: [each[image.stem] for each in texts[image.parent] if image.stem in each] for image in images}
    if doubled := [files for files in found.values() if len(files) > 1]:
        warn(
            f"{len(doubled)} image(s) have two label files, as {doubled[0][0]} and {doubled[0][1]}. The first is read."
        )
    return {image: files[0] for image, files in found.items() if files}


def _warn_of_lone_labels(images: list[Path]) -> None:
    stems: dict[Path, set[str]] = {}
    for image in images:
        stems.setdefault(image.parent, set()).add(image.stem)
    lone = [
        path
        for folder in stems
        for texts in _texts_for(folder)
        for stem, path in sorted(texts.items())
        if stem not in stems[folder] and re.match(rb"\W*\d[\d.]*\s+-?[\d.]", path.read_bytes())
    ]
    if lone:
        warn(f"{len(lone)} label file(s) are left out, as no image has their name: {named(lone)} in {lone[0].parent}.")


def _row(line: str, where: str, form: _Format) -> tuple[int, list[float]]:
    """The label, and the corners as fractions of the image."""
    try:
        number, *values = map(float, line.split())
    except ValueError:
        raise DataError(f"{where}: {line.strip()[:80]!r} is not numbers with spaces between them.") from None
    values = values[:4] if form.keypoints else values
    if len(values) < 4 or len(values) % 2:
        raise DataError(
            f"{where} has {len(values) + 1} values. A row is a class number and then the centre's x and y, the width "
            "and the height, or the x and y of each corner of a polygon."
        )
    known = range(_MOST_UNNAMED) if form.places is None else form.places
    if not number.is_integer() or int(number) not in known:
        numbers = "are whole numbers from 0" if form.places is None else f"run from {min(known)} to {max(known)}"
        raise DataError(f"{where}: there is no class {number:g}. The classes {numbers}.")
    if not all(map(math.isfinite, values)):
        raise DataError(f"{where}: the box has a value that is not a finite number. Correct it or remove it.")
    if max(values) >= _SURELY_PIXELS:
        raise DataError(f"{where}: {max(values):g} looks like pixels. Divide by the image's width and height.")
    label = int(number) if form.places is None else form.places[int(number)]
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return label, [min(xs), min(ys), max(xs), max(ys)]
    x, y, width, height = values
    return label, [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _sample(image: Path, file: Path | None, form: _Format) -> BoxedImage:
    width, height = size = image_size(image)
    lines = read_text(file).splitlines() if file else []
    filled = {f"{file}, line {number}": line for number, line in enumerate(lines, start=1) if line.strip()}
    rows = [_row(line, where, form) for where, line in filled.items()]
    corners = [[x1 * width, y1 * height, x2 * width, y2 * height] for _, (x1, y1, x2, y2) in rows]
    labels = np.array([label for label, _ in rows], dtype=np.int64)
    return BoxedImage(image, size, checked_boxes(corners, size, list(filled)), labels, np.zeros(len(rows), dtype=bool))


def _samples(images: list[Path], split: str, form: _Format) -> list[BoxedImage]:
    images = list(dict.fromkeys(images))
    files = _label_files(images)
    if not files:
        raise DataError(
            f"None of the {split} images, such as {images[0]}, has a label file. Put a .txt of the same name beside "
            "each, or in a `labels` folder that mirrors `images`, or give a COCO JSON file, or leave this split out."
        )
    return [_sample(image, files.get(image), form) for image in images]


def read_yolo(root: Path, description: Path | None) -> Catalogue[BoxedImage]:
    """What the YAML file `description` does not say is taken from the folders and files in `root`."""
    settings = _parsed(description) if description else {}
    if not isinstance(settings, dict):
        raise DataError(f"{description} does not describe a data set: it needs keys such as 'train' and 'names'.")
    names = (
        _names_in_settings(settings, description) if description and settings.get("names") else _names_in_folder(root)
    )
    images = (_described_splits(settings, description) if description else {}) or _splits_by_folder(root)
    if not images:
        raise DataError(f"{root} has no COCO JSON file with boxes, and no images with YOLO labels.")

    places = {number: at for at, number in enumerate(names)} if names else None
    form = _Format(places, keypoints="kpt_shape" in settings)
    splits = {split: _samples(paths, split, form) for split, paths in images.items()}
    highest = max(sample.labels.max(initial=-1) for samples in splits.values() for sample in samples)
    if highest < 0:
        raise DataError(f"Every label file of {description or root} is empty. Export it with its boxes.")
    classes = list(names.values()) if names else [str(number) for number in range(highest + 1)]
    return Catalogue(classes, named=bool(names), splits=splits)
