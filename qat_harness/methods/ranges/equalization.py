"""The factors by which a group of quantizers could stretch its small channels: see `transform/channel_groups.py`."""

import torch
from torch import Tensor

from qat_harness.calibration.tails import Bounds
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation
from qat_harness.nn.streaming import resident
from qat_harness.numerics.grid import grid_for

Range = tuple[Tensor, Tensor]

_MARGIN = 1.25  # over the furthest that a channel went in calibration
_AMPLE_MARGIN = 4
_SHORT_SIDE = 0.5  # of the range: how far the side with the smaller values may grow
_PEAK_OVER_TYPICAL = 8  # a channel's reach over its root mean square, roughly
_LARGEST_FACTOR = 64


def reach_of(peaks: Tensor, within: Bounds, rank: int, wary: bool) -> Tensor:
    """`(2, channels)`: how far each channel must be able to go, upwards and downwards, on samples not yet seen.

    How far a channel went beyond its runner-up sample tells how much to allow for that. A channel that fires rarely
    shows little of its range, so if `wary`, each gets what nine in ten of the tensor's channels need. With `rank` 1,
    the runner-up stands for the furthest.
    """
    furthest, runner_up = peaks[0].unbind(1)
    surprise = furthest - runner_up
    if wary:
        surprise = surprise.quantile(0.9, dim=1, keepdim=True)
    elif rank:  # its own gap would give the furthest sample away
        surprise = torch.zeros_like(surprise)
    limits = furthest.new_tensor([within[1], -within[0]])[:, None]
    return torch.minimum(_MARGIN * peaks[0, :, rank] + surprise, limits)


def _room(quantizer: TensorQuantizer, ends: Range) -> Tensor:
    """`(2, 1)`: how far stretched channels may go. With a zero point, a short side may grow."""
    amin, amax = ends
    room = torch.stack([amax, -amin])[:, None]
    return room if quantizer.spec.symmetric else room.clamp_min(_SHORT_SIDE * (amax - amin))


def unlike_factors(quantizer: TensorQuantizer, ends: Range, peaks: Tensor) -> Tensor:
    """For each channel 1, unless it stays far below the range in sample after sample. Such a one keeps ample room."""
    furthest, runner_up = peaks[0].unbind(1)
    is_steady = runner_up.amax(0) > furthest.amax(0) / 2
    amin, amax = ends
    room = torch.stack([amax, -amin])[:, None]
    factors = (room / (_AMPLE_MARGIN * furthest)).nan_to_num(torch.inf).amin(0)
    is_rectified = quantizer.spec.unsigned and quantizer.spec.symmetric  # such channels may only be rarely active
    return torch.where(is_steady & (factors >= _AMPLE_MARGIN) & (not is_rectified), factors, 1)


def _worth_for_weight(runner: Simulation, step: Tensor, reach: Tensor) -> Tensor:
    """For each input channel, the factor beyond which the weight's rounding loses more than the input's gains.

    Stretching by f divides the input's noise by f, and multiplies the noise that the weight's rounding causes by f.
    """
    quantizer, groups = runner.quantizer("weight"), runner.weights["weight"].groups
    with resident(runner.layer):
        weight = runner.to_quantize("weight", runner.layer.weight.detach()).float().to(reach.device)
    weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    if weight.shape[2] == 1 and groups > 1 and quantizer.axis == 0:  # the channel's own scale takes the factor on
        return torch.full_like(reach, torch.inf)
    largest = weight.abs().amax((2, 3) if quantizer.axis == 0 else (0, 1, 2, 3), keepdim=True).clamp_min(1e-30)
    codes = weight / largest * quantizer.spec.code_range[1]
    typical_weight_code = codes.square().mean((1, 3)).sqrt().flatten()
    typical_input_code = reach / _PEAK_OVER_TYPICAL / step
    return (typical_weight_code / typical_input_code).nan_to_num(1).sqrt()


def stretched(
    ranges: dict[TensorQuantizer, Range], reaches: dict[TensorQuantizer, Tensor], readers: list[Simulation]
) -> tuple[Tensor, dict[TensorQuantizer, Range]]:
    """The largest factors that keep each channel within all of a group's ranges, and those ranges as they then are."""
    limits = [(_room(each, ends) / reaches[each].clamp_min(1e-30)).amin(0) for each, ends in ranges.items()]
    for runner in readers:
        quantizer = runner.layer.input_quantizer
        amin, amax = ranges[quantizer]
        step = grid_for(quantizer.spec, amax, amin).scale
        limits.append(_worth_for_weight(runner, step, reaches[quantizer].amax(0)))
    factors = torch.stack(limits).amin(0).clamp(1, _LARGEST_FACTOR)
    widened = dict(ranges)
    for quantizer, (amin, amax) in ranges.items():
        if not quantizer.spec.symmetric:
            upwards, downwards = (reaches[quantizer] * factors * (factors > 1)).amax(1)
            widened[quantizer] = torch.minimum(amin, -downwards), torch.maximum(amax, upwards)
    return factors, widened


def set_weight_factors(runner: Simulation, factors: Tensor) -> None:
    """The weight shrinks along the input channels that are stretched."""
    weight, groups = runner.layer.weight, runner.weights["weight"].groups
    by_output = factors.view(groups, -1).repeat_interleave(len(weight) // groups if groups > 1 else 1, 0)
    runner.quantizer("weight").set_equalizer(1 / by_output.view(*by_output.shape, *[1] * (weight.ndim - 2)))
