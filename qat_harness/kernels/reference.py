"""Fake quantization in torch's own operations. It serves any device, tracing and `torch.compile`."""

import torch
from torch import Tensor

from qat_harness.kernels.cast import GIVEN, Cast
from qat_harness.kernels.saved import Gradients, Saved, plain_backward
from qat_harness.numerics.grid import Grid, codes, values, within


def _inside(steps: Tensor, grid: Grid) -> Tensor:
    zero_point = 0 if grid.zero_point is None else grid.zero_point
    return within(steps, grid.qmin - zero_point, grid.qmax - zero_point)


def differentiable(x: Tensor, grid: Grid, relu: bool) -> Tensor:
    """The same values and gradients as any kernel's, from operations that torch differentiates itself."""
    activated, scale = x.float().relu() if relu else x.float(), grid.scale.detach()
    steps = activated.detach() / scale
    zero_point = 0 if grid.zero_point is None else grid.zero_point
    centred = (steps.round() + zero_point).clamp(grid.qmin, grid.qmax) - zero_point
    inside = _inside(steps, grid)
    sloped = torch.where(inside, activated, 0) + (centred - torch.where(inside, steps, 0)) * grid.scale
    return (centred * scale + (sloped - sloped.detach())).to(x.dtype)


class Reference:
    """For integers under scales that broadcast. Its masks are booleans, stacked with those of `rectified`."""

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool:
        return cast.rounding.is_plain and cast.rounding.scaling == GIVEN and cast.block is None and cast.only_rounds

    def forward(
        self,
        x: Tensor,
        cast: Cast,
        relu: int = 0,
        for_backward: bool = False,
        rectified: Tensor | None = None,
        spends: bool = False,
    ) -> tuple[Tensor, Saved | None]:
        assert cast.first is not None
        grid, dtype = Grid(cast.first, cast.second, *cast.rounding[:2]), x.dtype
        x = activated = x.float()
        if relu:
            activated = x.clamp(0, 6) if relu == 6 else x.relu()
        y = values(codes(activated, grid), grid)
        if not for_backward:
            return y.to(dtype), None
        steps = activated / grid.scale
        inside = _inside(steps, grid)
        slope = (y / grid.scale).round_() - torch.where(inside, steps, 0) if grid.scale.requires_grad else None
        masks = inside[None]
        if relu:
            active = (x > 0) & (x < 6) if relu == 6 else x > 0
            masks = masks & active
            if rectified is not None:
                masks = torch.cat([masks, active[None]])
                rectified.copy_(activated)
        return y.to(dtype), Saved(masks, slope, None, y.stride(), grid.scale.shape)

    def backward(
        self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None, spends: bool = False
    ) -> Gradients:
        assert saved.masks is not None
        return plain_backward(grad, list(saved.masks), saved, rectified_grad)
