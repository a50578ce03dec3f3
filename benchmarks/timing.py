"""Timing that the benchmarks share."""

import random
import statistics
import time
from collections.abc import Callable

Runs = dict[str, Callable[[], object]]


def rounds(runs: Runs, repeats: int) -> dict[str, list[float]]:
    """Milliseconds in each round, after two to warm up. The order changes, since a run inherits the last one's heap."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(repeats + 2):
        for name, run in random.Random(turn).sample(list(runs.items()), len(runs)):
            began = time.perf_counter()
            run()
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: taken[2:] for name, taken in times.items()}


def medians(runs: Runs, repeats: int = 41) -> dict[str, float]:
    return {name: statistics.median(taken) for name, taken in rounds(runs, repeats).items()}


def ratio(times: list[float], base: list[float]) -> str:
    """The median over the rounds, and its quartiles."""
    low, middle, high = statistics.quantiles([one / other for one, other in zip(times, base, strict=True)])
    return f"{middle:.2f}× ({low:.2f}–{high:.2f})"
