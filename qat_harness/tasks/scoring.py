"""The one loop that scores a model or a file on a split."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qat_harness.nn.calling import call, evaluating, tensors_in
from qat_harness.nn.simulation import reusing_weights
from qat_harness.tasks.base import Mean, Task
from qat_harness.tasks.metrics import unsynced, value_of

Predict = Callable[[Any], Any]  # from a batch's inputs to all the outputs


class Scored(NamedTuple):
    value: float
    agreement: float | None
    closeness: dict[str, float]  # to the float model
    predictions: int  # that `agreement` is a share of


class SelfScoring(Task):
    """For a model that brings its own loop over a split."""

    @abstractmethod
    def run_split(self, model: nn.Module, predict: Predict, batches: Iterable[Any]) -> float:
        """The metric of the model's own loop, with `predict` in the place of its network."""


def _moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def score(
    task: Task,
    predict: Predict,
    batches: Iterable[Any],
    beside: Predict | None = None,
    model: nn.Module | None = None,
    reference: nn.Module | None = None,
) -> Scored:
    """The task's metric, the share of the predictions on which `beside` agrees, and the closeness to a `reference`.

    `model` is the one that `predict` stands for. Only a `SelfScoring` task needs it.
    """
    agreement, closeness = Mean(sync_on_compute=False), defaultdict[str, Mean](partial(Mean, sync_on_compute=False))

    def compared(inputs: Any) -> tuple[Any, Any]:
        outputs = predict(inputs)
        output = task.output_of(inputs, outputs)
        device = tensors_in(output)[0].device
        output = _moved(output, device)
        if beside is not None:
            agreement.update(task.agrees(output, _moved(task.output_of(inputs, beside(inputs)), device)).cpu())
        return outputs, output

    if isinstance(task, SelfScoring):
        assert model is not None
        value = task.run_split(model, lambda inputs: compared(inputs)[0], batches)
    else:
        metric = unsynced(task.new_metric(sync_on_compute=False))
        for inputs, targets in map(task.split, batches):
            output = compared(inputs)[1]
            device = tensors_in(output)[0].device
            metric.to(device).update(output, _moved(targets, device))
            if reference is not None:
                with evaluating(reference):
                    exact = task.output_of(inputs, call(reference, inputs))
                for name, values in task.closeness(output, *_moved((exact, targets), device)).items():
                    closeness[name].update(values.cpu())
        value = value_of(metric, task)
    means = {name: float(each.compute()) for name, each in closeness.items()}
    return Scored(value, None if beside is None else float(agreement.compute()), means, int(agreement.count))


@contextmanager
def predicting(model: nn.Module) -> Iterator[Predict]:
    """The model in eval mode, for as long as none of its weights changes."""
    with evaluating(model), reusing_weights(model):
        yield partial(call, model)


def evaluate(model: nn.Module, batches: Iterable[Any], task: Task) -> float:
    with predicting(model) as predict:
        return score(task, predict, batches, model=model).value
