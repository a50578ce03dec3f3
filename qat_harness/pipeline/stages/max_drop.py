"""`calibration.max_drop`: the cheapest recipe whose PTQ stays within a loss on the validation split."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from qat_harness.calibration.fidelity import Fidelity
from qat_harness.calibration.remedies import PlainRule, merged
from qat_harness.calibration.widening import ranked_remedies
from qat_harness.errors import ConfigError, ExportError, UnsupportedError, error_text
from qat_harness.methods.smoothing import smoothed_layers
from qat_harness.nn.slots import quantizers
from qat_harness.pipeline.stages.deployment import export_failure, latencies
from qat_harness.pipeline.stages.quantizing import Quantizing
from qat_harness.spec import QuantConfig
from qat_harness.targets import target_named
from qat_harness.targets.base import Run
from qat_harness.tasks.scoring import evaluate, score

# These keep every operator an integer one. Each is tried only if the config leaves all its keys unset.
_BETTER_RANGES: tuple[dict[str, Any], ...] = (
    {"calibrator": "tails", "equalize": True},
    {"smooth": 0.5},
    {"smooth": 0.8},
)
_CLEARLY_CLOSER = 0.9  # of the output's error
_SLACK = 1e-9  # a loss of exactly max_drop is within it


class _Trial:
    """One recipe, calibrated as the ptq stage would."""

    def __init__(self, quantizing: Quantizing, quant: QuantConfig) -> None:
        self.quantizing, self.quant, self.bench = quantizing, quant, quantizing.stages.bench

    @cached_property
    def fidelity(self) -> Fidelity:
        return self.quantizing.calibrated(self.quant).fidelity()

    @property
    def model(self) -> nn.Module:
        return self.fidelity.model

    @cached_property
    def error(self) -> float:
        return self.fidelity.distance(set(quantizers(self.model))).error

    @cached_property
    def simulated(self) -> float:
        return evaluate(self.model, self.bench.data.val, self.bench.task)

    @cached_property
    def file(self) -> Callable[[int | None], Run] | None:
        """Opens its target's file, on so many threads. None if that kind of file cannot hold the recipe."""
        target, subject = target_named(self.quant.target), self.bench.subject(self.model)
        if target.why_not_run() is not None:
            return None
        folder = tempfile.TemporaryDirectory()  # lasts as long as the trial does
        with suppress(UnsupportedError):
            target.write(subject, Path(folder.name, target.file))
            return lambda threads: target.open(subject, Path(folder.name, target.file), threads)
        return None

    @cached_property
    def deployed(self) -> float:
        """The file's score, if the run exports one."""
        name = target_named(self.quant.target).export
        if name not in self.bench.config.export:
            return self.simulated
        try:
            if self.file is None:
                return self.simulated
            file = self.bench.outputs.named(self.file(None))
            return score(self.bench.task, file, self.bench.data.val, model=self.model).value
        except Exception as error:
            failure = export_failure({name: {"error": error_text(error)}})
            raise ExportError(f"calibration.max_drop cannot check its bound. {failure}") from error


def _least_count(most: int, passes: Callable[[int], bool]) -> int:
    """The least count from 1 that passes, by doubling and then halving. `most` if none does."""
    failed, count = 0, 1
    while not passes(count):
        if count == most:
            return most
        failed, count = count, min(2 * count, most)
    while count - failed > 1:
        middle = (failed + count) // 2
        failed, count = (failed, middle) if passes(middle) else (middle, count)
    return count


class _Search:
    def __init__(self, quantizing: Quantizing, quant: QuantConfig, max_drop: float) -> None:
        self.quantizing, self.asked, self.max_drop = quantizing, quant, max_drop
        self.bench, self.reference = quantizing.stages.bench, quantizing.source["val"]
        self.keys: dict[str, Any] = {}  # under `activation`
        self.rules: list[PlainRule] = []
        self.start = self.best = _Trial(quantizing, quant)

    def _trial(self, keys: dict[str, Any], rules: list[PlainRule]) -> _Trial:
        plain = self.asked.plain()
        changes = {"activation": plain["activation"] | keys, "rules": [*plain["rules"], *merged(rules)]}
        return _Trial(self.quantizing, QuantConfig.parse(plain | changes))

    def _is_within(self, value: float) -> bool:
        sign = 1 if self.bench.task.higher_is_better else -1
        return sign * (self.reference - value) <= self.max_drop + _SLACK

    def _ships(self, trial: _Trial) -> bool:
        return self._is_within(trial.simulated) and self._is_within(trial.deployed)

    def _range_trials(self) -> Iterator[tuple[dict[str, Any], _Trial]]:
        for keys in _BETTER_RANGES:
            if self.asked.activation.enabled and all(getattr(self.asked.activation, key) is None for key in keys):
                try:
                    trial = self._trial(self.keys | keys, [])
                    applies = "smooth" not in keys or bool(smoothed_layers(trial.model))
                except ConfigError:  # the format, or a rule, has no place for these keys
                    continue
                if applies:
                    yield keys, trial

    def _improve_ranges(self) -> bool:
        """Returns whether that is enough."""
        for keys, trial in self._range_trials():
            is_enough = self._ships(trial)
            if is_enough or trial.error < _CLEARLY_CLOSER * self.best.error:
                self.keys, self.best = self.keys | keys, trial
            if is_enough:
                return True
        return False

    def _widen(self) -> bool:
        """Takes as few of the ranked remedies as will do, or else all of them. Returns whether that is enough."""
        remedies = ranked_remedies(self.best.model, self.best.fidelity)
        passed: dict[int, _Trial] = {}

        def rules_for(count: int) -> list[PlainRule]:
            return self.rules + [rule for rules in remedies[:count] for rule in rules]

        def passes(count: int) -> bool:
            trial = self._trial(self.keys, rules_for(count))
            if is_within := self._is_within(trial.simulated):
                passed.clear()  # each holds a model, and only the last can be the least
                passed[count] = trial
            return is_within

        # The file differs from the simulation by rounding ties. It is slow to make, so it only has the last word.
        count, step = _least_count(len(remedies), passes), 1
        trial = passed.get(count) or self._trial(self.keys, rules_for(count))
        while not self._ships(trial) and count < len(remedies):
            count, step = min(count + step, len(remedies)), 2 * step
            trial = self._trial(self.keys, rules_for(count))
        self.rules, self.best = rules_for(count), trial
        return self._ships(trial)

    def run(self) -> dict[str, Any]:
        is_met = self._ships(self.best) or self._improve_ranges()
        while not is_met and quantizers(self.best.model):
            before = json.dumps(merged(self.rules))
            is_met = self._widen()
            if json.dumps(merged(self.rules)) == before:  # the user's own rules beat these
                break
        found = {
            "max_drop": self.max_drop,
            "met": is_met,
            "reference": self.reference,
            "before": self.start.simulated,
            "after": self.best.deployed,
            "activation": self.keys,
            "rules": merged(self.rules),
            "quant": self.best.quant.plain(),
        }
        return found | self._latencies()

    def _latencies(self) -> dict[str, float]:
        """These only inform. If the run exports this file, then its deployed stage reports a failure."""
        with suppress(Exception):
            if self.best is not self.start and self.start.file is not None and self.best.file is not None:
                before_ms, after_ms = latencies([self.start.file(1), self.best.file(1)], self.bench.example)
                return {"latency_before_ms": before_ms, "latency_after_ms": after_ms}
        return {}


def search(quantizing: Quantizing, quant: QuantConfig) -> dict[str, Any]:
    """What `result.json` holds under `max_drop`, with the recipe that was found under `quant`."""
    config = quantizing.stages.config
    assert config.calibration.max_drop is not None
    make = _Search(quantizing, quant, config.calibration.max_drop).run
    stage = quantizing.stages.run("max_drop", {"parent": quantizing.source["id"]}, lambda *_: make(), quant)
    return dict(stage.artifact)
