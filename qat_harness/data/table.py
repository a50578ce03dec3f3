"""Labelled texts, or pairs of texts, from one table or from a folder of tables that are named for their splits."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from qat_harness.data.catalogue import Catalogue
from qat_harness.data.listing import files_under, named, visible
from qat_harness.data.split_names import read_name, words_of
from qat_harness.data.table_file import READERS, Table, check_size, place_of, read_file
from qat_harness.data.text_layout import splits_by_name
from qat_harness.errors import DataError, HarnessWarning

_LABELS = "label labels goldlabel class target category sentiment".split()
_TEXTS = (  # the first that a table has is taken
    "sentence1+sentence2 premise+hypothesis question1+question2 question+sentence question+passage text1+text2 "
    "texta+textb sentencea+sentenceb text+hypothesis text sentence review tweet comment message content"
).split()
_NOT_TEXT = {"id", "idx", "qid", "uid", "guid", "uuid", "index", "unnamed", "split", *_LABELS}
_NUMBER = re.compile(r"[+-]?((\d{1,15}([.,]\d*)?|\.\d+)(e[+-]?\d{1,2})?|nan|inf)", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+.*")
_UNLABELLED = ("", "-1", "-1.0")


@dataclass(frozen=True)
class Row:
    texts: tuple[str, ...]  # one or two
    label: int  # place in Catalogue.classes
    place: str  # for messages, as "data/dev.tsv, row 12"


class _Written(NamedTuple):
    """A row with its label as the file spells it."""

    texts: tuple[str, ...]
    label: str
    place: str


def _warn(message: str) -> None:
    warnings.warn(message, HarnessWarning, stacklevel=3)


def _tables_in(entry: Path) -> list[Path]:
    return [path for path in (files_under(entry) if entry.is_dir() else [entry]) if path.suffix.lower() in READERS]


def _table_files(root: Path) -> dict[str, list[Path]]:
    """The files of each split, with train first and test last."""
    if not root.exists():
        raise DataError(f"dataset.root: there is no file or folder {root}.")
    if not _tables_in(root):
        raise DataError(f"dataset.root: {root} neither is nor holds a table ({', '.join(READERS)}).")
    if root.is_file():
        return {"train": [root]}
    entries = [entry for entry in visible(root) if _tables_in(entry)]
    shards = {entry: read_name(_SHARD.sub("", entry.stem)) for entry in entries}
    splits = {entry: name.split for entry, name in shards.items() if name.plain} | splits_by_name(entries)
    if not splits and len(entries) == 1:
        return _table_files(entries[0])
    if not splits:
        raise DataError(
            f"{root} holds {named(entries)}, and none is named for a split. "
            "Name them train, val and test, or point dataset.root at one."
        )
    if skipped := [entry for entry in entries if entry not in splits]:
        _warn(f"Left out of {root}, as not named train, val or test: {named(skipped)}.")
    found = {}
    for split in ("train", "val", "test"):
        paths = [path for entry in entries if splits.get(entry) == split for path in _tables_in(entry)]
        if len({path.with_suffix("") for path in paths}) < len(paths):
            raise DataError(f"{root} holds its {split} split in more than one format: {named(paths)}. Keep one.")
        if paths:
            found[split] = paths
    return found


def _key(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).casefold()


def _has(table: Table, column: str) -> bool:
    return _key(column) in map(_key, table.columns)


def _position(table: Table, column: str, setting: str) -> int:
    exact = [at for at, name in enumerate(table.columns) if name == column]
    found = exact or [at for at, name in enumerate(table.columns) if _key(name) == _key(column)]
    if len(found) != 1:
        raise DataError(
            f"{table.path} has {'more than one' if found else 'no'} column {column!r}: its columns are "
            f"{table.columns}. Rename one, or set {setting}."
        )
    return found[0]


def _default_label(table: Table) -> str:
    for name in _LABELS:
        if _has(table, name):
            return name
    raise DataError(
        f"{table.path} has no column named as a label: its columns are {table.columns}. "
        "Start the file with the names of its columns, and set dataset.label_column to one of them."
    )


def _default_texts(table: Table, label_column: str) -> list[str]:
    others = [name for name in table.columns if _key(name) != _key(label_column)]
    for known in _TEXTS:
        if set(known.split("+")) <= set(map(_key, others)):
            return known.split("+")
    remaining = [name for name in others if name.strip(" #") and _NOT_TEXT.isdisjoint(words_of(name))]
    if len(remaining) not in (1, 2):
        raise DataError(
            f"It is not clear which column of {table.path} holds the text: its columns are {table.columns}. "
            "Set dataset.text_columns to one or two of them."
        )
    return remaining


def _as_text(cell: Any, place: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise DataError(f"{place} holds a {type(cell).__name__} where one text or one label belongs.")
    is_missing = cell is None or cell != cell  # NaN is how pandas writes a gap
    return "" if is_missing else str(cell)


def _is_unlabelled(table: Table, label_column: str) -> bool:
    if not _has(table, label_column):
        return True
    at = _position(table, label_column, "dataset.label_column")
    labels = (_as_text(cells[at], place_of(table.path, number)) for number, cells in table.rows.items())
    return all(label.strip() in _UNLABELLED for label in labels)


def _written_rows(table: Table, text_columns: Sequence[str], label_column: str) -> list[_Written]:
    positions = [_position(table, name, "dataset.text_columns") for name in text_columns]
    positions.append(_position(table, label_column, "dataset.label_column"))
    if len(set(positions)) < len(positions):
        raise DataError("dataset.text_columns and dataset.label_column name one column twice. Name each once.")
    rows = []
    for number, cells in table.rows.items():
        if all(cell in (None, "") for cell in cells):
            continue
        place = place_of(table.path, number)
        values = [_as_text(cells[at], place) for at in positions]
        for at, value in zip(positions, values, strict=True):
            if not value.strip():
                raise DataError(f"{place} has nothing under {table.columns[at]!r}. Fill it in, or delete the row.")
        label = unicodedata.normalize("NFC", " ".join(values[-1].split()))
        rows.append(_Written(tuple(values[:-1]), label, place))
    if not rows:
        raise DataError(f"{table.path} has no rows of data.")
    return rows


def _stored_names(tables: list[Table], label_column: str) -> list[str]:
    """The names that Parquet files give to their class numbers, if any."""
    stored = {}
    for table in tables:
        column = table.columns[_position(table, label_column, "dataset.label_column")]
        if column in table.class_names:
            stored[tuple(table.class_names[column])] = table.path
    if len(stored) > 1:
        raise DataError(f"{named(list(stored.values()))} name their classes differently. Save them with one list.")
    return list(next(iter(stored), ()))


def _whole_number(row: _Written) -> int:
    if not _NUMBER.fullmatch(row.label):
        raise DataError(
            f"{row.place} has the label {row.label[:40]!r}, but the labels before it are numbers. "
            "Check that file's header and labels, or move it away."
        )
    number = float(row.label.replace(",", "."))
    if not number.is_integer():
        raise DataError(f"{row.place} has the label {row.label}, which is no class. Use whole numbers or names.")
    return int(number)


def _numbered_classes(examples: list[_Written], names: list[str]) -> tuple[list[str], dict[str, int]]:
    """The classes, and the place among them of each spelling of a label."""
    numbers = {row.label: _whole_number(row) for row in examples}
    if not names:
        places = {number: at for at, number in enumerate(sorted(set(numbers.values())))}
        return list(map(str, places)), {label: places[number] for label, number in numbers.items()}
    for row in examples:
        if not 0 <= numbers[row.label] < len(names):
            raise DataError(
                f"{row.place} has the label {row.label}, but only 0 to {len(names) - 1} have a class name. "
                "Correct or delete such rows."
            )
    return names, numbers


def _worded_classes(examples: list[_Written]) -> tuple[list[str], dict[str, int]]:
    """As `_numbered_classes`. A class keeps its first spelling."""
    spellings = {row.label.casefold(): row.label for row in reversed(examples)}
    places = {folded: at for at, folded in enumerate(sorted(spellings))}
    return [spellings[folded] for folded in places], {row.label: places[row.label.casefold()] for row in examples}


def _catalogue(written: dict[str, list[_Written]], names: list[str]) -> Catalogue[Row]:
    examples: dict[str, _Written] = {}  # the first row with each spelling of a label
    for rows in written.values():
        for row in rows:
            examples.setdefault(row.label, row)
    first_split = next(iter(written.values()))
    worded = [row for row in first_split if not _NUMBER.fullmatch(row.label)]
    is_numbered = not worded
    if 0 < len(worded) < len(first_split) / 2:
        _warn(
            f"Most labels are numbers, but {worded[0].place} has {worded[0].label[:40]!r}, so all are read as names. "
            "If that label is a mistake, correct it."
        )
    firsts = list(examples.values())
    classes, places = _numbered_classes(firsts, names) if is_numbered else _worded_classes(firsts)
    splits = {split: [Row(row.texts, places[row.label], row.place) for row in rows] for split, rows in written.items()}
    return Catalogue(classes, bool(names) or not is_numbered, splits)


def read_table(
    root: Path, text_columns: Sequence[str] | None = None, label_column: str | None = None
) -> Catalogue[Row]:
    """The classes are those of all splits. Columns that are not given are found in the first file, for all files."""
    if text_columns is not None and len(text_columns) not in (1, 2):
        raise DataError(f"dataset.text_columns takes one or two names, not {list(text_columns)}.")
    files = _table_files(root)
    check_size(root, sum(path.stat().st_size for paths in files.values() for path in paths))
    tables = [(split, read_file(path)) for split, paths in files.items() for path in paths]
    _, first = tables[0]
    label_column = label_column or _default_label(first)
    text_columns = text_columns or _default_texts(first, label_column)

    written: dict[str, list[_Written]] = {}
    labelled = []
    for split, table in tables:
        if split == "test" and _is_unlabelled(table, label_column):
            _warn(f"{table.path} is left out: it has no labels under {label_column!r}.")
            continue
        written.setdefault(split, []).extend(_written_rows(table, text_columns, label_column))
        labelled.append(table)
    if not written:
        raise DataError(f"{root} has no labelled rows. Add a train or val file that has labels.")
    return _catalogue(written, _stored_names(labelled, label_column))
