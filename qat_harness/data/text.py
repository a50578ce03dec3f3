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

LARGEST_TEXT = 2**28  # bytes in all that are tokenized in memory


def as_bytes(text: str) -> list[int]:
    """The tokens of a model that brings no tokenizer: 256 of them."""
    return list(text.encode())


def read_utf8(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 (at byte {error.start}). Save it again as UTF-8.") from None
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it again as UTF-8.")
    return text


def read_text(path: Path) -> str:
    return read_utf8(path).rstrip() + "\n"


def _batch(sequences: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return sequences[indices, :-1].long(), sequences[indices, 1:].long()


def text_data(
    root: Path,
    sampling: Sampling,
    length: int,
    encode: Callable[[str], list[int]],
    read: Callable[[Path], str] = read_text,
    mapped: Callable[[list[Path]], tuple[Tensor, str]] | None = None,
) -> Data:
    """Batches are `(tokens, next tokens)`. A missing split is cut from the end of the training text.

    `mapped` gives the tokens of a large text, with a name for them, in the place of `encode` and `read`.
    """
    files, found, names = text_files(root), {}, {}
    for split, paths in files.items():
        if mapped is None:
            tokens = torch.tensor(encode("".join(map(read, paths))))
        else:
            tokens, names[split] = mapped(paths)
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
    splits = [found[split] for split in ("train", "val", "test")]
    identity = splits if mapped is None else [names, *((each.shape, each.storage_offset()) for each in splits)]
    fingerprint = digest(*identity, sampling.batch_size)
    return Data(**loaders, calibration=loaders["train"], fingerprint=fingerprint, shape=(length,))
