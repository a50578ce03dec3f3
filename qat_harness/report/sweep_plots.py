"""The plots of a sweep, drawn from `load_results`' table."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qat_harness.analysis.comparison import labels, shown, summarize, varying
from qat_harness.analysis.table import successful
from qat_harness.report import wording
from qat_harness.report.plots import literal, ring_disagreeing
from qat_harness.results import SIMULATED
from qat_harness.targets import exports

_AXES = {"null": "per tensor", "0": "per output channel", "1": "per input channel"}
_BITS = ("quant.num_bits", "quant.weight.num_bits", "quant.activation.num_bits")
_MOST_LINES = 8
_TIMING_NOISE = 0.1  # of a latency. Each point of a sweep is timed at another moment
_MARKERS = {"ptq": "o", "qat": "s"}


def _stage_scores(runs: pd.DataFrame, stage: str) -> pd.DataFrame:
    """The runs that have the stage, with its `test`, `source` and `warning`. Only a run's last stage has a file."""
    trained = runs.reindex(columns=["stages.qat.seconds"]).notna().any(axis=1)
    if stage == "qat":
        return runs[trained]
    return runs.assign(
        test=runs["test"].mask(trained, runs["stages.ptq.test"].astype(float)),
        source=runs["source"].mask(trained, SIMULATED),
        warning=runs["warning"].mask(trained),
    )


def _draw_line(axes: Axes, runs: pd.DataFrame, bits: str, name: str, colour: str) -> None:
    """A curve for each stage and source, so that no mean mixes files with simulations."""
    factor = wording.factor(runs["metric"].iloc[0])
    for stage, marker in _MARKERS.items():
        for source, part in _stage_scores(runs, stage).groupby("source"):
            heights, widths = part["test"] * factor, part[bits].astype(int)
            scores = heights.groupby(widths).agg(["mean", "min", "max"])
            scores.loc[heights.isna().groupby(widths).any()] = np.nan  # as in the table: no mean of the other seeds
            spread = np.abs([scores["mean"] - scores["min"], scores["max"] - scores["mean"]])
            label = f"{stage.upper()}, {wording.source(str(source))}"
            if name != "all":
                label += f", {name}"
            style, fill = ("--", "white") if source == SIMULATED else ("-", colour)
            axes.errorbar(
                scores.index, scores["mean"], spread, fmt=marker + style, color=colour, mfc=fill, label=literal(label)
            )
            warned = part["warning"].notna()
            ring_disagreeing(axes, widths[warned], heights[warned])


def _legend_entries(row: Any) -> dict[str, Any]:
    return {label: handle for axes in row for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}


def bits_figure(results: pd.DataFrame) -> Figure | None:
    """The metric against bit-width, PTQ beside QAT, in a panel for each weight axis. None if nothing was quantized."""
    if not {"stages.ptq.test", "quant.weight.axis"} <= set(results.columns):
        return None
    runs = successful(results[results["stages.ptq.test"].notna()])
    if runs.empty:
        return None
    keys, metric = varying(runs), runs["metric"].iloc[0]
    varied = [key for key in _BITS if key in keys]
    present = [key for key in ("quant.weight.num_bits", "quant.num_bits") if key in runs]
    if not (varied or present):
        return None
    bits = (varied or present)[0]
    lines = labels(runs, [key for key in keys if key not in (bits, "quant.weight.axis")])
    pooled = len(set(lines)) > _MOST_LINES
    weight_axes = runs["quant.weight.axis"].astype(object).map(shown)
    runs = runs.assign(line="all" if pooled else lines, panel=weight_axes)
    colours = {line: f"C{index}" for index, line in enumerate(runs["line"].unique())}
    panels = runs.groupby("panel")
    factor = wording.factor(metric)
    figure = Figure(figsize=(max(7, 4.6 * len(panels)), 3.8 + 0.22 * len(colours)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (axis, panel) in zip(row, panels, strict=True):
        for line, part in panel.groupby("line", sort=False):
            _draw_line(axes, part, bits, str(line), colours[line])
        if "stages.control.test" in panel:
            axes.axhline(panel["stages.control.test"].mean() * factor, color="C7", linestyle=":", label="control")
        axes.set(
            title=literal(f"Weights {_AXES.get(str(axis), axis)}"),
            xlabel=bits,
            xticks=sorted(set(panel[bits].astype(int))),
        )
        axes.grid(alpha=0.25)
    row[0].set_ylabel(literal(wording.axis_label(metric)))
    entries = _legend_entries(row)
    title = f"Means over seeds{' and all other settings' if pooled else ''}; bars span the runs"
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=2, frameon=False, title=title)
    return figure


def pareto_front(summary: pd.DataFrame, cost: str) -> pd.DataFrame:
    """The settings that no other beats on both `cost` and the metric, cheapest first.

    Being faster counts only beyond the noise of timing.
    """
    known = summary.dropna(subset=[cost, "test"])
    merit = known["test"] * np.where(known["higher_is_better"].astype(bool), 1, -1)
    ordered = known.assign(merit=merit).sort_values([cost, "merit"], ascending=[True, False])
    front = ordered[ordered["merit"] > ordered["merit"].cummax().shift(fill_value=-np.inf)]
    if cost != "latency_ms":
        return front
    kept: list[Any] = []
    for number in reversed(front.index):  # from the best score down
        if not kept or front[cost][number] * (1 + _TIMING_NOISE) < front[cost][kept[-1]]:
            kept.append(number)
    return front.loc[kept[::-1]]


def _draw_front(axes: Axes, summary: pd.DataFrame, cost: str, unit: float, simulated: bool) -> None:
    """Simulated settings have a front of their own, so that none pushes a file off the front."""
    rows = summary[(summary["source"] == SIMULATED) == simulated].dropna(subset=[cost, "test"])
    if rows.empty:
        return
    factor = wording.factor(rows["metric"].iloc[0])
    x, y = rows[cost] * unit, rows["test"] * factor
    front = pareto_front(rows, cost).index
    style, fill, name = ("o--", "white", SIMULATED) if simulated else ("o-", None, "exported files")
    axes.plot(x, y, "o", color="C7", mfc=fill, alpha=0.6)
    axes.plot(x[front], y[front], style, color="C0", mfc=fill, drawstyle="steps-post", label=f"Pareto front, {name}")
    warned = rows.index[rows["warnings"] > 0]
    ring_disagreeing(axes, x[warned], y[warned])
    for number in front:
        axes.annotate(f"#{number}", (x[number], y[number]), (6, -14), textcoords="offset points")


def _runtime(results: pd.DataFrame) -> str:
    """What timed the files whose scores count."""
    runs, runtimes = successful(results), set()
    for name, target in exports().items():
        timed = runs[(runs["source"] == name) & runs["latency_ms"].notna()]
        ran_in = timed.get(f"deployed.{name}.ran_in", [None] * len(timed))
        runtimes |= {target.runtime if pd.isna(each) else each for each in ran_in}
    return runtimes.pop() if len(runtimes) == 1 else "each file's own runtime"


def pareto_figure(results: pd.DataFrame, summary: pd.DataFrame | None = None) -> Figure | None:
    """The metric against packed size and against measured latency. Points on the front carry their row's number."""
    summary = summarize(results) if summary is None else summary
    known = {
        "packed_bytes": ("packed size with scales and sparsity metadata (kB), counted", 1e-3),
        "latency_ms": (f"latency in {_runtime(results)} (ms), measured", 1),
    }
    costs = {cost: each for cost, each in known.items() if summary[cost].notna().any()}
    if not costs:
        return None
    metric = summary["metric"].iloc[0]
    figure = Figure(figsize=(max(7, 5.2 * len(costs)), 4.4), layout="constrained")
    row = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for axes, (cost, (label, unit)) in zip(row, costs.items(), strict=True):
        for simulated in (False, True):
            _draw_front(axes, summary, cost, unit, simulated)
        axes.set_xlabel(label)
        axes.margins(0.08)
        axes.grid(alpha=0.25)
    row[0].set_ylabel(literal(wording.axis_label(metric)))
    if entries := _legend_entries(row):
        title = f"Latencies within {_TIMING_NOISE:.0%} count as equal" if "latency_ms" in costs else None
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=2, frameon=False, title=title)
    return figure
