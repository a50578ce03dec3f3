"""SmoothQuant (Xiao et al., 2023): moves a Linear's input outliers into its weight, by a factor for each channel."""

from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.methods.balancing import Inputs, balanced, fold_balanced, seen_inputs
from qat_harness.methods.base import Method
from qat_harness.methods.driver import Calibration
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.streaming import resident
from qat_harness.numerics.granularity import as_stored, channels_first
from qat_harness.spec import AUTO, FOLDED
from qat_harness.transform.apply import plan_of


def smoothed_layers(model: nn.Module) -> dict[str, float | str]:
    """Each layer that asks for it, with its `smooth`."""
    specs = {name: runner.layer.input_quantizer.spec for name, runner in runners(model).items()}
    return {
        name: spec.smooth
        for name, spec in specs.items()
        if spec.smooth is not None and (spec.smooth == FOLDED or (spec.enabled and spec.multiplies))
    }


def rounding_of(runner: Simulation) -> list[Any]:
    """All that balanced factors depend on, as plain data."""
    specs = runner.layer.weight_quantizer.spec, runner.layer.input_quantizer.spec
    return [[spec.enabled, spec.num_bits, spec.block_size, spec.axis] for spec in specs]


def _by_alpha(runner: Simulation, inputs: Inputs, alpha: float) -> Tensor:
    with resident(runner.layer):
        weight_amax = channels_first(runner.layer.weight, runner.weights["weight"]).abs().amax(0).float()
    is_used = (inputs.amax > 0) & (weight_amax > 0)
    return torch.where(is_used, inputs.amax**alpha / weight_amax ** (1 - alpha), 1)


class Smoothing(Method):
    """Masks and ties hold, and the float function stays the same. Only folded factors change a Parameter."""

    @classmethod
    def setting_for(cls, model: nn.Module, key: Any) -> dict[str, Any]:
        layers = runners(model)
        return {
            name: [smooth, rounding_of(layers[name])] if isinstance(smooth, str) else smooth
            for name, smooth in smoothed_layers(model).items()
        }

    def prepare(self, calibration: Calibration) -> None:
        model = calibration.model
        wanted, layers, plan = smoothed_layers(model), runners(model), plan_of(model)
        inputs = seen_inputs(calibration, wanted)
        absorbers = () if plan is None else plan.absorbers
        fold_balanced(model, [each for each in absorbers if wanted.get(each.readers[0]) == FOLDED], inputs)
        for name, seen in inputs.items():
            runner, smooth = layers[name], wanted[name]
            if smooth != FOLDED:
                moved = balanced([(runner, seen)]) if smooth == AUTO else _by_alpha(runner, seen, float(smooth))
                runner.layer.input_quantizer.pre_quant_scale = 1 / moved
                runner.layer.weight_quantizer.pre_quant_scale = as_stored(moved[None], runner.weights["weight"])
