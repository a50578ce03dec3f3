"""The protocol of a task. The same task trains the model, and scores both it and each exported file."""

import pkgutil
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from qat_harness.errors import ConfigError, DataError
from qat_harness.nn.calling import named_tensors, split_inputs, tensors_in
from qat_harness.tasks import TASKS

_LABEL_KEYS = ("labels", "label", "target", "targets")


class FileOutputs(list[Tensor]):
    """What a file gives, in the order in which the model returns it."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__(named.values())
        self.named = dict(named)


def outputs_by_name(outputs: Any) -> dict[str, Tensor]:
    """The same for a model that returns a dict, and for its file."""
    return outputs.named if isinstance(outputs, FileOutputs) else dict(named_tensors(outputs))


def first_output(outputs: Any) -> Tensor:
    if not (tensors := tensors_in(outputs)):
        raise ConfigError(f"The model returned a {type(outputs).__name__} with no tensor in it.")
    return tensors[0].float()


def divergence(output: Tensor, teacher: Tensor, temperature: float, axis: int) -> Tensor:
    """Kullback-Leibler, between softened predictions, scaled so that its gradient does not shrink with temperature."""
    own, wanted = ((logits / temperature).log_softmax(axis) for logits in (output, teacher))
    return F.kl_div(own, wanted, reduction="none", log_target=True).sum(axis).mean() * temperature**2


class Mean(Metric):
    """Of every element given, in float64, and with NaN left in."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for state in ("total", "count"):
            self.add_state(state, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        values = torch.as_tensor(values, dtype=torch.float64, device=self.device).detach()
        self.total = self.total + values.sum()
        self.count = self.count + values.numel()

    def compute(self) -> Tensor:
        return self.total / self.count


class _MeanScore(Mean):
    def __init__(self, task: "Task", **options: Any) -> None:
        super().__init__(**options)
        self._scores, self._summarize = task.scores, task.summarize

    def update(self, output: Any, targets: Any) -> None:  # type: ignore[override]
        super().update(self._scores(output, targets))

    def compute(self) -> Tensor:
        return torch.tensor(self._summarize(float(super().compute())), dtype=torch.float64)


class Task(ABC):
    """Says what a batch holds, what training minimises and how outputs are scored. Pass a subclass as `task._target_`.

    Most tasks need only `metric`, `loss` and `scores`. Their `output` is then the model's first tensor, in float32.

    >>> class Regression(qh.training.Task):
    ...     metric, higher_is_better = "error", False
    ...     def loss(self, output, targets):  # both (batch, features)
    ...         return (output - targets).square().mean()
    ...     def scores(self, output, targets):
    ...         return (output - targets).abs().mean(1)  # (batch,)
    >>> metric = Regression().new_metric()
    >>> metric.update(torch.ones(4, 2), torch.zeros(4, 2))
    >>> float(metric.compute())
    1.0
    """

    metric: str
    higher_is_better: bool = True

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The model's inputs and the targets. This takes `(inputs..., targets)` and dicts with `labels`."""
        if isinstance(batch, Mapping) and (key := next((key for key in _LABEL_KEYS if key in batch), None)):
            return {name: value for name, value in batch.items() if name != key}, batch[key]
        if isinstance(batch, list | tuple) and len(batch) > 1:
            *inputs, targets = batch
            return inputs[0] if len(inputs) == 1 else tuple(inputs), targets
        raise DataError("A batch must be (inputs, targets) or a dict with `labels`. For others, write a Task.split.")

    def loss(self, output: Tensor, targets: Any) -> Tensor:
        """A scalar to minimise. Where the model computes its own, write `training_loss` in its place."""
        raise NotImplementedError(f"{type(self).__name__} has no `loss`.")

    def scores(self, output: Tensor, targets: Any) -> Tensor:
        """One number for each sample, or each token. They are averaged over the whole split. Or write `new_metric`."""
        raise NotImplementedError(f"{type(self).__name__} has no `scores`.")

    def summarize(self, mean_score: float) -> float:
        """The metric, from that average."""
        return mean_score

    def imitation_loss(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """What distillation minimises."""
        return F.mse_loss(output, teacher)

    def agrees(self, output: Tensor, other: Tensor) -> Tensor:
        """For each prediction, whether two outputs make the same one."""
        return output.argmax(-1) == other.argmax(-1)

    # The harness calls the methods above through those below, which a wider task overrides.

    def read_outputs(self, outputs: Any) -> Any:
        """The `output` of the other methods, from all that a model returns, or from the list that a file gives."""
        return first_output(outputs)

    def output_of(self, inputs: Any, outputs: Any) -> Any:
        """`read_outputs`, for a task that needs the inputs as well."""
        return self.read_outputs(outputs)

    def needed_outputs(self, names: Sequence[str]) -> Sequence[str] | None:
        """Those of the model's outputs that it reads, and that a file has by default. None keeps all."""
        return None

    def closeness(self, output: Any, exact: Any, targets: Any) -> dict[str, Tensor]:
        """Figures of how near each prediction is to the float model's. A run reports their means on the test split."""
        return {}

    def adapt_to(self, model: nn.Module) -> None:  # noqa: B027
        """A run calls this once, with its float model."""

    def training_loss(self, model: Callable[..., Any], inputs: Any, targets: Any) -> tuple[Tensor, Any]:
        """The loss of one batch, in float32, and the `output` that a teacher's is compared with."""
        args, kwargs = split_inputs(inputs)
        output = self.output_of(inputs, model(*args, **kwargs))
        with torch.autocast(tensors_in(output)[0].device.type, enabled=False):
            return self.loss(output, targets), output

    def new_metric(self, **options: Any) -> Metric:
        """An empty metric, which is updated with `(output, targets)`. `options` are those of any `Metric`.

        If it computes a dict, the key that `metric` names counts.
        """
        return _MeanScore(self, **options)


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def require_complete(task: Task) -> None:
    for simple, wide in (("loss", "training_loss"), ("scores", "new_metric")):
        if not (overrides(task, simple) or overrides(task, wide)):
            raise ConfigError(f"The task {type(task).__name__} needs a `{simple}` or a `{wide}` method.")


def task_named(name: str) -> Task:
    return pkgutil.resolve_name(f"{__package__}.{TASKS[name]}")()
