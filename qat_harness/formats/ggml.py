"""llama.cpp's block types: 32 weights along a row share a scale that is stored in half precision.

Decoding takes the same float32 steps as ggml's own, so the values are equal bit for bit.
"""

from functools import cache, cached_property

import torch
from torch import Tensor

from qat_harness.formats.base import Codec
from qat_harness.kernels.cast import HALF, SIGNED_HALF, Rounding
from qat_harness.numerics.grid import Grid, codes, divided, straight_through

_SMALLEST_HALF, _LARGEST_HALF = 2.0**-24, 65504.0
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of IQ4_NL
_LEVELS_MARGIN = 24  # the gap between the last two
SUB_BLOCKS, LARGEST_SHARE = 8, 63  # in Q4_K, each block's scale and minimum are 6-bit multiples of its super-block's


def _as_half(scale: Tensor) -> Tensor:
    return straight_through(scale, scale.detach().clamp(_SMALLEST_HALF, _LARGEST_HALF).half())


class Q8(Codec):
    qmin, qmax = -127, 127

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self.qmin, self.qmax, SIGNED_HALF if self.has_signed_scales else HALF, margin=1)

    def grid(self, amin: Tensor | None, amax: Tensor, gain: Tensor | None = None) -> Grid:
        """The end that reaches further takes the lowest code, so where that has no counterpart the scale has a sign."""
        assert amin is not None
        size = divided(torch.maximum(amax, -amin), -self.qmin)
        scale = _as_half(size if gain is None else size * gain)
        return Grid(scale.where(-amin >= amax, -scale) if self.has_signed_scales else scale, None, self.qmin, self.qmax)

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        return codes(x, grid).add_(0.0)  # an integer code has no negative zero

    def unclipped(self, x: Tensor, grid: Grid) -> Tensor:
        steps = x / grid.scale
        return (steps >= self.qmin - 1) & (steps <= self.qmax + 1)

    def scale_bits(self, x: Tensor) -> int:
        return 16 * self.granularity.rows(x).shape[:-1].numel()


class Q5(Q8):
    qmin, qmax, has_signed_scales = -16, 15, True


class Q4(Q8):
    qmin, qmax, has_signed_scales = -8, 7, True


@cache
def _nearest_levels(device: torch.device) -> Tensor:
    """For each half of a unit from -128 on. Two levels always meet at the end of one."""
    levels, middles = torch.tensor(LEVELS, dtype=torch.float32), torch.arange(512) / 2 - 127.75
    return levels[(middles[:, None] - levels).abs().argmin(1)].to(device)


class Iq4Nl(Q8):
    """Its codes are the levels themselves, which lie closer together near zero."""

    qmin, qmax, has_signed_scales = LEVELS[0], LEVELS[-1], True

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self.qmin, self.qmax, SIGNED_HALF, margin=_LEVELS_MARGIN, levels=LEVELS)

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        places = torch.div(x.float(), grid.scale / 2).add_(256).nan_to_num_(256).clamp_(0, 511).int()
        return _nearest_levels(x.device).index_select(0, places.flatten()).view(places.shape)

    def unclipped(self, x: Tensor, grid: Grid) -> Tensor:
        steps = x / grid.scale
        return (steps >= self.qmin - _LEVELS_MARGIN) & (steps <= self.qmax + _LEVELS_MARGIN)

    def typical_step(self, grid: Grid) -> Tensor:
        return 14 * grid.scale.abs()


def _by_super_block(sizes: Tensor) -> Tensor:
    return sizes.movedim(1, -1).unflatten(-1, (-1, SUB_BLOCKS))


def shares_of(sizes: Tensor, least: int) -> tuple[Tensor, Tensor]:
    """The unit of each super-block, and each block's multiple of it. The largest is always 63, which tells the unit."""
    grouped = _by_super_block(sizes)
    largest = grouped.amax(-1, keepdim=True)
    unit = (largest / LARGEST_SHARE).clamp(least * _SMALLEST_HALF, _LARGEST_HALF).half().float()
    shares = (grouped / unit).nan_to_num(0).round().clamp(least, LARGEST_SHARE)
    return unit, shares.masked_fill(grouped == largest, LARGEST_SHARE)


def _on_super_blocks(sizes: Tensor, least: int) -> Tensor:
    unit, shares = shares_of(sizes.detach(), least)
    return straight_through(sizes, (unit * shares).flatten(-2).movedim(-1, 1))


class Q4K(Codec):
    """A value is `code * scale - minimum`, and its grid holds that minimum in the place of a zero point."""

    def grid(self, amin: Tensor | None, amax: Tensor, gain: Tensor | None = None) -> Grid:
        assert amin is not None
        amin, amax = (amin, amax) if gain is None else (amin * gain, amax * gain)
        return Grid(_on_super_blocks((amax - amin) / 15, 1), _on_super_blocks(amin.abs(), 0).detach(), 0, 15)

    def _steps(self, x: Tensor, grid: Grid) -> Tensor:
        assert grid.zero_point is not None
        return (x.float() + grid.zero_point).div_(grid.scale)

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        return self._steps(x, grid).round_().clamp_(0, 15)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        assert grid.zero_point is not None
        return codes * grid.scale - grid.zero_point

    def unclipped(self, x: Tensor, grid: Grid) -> Tensor:
        return (self._steps(x, grid) - 7.5).abs() <= 8.5

    def scale_bits(self, x: Tensor) -> int:
        return 16 * self.granularity.rows(x).shape[:-1].numel()  # two 6-bit shares, and an eighth of two halves
