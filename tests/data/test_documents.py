"""JSON Lines of text and of chats."""

import json

import pytest

from qat_harness.data.base import Sampling
from qat_harness.data.documents import language_data
from qat_harness.errors import DataError, HarnessWarning
from tests import language

TOKENIZER = language.tokenizer()
SAMPLING = Sampling(batch_size=4)


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]}


def read(folder, rows, length=64, tokenizer=TOKENIZER):
    for split in ("train", "val", "test"):
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return language_data(folder, SAMPLING, length, tokenizer, folder / "cache")


def test_only_the_answers_and_their_ends_are_learned(tmp_path):
    rows = [chat("cats", "cats sat", "mat 4?", "The mat"), chat("What?", "return x")]
    ((ids, labels),) = read(tmp_path, rows).test
    assert [TOKENIZER.decode(row[row >= 0]) for row in labels] == ["cats sat<|end|>The mat<|end|>", "return x<|end|>"]
    assert TOKENIZER.decode(ids[0]) + "\n" == TOKENIZER.apply_chat_template(rows[0]["messages"], tokenize=False)
    assert ((labels[:, :-1] == ids[:, 1:]) | (labels[:, :-1] < 0)).all()


def test_documents_end_with_the_end_token(tmp_path):
    ids, _ = next(iter(read(tmp_path, [{"text": "The cats"}, {"text": " "}, {"text": "sat on"}] * 9, 8).test))
    assert TOKENIZER.decode(ids.flatten()).startswith("The cats<|end|>sat on<|end|>The cats")


def test_a_file_as_windows_saves_it_is_the_same_data(tmp_path):
    rows = [chat("Ünï", "cats"), chat("a\u2028b", "mat")]
    clean = read(tmp_path, rows).fingerprint
    lines = [json.dumps({"Messages": row["messages"], "id": 1}, ensure_ascii=False) for row in rows]
    for path in tmp_path.iterdir():
        path.write_bytes(("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"))
    assert language_data(tmp_path, SAMPLING, 64, TOKENIZER, tmp_path).fingerprint == clean


def test_chats_that_are_cut_are_counted(tmp_path):
    with pytest.warns(HarnessWarning, match="1 of the 2 .* cut at 40 tokens, and 1 of those are left out"):
        assert len(next(iter(read(tmp_path, [chat("x", "y"), chat("?! " * 40, "y")], 40).test))[0]) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([chat("a", "b"), chat("a")], "jsonl.* 2 has no answer"),
        ([chat("a", "b"), {"text": "a"}], "jsonl.* 2 has no list of `messages`"),
        ([{"messages": [{"from": "human", "value": "a"}]}], "no `role` of"),
        ([{"prompt": "a"}], "keys are prompt"),
        ([chat("?! " * 80, "b")], "No .* chat reaches its answer within 64 tokens"),
    ],
)
def test_a_bad_row_is_named(rows, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read(tmp_path, rows)


def test_chats_need_a_template(tmp_path):
    with pytest.raises(DataError, match="no chat template"):
        read(tmp_path, [chat("a", "b")], tokenizer=None)
