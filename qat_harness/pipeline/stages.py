"""The stages. Each is a function of its own settings, its own seed and its input artifacts, and of nothing else."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger
from torch import nn

from qat_harness.checkpoint import snapshot
from qat_harness.data.base import digest
from qat_harness.numerics.statistics import Statistics
from qat_harness.pipeline.cache import Artifact, Cache
from qat_harness.pipeline.config import Training
from qat_harness.pipeline.fingerprint import state_digest
from qat_harness.pipeline.progress import Advance, Bars
from qat_harness.pipeline.workbench import Workbench
from qat_harness.sparsity.prune import prune
from qat_harness.training.callbacks import KeepMasks, LogAmax, RecomputeMasks
from qat_harness.training.evaluation import evaluate
from qat_harness.training.fitting import fit, seed_all
from qat_harness.training.module import QATModule
from qat_harness.transform.apply import quantize
from qat_harness.transform.calibrate import collect, observed_axes, set_ranges

# Raise a stage's version when a change to the code changes what it makes.
VERSIONS = {"float": 1, "sparse": 1, "control": 1, "statistics": 1, "ptq": 1, "qat": 1, "float_export": 1}


@dataclass(frozen=True)
class Stage:
    """A finished stage. The artifact's `id` is a hash of its contents, which keys the stages after it."""

    artifact: Artifact
    cached: bool

    def __getitem__(self, key: str) -> Any:
        return self.artifact[key]

    def row(self) -> dict[str, Any]:
        """Its entry in `result.json`."""
        return {key: self[key] for key in ("val", "test", "seconds", "best_epoch", "history")} | {"cached": self.cached}


class Stages:
    def __init__(self, bench: Workbench, cache: Cache, logger: Logger, bars: Bars) -> None:
        self.bench, self.config, self.cache, self.logger, self.bars = bench, bench.config, cache, logger, bars

    def run(self, name: str, inputs: dict[str, Any], make: Callable[[Advance], Artifact]) -> Stage:
        def compute() -> Artifact:
            began = time.perf_counter()
            seed_all(self._seed(name))
            with self.bars.stage(name) as advance:
                return make(advance) | {"seconds": time.perf_counter() - began}

        key = {"version": VERSIONS[name], "seed": self.config.seed, "context": self.bench.context} | inputs
        stage = Stage(*self.cache.get(name, key, compute))
        if stage.cached:
            self.bars.cached(name)
            for epoch in stage.artifact.get("history", ()):
                self.logger.log_metrics({key: value for key, value in epoch.items() if key != "step"}, epoch["step"])
        return stage

    def _seed(self, name: str) -> int:
        return zlib.crc32(f"{self.config.seed} {name}".encode())

    def _scored(self, model: nn.Module, history: Any = (), best_epoch: int = 0) -> Artifact:
        bench, stored = self.bench, snapshot(model)
        model.to(bench.device)
        scores = {split: evaluate(model, getattr(bench.data, split), bench.task) for split in ("val", "test")}
        identity = digest(state_digest(stored["state"]), stored["plan"], stored["masks"])
        return scores | {"id": identity, "model": stored, "history": list(history), "best_epoch": best_epoch}

    def _trainer_options(self) -> dict[str, Any]:
        keys = {"precision", "gradient_clip_val", "accumulate_grad_batches", "limit_train_batches"}
        return self.config.trainer.model_dump(include=keys)

    def _train(
        self,
        name: str,
        recipe: Training,
        parent: Stage | None,
        *,
        like: str | None = None,
        settings: Any = None,
        prepare: Callable[[nn.Module], object] | None = None,
        callbacks: tuple[pl.Callback, ...] = (),
        **module_options: Any,
    ) -> Stage:
        """`like` names the stage whose batches this one repeats. `settings` are those of `prepare` and `callbacks`."""
        bench = self.bench

        def make(advance: Advance) -> Artifact:
            model = bench.model(None if parent is None else parent["model"])
            if prepare is not None:
                prepare(model)
            if recipe.epochs == 0:
                return self._scored(model)
            options = recipe.model_dump(exclude={"epochs"}) | module_options
            outcome = fit(
                QATModule(model, bench.task, prefix=f"{name}/", **options),
                (bench.data.train, bench.data.val),
                stage=name,
                seed=self._seed(like or name),
                start_score=None if parent is None or prepare is not None else parent["val"],
                callbacks=[KeepMasks(), *callbacks],
                progress=advance,
                max_epochs=recipe.epochs,
                accelerator=bench.device.type,
                devices=1,
                logger=self.logger,
                **self._trainer_options(),
            )
            return self._scored(model, outcome.history, outcome.best_epoch)

        training = [recipe.plain(), self._trainer_options(), like, module_options] if recipe.epochs else None
        return self.run(name, {"parent": parent and parent["id"], "settings": settings, "training": training}, make)

    def float(self) -> Stage:
        return self._train("float", self.config.train, None)

    def sparse(self, dense: Stage) -> Stage:
        sparsity = self.config.sparsity
        arguments, every = sparsity.pruning(), sparsity.recompute_every
        return self._train(
            "sparse",
            sparsity.recipe(),
            dense,
            settings=[arguments, every],
            prepare=lambda model: prune(model, **arguments, example_inputs=self.bench.example),
            callbacks=(RecomputeMasks(every, str(sparsity.pattern), sparsity.fraction),) if every else (),
        )

    def control(self, dense: Stage, repeated: dict[str, Training]) -> Stage:
        """The dense model after the same extra training as the stages in `repeated`, on the same batches."""
        steps = [dense]
        for like, recipe in repeated.items():
            if recipe.epochs:
                steps.append(self._train("control", recipe.recipe(), steps[-1], like=like))
        extra = steps[1:]
        totals = {
            "seconds": sum(step["seconds"] for step in extra),
            "history": [e for step in extra for e in step["history"]],
        }
        return Stage(steps[-1].artifact | totals, all(step.cached for step in extra or steps))

    def quantized(self, source: Stage) -> nn.Module:
        return quantize(self.bench.model(source["model"]), self.config.quant, self.bench.example)

    def statistics(self, source: Stage, model: nn.Module) -> dict[str, Statistics]:
        bench, count = self.bench, self.config.calibration.batches

        def make(_: Advance) -> Artifact:
            found = collect(model, (bench.task.split(batch)[0] for batch in islice(bench.data.calibration, count)))
            return {"slots": {slot: statistics.tensors() for slot, statistics in found.items()}}

        stage = self.run("statistics", {"parent": source["id"], "batches": count, "axes": observed_axes(model)}, make)
        return {slot: Statistics(**tensors) for slot, tensors in stage["slots"].items()}

    def ptq(self, source: Stage, model: nn.Module, statistics: dict[str, Statistics]) -> Stage:
        def make(_: Advance) -> Artifact:
            set_ranges(model, statistics)
            return self._scored(model)

        gathered = digest(*(tensor for each in statistics.values() for tensor in each.tensors().values()))
        return self.run(
            "ptq", {"parent": source["id"], "statistics": gathered, "quant": self.config.quant.plain()}, make
        )

    def qat(self, calibrated: Stage) -> Stage:
        qat = self.config.qat
        return self._train("qat", qat.recipe(), calibrated, callbacks=(LogAmax(),), amax_lr=qat.amax_lr)
