"""What a reader of labelled files hands on: the classes, and the samples of each split that the files name."""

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


def _divided(samples: list[Sample], fraction: float | None, cap: int | None = None) -> tuple[list[Sample], ...]:
    """Up to `cap` samples, as those that stay and the `fraction` that is held out. Both keep their order."""
    order = balanced_order(torch.tensor([getattr(each, "label", 0) for each in samples]))[:cap]
    parts = (order, order[:0]) if fraction is None else hold_out(order, fraction)
    return tuple([samples[at] for at in sorted(part.tolist())] for part in parts)


def three_splits(splits: dict[str, list[Sample]], sampling: Sampling) -> tuple[list[Sample], ...]:
    """Train, val and test, within the caps. Samples that have a `label` keep their classes' proportions."""
    found = dict(splits)
    if "train" not in found:  # as when only the validation part of a large set was downloaded
        found["train"] = found.pop("val" if "val" in found else "test")
    if "test" not in found and "val" in found:  # as in ImageNet: it is reported, so it must not also choose the epoch
        found["test"] = found.pop("val")
    if "test" not in found:
        found["train"], found["test"] = _divided(found["train"], sampling.val_fraction)
    train, val = _divided(found["train"], None if "val" in found else sampling.val_fraction, sampling.train_size)
    val = val or _divided(found["val"], None, sampling.test_size)[0]
    return train, val, _divided(found["test"], None, sampling.test_size)[0]
