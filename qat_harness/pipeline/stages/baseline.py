"""The float model's file, beside which an export is sized and timed."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from qat_harness.errors import ConfigError, error_text
from qat_harness.numerics.paging import is_large
from qat_harness.pipeline.caching.cache import Artifact
from qat_harness.pipeline.setup.environment import runtime_versions
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.pipeline.stages.runner import Stage, Stages
from qat_harness.targets.base import Subject, Target
from qat_harness.transform.observe import observe


class Baseline:
    """The workbench's starting model."""

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench

    def reference(self) -> nn.Module | None:
        """The float model that a file's predictions are compared with, if that is at hand."""
        return None

    def write(self, target: Target, path: Path) -> Subject:
        """Returns what the file was written of."""
        subject = self.bench.subject(self.bench.model())
        target.write_float(subject, path)
        return subject


class CachedBaseline(Baseline):
    """A run's float stage, whose files all the points of a sweep share."""

    def __init__(self, stages: Stages, dense: Stage) -> None:
        super().__init__(stages.bench)
        self.stages, self.dense = stages, dense

    def reference(self) -> nn.Module | None:
        return self.stages.reference()

    def write(self, target: Target, path: Path) -> Subject:
        subject = self.bench.subject(self.bench.model(self.dense["model"]))
        # With no tracing, writing it is as quick as copying it. A large file would pass through memory.
        if target.for_language_models or is_large(subject.model):
            target.write_float(subject, path)
            return subject

        def export(*_: Any) -> Artifact:
            target.write_float(subject, path)
            return {"files": [torch.from_numpy(np.fromfile(file, np.uint8)) for file in target.files(path)]}

        runtime = runtime_versions(self.bench.config).get(target.extra or "")
        inputs = {"parent": self.dense["id"], "target": type(target).__name__, "runtime": runtime}
        stage = self.stages.run("float_export", inputs, export)
        for file, contents in zip(target.files(path), stage["files"], strict=True):
            file.write_bytes(contents.numpy().tobytes())
        return subject


def _try_export(bench: Workbench, target: Target) -> Artifact:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):  # the real export warns
        Baseline(bench).write(target, Path(scratch, target.file))
    return {}


def try_exports(stages: Stages) -> None:
    """Exports the starting model if that is in doubt, so that a refusal costs no training.

    It is in doubt if a `deploy.` key is set, or if the model's sizes or path depend on its input's values.
    """
    bench = stages.bench
    asked, targets = bench.config.deploy.model_dump(exclude_defaults=True), bench.config.exporters()
    targets = {name: each for name, each in targets.items() if not each.for_language_models}
    if not targets or not (asked or observe(bench.model(), bench.example, in_training_too=False).depends_on_values):
        return
    for name, target in targets.items():
        try:
            stages.run(
                "trial_export", {"target": type(target).__name__}, lambda *_, each=target: _try_export(bench, each)
            )
        except Exception as error:  # the model's code and the exporter may raise anything
            keys = " ".join(f"deploy.{key}={value}" for key, value in asked.items())
            subject = f"With {keys}, the" if asked else "The"
            raise ConfigError(f"{subject} {name} export of the float model fails: {error_text(error)}") from error
