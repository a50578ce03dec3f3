"""Which format a set of images with boxes is in."""

from itertools import combinations
from pathlib import Path

from qat_harness.data.boxes import BoxedImage, warn
from qat_harness.data.catalogue import Catalogue
from qat_harness.data.coco import annotation_files, read_coco
from qat_harness.data.listing import named
from qat_harness.data.yolo import YAML_SUFFIXES, description_in, read_yolo
from qat_harness.errors import DataError


def _read_file(file: Path) -> Catalogue[BoxedImage]:
    if file.suffix.lower() == ".json":
        return read_coco([file], file.parent)
    if file.suffix.lower() in YAML_SUFFIXES:
        return read_yolo(file.parent, file)
    raise DataError(f"dataset.root: {file} is not a folder, a COCO .json file or a YOLO .yaml file.")


def _read_folder(root: Path) -> Catalogue[BoxedImage]:
    description = description_in(root)
    files = annotation_files(root)
    if not files:
        return read_yolo(root, description)
    has_yolo_labels = any(root.glob("labels/**/*.txt")) or any(root.glob("*/labels/**/*.txt"))
    if description and has_yolo_labels:
        warn(f"{description} is read, and not {named(files)}. To read the JSON instead, point dataset.root at it.")
        return read_yolo(root, description)
    if description or has_yolo_labels:
        warn(f"{named(files)} in {root} is read, and no YOLO labels. For those, point dataset.root at a data.yaml.")
    return read_coco(files, root)


def _warn_of_shared_images(splits: dict[str, list[BoxedImage]]) -> None:
    paths = {split: {sample.path for sample in samples} for split, samples in splits.items()}
    for first, second in combinations(paths, 2):
        if shared := sorted(paths[first] & paths[second]):
            warn(f"{len(shared)} image(s) are in both {first} and {second}, which flatters the score: {named(shared)}.")


def read_boxes(root: Path) -> Catalogue[BoxedImage]:
    """Lists and checks a folder in the COCO or YOLO format, or one JSON or YAML file. Reads only image headers."""
    if not root.exists():
        raise DataError(f"dataset.root: there is no file or folder {root}.")
    try:
        catalogue = _read_folder(root.absolute()) if root.is_dir() else _read_file(root.absolute())
    except OSError as error:
        raise DataError(f"{error.filename or root} cannot be read: {error.strerror}.") from error
    _warn_of_shared_images(catalogue.splits)
    return catalogue
