"""A task's metric: its value, and its state merged over ranks."""

from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from qat_harness.errors import ConfigError
from qat_harness.tasks.base import Task


def _parts(metric: Metric) -> list[Metric]:
    """It may be a collection, a wrapper or a sum of metrics."""
    return [each for each in metric.modules() if isinstance(each, Metric)]


def unsynced(metric: Metric) -> Metric:
    """The metric, which from now on computes on its own state, whatever options it was made with."""
    for part in _parts(metric):
        part.sync_on_compute = part._to_sync = False
    return metric


def merge_over_ranks(metric: Metric) -> None:
    """Gives each rank the state of all. torchmetrics' own way hangs where their lists differ in length, as mAP's do."""
    for part in _parts(metric):
        states: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(states, tree_map_only(Tensor, Tensor.cpu, part.metric_state))
        states = tree_map_only(Tensor, methodcaller("to", part.device), states)
        for name, reduce in part._reductions.items():
            shares = [state[name] for state in states]
            if all(isinstance(share, list) for share in shares):
                setattr(part, name, [each for share in shares for each in share])
            else:
                setattr(part, name, torch.stack(shares) if reduce is None else reduce(torch.stack(shares)))  # type: ignore[operator]
        part._update_count, part._computed = max(part._update_count, 1), None


def value_of(metric: Metric, task: Task) -> float:
    computed = metric.compute()
    if isinstance(computed, dict):
        if task.metric not in computed:
            raise ConfigError(f"The task's `metric` is {task.metric!r}, but new_metric computes {', '.join(computed)}.")
        computed = computed[task.metric]
    if (count := torch.as_tensor(computed).numel()) != 1:
        raise ConfigError(f"The metric {task.metric!r} has {count} values, but a run needs one. Give it an `average`.")
    return float(computed)
