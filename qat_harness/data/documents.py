"""Text for a language model, which may also come as JSON Lines of `text` or of chat `messages`."""

from functools import partial
from pathlib import Path
from typing import Any

from qat_harness.data.base import Data, Sampling, digest
from qat_harness.data.chats import chat_data
from qat_harness.data.corpus import Corpus
from qat_harness.data.table_file import Table, place_of, read_file
from qat_harness.data.text import LARGEST_TEXT, as_bytes, read_text, text_data
from qat_harness.data.text_layout import JSON_LINES, text_files
from qat_harness.errors import DataError


def _column(table: Table, name: str) -> dict[str, Any]:
    """Its cells, by their place. Keys may be in any case."""
    places = [at for at, column in enumerate(table.columns) if column.strip().lower() == name]
    cells = {number: [row[at] for at in places if row[at] is not None] for number, row in table.rows.items()}
    return {place_of(table.path, number): found[0] if found else None for number, found in cells.items()}


def _documents(table: Table) -> list[str]:
    found = _column(table, "text")
    for place, text in found.items():
        if not isinstance(text, str):
            raise DataError(
                f'{place} has neither {{"text": "..."}} nor {{"messages": [...]}}. '
                f"The file's keys are {', '.join(table.columns)}."
            )
    return [text for text in found.values() if text.strip()]


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _identity(tokenizer: Any) -> str:
    if tokenizer is None:
        return "bytes"
    return digest(tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items()))


def language_data(root: Path, sampling: Sampling, length: int, tokenizer: Any, cache: Path) -> Data:
    """With no `tokenizer`, the tokens are bytes. Those of a large text are kept in `cache`."""
    files = text_files(root)
    paths = [path for each in files.values() for path in each]
    encode = as_bytes if tokenizer is None else partial(_encode, tokenizer)
    ending = getattr(tokenizer, "eos_token", None) or "\n\n"
    if sum(path.stat().st_size for path in paths) > LARGEST_TEXT:
        corpus = Corpus(encode, _identity(tokenizer), ending, cache)
        return text_data(root, sampling, length, encode, mapped=corpus.tokens)
    tables = {path: read_file(path) for path in paths if path.suffix.lower() in JSON_LINES}
    chats = {path: _column(table, "messages") for path, table in tables.items()}
    if any(each is not None for found in chats.values() for each in found.values()):
        by_split = {
            split: {at: chat for path in own for at, chat in chats[path].items()} for split, own in files.items()
        }
        return chat_data(by_split, sampling, length, tokenizer)

    def read(path: Path) -> str:
        return "".join(text + ending for text in _documents(tables[path])) if path in tables else read_text(path)

    return text_data(root, sampling, length, encode, read)
