"""Sets every static range: the activations' from their statistics, and the weights' from their values."""

import warnings
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from qat_harness.calibration.calibrators import range_from_values
from qat_harness.calibration.collecting import statistics_by_quantizer
from qat_harness.calibration.fidelity import Fidelity
from qat_harness.calibration.range_search import searched_range
from qat_harness.errors import CalibrationError, HarnessWarning
from qat_harness.methods.base import Method
from qat_harness.methods.driver import Calibration
from qat_harness.methods.ranges.activations import set_activation_ranges
from qat_harness.methods.ranges.equalization import Range
from qat_harness.methods.ranges.idle import let_idle_ranges_follow
from qat_harness.methods.ranges.tuning import tunable, tune_weights
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import quantizers
from qat_harness.nn.streaming import resident
from qat_harness.numerics.grid import grid_for
from qat_harness.numerics.paging import release
from qat_harness.numerics.pairs import widened_for_pairs
from qat_harness.numerics.pieces import ranges_by_rows

_WORTH_TUNING = 0.025  # of the output's norm; weights whose rounding moves it less have little to gain


def _check_sign(quantizer: TensorQuantizer, seen: Tensor) -> None:
    if quantizer.spec.unsigned and quantizer.spec.symmetric and (lowest := float(seen.min())) < 0:
        raise CalibrationError(
            f"{quantizer.name} is unsigned, but its tensor goes down to {lowest:.4g}. Set unsigned to false for it."
        )


def _better_octave(quantizer: TensorQuantizer, arranged: Tensor, amin: Tensor, amax: Tensor) -> Range:
    """The range or half of it. To spare a few pairs of codes the bound may not be worth a bit of every weight."""

    def error(share: float) -> Tensor:
        grid = grid_for(quantizer.spec, amax * share, amin * share)
        moved = quantizer.codec.fake_quantize(weight, grid) - weight
        return quantizer.granularity.rows(moved).square().sum(-1)

    weight = arranged.detach().float()
    share = torch.where(error(0.5) < error(1), 0.5, 1)
    return amin * share, amax * share


def weight_range(quantizer: TensorQuantizer, arranged: Tensor) -> Range:
    if quantizer.granularity.axis is None or quantizer.axis == 1 or arranged.numel() == 0:
        return _range_of(quantizer, arranged)
    return ranges_by_rows(lambda rows: _range_of(quantizer, arranged[rows]), arranged)


def _range_of(quantizer: TensorQuantizer, arranged: Tensor) -> Range:
    if not bool(arranged.isfinite().all()):
        raise CalibrationError(f"{quantizer.name}: the weight holds NaN or Inf.")
    _check_sign(quantizer, arranged)
    if quantizer.spec.is_ggml:
        is_searched = quantizer.spec.calibrator == "mse"
        return searched_range(quantizer.codec, arranged) if is_searched else quantizer.codec.extremes(arranged)
    rows = quantizer.granularity.rows(arranged)
    amin, amax = range_from_values(rows.reshape(-1, rows.shape[-1]), quantizer.spec)
    amin, amax = amin.view(rows.shape[:-1]), amax.view(rows.shape[:-1])
    if not quantizer.paired:
        return amin, amax
    amin, amax = widened_for_pairs(arranged, amin, amax)
    if quantizer.spec.power_of_two and quantizer.spec.calibrator == "mse":
        return _better_octave(quantizer, arranged, amin, amax)
    return amin, amax


def _weight_ranges(layers: Iterable[Simulation]) -> dict[TensorQuantizer, Range]:
    ranges = {}
    for runner in layers:
        for name in runner.weights:
            quantizer = runner.quantizer(name)
            if quantizer.takes_range and quantizer not in ranges:
                with resident(runner.layer):
                    ranges[quantizer] = weight_range(quantizer, runner.arranged(name, getattr(runner.layer, name)))
                release()
    return ranges


class Ranges(Method):
    """If one quantizer cannot have a range, none is changed."""

    rereads_batches = False

    def on_model(self, calibration: Calibration) -> None:
        model, sample = calibration.model, calibration.sample
        weight_ranges = _weight_ranges(runners(model).values())
        statistics = statistics_by_quantizer(model, calibration.statistics)
        for quantizer, stats in statistics.items():
            _check_sign(quantizer, stats.low)
        equalized_layers = set_activation_ranges(model, statistics, sample)
        for quantizer, found in (weight_ranges | _weight_ranges(equalized_layers)).items():
            quantizer.set_range(*found)
        if missed := [each.name for each in quantizers(model) if each.static and not each.calibrated]:
            warnings.warn(
                f"Calibration never ran {', '.join(missed)}. "
                "They have no amax, and will raise an error if they are used.",
                HarnessWarning,
                stacklevel=4,
            )
        if tuned := tunable(model):
            with suppress(CalibrationError):  # rounding sent the sample down a branch that has no ranges
                if Fidelity(model, sample).distance(set(tuned), quick=True).error > _WORTH_TUNING:
                    tune_weights(model, sample, tuned)
        let_idle_ranges_follow(model, sample)
