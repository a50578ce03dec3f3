"""Text past the size that is tokenized in memory."""

import json

import pytest
import torch

from qat_harness.data import corpus, documents
from qat_harness.data.base import Sampling
from qat_harness.errors import DataError
from tests import language


def read(path, tokenizer=None):
    data = documents.language_data(path, Sampling(batch_size=4), 16, tokenizer, path.parent / "cache")
    return data.fingerprint, torch.cat([ids for split in (data.val, data.test) for ids, _ in split])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_it_gives_the_same_tokens_and_is_tokenized_once(name, tmp_path, monkeypatch):
    rows = "\n".join(json.dumps({"text": line}) for line in language.TEXT.split("\n\n"))
    (path := tmp_path / name).write_text(language.TEXT if name == "a.txt" else rows, "utf-8-sig", newline="\r\n")
    tokenizer = None if name == "a.txt" else language.tokenizer()
    _, in_memory = read(path, tokenizer)
    monkeypatch.setattr(documents, "LARGEST_TEXT", 1000)
    monkeypatch.setattr(corpus, "_PIECE", 500)
    fingerprint, mapped = read(path, tokenizer)
    assert torch.equal(mapped, in_memory) and mapped.dtype == torch.int64

    (stored,) = (tmp_path / "cache").glob("*.bin")
    written = stored.stat().st_mtime_ns
    assert read(path, tokenizer)[0] == fingerprint and stored.stat().st_mtime_ns == written
    assert read(path, language.tokenizer("gpt2"))[0] != fingerprint


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [("a.txt", "é".encode("cp1252"), "not UTF-8"), ("a.txt", b"\0", "NUL"), ("a.jsonl", b'{"a": 1}\n', "row 1 has no")],
)
def test_a_bad_file_is_named_and_leaves_no_tokens(name, saved, message, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "LARGEST_TEXT", 10)
    (tmp_path / name).write_bytes(saved * 100)
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)
    assert not list((tmp_path / "cache").glob("*.bin"))
