"""The range with the least error for each of a weight's scales, in any format and with any cost for each element."""

import torch
from torch import Tensor

from qat_harness.formats.base import Codec

_STEPS_IN_AN_OCTAVE, _STEPS_BEYOND = 16, 2


def _shares(num_bits: int) -> list[float]:
    """Of the range that clips nothing. The fewer the bits, the more it may pay to clip."""
    steps = {2: 32, 3: 18}.get(num_bits, 10)
    return [2 ** (-step / _STEPS_IN_AN_OCTAVE) for step in range(-_STEPS_BEYOND, steps + 1)]


def searched_range(codec: Codec, weight: Tensor, costs: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`(amin, amax)`. `costs` is shaped as the weight."""
    weight = weight.detach().float()
    amin, amax = codec.extremes(weight)
    best, least = torch.ones_like(amax), torch.full_like(amax, torch.inf)
    for share in _shares(codec.spec.num_bits):
        grid = codec.spread(codec.grid(amin * share, amax * share), weight)
        errors = codec.decode(codec.encode(weight, grid), grid).sub_(weight).square_()
        found = codec.granularity.rows(errors if costs is None else errors.mul_(costs)).sum(-1)
        best, least = best.masked_fill(found < least, share), torch.minimum(found, least)
    return amin * best, amax * best
