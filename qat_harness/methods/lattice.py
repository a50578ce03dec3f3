"""The values that each element of one weight can take, for methods that choose among them."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat_harness.formats.base import Codec, codec_for
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation
from qat_harness.numerics.grid import Grid

_KEPT_ERROR = 0.5  # other weights have made up for it, so later training should flip a code only with good reason


def rounds_freely(runner: Simulation) -> bool:
    """Whether its weight has a `Lattice`."""
    quantizer = runner.layer.weight_quantizer
    is_stored = "weight" in runner.weights and "weight" in runner.layer._parameters
    return is_stored and quantizer.enabled and quantizer.axis != 1 and quantizer.codec.scales_by_extremes


def tied_weights(model: nn.Module) -> set[Tensor]:
    uses = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    return {each for each, count in uses.items() if count > 1}


class Lattice(NamedTuple):
    """Its tensors broadcast against the weight, in its quantizer's order.

    A scale that follows the weight would move as the weight does. So the extremes under such a scale are pinned, and
    nothing may pass them.
    """

    codec: Codec
    grid: Grid
    least: Tensor
    most: Tensor

    @classmethod
    def of(cls, quantizer: TensorQuantizer, weight: Tensor, is_free: Tensor, grid: Grid | None = None) -> "Lattice":
        codec = codec_for(quantizer.spec, is_weight=True)  # without the bound on pairs, which the quantizer adds
        least, most = codec.bounds(weight)
        is_free = is_free & (weight > least) & (weight < most)
        grid = codec.spread(grid or quantizer.grid(weight), weight)
        return cls(codec, grid, least.where(is_free, weight), most.where(is_free, weight))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Lattice":
        """With each of its tensors reordered or cut in the same way."""
        scale, zero_point, qmin, qmax = self.grid
        grid = Grid(change(scale), None if zero_point is None else change(zero_point), qmin, qmax)
        return Lattice(self.codec, grid, change(self.least), change(self.most))

    def nearest(self, x: Tensor) -> Tensor:
        return self.codec.decode(self.codec.encode(x.clamp(self.least, self.most), self.grid), self.grid)

    def latent(self, x: Tensor) -> Tensor:
        """A float weight that rounds as `x` does. It keeps a part of the way to another code, for later training."""
        x, nearest = x.clamp(self.least, self.most), self.nearest(x)
        near = nearest.lerp(x, _KEPT_ERROR)
        if (is_inside := self.codec.unclipped(x, self.grid)) is not None:
            near = torch.where(is_inside, near, nearest)
        return near.clamp(self.least, self.most)
