"""Which files of a text folder make which split."""

import re
import warnings
from pathlib import Path

from qat_harness.data.listing import files_under, named, visible
from qat_harness.data.split_names import read_name, words_of
from qat_harness.errors import DataError, HarnessWarning

JSON_LINES = (".jsonl", ".ndjson")
_SUFFIXES = (".txt", ".md", ".raw", ".tokens", *JSON_LINES)
_ABOUT_THE_DATA = re.compile(
    r"(.* )?(read ?me|licen[cs]es?)( .*)?"
    r"|copying|copyright|notice|authors|citation|change ?log|changes|contributing|requirements|manifest"
    r"|data(set)? ?(card|sheet|info)|(md|sha|check) ?sums?"
)


def _is_text(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not _ABOUT_THE_DATA.fullmatch(" ".join(words_of(path.stem)))


def splits_by_name(entries: list[Path]) -> dict[Path, str]:
    """The split of each file or folder whose name leaves no doubt of it."""
    stems = {path: path.name if path.is_dir() else path.stem for path in entries}
    names = {path: read_name(stem) for path, stem in stems.items()}
    found = {}
    for path, name in names.items():
        if name.split is None:
            continue
        ends_in_split = re.search(r"[._-](train|training|val|valid|validation|test)$", stems[path].lower())
        if name.plain or ends_in_split or any(map(name.pairs_with, names.values())):
            found[path] = name.split
    return found


def _warn(message: str) -> None:
    warnings.warn(message, HarnessWarning, stacklevel=3)


def text_files(root: Path) -> dict[str, list[Path]]:
    """The files of each split, named as in `dev.txt`, `wiki.test.txt` or `test/1.txt`. Other text is trained on."""
    if not root.exists():
        raise DataError(f"dataset.root: there is no file or folder {root}.")
    if root.is_file():
        return {"train": [root]}
    entries = [path for path in visible(root) if path.is_dir() or _is_text(path)]
    splits = splits_by_name(entries)
    unnamed = [path for path in entries if path not in splits and not path.is_dir()]
    found: dict[str, list[Path]] = {}
    for entry in sorted([*splits, *unnamed]):
        for path in filter(_is_text, files_under(entry) if entry.is_dir() else [entry]):
            found.setdefault(splits.get(entry, "train"), []).append(path)
    plain = {split: [each for each in paths if each.suffix.lower() not in JSON_LINES] for split, paths in found.items()}
    if any(plain.values()):  # beside which JSON Lines may well be about the text
        found = {split: paths for split, paths in plain.items() if paths}
        unnamed = [path for path in unnamed if path.suffix.lower() not in JSON_LINES]
    if "train" not in found:
        raise DataError(
            f"{root} has no training text: no {' or '.join(_SUFFIXES)} file other than val, test and the likes of "
            "README. Add a train.txt, or point dataset.root at one file."
        )

    if skipped := sorted(set(files_under(root)).difference(*found.values())):
        _warn(
            f"{len(skipped)} file(s) in {root} are left out: {named(skipped)}. To train on one, put it directly in "
            "that folder, under a name such as train_2.txt."
        )
    has_own_train = "train" in splits.values()
    if doubtful := [path for path in unnamed if has_own_train or read_name(path.stem).split in ("val", "test")]:
        _warn(
            f"{len(doubtful)} file(s) in {root} are trained on, though their names leave that in doubt: "
            f"{named(doubtful)}. End each name in _train, _val or _test, or move the file away."
        )
    return found
