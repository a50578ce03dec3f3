"""The range with the least error for each of a weight's scales, in any format and with any cost for each element."""

import torch
from torch import Tensor

from qat_harness.formats.base import Codec
from qat_harness.numerics.grid import Grid
from qat_harness.numerics.pieces import ranges_by_rows

_STEPS_IN_AN_OCTAVE, _STEPS_BEYOND = 20, 5
_MIRRORED = 9  # of the widest candidates


def _shares(num_bits: int) -> list[float]:
    """Of the range that clips nothing. The fewer the bits, the more it may pay to clip."""
    steps = {2: 40, 3: 20}.get(num_bits, 8)
    return [2 ** (-step / _STEPS_IN_AN_OCTAVE) for step in range(-_STEPS_BEYOND, steps + 1)]


def searched_range(codec: Codec, weight: Tensor, costs: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`(amin, amax)`. `costs` is shaped as the weight."""
    if codec.granularity.axis is None or codec.spec.axis == 1:
        return _searched(codec, weight, costs)
    return ranges_by_rows(lambda rows: _searched(codec, weight[rows], None if costs is None else costs[rows]), weight)


def _searched(codec: Codec, weight: Tensor, costs: Tensor | None) -> tuple[Tensor, Tensor]:
    weight = weight.detach().float()
    amin, amax = codec.extremes(weight)
    rows = codec.granularity.rows(weight).contiguous()
    row_costs = None if costs is None else codec.granularity.rows(costs).contiguous()
    candidates = [(amin * share, amax * share) for share in _shares(codec.spec.num_bits)]
    if codec.has_signed_scales:
        candidates += [(-high, -low) for low, high in candidates[:_MIRRORED]]
    (best_low, best_high), least = (amin, amax), torch.full_like(amax, torch.inf)
    for low, high in candidates:
        scale, zero_point, qmin, qmax = codec.grid(low, high)
        grid = Grid(scale[..., None], None if zero_point is None else zero_point[..., None], qmin, qmax)
        errors = codec.decode(codec.encode(rows, grid), grid).sub_(rows).square_()
        found = (errors if row_costs is None else errors.mul_(row_costs)).sum(-1)
        is_better, least = found < least, torch.minimum(found, least)
        best_low, best_high = low.where(is_better, best_low), high.where(is_better, best_high)
    return best_low, best_high
