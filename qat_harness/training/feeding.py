"""How a callback runs a LightningModule on batches from a loader of its own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pytorch_lightning as pl

from qat_harness.errors import DataError
from qat_harness.nn.calling import Forward, call
from qat_harness.tasks.base import Task
from qat_harness.tasks.classification import Classification


@dataclass(frozen=True)
class Feed:
    """The first `num_batches` of a loader. With no `forward`, the module's task says which part is the input."""

    callback: str
    loader: Iterable[Any]
    num_batches: int
    forward: Forward | None

    def batches(self, pl_module: pl.LightningModule) -> Iterator[Any]:
        """Each is ready for `run`."""
        for batch in islice(self.loader, self.num_batches):
            yield self._inputs(pl_module, batch) if self.forward is None else batch

    def run(self, pl_module: Any, batch: Any) -> Any:
        batch = pl_module.trainer.precision_plugin.convert_input(batch)  # to the weights' type, under `bf16-true`
        if self.forward is None:
            return call(pl_module, batch)
        return self.forward(pl_module, pl_module.transfer_batch_to_device(batch, pl_module.device, 0))

    def _inputs(self, pl_module: pl.LightningModule, batch: Any) -> Any:
        task = getattr(pl_module, "task", None)  # a user's own module may mean anything by that name
        try:
            return (task if isinstance(task, Task) else Classification()).split(batch)[0]
        except DataError as error:
            raise DataError(
                f"{self.callback} cannot tell the inputs from the targets in a batch that is a {type(batch).__name__}. "
                f"Say how to run one: {self.callback}(..., forward=lambda model, batch: model(batch['image']))."
            ) from error
