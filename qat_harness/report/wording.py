"""How figures are written, the same in the terminal, the plots and the report."""

from qat_harness.results import SIMULATED

_FRACTIONS = {"accuracy", "agreement", "mAP", "mIoU"}  # shown as percentages, and their changes as points


def is_fraction(metric: str) -> bool:
    return metric in _FRACTIONS


def heading(metric: str) -> str:
    """At the start of a title. A name such as mIoU keeps its own case."""
    return metric.capitalize() if metric.islower() else metric


def source(name: str) -> str:
    """Where a score comes from."""
    return name if name == SIMULATED else f"{name} file"


def factor(metric: str) -> int:
    return 100 if metric in _FRACTIONS else 1


def axis_label(metric: str) -> str:
    return f"test {metric} (%)" if metric in _FRACTIONS else f"test {metric}"


def score(value: float | None, metric: str) -> str:
    if value is None or value != value:
        return "–"
    return f"{value:.2%}" if metric in _FRACTIONS else f"{value:.4g}"


def change(value: float | None, metric: str) -> str:
    if value is None or value != value:
        return "–"
    return f"{value * 100:+z.2f}" if metric in _FRACTIONS else f"{value:+.3g}"


def milliseconds(value: float | None) -> str:
    return "–" if value is None or value != value else f"{value:.2f} ms"


def speed_up(value: float | None) -> str:
    return "–" if value is None or value != value else f"{value:.2f}×"


def size(count: float | None) -> str:
    if count is None or count != count:
        return "–"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
