"""The plots of a sweep, drawn from `load_results`' table."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from qat_harness.analysis.comparison import labels, shown, summarize, varying
from qat_harness.report import wording
from qat_harness.report.plots import literal

_AXES = {"null": "per tensor", "0": "per output channel", "1": "per input channel"}
_BITS = ("quant.num_bits", "quant.weight.num_bits", "quant.activation.num_bits")
_MOST_LINES = 8


def bits_figure(results: pd.DataFrame) -> Figure | None:
    """The metric against bit-width, PTQ beside QAT, in a panel for each weight axis. None if nothing was quantized."""
    if not {"stages.ptq.test", "quant.weight.axis"} <= set(results.columns):
        return None
    runs = results[results["stages.ptq.test"].notna()]
    keys, metric = varying(runs), runs["metric"].iloc[0]
    bits = next((key for key in _BITS if key in keys), next((key for key in _BITS[1::-1] if key in runs), None))
    if bits is None:
        return None
    lines = labels(runs, [key for key in keys if key not in (bits, "quant.weight.axis")])
    pooled = len(set(lines)) > _MOST_LINES
    runs = runs.assign(line="all" if pooled else lines, panel=runs["quant.weight.axis"].astype(object).map(shown))
    colours = {line: f"C{index}" for index, line in enumerate(runs["line"].unique())}
    panels, factor = runs.groupby("panel"), wording.factor(metric)
    figure = Figure(figsize=(max(7, 4.6 * len(panels)), 3.8 + 0.22 * len(colours)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (axis, panel) in zip(row, panels, strict=True):
        for line, part in panel.groupby("line", sort=False):
            for stage, style in (("ptq", "o--"), ("qat", "s-")):
                if (column := f"stages.{stage}.test") in part and part[column].notna().any():
                    scores = (
                        (part[column].astype(float) * factor)
                        .groupby(part[bits].astype(int))
                        .agg(["mean", "min", "max"])
                    )
                    spread = np.abs([scores["mean"] - scores["min"], scores["max"] - scores["mean"]])
                    label = literal(stage.upper() + ("" if line == "all" else f", {line}"))
                    fill = "white" if stage == "ptq" else colours[line]
                    axes.errorbar(
                        scores.index, scores["mean"], spread, fmt=style, color=colours[line], mfc=fill, label=label
                    )
        if "stages.control.test" in panel:
            axes.axhline(panel["stages.control.test"].mean() * factor, color="C7", linestyle=":", label="control")
        axes.set(
            title=literal(f"Weights {_AXES.get(str(axis), axis)}"),
            xlabel=bits,
            xticks=sorted(set(panel[bits].astype(int))),
        )
        axes.grid(alpha=0.25)
    row[0].set_ylabel(literal(wording.axis_label(metric)))
    entries = {label: handle for axes in row for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    title = f"Means over seeds{' and all other settings' if pooled else ''}; bars span the runs"
    figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=3 if len(colours) == 1 else 2,
        frameon=False,
        title=title,
    )
    return figure


def pareto_front(summary: pd.DataFrame, cost: str) -> pd.DataFrame:
    """The settings that no other beats on both `cost` and the metric, cheapest first."""
    known = summary.dropna(subset=[cost, "test"])
    merit = known["test"] * np.where(known["higher_is_better"].astype(bool), 1, -1)
    ordered = known.assign(merit=merit).sort_values([cost, "merit"], ascending=[True, False])
    return ordered[ordered["merit"] > ordered["merit"].cummax().shift(fill_value=-np.inf)]


def pareto_figure(results: pd.DataFrame, summary: pd.DataFrame | None = None) -> Figure | None:
    """The metric against packed size and against measured latency. Points on the front carry their row's number."""
    summary = summarize(results) if summary is None else summary
    known = {"packed_bytes": ("packed size with scales and sparsity metadata (kB), counted", 1e-3)}
    known["latency_ms"] = ("latency in ONNX Runtime (ms), measured", 1)
    costs = {cost: each for cost, each in known.items() if summary[cost].notna().any()}
    if not costs:
        return None
    metric = summary["metric"].iloc[0]
    figure, factor = Figure(figsize=(max(7, 5.2 * len(costs)), 4), layout="constrained"), wording.factor(metric)
    row = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for axes, (cost, (label, unit)) in zip(row, costs.items(), strict=True):
        front = pareto_front(summary, cost)
        axes.plot(summary[cost] * unit, summary["test"] * factor, "o", color="C7", alpha=0.5)
        axes.plot(front[cost] * unit, front["test"] * factor, "o-", drawstyle="steps-post", label="Pareto front")
        for number, each in front.iterrows():
            axes.annotate(
                f"#{number}", (each[cost] * unit, each["test"] * factor), (4, -12), textcoords="offset points"
            )
        axes.set_xlabel(label)
        axes.margins(0.08)
        axes.grid(alpha=0.25)
    row[0].set_ylabel(literal(wording.axis_label(metric)))
    row[0].legend(loc="best")
    return figure
