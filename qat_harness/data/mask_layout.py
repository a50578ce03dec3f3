"""Which mask belongs to which image, and which split each pair is in."""

import re
import unicodedata
import warnings
from pathlib import Path

from qat_harness.data.image_file import is_image
from qat_harness.data.listing import files_under, named, subfolders
from qat_harness.data.split_names import read_name, words_of
from qat_harness.errors import DataError, HarnessWarning

Pairs = list[tuple[Path, Path]]  # an image and its mask

_MASK_WORDS = "masks?|annotations?|ann|labels?|gt|groundtruth|segmentations?|seg"
_MASK_FOLDER = re.compile(rf".*({_MASK_WORDS})(dir|images?)?")
_IMAGE_FOLDER = re.compile(r".*(images?|imgs?|photos?)(dir)?")
_MASK_ENDING = re.compile(rf"[ ._-]({_MASK_WORDS})$")


def read_lines(path: Path) -> list[str]:
    """Stripped, up to the last that is not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 (at byte {error.start}). Save it again as UTF-8.") from None
    return [line.strip() for line in text.strip().splitlines()]


def _role(folder: Path) -> str | None:
    """`PedMasks` holds masks, and `train_images` holds images."""
    name = "".join(word for word in words_of(folder.name) if not read_name(word).plain)
    if _MASK_FOLDER.fullmatch(name):
        return "masks"
    return "images" if _IMAGE_FOLDER.fullmatch(name) else None


def _pictures(folder: Path) -> list[Path]:
    return [path for path in files_under(folder) if is_image(path)]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _by_key(paths: list[Path], folder: Path) -> dict[str, Path]:
    """By their path within `folder`, without the suffix."""
    found: dict[str, Path] = {}
    for path in paths:
        other = found.setdefault(_key(path.relative_to(folder).with_suffix("").as_posix()), path)
        if other != path:
            raise DataError(f"{other} and {path} have one name, so they cannot be told apart. Rename or remove one.")
    return found


def _matched(images: dict[str, Path], masks: dict[str, Path]) -> dict[str, tuple[Path, Path]]:
    """Every mask with its image, by the image's key."""
    pairs: dict[str, tuple[Path, Path]] = {}
    for mask_key, mask in masks.items():
        key = mask_key if mask_key in images else _MASK_ENDING.sub("", mask_key)
        if key not in images:
            raise DataError(f"The mask {mask} has no image. Name it as its image, with or without _mask, or remove it.")
        if key in pairs:
            raise DataError(f"{images[key]} has two masks, {pairs[key][1]} and {mask}. Remove one.")
        pairs[key] = (images[key], mask)
    return pairs


def _is_voc(folder: Path) -> bool:
    return (folder / "JPEGImages").is_dir() and (folder / "SegmentationClass").is_dir()


def _voc_pairs(root: Path) -> dict[str, Pairs]:
    images, masks = (_by_key(_pictures(root / name), root / name) for name in ("JPEGImages", "SegmentationClass"))
    pairs = _matched(images, masks)
    lists = {split: root / "ImageSets" / "Segmentation" / f"{split}.txt" for split in ("train", "val", "test")}
    found = {}
    for split, path in lists.items():
        if not path.is_file():
            continue
        names = list(filter(None, read_lines(path)))
        if missing := [name for name in names if _key(name) not in images]:
            raise DataError(f"{path} lists {missing[0]!r}, which is not in JPEGImages. Add it, or delete that line.")
        found[split] = [pairs[key] for key in map(_key, names) if key in pairs]
    return found or {"train": list(pairs.values())}


def _parts(folder: Path, split: str | None = None, role: str | None = None) -> list[tuple[str, str, Path]]:
    """The folders of images and of masks, each after its split and role. Either may be named above the other."""
    if split and role:
        return [(split, role, folder)]
    found = []
    below = []
    for name, child in subfolders(folder).items():
        says = read_name(name)
        child_role = None if role else _role(child)
        child_split = says.split if not split and (says.plain or child_role) else None
        if child_role or child_split:
            found += _parts(child, split or child_split, role or child_role)
            below.append(child)
    if role and not below:
        return [("train", role, folder)]
    if role and (strays := [path for path in _pictures(folder) if set(below).isdisjoint(path.parents)]):
        raise DataError(f"{strays[0]} is in none of the split folders {named(below)}. Move it into one.")
    return found


def _folder_pairs(root: Path) -> dict[str, Pairs]:
    files: dict[tuple[str, str], dict[str, Path]] = {}
    folders: dict[tuple[str, str], Path] = {}
    for split, role, folder in _parts(root):
        if pictures := _pictures(folder):
            other = folders.setdefault((split, role), folder)
            if other != folder:
                raise DataError(f"Both {other} and {folder} could hold the {split} {role}. Move one away.")
            files[split, role] = _by_key(pictures, folder)
    if {role for _, role in files} != {"images", "masks"}:
        return {}
    found = {}
    for split in ("train", "val", "test"):
        images, masks = files.get((split, "images"), {}), files.get((split, "masks"), {})
        if split == "test" and images and not masks:
            warnings.warn(f"{folders[split, 'images']} is left out: it has no masks.", HarnessWarning, stacklevel=2)
            continue
        pairs = _matched(images, masks)
        if bare := [path for key, path in images.items() if key not in pairs]:
            raise DataError(f"{len(bare)} image(s) have no mask, the first being {bare[0]}. Add or remove them.")
        found[split] = [pairs[key] for key in images]
    return found


def set_folder(root: Path) -> Path:
    """`root`, or the folder that it only wraps, as VOCdevkit wraps VOC2012."""
    if not root.is_dir():
        raise DataError(f"dataset.root: there is no folder {root}.")
    inside = list(subfolders(root).values())
    years = list(filter(_is_voc, inside))
    if _is_voc(root) or _parts(root):
        return root
    if len(years) > 1:
        raise DataError(f"{root} holds several sets: {named(years)}. Point dataset.root at one.")
    inside = years or inside
    return set_folder(inside[0]) if len(inside) == 1 else root


def mask_pairs(folder: Path) -> dict[str, Pairs]:
    """The pairs of each split that has any. Where nothing names a split, all are in train."""
    found = _voc_pairs(folder) if _is_voc(folder) else _folder_pairs(folder)
    if not any(found.values()):
        raise DataError(
            f"{folder} has no images with masks. Put them in images/ and masks/ under the same names, with any "
            "train, val and test folders above or below those two, or use the layout of Pascal VOC."
        )
    return {split: pairs for split, pairs in found.items() if pairs}
