"""Activation-aware scaling (Lin et al., 2024): the weights that meet large inputs are stretched, and so lose less."""

from typing import Any

from torch import nn

from qat_harness.errors import ConfigError
from qat_harness.methods.balancing import can_balance, fold_balanced, seen_inputs
from qat_harness.methods.base import Method
from qat_harness.methods.driver import Calibration
from qat_harness.methods.lattice import tied_weights
from qat_harness.methods.smoothing import rounding_of
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.plan import Absorber
from qat_harness.transform.apply import plan_of

_BATCHES = 8  # a channel's mean square settles early


def _usable(model: nn.Module) -> list[Absorber]:
    plan, layers, tied = plan_of(model), runners(model), tied_weights(model)

    def takes_factors(runner: Simulation) -> bool:
        is_smoothed = runner.layer.input_quantizer.spec.smooth is not None
        return can_balance(runner) and runner.layer.weight not in tied and not is_smoothed

    found = () if plan is None else plan.absorbers
    return [each for each in found if all(takes_factors(layers[name]) for name in each.readers)]


class Awq(Method):
    """The factors fold into the norm or the layer before, so they cost nothing at run time."""

    @classmethod
    def setting_for(cls, model: nn.Module, key: Any) -> dict[str, Any]:
        layers = runners(model)
        if not (key and layers):
            return {}
        found = {name: rounding_of(layers[name]) for absorber in _usable(model) for name in absorber.readers}
        plan = plan_of(model)
        is_smoothed = any(runner.layer.input_quantizer.spec.smooth is not None for runner in layers.values())
        if not (found or (is_smoothed and plan and plan.absorbers)):  # smoothing does the same work
            raise ConfigError(
                "awq would have no effect: it needs a quantized layer whose input comes from a norm or a layer, and "
                "goes nowhere else. The model has none."
            )
        return found

    def prepare(self, calibration: Calibration) -> None:
        fold_balanced(calibration.model, _usable(calibration.model), seen_inputs(calibration, self.setting, _BATCHES))
