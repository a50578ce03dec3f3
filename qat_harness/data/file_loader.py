"""Batches of samples that are read from their files when they are needed, so that memory does not grow with a set."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from qat_harness.data.image_file import READ_ERRORS
from qat_harness.data.in_memory import Batches
from qat_harness.errors import DataError


class Reading(NamedTuple):
    """Both functions go to worker processes, so neither can be a lambda."""

    read: Callable[[Any, bool], Any]  # from a sample, and whether to augment it
    collate: Callable[[list[Any]], Any] = default_collate


class _Files(Dataset[Any]):
    def __init__(self, samples: Sequence[Any], read: Callable[[Any, bool], Any], augment: bool) -> None:
        self.samples, self.read, self.augment = samples, read, augment

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, key: tuple[int, int]) -> Any:
        index, seed = key
        sample = self.samples[index]
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                return self.read(sample, self.augment)
        except READ_ERRORS as error:
            # Returned, since an error raised in a worker comes back wrapped in a traceback.
            path: Path = sample[0] if isinstance(sample, tuple) else sample.path
            return DataError(f"The image {path} cannot be read: {error}")


def _collated(collate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    return next((item for item in items if isinstance(item, DataError)), None) or collate(items)


class FileLoader:
    """Each sample brings its own seed, so that the batches do not depend on the number of workers."""

    def __init__(
        self,
        samples: Sequence[Any],
        reading: Reading,
        batch_size: int,
        workers: int,
        shuffle: bool = False,
        augment: bool = False,
    ) -> None:
        self.files, self.collate = _Files(samples, reading.read, augment), partial(_collated, reading.collate)
        self.batches, self.workers = Batches(torch.arange(len(samples)), self._keys, batch_size, shuffle), workers

    def _keys(self, indices: Tensor) -> list[tuple[int, int]]:
        seeds = torch.randint(2**31, indices.shape) if self.files.augment else indices
        return list(zip(indices.tolist(), seeds.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return self.picked(slice(None))

    def picked(self, picks: slice) -> Iterator[Any]:
        keys: Any = list(self.batches)[picks]
        workers = min(self.workers, len(keys) - 1)
        options: dict[str, Any] = {"num_workers": workers, "pin_memory": torch.cuda.is_initialized()}
        for batch in DataLoader(self.files, batch_sampler=keys, collate_fn=self.collate, **options):
            if isinstance(batch, DataError):
                raise batch
            yield batch
