"""UTF-8 text, cut into sequences of tokens for causal language modelling."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qat_harness.data.base import Data, Sampling, digest, hold_out
from qat_harness.data.in_memory import Batches
from qat_harness.data.text_layout import text_files
from qat_harness.errors import DataError

LARGEST_TEXT = 2**28  # bytes in all; it is tokenized in memory


def as_bytes(text: str) -> list[int]:
    """The tokens of a model that brings no tokenizer: 256 of them."""
    return list(text.encode())


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 (at byte {error.start}). Save it again as UTF-8.") from None
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it again as UTF-8.")
    return text.rstrip() + "\n"


def _batch(sequences: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return sequences[indices, :-1], sequences[indices, 1:]


def text_data(
    root: Path,
    sampling: Sampling,
    length: int,
    encode: Callable[[str], list[int]],
    read: Callable[[Path], str] = read_text,
) -> Data:
    """Batches are `(tokens, next tokens)`. A missing split is cut from the end of the training text."""
    files = text_files(root)
    size = sum(path.stat().st_size for paths in files.values() for path in paths)
    if size > LARGEST_TEXT:
        raise DataError(f"{root} holds {size >> 20} MiB of text; the limit is {LARGEST_TEXT >> 20} MiB.")
    found = {}
    for split, paths in files.items():
        tokens = torch.tensor(encode("".join(map(read, paths))))
        missing_splits = 3 - len(files)
        sequences = 1 + missing_splits if split == "train" else 1
        needed = length * sequences + 1
        if len(tokens) < needed:
            raise DataError(
                f"The {split} text in {root} has {len(tokens)} tokens, but sequence_length={length} needs {needed}."
            )
        found[split] = tokens.unfold(0, length + 1, length)
    for split in ("test", "val"):
        if split == "val":
            found["train"] = found["train"][: sampling.train_size]
        if split not in found:
            stay, _ = hold_out(torch.arange(len(found["train"])), sampling.val_fraction)
            found["train"], found[split] = found["train"][: len(stay)], found["train"][len(stay) :]
    found["test"] = found["test"][: sampling.test_size]
    loaders: dict[str, Any] = {
        split: Batches(torch.arange(len(each)), partial(_batch, each), sampling.batch_size, shuffle=split == "train")
        for split, each in found.items()
    }
    fingerprint = digest(found["train"], found["val"], found["test"], sampling.batch_size)
    return Data(**loaders, calibration=loaders["train"], fingerprint=fingerprint, shape=(length,))
