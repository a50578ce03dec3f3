"""How a folder of images is laid out: its splits, and its classes if it has any. It imports no torch."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

from qat_harness.errors import DataError

_EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
SPLIT_NAMES = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
NO_LABEL = 0  # what stands beside each image where there are no classes

Samples = list[tuple[Path, int]]


def visible(folder: Path) -> list[Path]:
    """Sorted, without what operating systems and notebooks leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _EXTENSIONS and not path.is_dir()


def _image_files(folder: Path) -> list[Path]:
    found = []
    for path in visible(folder):
        if path.is_dir():
            found += _image_files(path)
        elif _is_image(path):
            found.append(path)
    return found


def _some_image_files(folder: Path, kind: str) -> list[Path]:
    if not (files := _image_files(folder)):
        raise DataError(f"The {kind} {folder} has no images ({' '.join(sorted(_EXTENSIONS))}).")
    return files


def _subfolders(folder: Path) -> dict[str, Path]:
    found = {unicodedata.normalize("NFC", path.name): path for path in visible(folder) if path.is_dir()}
    return dict(sorted(found.items()))


def loose_images(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if _is_image(path)]


@dataclass(frozen=True)
class Layout:
    splits: dict[str, Path]  # `train`, and those of `val` and `test` that are there
    classes: list[str]  # sorted; empty if the images have no labels

    def samples(self, split: str) -> Samples:
        """Each image with its class's place in `classes`."""
        folder = self.splits[split]
        if not self.classes:
            return [(file, NO_LABEL) for file in _some_image_files(folder, "folder")]
        if not (class_folders := _subfolders(folder)):
            raise DataError(f"{folder} has no folders. It needs a folder of images for each class.")
        samples = []
        for name, path in class_folders.items():
            if name not in self.classes:
                raise DataError(f"{path} is a class that the training set does not have.")
            label = self.classes.index(name)
            samples += [(file, label) for file in _some_image_files(path, "class folder")]
        return samples


def _splits(root: Path) -> dict[str, Path]:
    folders = _subfolders(root)
    splits = {SPLIT_NAMES[name.lower()]: path for name, path in folders.items() if name.lower() in SPLIT_NAMES}
    # A class may well be called "train", beside "bus" and "car".
    if "train" in splits and (len(splits) == len(folders) or _subfolders(splits["train"])):
        return splits
    return {"train": root}


def layout_of(root: Path) -> Layout:
    if not root.is_dir():
        raise DataError(f"dataset.root: there is no folder {root}.")
    splits = _splits(root)
    train = splits["train"]
    classes = list(_subfolders(train))
    if len(classes) == 1:
        raise DataError(
            f"{train} has only the class folder {classes[0]!r}; at least two are needed. "
            "Images with no labels go in one folder that has no folders inside."
        )
    return Layout(splits, classes)
