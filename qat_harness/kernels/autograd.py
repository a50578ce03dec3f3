"""Fake quantization as differentiable functions, on the first kernel that serves the tensor."""

from typing import Any

import torch
from torch import Tensor

from qat_harness.kernels import KERNELS
from qat_harness.kernels.base import Cast, Gradients, Kernel, Saved
from qat_harness.kernels.reference import Reference, differentiable
from qat_harness.numerics.grid import Grid
from qat_harness.numerics.recording import needs_plain_gradients


def kernel_for(x: Tensor, cast: Cast, relu: int = 0) -> Kernel | None:
    for kernel in KERNELS.values():
        if kernel.serves(x, cast, relu):
            return kernel
    return None


def _save(ctx: Any, kernel: Kernel, saved: Saved | None) -> None:
    assert saved is not None
    ctx.save_for_backward(saved.masks, saved.slope)
    ctx.kernel, ctx.rest = kernel, saved[2:]


def _backward(ctx: Any, grad: Tensor, rectified_grad: Tensor | None = None) -> Gradients:
    return ctx.kernel.backward(grad, Saved(*ctx.saved_tensors, *ctx.rest), rectified_grad)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, learned: Tensor | None, cast: Cast, kernel: Kernel, relu: int) -> Any:
        y, saved = kernel.forward(x, cast, relu, for_backward=True)
        _save(ctx, kernel, saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_backward(ctx, grad), None, None, None


class _RectifyAndQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, learned: Tensor | None, cast: Cast, kernel: Kernel, relu: int, in_place: bool
    ) -> Any:
        rectified = x if in_place else torch.empty_like(x)
        y, saved = kernel.forward(x, cast, relu, for_backward=True, rectified=rectified)
        if in_place:
            ctx.mark_dirty(x)
        _save(ctx, kernel, saved)
        ctx.set_materialize_grads(False)
        return rectified, y

    @staticmethod
    def backward(ctx: Any, rectified_grad: Tensor | None, grad: Tensor | None) -> Any:
        if grad is None:
            if rectified_grad is None:
                return (None,) * 6
            grad = torch.zeros_like(rectified_grad)
        return *_backward(ctx, grad, rectified_grad), None, None, None, None


def rounded_by_kernel(x: Tensor, cast: Cast, relu: bool = False) -> Tensor | None:
    """`x`, or `relu(x)`, rounded and in its own dtype. None if no kernel serves it."""
    if needs_plain_gradients() or (kernel := kernel_for(x, cast, relu)) is None:
        return None
    learned = cast.learned
    if torch.is_grad_enabled() and (x.requires_grad or learned is not None):
        return _FakeQuantize.apply(x, learned, cast, kernel, relu)
    return kernel.forward(x, cast, relu)[0]


def fake_quantize(x: Tensor, grid: Grid, relu: bool = False) -> Tensor:
    """`x`, or `relu(x)`, on an integer grid and in its own dtype. A scale that requires grad gets LSQ's gradient."""
    y = None if needs_plain_gradients() else rounded_by_kernel(x, Cast.of(grid), relu)
    return differentiable(x, grid, relu) if y is None else y


def rectify_and_quantize(x: Tensor, cast: Cast, relu: int, in_place: bool) -> tuple[Tensor, Tensor] | None:
    """ReLU (`relu` 1) or ReLU6 (6) of `x`, and that rounded, in one pass each way. None if no kernel does that."""
    kernel = kernel_for(x, cast, relu)
    if kernel is None or isinstance(kernel, Reference) or (in_place and (x.is_leaf or x._is_view())):
        return None
    return _RectifyAndQuantize.apply(x, cast.learned, cast, kernel, relu, in_place)
