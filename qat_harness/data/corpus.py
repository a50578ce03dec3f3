"""Text that is too large for memory: it is tokenized once, a piece at a time, into a file that is then mapped."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from qat_harness.data.base import digest
from qat_harness.data.table_file import place_of
from qat_harness.data.text_layout import JSON_LINES
from qat_harness.errors import DataError
from qat_harness.files import replacing

_PIECE = 2**20  # characters, and then up to the end of the line
_VERSION = 1


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8. Save it again as UTF-8.") from None


def _text_of(line: str, place: str) -> str:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise DataError(f"{place} is not JSON: {error}") from None
    text = {key.strip().lower(): value for key, value in row.items()}.get("text") if isinstance(row, dict) else None
    if not isinstance(text, str):
        raise DataError(f'{place} has no {{"text": "..."}}. Chats are read into memory, up to 256 MiB of them.')
    return text


def _pieces(path: Path, ending: str) -> Iterator[str]:
    with _opened(path) as file:
        if path.suffix.lower() in JSON_LINES:
            texts = (_text_of(line, place_of(path, number)) for number, line in enumerate(file, 1) if line.strip())
            yield from (text + ending for text in texts if text.strip())
            return
        while piece := file.read(_PIECE) + file.readline(_PIECE):
            if "\0" in piece:
                raise DataError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it again as UTF-8.")
            yield piece


def _contents(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Corpus(NamedTuple):
    encode: Callable[[str], list[int]]
    tokenizer: str  # changes when `encode` does
    ending: str  # of a document
    folder: Path

    def tokens(self, paths: list[Path]) -> tuple[Tensor, str]:
        """With a name that changes when they do."""
        key = digest(_VERSION, self.tokenizer, self.ending, *map(_contents, paths)).ljust(24, "0")
        stored = self.folder / f"tokens-{key}.bin"
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "locks" / f"{stored.stem}.lock"):
            if not stored.exists():
                with replacing(stored) as scratch, scratch.open("wb") as file:
                    for piece in (piece for path in paths for piece in _pieces(path, self.ending)):
                        file.write(np.array(self.encode(piece), np.int32).data)
            return torch.from_file(str(stored), size=stored.stat().st_size // 4, dtype=torch.int32), key
