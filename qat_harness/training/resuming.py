"""A stage's state after each epoch, as a Lightning checkpoint that holds only data and is never half written."""

import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import CheckpointIO

from qat_harness.checkpoint import read_tensors, write_tensors
from qat_harness.errors import CheckpointError, HarnessWarning

State = dict[str, Any]


def read_state(path: Path) -> State | None:
    try:
        return read_tensors(path) if path.exists() else None
    except CheckpointError as error:
        warnings.warn(f"{error} Its stage starts again.", HarnessWarning, stacklevel=2)
        return None


class StateIO(CheckpointIO):
    """Hands Lightning a state that is already read, so that no other process needs the first one's files."""

    def __init__(self, state: State | None) -> None:
        self.state = state

    def save_checkpoint(self, checkpoint: State, path: Any, storage_options: Any = None) -> None:
        write_tensors(
            {key: value for key, value in checkpoint.items() if key != "hyper_parameters"}, path
        )  # any objects

    def load_checkpoint(self, *_: Any, **__: Any) -> State:
        assert self.state is not None
        return self.state

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class SaveEachEpoch(Checkpoint):
    """Lightning runs a `Checkpoint` after every other callback. The last epoch's work becomes the stage's artifact."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.current_epoch + 1 != trainer.max_epochs:
            trainer.save_checkpoint(self.path, weights_only=False)  # here this means "with the optimizer too"
