"""Uniform integers of any width, as ONNX defines them."""

from functools import cached_property, lru_cache

import torch
from torch import Tensor

from qat_harness.formats.base import Codec
from qat_harness.kernels.autograd import fake_quantize, rounded_by_kernel
from qat_harness.kernels.cast import AFFINE, SYMMETRIC, Cast, Rounding
from qat_harness.numerics.grid import Grid, codes, straight_through
from qat_harness.numerics.pairs import bounded, has_fixed_neighbours, widened_for_pairs


class Integer(Codec):
    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(*self.spec.code_range, AFFINE if self.spec.symmetric is False else SYMMETRIC)

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        return codes(x, grid)

    def fake_quantize(self, x: Tensor, grid: Grid, relu: bool = False) -> Tensor:
        """In one kernel, which also gives a learned scale its gradient."""
        return fake_quantize(x, self.spread(grid, x), relu)


@lru_cache(1024)
def _with_pairs(rounding: Rounding, pairs: int) -> Rounding:
    return rounding._replace(pairs=pairs)


class PairedInteger(Integer):
    """For an int8 weight whose neighbouring codes obey the bound of `numerics/pairs.py`."""

    def in_one_kernel(self, x: Tensor, cast: Cast, relu: bool, spends: bool = False) -> Tensor | None:
        is_even = x.shape[1] % 2 == 0
        if not self.spec.symmetric or cast.rounding.fits or cast.axis not in (None, 0) or cast.block is not None:
            return None
        if not is_even and has_fixed_neighbours(x):
            return None
        return rounded_by_kernel(x, Cast(_with_pairs(cast.rounding, x.stride(1) if is_even else -1), *cast[1:]))

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return widened_for_pairs(x, *super().extremes(x))

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        return bounded(codes(x, grid), grid.zero_point)

    def fake_quantize(self, x: Tensor, grid: Grid, relu: bool = False) -> Tensor:
        grid = self.spread(grid, x)
        y = fake_quantize(x, grid)
        with torch.no_grad():
            exact = self.decode(self.encode(x, grid), grid)
        return straight_through(y, exact)
