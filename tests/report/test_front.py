"""The Pareto front, and the bar that a stage in parts shows."""

import io

import pandas as pd
from rich.console import Console

from qat_harness.pipeline.watching.progress import Bars
from qat_harness.report.sweep_plots import pareto_front


def test_a_worse_file_is_on_the_latency_front_only_if_it_is_clearly_faster():
    costs = [1.0, 1.95, 2.0]
    summary = pd.DataFrame(
        {"latency_ms": costs, "packed_bytes": costs, "test": [0.7, 0.8, 0.9], "higher_is_better": True}
    )
    assert list(pareto_front(summary, "latency_ms").index) == [0, 2]
    assert list(pareto_front(summary, "packed_bytes").index) == [0, 1, 2]


def test_the_parts_of_the_control_share_one_line():
    bars = Bars(Console(file=(printed := io.StringIO())), shown=True)
    with bars.in_parts("control", 3):
        bars.cached("control")
        for _ in range(2):
            with bars.stage("control") as advance:
                advance(1, 2)
    assert printed.getvalue().count("control") == 1
