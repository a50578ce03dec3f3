"""The deployed stage: exports the model, scores that file on both splits, and times it beside the float export."""

import statistics
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat_harness.errors import ExportError, UnsupportedError, error_text
from qat_harness.nn.calling import tensors_in
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.pipeline.stages.baseline import Baseline
from qat_harness.pipeline.watching.progress import Bars
from qat_harness.targets.base import Run, Subject, Target
from qat_harness.tasks.scoring import predicting, score

_TIMING_SECONDS = 1.0
_FEWEST_TIMINGS, _MOST_TIMINGS = 4, 200
_LEAST_AGREEMENT = 0.99


def latencies(runs: list[Run], example: Any) -> list[float]:
    """Median milliseconds on one thread. The runs take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in runs]
    deadline, threads = time.perf_counter() + _TIMING_SECONDS, torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        while len(times[0]) < _FEWEST_TIMINGS or (time.perf_counter() < deadline and len(times[0]) < _MOST_TIMINGS):
            for run, taken in zip(runs, times, strict=True):
                began = time.perf_counter()
                run(example)
                taken.append(time.perf_counter() - began)
    finally:
        torch.set_num_threads(threads)
    return [1000 * statistics.median(taken[1:]) for taken in times]


def _scores(bench: Workbench, target: Target, subject: Subject, path: Path, baseline: Baseline) -> dict[str, Any]:
    file = bench.outputs.named(target.open(subject, path))
    with predicting(subject.model) as simulation:
        scored = score(bench.task, file, bench.data.test, simulation, subject.model, baseline.reference())
    agreement = scored.agreement
    assert agreement is not None
    val = score(bench.task, file, bench.data.val, model=subject.model).value
    found: dict[str, Any] = {"val": val, "test": scored.value, "agreement": agreement}
    found |= {"predictions": scored.predictions} | scored.closeness
    disagrees = agreement < _LEAST_AGREEMENT and not target.for_language_models  # those judge by the divergence
    sentences = [f"Only {agreement:.2%} of the predictions agree with the simulation."] if disagrees else []
    if where := target.disagreement(subject, path, always=disagrees):
        sentences.append(where)
    sentences += target.caveats(subject, path)
    return found | {"warning": " ".join(sentences)} if sentences else found


def _size(target: Target, path: Path) -> int:
    return sum(file.stat().st_size for file in target.files(path))


def _speed(target: Target, subject: Subject, path: Path, float_file: Run) -> dict[str, Any]:
    inputs, kernels = target.timed(subject.example), target.kernels(subject, path)
    latency, float_latency = latencies([target.open(subject, path, threads=1), float_file], inputs)
    return {
        "latency_ms": latency,
        "float_latency_ms": float_latency,
        "batch_size": len(tensors_in(inputs)[0]),
        "integer_ops": kernels.integer.total(),
        "float_ops": kernels.float.total(),
        "integer_kernels": dict(kernels.integer),
        "float_kernels": dict(kernels.float),
    }


def _deploy(
    bench: Workbench, target: Target, model: nn.Module, baseline: Baseline, path: Path, bars: Bars
) -> dict[str, Any]:
    subject = bench.subject(model)
    try:
        with bars.stage("export"):
            target.write(subject, path)
    except UnsupportedError as error:
        return {"simulation_only": str(error)}
    if (why := target.why_not_run()) is not None:
        return {"not_run": why, "bytes": _size(target, path)}
    details = target.details(subject)
    is_stand_in = "stands_in_for" in details  # its speed says nothing of the runtime that the file is for
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        float_path = Path(scratch, target.file)
        try:
            float_subject = baseline.write(target, float_path)
        except Exception as error:
            raise ExportError(f"the float model, its baseline, cannot be written: {error_text(error)}") from error
        with bars.stage("deployed"):
            scores = _scores(bench, target, subject, path, baseline)
            speed = (
                {} if is_stand_in else _speed(target, subject, path, target.open_float(float_subject, float_path, 1))
            )
        sizes = {"bytes": _size(target, path), "float_bytes": _size(target, float_path)}
    return scores | sizes | speed | details | bench.outputs.description


def deploy(bench: Workbench, model: nn.Module, baseline: Baseline, folder: Path, bars: Bars) -> dict[str, Any]:
    """An export that fails has an `error` and leaves no file. It does not stop the others."""
    deployed: dict[str, Any] = {}
    for name, target in bench.config.exporters().items():
        path = folder / target.file
        try:
            deployed[name] = _deploy(bench, target, model, baseline, path, bars)
        except Exception as error:  # the model's code, the exporter and the runtime may raise anything
            deployed[name] = {"error": error_text(error), "traceback": traceback.format_exc()}
        if "bytes" not in deployed[name]:
            for file in target.files(path):
                file.unlink(missing_ok=True)
    return deployed


def export_errors(deployed: dict[str, Any]) -> str:
    """A sentence for each export that has an `error`."""
    errors = {name: each["error"].strip().rstrip(".") for name, each in deployed.items() if "error" in each}
    return " ".join(f"The {name} export failed: {error}." for name, error in errors.items())


def export_failure(deployed: dict[str, Any]) -> str | None:
    """What went wrong in a run and what to do, if any export has an `error`."""
    if not (causes := export_errors(deployed)):
        return None
    return f"{causes} Mend that or leave it out of `export`, and run again: finished stages come from the cache."
