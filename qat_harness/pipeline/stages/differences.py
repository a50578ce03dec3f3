"""Finds the test images on which the shipped model differs most from the float one, for a picture of them."""

import heapq
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from pathlib import Path

from torch import nn

from qat_harness.nn.calling import map_tensors, tensors_in
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.report import wording
from qat_harness.report.differences import Difference, differences_figure
from qat_harness.report.plots import write_figure
from qat_harness.results import SIMULATED, Result, reported
from qat_harness.tasks.pictured import Pictured
from qat_harness.tasks.scoring import Predict, predicting

_SHOWN, _SEARCHED = 4, 200  # images


def _differences(bench: Workbench, exact: Predict, shipped: Predict) -> Iterator[Difference]:
    task = bench.task
    assert isinstance(task, Pictured)
    for inputs, _ in map(task.split, bench.data.test):
        wanted, found = (
            task.output_of(inputs, map_tensors(lambda x: x.cpu(), run(inputs))) for run in (exact, shipped)
        )
        columns = task.differences(wanted, found), tensors_in(inputs)[0], task.drawings(wanted), task.drawings(found)
        yield from map(Difference, *columns)


def picture_differences(bench: Workbench, dense: nn.Module, model: nn.Module, result: Result, folder: Path) -> None:
    """Against the file whose score counts or, with none, the simulation."""
    source = reported(result, "test").source
    with predicting(dense) as exact, predicting(model) as shipped:
        if source != SIMULATED:
            target = bench.config.exporters()[source]
            shipped = bench.outputs.named(target.open(bench.subject(model), folder / target.file))
        worst = heapq.nlargest(_SHOWN, islice(_differences(bench, exact, shipped), _SEARCHED), attrgetter("amount"))
    figure = differences_figure(worst, wording.source(source), bench.data.class_names)
    write_figure(folder / "plots" / "differences.png", figure)
