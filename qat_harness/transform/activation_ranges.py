"""Gives each activation its range. Where the config leaves a choice, the effect on the model's output decides."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.numerics.calibrators import range_from_statistics
from qat_harness.numerics.fake_quant import fake_quantize
from qat_harness.numerics.integer import grid_for
from qat_harness.numerics.statistics import Statistics
from qat_harness.numerics.tails import UNBOUNDED, Bounds, tails
from qat_harness.plan import QuantizerPlan
from qat_harness.transform.apply import planned_quantizers
from qat_harness.transform.equalization import Range, reach_of, set_weight_factors, stretched
from qat_harness.transform.influence import Rounding, influences
from qat_harness.transform.sample import Sample

_POWERS = (4, 2, 1.4, 1)  # for `tails`, from the one that clips least, which is taken unless another does better
# Both are shares of the output's squared norm.
_LEAST_GAIN = 2e-4  # below this an estimate says too little to leave the plain range for
_PRICE_OF_A_PASS = 0.08  # what one more multiplication of every quantized element would have to gain


@dataclass(frozen=True)
class _Option:
    """One way to quantize a group's tensors."""

    ranges: dict[TensorQuantizer, Range]
    factors: Tensor | None = None

    def rounded(self, quantizer: TensorQuantizer, x: Tensor) -> Tensor:
        amin, amax = (end.to(x.device) for end in self.ranges[quantizer])
        grid = grid_for(quantizer.spec, amax, amin)
        if self.factors is None:
            return fake_quantize(x, grid)
        factors = self.factors.to(x.device).view(quantizer.equalizer(x).shape)
        return fake_quantize(x * factors, grid).div_(factors)


@dataclass
class _Group:
    """The quantizers that are equalized together, or one that stands alone."""

    statistics: dict[TensorQuantizer, Statistics] = field(default_factory=dict)
    bounds: dict[TensorQuantizer, Bounds] = field(default_factory=dict)
    readers: list[Simulation] = field(default_factory=list)
    size: int = 0  # the quantizers that the Plan gives it, which calibration may not all have reached
    cost: float = 0.0
    insisted: bool = False  # the config asks for equalizing, whatever it costs

    def _ranges(self, power: float) -> dict[TensorQuantizer, Range]:
        ranges = {}
        for quantizer, stats in self.statistics.items():
            spec = quantizer.spec
            if spec.calibrator == "tails" and spec.axis is None:
                amin, amax = tails(stats, spec, self.bounds[quantizer], power)
            else:
                amin, amax = range_from_statistics(stats, spec)
            ranges[quantizer] = (amin[0], amax[0]) if spec.axis is None else (amin, amax)
        return ranges

    def options(self) -> list[_Option]:
        """The plain ones first."""
        plain: list[_Option] = []
        has_tails = any(each.spec.calibrator == "tails" and each.axis is None for each in self.statistics)
        for power in _POWERS if has_tails else _POWERS[:1]:
            ranges = self._ranges(power)
            if not any(_same(ranges, other.ranges) for other in plain):
                plain.append(_Option(ranges))
        peaks = {each: stats.peaks for each, stats in self.statistics.items() if stats.peaks is not None}
        if not peaks or len(peaks) != self.size:
            return plain
        reaches = {each: reach_of(found, self.bounds[each]) for each, found in peaks.items()}
        equalized = [stretched(option.ranges, reaches, self.readers) for option in plain]
        return plain + [_Option(ranges, factors) for factors, ranges in equalized if bool((factors > 1).any())]

    def best(self, options: list[_Option], errors: dict[TensorQuantizer, Tensor] | None) -> _Option:
        """With no factors, each quantizer takes its own best range. The factors must beat all of those together."""
        plain = [option for option in options if option.factors is None]
        equalized = options[len(plain) :]
        if errors is None or len(options) == 1:  # where nothing tells what matters, precision comes before speed
            return (equalized or plain)[0]
        ranges, plain_error = {}, 0.0
        for quantizer in self.statistics:
            charges = torch.tensor([0.0] + [_LEAST_GAIN] * (len(plain) - 1))
            best = int((errors[quantizer][: len(plain)] + charges).argmin())
            ranges[quantizer] = plain[best].ranges[quantizer]
            plain_error += float(errors[quantizer][best])
        if equalized:
            error, best_index = torch.stack([errors[each][len(plain) :] for each in self.statistics]).sum(0).min(0)
            price = 0.0 if self.insisted else _LEAST_GAIN + _PRICE_OF_A_PASS * self.cost
            if error + price < plain_error:
                return equalized[int(best_index)]
        return _Option(ranges)


def _same(ranges: dict[TensorQuantizer, Range], others: dict[TensorQuantizer, Range]) -> bool:
    return all(torch.equal(torch.stack(ends), torch.stack(others[each])) for each, ends in ranges.items())


def _bounds(planned: QuantizerPlan | None) -> Bounds:
    if planned is None:
        return UNBOUNDED
    below = -math.inf if planned.flat_below is None else planned.flat_below
    return below, math.inf if planned.flat_above is None else planned.flat_above


def _groups(model: nn.Module, statistics: dict[TensorQuantizer, Statistics]) -> list[_Group]:
    plans, groups = planned_quantizers(model), defaultdict[Hashable, _Group](_Group)
    owners = {runner.layer._modules.get("weight_quantizer"): runner for runner in runners(model).values()}
    group_of: dict[TensorQuantizer, Hashable] = {}
    for quantizer, planned in plans.items():
        if planned.equalizer is None:
            continue
        group_of[quantizer] = planned.equalizer.group
        group = groups[group_of[quantizer]]
        if planned.layout is not None:
            group.readers.append(owners[quantizer])
        else:
            group.size += 1
            group.cost = planned.equalizer.cost
            group.insisted |= "equalize" not in planned.chosen
    for quantizer, stats in statistics.items():
        if quantizer.takes_range:
            group = groups[group_of.get(quantizer, quantizer)]
            group.statistics[quantizer] = Statistics(**stats.tensors())
            group.bounds[quantizer] = _bounds(plans.get(quantizer))
    return [group for group in groups.values() if group.statistics]


def _carry_out(group: _Group, option: _Option) -> list[Simulation]:
    """Returns the layers whose weights are now rounded in another way, and so need their ranges anew."""
    for quantizer, ends in option.ranges.items():
        quantizer.set_range(*ends)
    if option.factors is None and not any(quantizer.equalizes for quantizer in option.ranges):
        return []
    for quantizer in option.ranges:
        assert quantizer._equalizer is not None
        factors = torch.ones(len(quantizer._equalizer)) if option.factors is None else option.factors
        quantizer.set_equalizer(factors.view_as(quantizer._equalizer))
    for runner in group.readers:
        set_weight_factors(runner, factors)
    return group.readers


def set_activation_ranges(
    model: nn.Module, statistics: dict[TensorQuantizer, Statistics], sample: Sample
) -> list[Simulation]:
    """Returns the layers whose weights take on an equalizer's factors, and so need their ranges anew."""
    candidates = [(group, group.options()) for group in _groups(model, statistics)]
    roundings: dict[TensorQuantizer, list[Rounding]] = {
        quantizer: [partial(option.rounded, quantizer) for option in options]
        for group, options in candidates
        for quantizer in group.statistics
        if len(options) > 1
    }
    errors = influences(model, sample, roundings) if roundings else None
    return [runner for group, options in candidates for runner in _carry_out(group, group.best(options, errors))]
