"""The workbench and the model of a finished run, made of its `model.pt` and with no stage."""

from functools import partial
from pathlib import Path

from torch import nn

from qat_harness.checkpoint import Snapshot, load, read_snapshot, versioned
from qat_harness.data.base import Data
from qat_harness.errors import CheckpointError, ConfigError
from qat_harness.models.recipe import Recipe, rebuild
from qat_harness.pipeline.caching.origin import origin
from qat_harness.pipeline.config.deploying import has_no_labels
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.pipeline.setup.components import build_model, model_task, new_model
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.results import Result
from qat_harness.tasks.base import Task


def _float_model(stored: Snapshot, was_labelled: bool, config: RunConfig, data: Data, task: Task) -> nn.Module:
    """The saved weights with no quantizer: as large and as fast as the run's float model, though it scores otherwise.

    With no labels it is the starting model itself, whose predictions stand in for them.
    """
    if data.labelled != was_labelled:
        had, has = ("had", "has none") if was_labelled else ("had no", "has")
        raise ConfigError(f"The run's data {had} class folders, but {config.dataset.root} {has}.")
    if not data.labelled:
        return build_model(config, data, task)
    if stored["recipe"] is None:
        model = new_model(config.model, data.shape, data.num_classes, model_task(config, task))
    else:
        model = rebuild(Recipe.parse(stored["recipe"]))
    own = {key: stored["state"].get(key, tensor) for key, tensor in model.state_dict().items()}
    try:
        model.load_state_dict(versioned(own, model))
    except RuntimeError as error:
        raise CheckpointError(f"model.pt does not fit the model that is built for this data: {error}") from None
    return model


def reopen(result: Result, config: RunConfig, path: Path) -> tuple[Workbench, nn.Module]:
    """`path` is the run's `model.pt`. The workbench's starting model is the float baseline."""
    bench = Workbench.prepare(config, partial(_float_model, read_snapshot(path), not has_no_labels(result)))
    started_from = result.get("origin", {}).get("weights")
    if not bench.data.labelled and started_from not in (None, origin(bench).get("weights")):
        raise ConfigError(f"model.checkpoint: {config.model.checkpoint} is not the weights that the run started from.")
    return bench, load(path, bench.model())
