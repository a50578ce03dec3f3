"""Binary and ternary weights: codes of -1, 0 and 1, under the scale that makes the least squared error."""

import torch
from torch import Tensor

from qat_harness.formats.base import Codec
from qat_harness.numerics.grid import SMALLEST_RANGE, Grid, power_above

_TERNARY_THRESHOLD = 0.7  # of the mean magnitude, from Li and Liu, "Ternary Weight Networks" (2016)


class _Signs(Codec):
    scales_by_extremes = False

    def _mean_magnitude(self, x: Tensor) -> Tensor:
        """Zeros are left out, so that pruned weights do not count."""
        rows = self.granularity.rows(x)
        return rows.abs().sum(-1) / (rows != 0).sum(-1).clamp_min(1)

    def _kept(self, x: Tensor) -> Tensor:
        """`x` with zeros wherever the code is zero."""
        return x.detach().float()

    def fit(self, x: Tensor) -> Grid:
        scale = self._mean_magnitude(self._kept(x)).clamp_min(SMALLEST_RANGE)
        if self.spec.power_of_two:  # the nearer one, which makes the smaller error
            scale = power_above(scale / 1.5)
        return Grid(scale, None, -1, 1)

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        return self._kept(x).sign()


class Binary(_Signs):
    @property
    def code_bits(self) -> int:
        return 1


class Ternary(_Signs):
    def _kept(self, x: Tensor) -> Tensor:
        x = super()._kept(x)
        threshold = _TERNARY_THRESHOLD * self.granularity.spread(self._mean_magnitude(x), x)
        return torch.where(x.abs() > threshold, x, 0)
