"""MXFP8, MXFP4 and NVFP4: small floats in blocks along the inputs, each block with an 8-bit scale of its own."""

import math

from torch import Tensor

from qat_harness.formats.base import Codec
from qat_harness.formats.floats import E2M1, E4M3, power_below, rounded
from qat_harness.kernels.cast import FP8_SHARE, NEAREST_POWER, POWER, Cast
from qat_harness.numerics.granularity import Granularity
from qat_harness.numerics.grid import Grid, divided


class MxFp8(Codec):
    element = E4M3
    block_size = 32
    scaling = POWER

    def cast(self, amin: Tensor | None, amax: Tensor, log_gain: Tensor | None) -> Cast | None:
        rounding = self.element.rounding(self.scaling, clips=False)._replace(fits=True)
        return Cast(rounding, axis=self.input_axis, block=self.block_size)

    def _blocks(self, x: Tensor) -> Tensor:
        """`x` as `(..., blocks, block_size)`."""
        return Granularity(x.ndim - 1, self.block_size).rows(x.movedim(self.input_axis, -1))

    def _block_amax(self, x: Tensor) -> Tensor:
        return self._blocks(x.float()).abs().amax(-1)

    def _for_elements(self, by_block: Tensor, like: Tensor) -> Tensor:
        repeated = by_block.repeat_interleave(self.block_size, -1)
        return repeated[..., : like.shape[self.input_axis]].movedim(-1, self.input_axis)

    def _block_scales(self, amax: Tensor, tensor_scale: Tensor) -> Tensor:
        """The OCP Microscaling rule: the block's largest exponent becomes the element's largest."""
        largest_power = 2 ** math.floor(math.log2(self.element.largest))
        return (power_below(amax) / largest_power).clamp_min(2.0**-126)

    def spread(self, grid: Grid, x: Tensor) -> Grid:
        """With the scales that the blocks of `x` give themselves."""
        return grid._replace(scale=self._for_elements(self._block_scales(self._block_amax(x), grid.scale), x))

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        most = self._for_elements(self._block_amax(x), x)
        return -most, most

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        return rounded(x.float() / grid.scale, self.element)

    def typical_step(self, grid: Grid) -> Tensor:
        return grid.scale * self.element.typical_step

    def unclipped(self, x: Tensor, grid: Grid) -> None:
        return None

    def scale_bits(self, x: Tensor) -> int:
        return super().scale_bits(x) + 8 * self._blocks(x).shape[:-1].numel()


class MxFp4(MxFp8):
    element = E2M1


class MxFp4Even(MxFp4):
    scaling = NEAREST_POWER

    def _block_scales(self, amax: Tensor, tensor_scale: Tensor) -> Tensor:
        return super()._block_scales(amax + power_below(amax) / 4, tensor_scale)


class NvFp4(MxFp4):
    block_size = 16
    scaling = FP8_SHARE

    def cast(self, amin: Tensor | None, amax: Tensor, log_gain: Tensor | None) -> Cast | None:
        if self.spec.dynamic or log_gain is not None or (cast := super().cast(amin, amax, log_gain)) is None:
            return None
        return cast._replace(first=amax)

    def _block_scales(self, amax: Tensor, tensor_scale: Tensor) -> Tensor:
        """Each is an FP8 number, times the scale of the whole tensor."""
        relative = (divided(amax, int(self.element.largest)) / tensor_scale).clamp_min(E4M3.smallest_normal)
        return rounded(relative, E4M3) * tensor_scale
