"""What a reader of labelled files hands on: the classes, and the samples of each split that the files name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from qat_harness.data.base import Sampling, balanced_order, hold_out

Sample = TypeVar("Sample")

IGNORED = -100  # the label that neither the loss nor the score counts


@dataclass(frozen=True)
class Catalogue(Generic[Sample]):
    classes: list[str]  # a sample's labels are places in this list
    named: bool  # if not, the files only number their classes, and `classes` holds those numbers
    splits: dict[str, list[Sample]]  # any of train, val and test, none of them empty


def three_splits(
    splits: dict[str, list[Sample]], sampling: Sampling, label_of: Callable[[Sample], int] = lambda _: 0
) -> tuple[list[Sample], ...]:
    """Train, val and test, within the caps, each with the labels in their overall proportions."""

    def divided(samples: list[Sample], fraction: float | None, cap: int | None = None) -> list[list[Sample]]:
        """Up to `cap` samples, as those that stay and the `fraction` that is held out."""
        order = balanced_order(torch.tensor(list(map(label_of, samples))))[:cap]
        parts = (order, order[:0]) if fraction is None else hold_out(order, fraction)
        return [[samples[at] for at in sorted(part.tolist())] for part in parts]

    found = dict(splits)
    if "train" not in found:  # as when only the validation part of a large set was downloaded
        found["train"] = found.pop("val" if "val" in found else "test")
    if "test" not in found and "val" in found:  # as in ImageNet: it is reported, so it must not also choose the epoch
        found["test"] = found.pop("val")
    if "test" not in found:
        found["train"], found["test"] = divided(found["train"], sampling.val_fraction)
    train, val = divided(found["train"], None if "val" in found else sampling.val_fraction, sampling.train_size)
    val = val or divided(found["val"], None, sampling.test_size)[0]
    return train, val, divided(found["test"], None, sampling.test_size)[0]
