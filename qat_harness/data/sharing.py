"""One process's share of a loader's batches, without loading the others' where that can be helped."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def share(loader: Iterable[Any], picks: slice) -> Iterator[Any]:
    """The batches that `list(loader)[picks]` would hold, given the same random state."""
    if hasattr(loader, "picked"):
        return loader.picked(picks)
    if type(loader) is DataLoader and loader.batch_sampler and not isinstance(loader.dataset, IterableDataset):
        kept = {key: getattr(loader, key) for key in ("num_workers", "collate_fn", "pin_memory", "worker_init_fn")}
        return iter(DataLoader(loader.dataset, batch_sampler=list(loader.batch_sampler)[picks], **kept))
    if picks.stop is None:  # a stream: a last round that not every process gets is left out
        return (batches[picks.start] for batches in zip(*[iter(loader)] * picks.step, strict=False))
    return islice(loader, picks.start, picks.stop, picks.step)
