"""The plots of one run, drawn from its result. Figures are made without pyplot, so none stays in memory."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from qat_harness.files import replacing
from qat_harness.report import wording
from qat_harness.report.file_plots import files_figure
from qat_harness.results import SIMULATED, STAGES, Result, file_warnings, measured_files, speed_up

_MOST_LABELS = 60
_CALIBRATOR_COLOURS = {"max": "C7", "percentile": "C1", "mse": "C2", "entropy": "C4"}


def literal(text: object) -> str:
    """Keeps matplotlib from reading a user's `$` as mathematics."""
    return str(text).replace("$", r"\$")


def _short(name: str) -> str:
    name = name.removesuffix(".weight_quantizer").removesuffix("_quantizer")
    return literal(name if len(name) <= 34 else f"…{name[-33:]}")


def ring_disagreeing(axes: Axes, x: Any, y: Any) -> None:
    if len(x):
        axes.plot(x, y, "o", color="red", mfc="none", markersize=14, label="a file disagrees with its simulation")


def stages_figure(result: Result) -> Figure:
    metric, factor = result["metric"], wording.factor(result["metric"])
    stages = {stage: result["stages"][stage]["test"] for stage in STAGES if stage in result["stages"]}
    files = {wording.source(name): each["test"] for name, each in measured_files(result).items()}
    scores = stages | files
    places = {name: at for at, name in enumerate(scores)}
    heights = {name: value * factor for name, value in scores.items() if value is not None and math.isfinite(value)}

    def points(names: Iterable[str]) -> tuple[list[int], list[float]]:
        known = [name for name in names if name in heights]
        return [places[name] for name in known], [heights[name] for name in known]

    figure = Figure(figsize=(max(7, 1.2 * len(scores)), 3.9), layout="constrained")
    axes = figure.subplots()
    if "control" in heights:
        axes.axhline(heights["control"], color="C7", linestyle="--", linewidth=1)
    axes.plot(*points(stages), "o", color="C0", mfc="white", markersize=8, label=SIMULATED)
    if files:
        axes.plot(*points(files), "o", color="C0", markersize=8, label="exported file")
    ring_disagreeing(axes, *points(map(wording.source, file_warnings(result))))
    for name, height in heights.items():
        text = wording.score(scores[name], metric)
        axes.annotate(text, (places[name], height), (0, 10), textcoords="offset points", ha="center")
    ticks = [name if name in heights else f"{name}\n(not finite)" for name in scores]
    axes.set_xticks(range(len(ticks)), ticks)
    axes.margins(y=0.25)
    axes.set(
        xlim=(-0.5, len(ticks) - 0.5),
        ylabel=literal(wording.axis_label(metric)),
        title=literal(f"{wording.heading(metric)} by stage; dashed is the control"),
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def amax_figure(table: list[dict[str, Any]]) -> Figure:
    by_kind = {kind: [row for row in table if row["kind"] == kind] for kind in ("weight", "activation")}
    kinds = {kind: rows for kind, rows in by_kind.items() if rows}
    height = 1.1 + 0.2 * min(_MOST_LABELS, max(map(len, kinds.values())))
    figure = Figure(figsize=(11, height))
    for column, (kind, rows) in enumerate(kinds.items()):
        axes = figure.add_axes((0.2 + column / 2, 0.55 / height, 0.28, 1 - 0.95 / height))
        least, median, greatest = ([row[key] for row in rows] for key in ("min", "median", "max"))
        axes.hlines(range(len(rows)), least, greatest, alpha=0.5, linewidth=3)
        axes.plot(median, range(len(rows)), "o", markersize=4)
        every = math.ceil(len(rows) / _MOST_LABELS)
        axes.set_yticks(range(0, len(rows), every), [_short(row["name"]) for row in rows[::every]], fontsize=8)
        axes.set(title=f"{kind.capitalize()} amax", xlabel="median, and range over channels", xlim=(0, None))
        axes.set_ylim(len(rows) - 0.5, -0.5)
    return figure


def histograms_figure(histograms: list[dict[str, Any]]) -> Figure:
    columns = min(4, len(histograms))
    rows = math.ceil(len(histograms) / columns)
    height = 0.8 + 1.7 * rows
    figure = Figure(figsize=(11, height))
    grid = figure.add_gridspec(
        rows, columns, left=0.03, right=0.98, bottom=0.3 / height, top=1 - 0.95 / height, hspace=0.5
    )
    for cell, each in zip(grid, histograms, strict=False):  # type: ignore[call-overload]
        axes = figure.add_subplot(cell)
        edges = np.arange(len(each["counts"]) + 1) * each["bin_width"]
        axes.stairs(np.log1p(each["counts"]), edges, fill=True, alpha=0.4)
        colours = [_CALIBRATOR_COLOURS[name] for name in each["choices"]]
        axes.vlines(list(each["choices"].values()), 0, 1, colours, transform=axes.get_xaxis_transform())
        if each["amax"] is not None:
            axes.axvline(each["amax"], color="C3", linestyle="--", linewidth=2)
        axes.set_title(_short(each["name"]), fontsize=9, y=1)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.yaxis.set_major_locator(NullLocator())
    lines = [Line2D([], [], color=colour, label=name) for name, colour in _CALIBRATOR_COLOURS.items()]
    lines.append(Line2D([], [], color="C3", linestyle="--", linewidth=2, label="chosen amax"))
    figure.legend(handles=lines, loc="upper center", ncols=5, frameon=False, title="Activation magnitudes (log counts)")
    return figure


_BAR_SHIFTS = {"weight": -0.28, "activation": 0.0, "output": 0.28, "operation": 0.0}


def sensitivity_figure(rows: list[dict[str, Any]]) -> Figure:
    """Plots the records of `qh.sensitivity`. Of many layers it shows those that hurt most."""
    harm = {row["layer"]: 0.0 for row in rows}
    for row in rows:
        harm[row["layer"]] += row["output_change"] or 0
    worst = set(sorted(harm, key=harm.__getitem__)[-_MOST_LABELS:])
    place = {layer: at for at, layer in enumerate(each for each in harm if each in worst)}
    figure = Figure(figsize=(11, 1.5 + 0.25 * len(place)), layout="constrained")
    kinds = [kind for kind in _BAR_SHIFTS if any(row["kind"] == kind for row in rows)]
    panels = (
        ("output_change", 100, "change in the output (% of its norm)"),
        ("sqnr_db", 1, "signal-to-noise ratio (dB)"),
    )
    for axes, (key, factor, label) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        for kind in kinds:
            shift = _BAR_SHIFTS[kind]
            shown = [r for r in rows if r["kind"] == kind and r["layer"] in place and math.isfinite(r[key] or math.nan)]
            axes.barh([place[r["layer"]] + shift for r in shown], [r[key] * factor for r in shown], 0.28, label=kind)
        axes.set_yticks(range(len(place)), [_short(layer) for layer in place], fontsize=8)
        axes.set(xlabel=label, ylim=(len(place) - 0.5, -0.5))
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside upper center",
        ncols=len(kinds),
        frameon=False,
        title="Only this one quantized",
    )
    return figure


def write_figure(path: Path, figure: Figure) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=100)


def write_plots(folder: Path, result: Result) -> None:
    figures = {"accuracy_by_stage": stages_figure(result)}
    if len(files := measured_files(result)) > 1:
        described = {name: each | {"export": name, "speed_up": speed_up(each)} for name, each in files.items()}
        figures["files"] = files_figure(described, result["metric"])
    if result["amax"]:
        figures["amax_by_layer"] = amax_figure(result["amax"])
    if result["histograms"]:
        figures["activation_histograms"] = histograms_figure(result["histograms"])
    if result.get("sensitivity"):
        figures["sensitivity"] = sensitivity_figure(result["sensitivity"])
    for name, figure in figures.items():
        write_figure(folder / f"{name}.png", figure)
