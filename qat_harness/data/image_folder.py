"""A folder of images for each class. Images are read when needed, so memory does not grow with the set."""

import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from qat_harness.data.base import Data, ImageFormat, Sampling, balanced_order, digest, hold_out
from qat_harness.data.in_memory import Batches
from qat_harness.errors import DataError

_EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
SPLIT_NAMES = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

Samples = list[tuple[Path, int]]


def visible(folder: Path) -> list[Path]:
    """Sorted, without what operating systems and notebooks leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def _image_files(folder: Path) -> list[Path]:
    found = []
    for path in visible(folder):
        found += _image_files(path) if path.is_dir() else [path] if path.suffix.lower() in _EXTENSIONS else []
    return found


def _class_folders(folder: Path) -> dict[str, Path]:
    found = {unicodedata.normalize("NFC", path.name): path for path in visible(folder) if path.is_dir()}
    if not found:
        raise DataError(f"{folder} has no folders. It needs a folder of images for each class.")
    return dict(sorted(found.items()))


def _samples(folder: Path, classes: list[str]) -> Samples:
    samples = []
    for name, path in _class_folders(folder).items():
        if name not in classes:
            raise DataError(f"{path} is a class that the training set does not have.")
        if not (files := _image_files(path)):
            raise DataError(f"The class folder {path} has no images ({' '.join(sorted(_EXTENSIONS))}).")
        samples += [(file, classes.index(name)) for file in files]
    return samples


def _read(path: Path, wanted: ImageFormat, augment: bool) -> Tensor:
    assert wanted.size is not None
    with Image.open(path) as opened:
        opened.draft(None, (2 * wanted.size,) * 2)  # decodes a large JPEG at a fraction of its size
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA" if image.mode == "P" else image.mode).convert("L" if len(wanted.mean) == 1 else "RGB")
    area, x, y, mirror = torch.rand(4).tolist() if augment else (0, 0.5, 0.5, 1)
    side = min(image.size) * (math.sqrt(1 - 0.5 * area) if augment else min(wanted.crop, 1))
    left, top = x * (image.width - side), y * (image.height - side)
    image = image.resize((wanted.size,) * 2, Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return wanted.normalize(pixels.flip(2) if mirror < 0.5 else pixels)


class _Files(Dataset[Any]):
    def __init__(self, samples: Samples, wanted: ImageFormat, augment: bool) -> None:
        self.samples, self.wanted, self.augment = samples, wanted, augment

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, key: Any) -> tuple[Tensor, int] | DataError:
        (path, label), seed = self.samples[key[0]], key[1]
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                return _read(path, self.wanted, self.augment), label
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            # Returned, since an error raised in a worker comes back wrapped in a traceback.
            return DataError(f"The image {path} cannot be read: {error}")


def _collate(items: list[Any]) -> Any:
    return next((item for item in items if isinstance(item, DataError)), None) or default_collate(items)


class _Loader:
    """Each sample brings its own seed, so that the batches do not depend on the number of workers."""

    def __init__(self, files: _Files, sampling: Sampling, shuffle: bool = False) -> None:
        self.files, self.workers = files, sampling.num_workers
        self.batches = Batches(torch.arange(len(files)), self._keys, sampling.batch_size, shuffle)

    def _keys(self, indices: Tensor) -> list[tuple[int, int]]:
        seeds = torch.randint(2**31, indices.shape) if self.files.augment else indices
        return list(zip(indices.tolist(), seeds.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return self.picked(slice(None))

    def picked(self, picks: slice) -> Iterator[Any]:
        keys: Any = list(self.batches)[picks]
        workers = min(self.workers, len(keys) - 1)
        for batch in DataLoader(self.files, batch_sampler=keys, num_workers=workers, collate_fn=_collate):
            if isinstance(batch, DataError):
                raise batch
            yield batch


def _split(samples: Samples, fraction: float | None, cap: int | None = None) -> tuple[Samples, Samples]:
    """Those that stay, up to `cap` in all, and the `fraction` that is held out."""
    order = balanced_order(torch.tensor([label for _, label in samples]))[:cap]
    stay, held = (order, order[:0]) if fraction is None else hold_out(order, fraction)
    return [samples[at] for at in sorted(stay.tolist())], [samples[at] for at in sorted(held.tolist())]


def _check_header(path: Path) -> None:
    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"The image {path} cannot be read: {error}") from None


def image_folder(root: Path, sampling: Sampling, wanted: ImageFormat) -> Data:
    if not root.is_dir():
        raise DataError(f"dataset.root: there is no folder {root}.")
    folders = {
        SPLIT_NAMES[path.name.lower()]: path
        for path in visible(root)
        if path.is_dir() and path.name.lower() in SPLIT_NAMES
    }
    if "train" not in folders or not any(path.is_dir() for path in visible(folders["train"])):
        folders = {"train": root}  # a class may well be called "train"
    classes = list(_class_folders(folders["train"]))
    if len(classes) < 2:
        raise DataError(f"{folders['train']} has only the class folder {classes[0]!r}; at least two are needed.")
    found = {split: _samples(folder, classes) for split, folder in folders.items()}
    if "test" not in found and "val" in found:  # as in ImageNet: it is reported, so it must not also choose the epoch
        found["test"] = found.pop("val")
    if "test" not in found:
        found["train"], found["test"] = _split(found["train"], sampling.val_fraction)
    train, val = _split(found["train"], None if "val" in found else sampling.val_fraction, sampling.train_size)
    val = val or _split(found["val"], None, sampling.test_size)[0]
    test = _split(found["test"], None, sampling.test_size)[0]

    listing = []
    for path, label in (*train, *val, *test):
        _check_header(path)
        listing.append((str(path.relative_to(root)), label, path.stat().st_size, path.stat().st_mtime_ns))
    assert wanted.size is not None
    return Data(
        train=_Loader(_Files(train, wanted, sampling.augment), sampling, shuffle=True),
        calibration=_Loader(_Files(train, wanted, False), sampling, shuffle=True),
        val=_Loader(_Files(val, wanted, False), sampling),
        test=_Loader(_Files(test, wanted, False), sampling),
        fingerprint=digest(listing, len(train), len(val), wanted, sampling.batch_size, sampling.augment),
        shape=(len(wanted.mean), wanted.size, wanted.size),
        num_classes=len(classes),
    )
