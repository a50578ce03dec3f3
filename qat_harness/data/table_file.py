"""One CSV, TSV, JSON Lines or Parquet file, as named columns and numbered rows."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qat_harness.data.text import LARGEST_TEXT, read_utf8
from qat_harness.errors import DataError

_Rows = dict[int, Sequence[Any]]  # by their number in the file, from 1

# Excel's hint of the delimiter, comments, and a title of one cell with a blank row under it.
_ABOVE_THE_HEADER = re.compile(r"(sep=.\n|# .*\n|([^,;\t\n]+[,;\t]*\n)?[,;\t ]*\n)*")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: _Rows  # each with a cell for every column
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of the columns that hold places in such a list


def place_of(path: Path, number: int) -> str:
    return f"{path}, row {number}"


def check_size(source: Path, size: int) -> None:
    if size > LARGEST_TEXT:
        raise DataError(f"{source} holds {size >> 20} MiB of text; the limit is {LARGEST_TEXT >> 20} MiB.")


def _filled(rows: Sequence[Sequence[str]]) -> _Rows:
    return {number: cells for number, cells in enumerate(rows, 1) if "".join(cells).strip()}


def _quoted_rows(path: Path, text: str, delimiter: str, spaced: bool = False) -> _Rows:
    csv.field_size_limit(LARGEST_TEXT)
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True))
    except csv.Error:
        raise DataError(
            f"{place_of(path, len(rows) + 1)} has a quote that does not close at the end of its cell. "
            "Put the whole cell in quotes, and double each quote inside it."
        ) from None
    return _filled(rows)


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _tabbed_rows(path: Path, text: str) -> _Rows:
    """A spreadsheet quotes some cells, while in GLUE a quote is a character like any other."""
    lines = _filled([line.split("\t") for line in text.split("\n")])
    if len({len(cells) for cells in lines.values()}) == 1:  # every line is a row, whatever its quotes
        has_stray_quotes = any('"' in cell and not _is_quoted(cell) for cells in lines.values() for cell in cells)
        return lines if has_stray_quotes else _quoted_rows(path, text, "\t")
    try:
        rows = _quoted_rows(path, text, "\t")
    except DataError:
        return lines
    joins_rows = any("\t" in cell and "\n" in cell for cells in rows.values() for cell in cells)
    return lines if joins_rows else rows


def _delimited_rows(path: Path) -> tuple[_Rows, str]:
    """From the header on, and the delimiter."""
    whole = read_utf8(path)
    body = _ABOVE_THE_HEADER.sub("", whole, count=1)
    text = "\n" * whole.count("\n", 0, len(whole) - len(body)) + body  # rows keep their numbers
    header = body.partition("\n")[0]
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    if delimiter == "\t":
        return _tabbed_rows(path, text), delimiter
    return _quoted_rows(path, text, delimiter, spaced=f"{delimiter} " in header), delimiter


def _read_delimited(path: Path) -> Table:
    rows, delimiter = _delimited_rows(path)
    if not rows:
        return Table(path, [], {})
    header = rows[min(rows)]
    rows = {number: cells for number, cells in rows.items() if cells != header}  # joined files repeat it
    columns = list(header)
    while not columns[-1].strip():
        columns.pop()
    width = len(columns)
    for number, cells in rows.items():
        if len(cells) < width or "".join(cells[width:]).strip():
            raise DataError(
                f"{place_of(path, number)} has {len(cells)} cell(s), but the header has {width}: {columns}. "
                f"Start the file with the names of its columns, and put quotes around a text that holds {delimiter!r}."
            )
    return Table(path, columns, {number: cells[:width] for number, cells in rows.items()})


def _read_json_lines(path: Path) -> Table:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # numbers keep their spelling
    records = {}
    for number, line in enumerate(read_utf8(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            records[number] = decoder.decode(line)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{place_of(path, number)} is not JSON ({error.msg}: character {error.colno}). "
                "Write one whole object on each line."
            ) from None
        if not isinstance(records[number], dict):
            raise DataError(f'{place_of(path, number)} is not an object such as {{"text": "good", "label": 1}}.')
    columns = list(dict.fromkeys(key for record in records.values() for key in record))
    return Table(path, columns, {number: [record.get(key) for key in columns] for number, record in records.items()})


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Of each `ClassLabel` column, as Hugging Face's `datasets` stores them."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {column: each["names"] for column, each in features.items() if isinstance(each, dict) and "names" in each}


def _read_parquet(path: Path) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"Reading {path} needs pyarrow. Install qat_harness with its `parquet` extra.") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_size(path, sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)))
            table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet ({error}). Download or write it again.") from None
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return Table(path, table.column_names, dict(enumerate(rows, 1)), _class_names(table.schema.metadata or {}))


READERS: dict[str, Callable[[Path], Table]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}


def read_file(path: Path) -> Table:
    """By its suffix, which is one of `READERS`. The table has at least one row."""
    try:
        table = READERS[path.suffix.lower()](path)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    if not table.rows:
        raise DataError(f"{path} has no rows of data.")
    return table
