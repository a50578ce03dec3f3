"""Fake quantization: round to a grid going forward, pass the gradient straight through inside its range."""

from typing import Any

import torch
from torch import Tensor

from qat_harness.numerics import fused
from qat_harness.numerics.integer import Grid, codes, values

# `amax / (amax / qmax)` can round to just above `qmax`, and the value that set the range is inside it.
SLACK = 1 + 2**-21


def _plain(x: Tensor, grid: Grid, relu: bool, masked: bool, sloped: bool) -> fused.Result:
    x = x.float()
    y = values(codes(x.relu() if relu else x, grid), grid)
    if not masked:
        return y, None, None
    steps, zero_point = x / grid.scale, 0 if grid.zero_point is None else grid.zero_point
    above = steps > 0 if relu else steps >= (grid.qmin - zero_point) * SLACK
    inside = above & (steps <= (grid.qmax - zero_point) * SLACK)
    return y, inside, (y / grid.scale).round_() - torch.where(inside, steps, 0) if sloped else None


def _forward(x: Tensor, grid: Grid, relu: bool, masked: bool, sloped: bool) -> fused.Result:
    """The output and, if asked for, its derivatives: by `x` (true inside the range) and by the scale."""
    return (fused.forward if fused.serves(x, grid) else _plain)(x, grid, relu, masked, sloped)


class _FakeQuantize(torch.autograd.Function):
    # Saving the derivatives and not `x` takes less memory, and leaves the model free to overwrite `x`.

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, qmin: int, qmax: int, relu: bool) -> Any:
        y, inside, slope = _forward(x, Grid(scale, zero_point, qmin, qmax), relu, True, ctx.needs_input_grad[1])
        ctx.save_for_backward(inside, slope)
        ctx.scale_shape = scale.shape
        return y if y.dtype == x.dtype else y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inside, slope = ctx.saved_tensors
        if grad.is_sparse:  # from an Embedding(sparse=True)
            by_x, by_scale = (
                grad * inside,
                None if slope is None else (grad.to_dense() * slope).sum_to_size(ctx.scale_shape),
            )
        elif fused.serves_backward(grad, inside, slope, ctx.scale_shape):
            by_x, by_scale = fused.backward(grad, inside, slope, ctx.scale_shape)
        else:
            by_x = torch.where(inside, grad, 0)
            by_scale = None if slope is None else (grad * slope).sum_to_size(ctx.scale_shape)
        return by_x, by_scale, None, None, None, None


def fake_quantize(x: Tensor, grid: Grid, relu: bool = False) -> Tensor:
    """`x`, or `relu(x)`, on the grid and in its own dtype. A scale that requires grad gets LSQ's gradient."""
    if torch.is_grad_enabled() and (x.requires_grad or grid.scale.requires_grad):
        return _FakeQuantize.apply(x, *grid, relu)
    return _forward(x, grid, relu, False, False)[0].to(x.dtype)


def straight_through(x: Tensor, quantized: Tensor, inside: Tensor | None = None) -> Tensor:
    """`quantized`, in the dtype of `x` and with its gradient, everywhere or only `inside`."""
    quantized = quantized.to(x.dtype)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return quantized
    passed = x if inside is None else torch.where(inside, x, 0)
    return quantized + (passed - passed.detach())
