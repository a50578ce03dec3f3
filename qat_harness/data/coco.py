"""Boxes in COCO's JSON format."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qat_harness.data.boxes import BoxedImage, checked_boxes, image_size, read_text, split_named_by, warn
from qat_harness.data.catalogue import Catalogue
from qat_harness.data.listing import named, subfolders
from qat_harness.data.split_names import read_name
from qat_harness.errors import DataError

_OTHER_TASK = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info)([_.-]|$)")
_NAMED_AS_BOXES = re.compile(r"instances|annotations|coco|^(result|train|val|valid|test)$")
_LISTS = ("images", "annotations", "categories")
_PROBES = 50  # how many of a file's images are looked for, to choose their folder


def _parsed(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise DataError(f"{file}, line {error.lineno}: this is not valid JSON ({error}). Export it again.") from error


def _holds_boxes(file: Path) -> bool:
    """Judged without parsing, which takes long for a large file."""
    if file.name.startswith(".") or _OTHER_TASK.match(file.stem.lower()):
        return False
    content = file.read_bytes()
    if sum(f'"{key}"'.encode() in content for key in _LISTS) >= 2:
        is_captions = b'"caption"' in content and b'"bbox"' not in content
        return not is_captions and b'"segments_info"' not in content
    if _NAMED_AS_BOXES.search(file.stem.lower()):
        _parsed(file)  # a damaged file must not pass for an unrelated one
    return False


def annotation_files(root: Path) -> list[Path]:
    """The JSON files with boxes in `root`, in its folders, and in their `annotations` folders."""
    inner = list(subfolders(root).values())
    folders = [root, *inner, *(folder / "annotations" for folder in inner)]
    return [file for folder in folders for file in sorted(folder.glob("*.[jJ][sS][oO][nN]")) if _holds_boxes(file)]


def _field(entry: Any, key: str, where: str) -> Any:
    if not isinstance(entry, dict) or entry.get(key) is None:
        raise DataError(f"{where} has no {key!r}, which the COCO format requires.")
    return entry[key]


def _id(entry: Any, key: str, where: str) -> str:
    """7, 7.0 and "7" are one id."""
    value = _field(entry, key, where)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _entries(document: Any, key: str, file: Path) -> list[Any]:
    entries = _field(document, key, str(file))
    if not isinstance(entries, list):
        raise DataError(f"{file}: {key!r} must be a list.")
    return entries


def _by_id(document: Any, key: str, file: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for at, entry in enumerate(_entries(document, key, file)):
        entry_id = _id(entry, "id", f"{file}, {key}[{at}]")
        if found.setdefault(entry_id, entry) != entry:
            raise DataError(f"{file}, {key}[{at}]: the id {entry_id} is used twice. Give each its own.")
    return found


def _image_folders(file: Path, split: str | None) -> Iterator[Path]:
    """Where the images of `file` may be, likeliest first."""
    beside = Path(os.path.abspath(file.parent))
    for base in (beside, beside.parent):
        for parent in filter(Path.is_dir, (base, base / "images", base / "data")):
            for name, folder in subfolders(parent).items():
                if file.stem.endswith(name) or (split and read_name(name).split == split):
                    yield from (folder, folder / "images")
            yield parent
    home = beside.parent if beside.name.lower() == "annotations" else beside
    yield from (folder for name, folder in subfolders(home).items() if not (split and read_name(name).split))


def _image_paths(file: Path, split: str | None, names: list[str]) -> list[Path]:
    """One folder serves the whole file, since splits often use the same file names."""
    folders = list(dict.fromkeys(_image_folders(file, split)))
    bare_names = [name.rpartition("/")[2] for name in names]  # exports keep the folders of another machine
    step = len(names) // _PROBES + 1
    for spelling in (names, bare_names):
        probes = spelling[::step]
        held = {folder: [name for name in probes if os.path.isfile(folder / name)] for folder in folders}
        best = max(folders, key=lambda folder: len(held[folder]))
        if not held[best]:
            continue
        probe = held[best][0]
        for other in folders:
            if held[other] == held[best] and not (other / probe).samefile(best / probe):
                warn(f"The images that {file} names are in both {best} and {other}. Those in the first are read.")
        return [best / name for name in spelling]
    raise DataError(
        f"{file}, images[0]: there is no image {names[0]!r} near this file. Put the images beside it, or in a folder "
        "named `images` or after the split."
    )


def _checked_size(image: dict[str, Any], path: Path, where: str) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise DataError(f"{where}: there is no image {path}. Add it, or remove it and its annotations.")
    size = image_size(path)
    stated = [_id(image, key, where) for key in ("width", "height") if image.get(key) is not None]
    if len(stated) == 2 and stated != [str(side) for side in size]:
        raise DataError(
            f"{where}: the size is given as {'×'.join(stated)}, but {path} is {size[0]}×{size[1]} when upright. "
            "If it was resized or turned after it was labelled, export the two together again."
        )
    return size


def _corners(annotation: Any, where: str) -> list[float]:
    bbox = _field(annotation, "bbox", where)
    try:
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else [])
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"{where}: 'bbox' is {bbox!r}. It must be four numbers: x, y, width and height.") from None
    return [x, y, x + width, y + height]


def _is_crowd(annotation: dict[str, Any], where: str) -> bool:
    value = annotation.get("iscrowd")
    if value not in (None, 0, 1, "0", "1"):
        raise DataError(f"{where}: 'iscrowd' is {value!r}. It must be 0 or 1.")
    return value in (1, "1")


def _annotations_by_image(
    annotations: list[Any], images: dict[str, Any], categories: dict[str, str], file: Path
) -> dict[str, list[tuple[str, Any]]]:
    """Each with the words that name it in a message."""
    found: dict[str, list[tuple[str, Any]]] = {image_id: [] for image_id in images}
    for at, annotation in enumerate(annotations):
        where = f"{file}, annotations[{at}]"
        if isinstance(annotation, dict) and "id" in annotation:
            where += f" (id {annotation['id']})"
        for key, known, listed_in in (("image_id", images, "images"), ("category_id", categories, "categories")):
            if _id(annotation, key, where) not in known:
                raise DataError(f"{where}: its {key} {annotation[key]!r} is not the id of any of the {listed_in!r}.")
        found[_id(annotation, "image_id", where)].append((where, annotation))
    return found


def _read_file(file: Path, split: str | None) -> tuple[dict[str, str], list[BoxedImage]]:
    """The name of each category id, and the images, whose labels are places among those ids."""
    document = _parsed(file)
    images = _by_id(document, "images", file)
    if split == "test" and not document.get("annotations"):
        warn(f"{file} is left out: it has no annotations to score against.")
        return {}, []
    categories = {
        category_id: str(_field(category, "name", f"{file}, category {category_id}")).strip()
        for category_id, category in _by_id(document, "categories", file).items()
    }
    annotations = _entries(document, "annotations", file)
    if not annotations:
        raise DataError(f"{file} has no annotations. Export it with its boxes, or move it away.")
    by_image = _annotations_by_image(annotations, images, categories, file)
    places = {category_id: at for at, category_id in enumerate(categories)}
    names = [str(_field(image, "file_name", f"{file}, image {image_id}")) for image_id, image in images.items()]
    paths = _image_paths(file, split, [name.replace("\\", "/") for name in names])

    samples = []
    for (image_id, image), path in zip(images.items(), paths, strict=True):
        size = _checked_size(image, path, f"{file}, image {image_id}")
        rows = by_image[image_id]
        boxes = checked_boxes([_corners(each, where) for where, each in rows], size, [where for where, _ in rows])
        labels = np.array([places[_id(each, "category_id", where)] for where, each in rows], dtype=np.int64)
        crowd = np.array([_is_crowd(each, where) for where, each in rows], dtype=bool)
        samples.append(BoxedImage(path, size, boxes, labels, crowd))
    if all(sample.boxes.max(initial=0) <= 1 for sample in samples):
        warn(f"Every box in {file} lies within the first pixel. COCO's boxes are in pixels, not fractions.")
    return categories, samples


def _classes(tables: list[dict[str, str]]) -> list[str]:
    """Each name once, in the order of the id that it first has."""
    first_ids: dict[str, str] = {}
    for table in tables:
        for category_id, name in table.items():
            first_ids.setdefault(name, category_id)
    if all(re.fullmatch(r"-?\d+", category_id) for category_id in first_ids.values()):
        return sorted(first_ids, key=lambda name: int(first_ids[name]))
    return sorted(first_ids, key=lambda name: first_ids[name])


def read_coco(files: list[Path], root: Path) -> Catalogue[BoxedImage]:
    """The names of `files`, and of their folders below `root`, give the splits."""
    split_of = {file: split_named_by([file.stem, *file.parent.relative_to(root).parts]) for file in files}
    unnamed = [file for file in files if split_of[file] is None]
    if unnamed and "train" in split_of.values():  # often the whole set, from before it was split
        warn(f"{named(unnamed)} in {root} is left out: its name gives no split. To use it, end the name in _train.")
        files = [file for file in files if split_of[file]]
    files = sorted(files, key=lambda file: split_of[file] not in ("train", None))
    read = {file: _read_file(file, split_of[file]) for file in files}
    classes = _classes([categories for categories, _ in read.values()])
    place_of = {name: at for at, name in enumerate(classes)}

    splits: dict[str, list[BoxedImage]] = {}
    source: dict[tuple[str, Path], Path] = {}
    for file, (categories, samples) in read.items():
        split = split_of[file] or "train"
        if samples and split in splits:
            warn(f"{file} is not the only file of the {split} split. They are read together.")
        places = np.array([place_of[name] for name in categories.values()], dtype=np.int64)
        for sample in samples:
            if earlier := source.get((split, sample.path)):
                raise DataError(
                    f"{file} lists {sample.path}, which {earlier} has listed already. Keep one entry for each image, "
                    "or point dataset.root at one file."
                )
            source[split, sample.path] = file
            sample.labels[:] = places[sample.labels]
            splits.setdefault(split, []).append(sample)
    if not splits:
        raise DataError(f"There are no annotations in {named(files)} in {root}.")
    return Catalogue(classes, named=True, splits=splits)
