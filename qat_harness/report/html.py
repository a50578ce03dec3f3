"""`report.html`: one file with no scripts and no links to anything else."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from qat_harness.analysis.comparison import labels, summarize, varying
from qat_harness.analysis.files import by_file
from qat_harness.errors import first_few
from qat_harness.files import write_text
from qat_harness.report import wording
from qat_harness.report.file_plots import files_figure
from qat_harness.report.plots import amax_figure, histograms_figure, sensitivity_figure
from qat_harness.report.sweep_plots import bits_figure, pareto_figure
from qat_harness.report.sweep_table import (
    FILES_CAPTION,
    caption,
    cells,
    compares_files,
    disagreeing,
    failures,
    file_cells,
)
from qat_harness.results import FILE, read_result

_MOST_DETAILS = 3


def _embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _image(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return _embedded(png.getvalue())


def _details(runs: pd.DataFrame, summary: pd.DataFrame) -> list[dict[str, Any]]:
    """Ranges and histograms of the best, a middling and the worst quantized setting."""
    rows = zip(labels(runs, varying(runs)), runs["source"], strict=True)
    folders = dict(reversed(list(zip(rows, runs["folder"], strict=True))))  # each row's first run
    quantized = summary[summary["ptq"].notna()]
    if quantized.empty:
        return []
    picks = {round(at * (len(quantized) - 1) / (_MOST_DETAILS - 1)) for at in range(_MOST_DETAILS)}
    details = []
    for number, row in quantized.iloc[sorted(picks)].iterrows():
        folder = Path(folders[row["setting"], row["source"]])
        result, differences = read_result(folder / FILE), folder / "plots" / "differences.png"
        amax, histograms = result.get("amax"), result.get("histograms")
        if amax:
            figures = {
                "differences": differences.is_file() and _embedded(differences.read_bytes()),
                "amax": _image(amax_figure(amax)),
                "sensitivity": result.get("sensitivity") and _image(sensitivity_figure(result["sensitivity"])),
                "histograms": histograms and _image(histograms_figure(histograms)),
            }
            details.append({"title": f"#{number}: {row['setting']}"} | figures)
    return details


def _table(columns: dict[str, list[str]], warned: pd.Series) -> dict[str, Any]:
    return {"titles": list(columns), "rows": list(zip(warned, zip(*columns.values(), strict=True), strict=True))}


def _files(metric: str, runs: pd.DataFrame, summary: pd.DataFrame) -> dict[str, Any] | None:
    files = by_file(runs, summary)
    if files.empty:
        return None
    figure = None
    if compares_files(files, summary):
        targets = summary.get("quant.target")
        labelled = {}
        for file in files.to_dict("records"):
            placed = "" if targets is None else f" for {targets[file['row']]}"
            labelled[f"#{file['row']} {file['export']}{placed}"] = file
        figure = files_figure(labelled, metric)
    table = _table(file_cells(files, summary), files["warned"])
    return {"caption": FILES_CAPTION, "table": table, "figure": _image(figure)}


def _section(metric: str, runs: pd.DataFrame) -> dict[str, Any]:
    summary = summarize(runs)
    return {
        "metric": wording.heading(metric),
        "caption": caption(summary),
        "table": _table(cells(summary), summary["warnings"]),
        "files": _files(metric, runs, summary),
        "bits": _image(bits_figure(runs)),
        "pareto": _image(pareto_figure(runs, summary)),
        "details": _details(runs, summary),
    }


def _title(results: pd.DataFrame) -> str:
    """What was run on what, and what was varied."""

    def named(section: str) -> str:
        columns = results.reindex(columns=[f"{section}._target_", f"{section}.name"]).astype(object)
        return first_few(sorted(set(columns.bfill(axis=1).iloc[:, 0].dropna().map(str))))

    keys = varying(results[results["status"] == "ok"])
    return f"{named('model') or 'Runs'} on {named('dataset') or 'your data'}" + (
        f", by {first_few(keys)}" if keys else ""
    )


def write_report(results: pd.DataFrame, path: Path, folders: str) -> None:
    template = jinja2.Template(Path(__file__).with_name("report.html.jinja").read_text("utf-8"), autoescape=True)
    sections = [_section(str(metric), runs) for metric, runs in results[results["status"] == "ok"].groupby("metric")]
    problems = {"failures": failures(results), "disagreeing": disagreeing(results)}
    write_text(
        path, template.render(title=_title(results), folders=folders, runs=len(results), sections=sections, **problems)
    )
