"""Runs a stage through the cache, and has those that train. A stage depends only on its settings, seed and inputs."""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from torch import nn

from qat_harness.checkpoint import snapshot
from qat_harness.data.base import digest
from qat_harness.nn.streaming import placed
from qat_harness.pipeline.caching.cache import Artifact, Cache
from qat_harness.pipeline.caching.fingerprint import state_digest
from qat_harness.pipeline.caching.keys import stage_settings
from qat_harness.pipeline.config.schema import Training
from qat_harness.pipeline.ranks.assignment import Assignment
from qat_harness.pipeline.ranks.team import Team
from qat_harness.pipeline.stages.setback import Start, measured_start, setback
from qat_harness.pipeline.watching.progress import Advance, Bars
from qat_harness.sparsity.prune import prune
from qat_harness.spec import QuantConfig
from qat_harness.tasks.base import overrides
from qat_harness.tasks.scoring import predicting, score
from qat_harness.training.epochs import seed_all
from qat_harness.training.fitting import log_history
from qat_harness.training.resuming import read_state

# Raise a stage's version when a change to the code changes what it makes.
VERSIONS = {
    "float": 2,
    "sparse": 3,
    "control": 2,
    "statistics": 6,
    "max_drop": 5,
    "ptq": 6,
    "qat": 6,
    "trial_export": 1,
    "float_export": 2,
    "sensitivity": 6,
}


@dataclass(frozen=True)
class Stage:
    """A finished stage. The artifact's `id` is a hash of its contents, which keys the stages after it."""

    artifact: Artifact
    cached: bool

    def __getitem__(self, key: str) -> Any:
        return self.artifact[key]

    def row(self) -> dict[str, Any]:
        """Its entry in `result.json`."""
        keys = ("val", "test", "seconds", "best_epoch", "history", "warning")
        found = {key: self[key] for key in keys if key in self.artifact}
        return found | self.artifact.get("closeness", {}) | {"cached": self.cached}


class Stages:
    def __init__(self, team: Team, cache: Cache, logger: Logger, bars: Bars) -> None:
        self.bench, self.config = team.bench, team.bench.config
        self.team, self.cache, self.logger, self.bars = team, cache, logger, bars
        self._compared_with: Stage | None = None  # the float stage, if the task tells how close a model is to that

    def reference(self) -> nn.Module | None:
        return None if self._compared_with is None else self.bench.model(self._compared_with["model"])

    def key(self, name: str, inputs: dict[str, Any], quant: QuantConfig | None = None) -> dict[str, Any]:
        """All that the stage depends on. `quant` stands in for the config's, which a search may have added to."""
        config = self.config if quant is None else self.config.model_copy(update={"quant": quant})
        settings = stage_settings(config, name)
        if self._compared_with is not None and name != "float":
            inputs = inputs | {"reference": self._compared_with["id"]}
        return {"version": VERSIONS[name], "settings": settings, "context": self.bench.context, "inputs": inputs}

    def run(
        self,
        name: str,
        inputs: dict[str, Any],
        make: Callable[[Advance, Path], Artifact],
        quant: QuantConfig | None = None,
    ) -> Stage:
        """`make` gets a way to show its progress, and a path for its unfinished work."""

        def compute(unfinished: Path) -> Artifact:
            began = time.perf_counter()
            seed_all(self.seed_of(name))
            with self.bars.stage(name) as advance:
                return make(advance, unfinished) | {"seconds": time.perf_counter() - began}

        stage = Stage(*self.cache.get(name, self.key(name, inputs, quant), compute))
        if stage.cached:
            self.bars.cached(name)
            log_history([self.logger], stage.artifact.get("history", ()))
        return stage

    def seed_of(self, name: str) -> int:
        return zlib.crc32(f"{self.config.seed} {name}".encode())

    def scored(self, model: nn.Module, history: Any = (), best_epoch: int = 0) -> Artifact:
        bench, stored = self.bench, snapshot(model)
        placed(model, bench.device)
        with predicting(model) as predict:
            val = score(bench.task, predict, bench.data.val, model=model)
            test = score(bench.task, predict, bench.data.test, model=model, reference=self.reference())
        scores = {"val": val.value, "test": test.value, "closeness": test.closeness}
        identity = digest(state_digest(stored["state"]), stored["plan"], stored["masks"])
        return scores | {"id": identity, "model": stored, "history": list(history), "best_epoch": best_epoch}

    def _train(
        self,
        name: str,
        recipe: Training,
        parent: Stage | None,
        *,
        like: str | None = None,
        prepare: Callable[[nn.Module], object] | None = None,
        teacher: Stage | None = None,
        keyed_by: dict[str, Any] | None = None,
    ) -> Stage:
        """`like` names the stage whose batches this one repeats."""

        lora_rank = self.config.qat.lora_rank if (like or name) == "qat" else None

        def make(advance: Advance, unfinished: Path) -> Artifact:
            model = self.bench.model(None if parent is None else parent["model"])
            if prepare is not None:
                prepare(model)
            if recipe.epochs == 0:
                return self.scored(model)
            start_score = None if parent is None or prepare is not None else parent["val"]
            start = measured_start(self.bench, model) if start_score is None else Start(start_score)
            assignment = Assignment(
                stage=name,
                seed=self.seed_of(like or name),
                calibration_seed=self.seed_of("statistics"),
                recipe=recipe,
                start_score=start_score,
                teacher=None if teacher is None else teacher["model"],
                state=read_state(unfinished),
                state_path=unfinished,
                lora_rank=lora_rank,
            )
            outcome = self.team.train(assignment, model, self.logger, advance)
            artifact = self.scored(model, outcome.history, outcome.best_epoch)
            warning = setback(name, self.bench.task, start, outcome)
            return artifact if warning is None else artifact | {"warning": warning}

        inputs = {"parent": parent and parent["id"], "teacher": teacher and teacher["id"]} | (keyed_by or {})
        return self.run(name, inputs | {"recipe": recipe.plain(), "like": like, "lora_rank": lora_rank}, make)

    def float(self) -> Stage:
        self._compared_with = None
        stage = self._train("float", self.config.train, None)
        self._compared_with = stage if overrides(self.bench.task, "closeness") else None
        return stage

    def calibration_inputs(self, stage: str, count: int) -> Iterator[Any]:
        """Of the first calibration batches, the same ones each time for the same stage."""
        seed_all(self.seed_of(stage))
        return (self.bench.task.split(batch)[0] for batch in islice(self.bench.data.calibration, count))

    def sparse(self, dense: Stage) -> Stage:
        sparsity = self.config.sparsity
        calibration = self.config.calibration
        # Weights that may return cannot have been made up for.
        by_error = calibration.method_keys()["gptq"] and sparsity.recompute_every is None
        batches = calibration.batches if by_error else 0

        def pruned(model: nn.Module) -> None:
            inputs = self.calibration_inputs("statistics", batches) if batches else None
            prune(model, **sparsity.pruning(), example_inputs=self.bench.example, batches=inputs)

        return self._train("sparse", sparsity.recipe(), dense, prepare=pruned, keyed_by={"batches": batches})

    def control(self, dense: Stage, repeated: dict[str, Training]) -> Stage:
        """The dense model after the same extra training as the stages in `repeated`, on the same batches."""
        steps = [dense]
        repeated = {like: recipe for like, recipe in repeated.items() if recipe.epochs}
        with self.bars.in_parts("control", len(repeated)):
            for like, recipe in repeated.items():
                steps.append(self._train("control", recipe.recipe(), steps[-1], like=like))
        extra = steps[1:]
        totals = {
            "seconds": sum(step["seconds"] for step in extra),
            "history": [e for step in extra for e in step["history"]],
        }
        artifact = {key: value for key, value in steps[-1].artifact.items() if key != "warning"} | totals
        if extra and all("warning" in step.artifact for step in extra):  # if any part did good, so did the control
            artifact["warning"] = extra[-1]["warning"]
        return Stage(artifact, all(step.cached for step in extra or steps))

    def qat(self, calibrated: Stage, dense: Stage) -> Stage:
        qat = self.config.qat
        teacher = dense if qat.distill else None
        return self._train("qat", qat.recipe(), calibrated, teacher=teacher)
