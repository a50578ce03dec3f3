"""The batches that each process sees in each epoch, and where a `Trainer` stands among them."""

import random
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from qat_harness.data.sharing import share
from qat_harness.errors import ConfigError
from qat_harness.nn.calling import map_tensors


def seed_all(*parts: int) -> None:
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def length_of(loader: Iterable[Any]) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # a DataLoader on a stream
        return None


class TrainingEpochs:
    """Makes an epoch's order, augmentation and dropout depend only on the stage's seed and the epoch's number."""

    def __init__(self, loader: Iterable[Any], seed: int, trainer: pl.Trainer) -> None:
        self.loader, self.seed, self.trainer = loader, seed, trainer
        self.length = length_of(loader)
        if self.length is not None and self.length < trainer.world_size:
            raise ConfigError(f"{self.length} training batch(es) are too few for {trainer.world_size} devices.")

    def __len__(self) -> int:
        if self.length is None:
            raise NotImplementedError  # Lightning's sign for a stream
        return self.length // self.trainer.world_size

    def __iter__(self) -> Iterator[Any]:
        """From pinned memory, a GPU takes a batch while the host goes on."""
        if self.trainer.strategy.root_device.type != "cuda":
            return self._batches()
        return (
            map_tensors(lambda each: each.pin_memory() if each.is_cpu else each, batch) for batch in self._batches()
        )

    def _batches(self) -> Iterator[Any]:
        epoch, rank, ranks = self.trainer.current_epoch, self.trainer.global_rank, self.trainer.world_size
        seed_all(self.seed, epoch)
        if ranks == 1:
            yield from self.loader
            return
        stop = None if self.length is None else len(self) * ranks
        batches = share(self.loader, slice(rank, stop, ranks))
        first = list(islice(batches, 1))  # by now the order is drawn, the same one in every process
        seed_all(self.seed, epoch, rank + 1)
        yield from first
        yield from batches


class _ValidationShare:
    def __init__(self, loader: Iterable[Any], picks: slice) -> None:
        self.loader, self.picks = loader, picks

    def __len__(self) -> int:
        return len(range(self.picks.stop)[self.picks])

    def __iter__(self) -> Iterator[Any]:
        torch.default_generator.manual_seed(0)  # a loader that shuffles must do so alike in every process
        return share(self.loader, self.picks)


def validation_batches(loader: Iterable[Any], trainer: pl.Trainer) -> Iterable[Any]:
    """Each batch goes to one process. If they cannot all have one, each takes them all."""
    length = length_of(loader)
    if trainer.world_size == 1 or length is None or length < trainer.world_size:
        return loader
    return _ValidationShare(loader, slice(trainer.global_rank, length, trainer.world_size))


def share_done(trainer: pl.Trainer) -> float:
    """The share of the optimizer steps that is done or, on a stream of unknown length, of the epochs."""
    if (steps := trainer.estimated_stepping_batches) > 0:
        return trainer.global_step / steps
    return trainer.current_epoch / max(trainer.max_epochs or 1, 1)


def ends_epoch(trainer: pl.Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
