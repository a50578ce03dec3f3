"""The table that ends a sweep, as text cells for the terminal and the report."""

from itertools import groupby
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qat_harness.analysis.comparison import labels, shown, summarize, varying
from qat_harness.report import wording

_MOST_ROWS, _MOST_RANGES = 40, 6
CAPTION = (
    "Means over seeds on the test split. The change is against the control, with its paired 95% interval. "
    "Tied rows cannot be told apart at that level."
)
ONE_SEED = "With one seed there are no intervals, and no two settings can be told apart: add seed=0,1,2."


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs]
    return ", ".join(spans[:_MOST_RANGES] + ["…"] * (len(spans) > _MOST_RANGES))


def _change(row: Any) -> str:
    mean, half = wording.change(row["change"], row["metric"]), row["change_high"] - row["change"]
    return mean if pd.isna(half) else f"{mean} ± {wording.change(half, row['metric'])[1:]}"


def _keys(summary: pd.DataFrame) -> list[str]:
    return list(summary.columns[1 : summary.columns.get_loc("metric")])


def cells(summary: pd.DataFrame) -> dict[str, list[str]]:
    """Each column's title and texts. A column with nothing to say is left out."""
    rows = summary.to_dict("records")
    columns = {"#": [str(number) for number in summary.index]}
    columns |= {key: [shown(row[key]) for row in rows] for key in _keys(summary)}
    stages = [stage for stage in ("control", "ptq", "qat") if summary[stage].notna().any()]
    for stage in stages + ["test"] * bool(summary["ptq"].isna().any()):
        columns[stage] = [wording.score(row[stage], row["metric"]) for row in rows]
    columns["change"] = [_change(row) for row in rows]
    if summary["seeds"].max() > 1:
        columns["tied with"] = [_ranges(row["tied_with"]) for row in rows]
    if summary["seeds"].nunique() > 1:
        columns["seeds"] = [str(row["seeds"]) for row in rows]
    return columns


def caption(summary: pd.DataFrame) -> str:
    return CAPTION if summary["seeds"].max() > 1 else ONE_SEED


def failures(results: pd.DataFrame) -> list[tuple[str, str, str]]:
    """The setting, the error and the folder of each failed run."""
    failed = results[results["status"] != "ok"]
    readable = results[results["seed"].notna()] if "seed" in results else results.iloc[:0]
    keys = [*varying(readable), "seed"] if len(readable) else []
    return list(zip(labels(failed, keys), failed["error"].map(str), failed["folder"], strict=True))


def _table(columns: dict[str, list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in columns:
        table.add_column(Text(title.removeprefix("quant.").replace(".", ".\n")), justify="right", overflow="fold")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, row))
    return table


def _print_summary(console: Console, summary: pd.DataFrame) -> None:
    """If the keys that vary do not fit beside the scores, as between presets, they are listed below."""
    columns = cells(summary)
    if console.measure(_table(columns), options=console.options.update_width(10_000)).maximum <= console.width:
        console.print(_table(columns))
        return
    console.print(_table({title: texts for title, texts in columns.items() if title not in _keys(summary)}))
    for number, setting in summary["setting"].items():
        console.print(Text(f"{number:>2}  {setting}"), soft_wrap=True)


def print_sweep(console: Console, results: pd.DataFrame) -> None:
    summary = summarize(results)
    if len(summary):
        _print_summary(console, summary.head(_MOST_ROWS))
        more = f" These are the best {_MOST_ROWS} of {len(summary)} settings." if len(summary) > _MOST_ROWS else ""
        console.print(Text(caption(summary) + more))
    for setting, error, _ in failures(results)[:_MOST_ROWS]:
        console.print(Text(f"Failed: {setting}: {error}", "red"), soft_wrap=True)
