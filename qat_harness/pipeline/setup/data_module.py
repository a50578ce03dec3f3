"""A user's data module as the harness's `Data`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from qat_harness.data.base import Data, digest
from qat_harness.errors import DataError
from qat_harness.nn.calling import tensors_in
from qat_harness.pipeline.setup.capping import capped
from qat_harness.pipeline.setup.loaders import Repeatable
from qat_harness.tasks.base import Task
from qat_harness.tasks.classification import Classification
from qat_harness.training.epochs import seed_all

_SEEDS = {"train": None, "val": 1, "test": 2}  # every stage and file is scored on the same batches


def _loader(module: Any, split: str) -> Iterable[Any]:
    try:
        loader = getattr(module, f"{split}_dataloader")()
    except Exception as error:
        raise DataError(
            f"{type(module).__name__}.{split}_dataloader() failed: {type(error).__name__}: {error}"
        ) from error
    if isinstance(loader, Iterator):
        raise DataError(
            f"{split}_dataloader() gave an iterator, which can be read only once. Return a DataLoader or a list."
        )
    if loader is None or next(iter(Repeatable(loader)), None) is None:
        raise DataError(f"{type(module).__name__}.{split}_dataloader() gave no batches.")
    return loader


def from_data_module(module: Any, task: Task, train_size: int | None, test_size: int | None) -> Data:
    """Wraps anything with `train_dataloader`, `val_dataloader` and `test_dataloader`, such as a LightningDataModule.

    Its fingerprint is its `fingerprint` attribute or, failing that, a hash of one seeded pass over all its batches.
    """
    if hasattr(module, "prepare_data"):
        module.prepare_data()
    if hasattr(module, "setup"):
        for stage in ("fit", "test"):
            seed_all(0)  # a `random_split` must come out the same in every run, and for both stages
            module.setup(stage)
    loaders: dict[str, Any] = {split: _loader(module, split) for split in ("train", "val", "test")}
    first_batch = next(iter(Repeatable(loaders["train"], seed=0)))
    example = tensors_in(task.split(first_batch)[0])[0]
    for split, cap in (("train", train_size), ("test", test_size)):
        if cap is not None:
            first_inputs = task.split(next(iter(Repeatable(loaders[split], seed=0))))[0]
            batch_size = len(tensors_in(first_inputs)[0])
            loaders[split] = capped(loaders[split], cap, batch_size, training=split == "train")
    loaders = {split: Repeatable(loader, _SEEDS[split]) for split, loader in loaders.items()}

    fingerprint = getattr(module, "fingerprint", None)
    classes = getattr(module, "num_classes", None)
    counts_classes = classes is None and isinstance(task, Classification)
    hashed = ""
    seed_all(0)
    if fingerprint is None or counts_classes:
        for loader in loaders.values():
            for batch in loader:
                hashed = digest(hashed, *tensors_in(batch))
                if counts_classes and isinstance(labels := task.split(batch)[1], Tensor):
                    classes = max(classes or 0, int(labels.max()) + 1)
    fingerprint = digest(hashed if fingerprint is None else (fingerprint, len(example)))
    shape = tuple(example.shape[1:])
    return Data(**loaders, calibration=loaders["train"], fingerprint=fingerprint, shape=shape, num_classes=classes)
