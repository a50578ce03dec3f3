"""The stages that calibrate: the statistics, PTQ and the sensitivity table."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import nn

from qat_harness.analysis.sensitivity import sensitivity
from qat_harness.calibration.collecting import SlotStatistics, observed_axes
from qat_harness.calibration.statistics import Statistics
from qat_harness.data.base import digest
from qat_harness.errors import HarnessWarning
from qat_harness.methods.driver import Calibration, Gather
from qat_harness.nn.calling import call
from qat_harness.pipeline.caching.cache import Artifact
from qat_harness.pipeline.stages.runner import Stage, Stages
from qat_harness.spec import QuantConfig
from qat_harness.transform.apply import quantize


@dataclass(frozen=True)
class _Inputs:
    """Can be gone through again."""

    stages: Stages
    stage: str
    count: int

    def __iter__(self) -> Iterator[Any]:
        return self.stages.calibration_inputs(self.stage, self.count)


class Quantizing:
    """Quantizes the model of the stage `source`, by any number of recipes."""

    def __init__(self, stages: Stages, source: Stage) -> None:
        self.stages, self.source = stages, source
        self.batches = _Inputs(stages, "statistics", stages.config.calibration.batches)
        self.method_keys = stages.config.calibration.method_keys()
        self._gathered: list[tuple[dict[str, Any], SlotStatistics]] = []  # with the inputs of each

    def _statistics(self, calibration: Calibration, gather: Gather) -> SlotStatistics:
        axes, prepared = observed_axes(calibration.model), calibration.preparations
        for earlier, statistics in self._gathered:  # a recipe with fewer quantizers sees the same float tensors
            if earlier["prepared"] == prepared and axes.items() <= earlier["axes"].items():
                return {slot: statistics[slot] for slot in statistics if slot in axes}

        def make(*_: Any) -> Artifact:
            return {"slots": {slot: statistics.tensors() for slot, statistics in gather().items()}}

        inputs = {"parent": self.source["id"], "axes": axes, "prepared": prepared}
        stage = self.stages.run("statistics", inputs, make)
        found = {slot: Statistics(**tensors) for slot, tensors in stage["slots"].items()}
        self._gathered.append((inputs, found))
        return found

    def _observed(self, quant: QuantConfig, method_keys: Mapping[str, Any]) -> Calibration:
        bench = self.stages.bench
        model = quantize(bench.model(self.source["model"]), quant, bench.example)
        calibration = Calibration(model, self.batches, None, method_keys)
        calibration.sample.select = bench.outputs.needed
        calibration.observe(cache=lambda gather: self._statistics(calibration, gather))
        return calibration

    def _inputs(self, calibration: Calibration) -> dict[str, Any]:
        tensors = [tensor for each in calibration.statistics.values() for tensor in each.tensors().values()]
        return {"parent": self.source["id"], "statistics": digest(*tensors)}

    def calibrated(self, quant: QuantConfig) -> Calibration:
        """What `ptq` would make, neither scored nor stored."""
        calibration = self._observed(quant, self.method_keys)
        calibration.fit()
        return calibration

    def ptq(self, quant: QuantConfig) -> tuple[Stage, SlotStatistics]:
        calibration = self._observed(quant, self.method_keys)

        def make(*_: Any) -> Artifact:
            calibration.fit()
            warning = calibration.warning()
            return self.stages.scored(calibration.model) | ({} if warning is None else {"warning": warning})

        stage = self.stages.run("ptq", self._inputs(calibration), make, quant)
        if "warning" in stage.artifact:
            warnings.warn(stage["warning"], HarnessWarning, stacklevel=2)
        return stage, calibration.statistics

    def sensitivity(self, quant: QuantConfig, num_bits: Sequence[int] = ()) -> pd.DataFrame:
        calibration = self._observed(quant, {})
        batches = _Inputs(self.stages, "sensitivity", self.stages.config.sensitivity.batches)

        def needed_outputs(model: nn.Module, inputs: Any) -> Any:
            return self.stages.bench.outputs.needed(call(model, inputs))

        def make(*_: Any) -> Artifact:
            calibration.fit()
            table = sensitivity(calibration.model, batches, needed_outputs, num_bits=num_bits)
            return {"rows": table.to_dict("records")}

        inputs = self._inputs(calibration) | {"num_bits": num_bits}
        return pd.DataFrame(self.stages.run("sensitivity", inputs, make, quant)["rows"])
