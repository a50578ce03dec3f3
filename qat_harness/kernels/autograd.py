"""Fake quantization as differentiable functions, on the first kernel that serves the tensor."""

from typing import Any

import torch
from torch import Tensor

from qat_harness.kernels import KERNELS
from qat_harness.kernels.base import Kernel
from qat_harness.kernels.cast import Cast
from qat_harness.kernels.reference import Reference, differentiable
from qat_harness.kernels.saved import Gradients, Saved
from qat_harness.numerics.grid import Grid
from qat_harness.numerics.recording import needs_plain_gradients


def kernel_for(x: Tensor, cast: Cast, relu: int = 0) -> Kernel | None:
    for kernel in KERNELS.values():
        if kernel.serves(x, cast, relu):
            return kernel
    return None


def _save(ctx: Any, kernel: Kernel, saved: Saved | None) -> None:
    assert saved is not None
    ctx.save_for_backward(*saved[:3])
    ctx.kernel, ctx.rest, ctx.spends_grad = kernel, saved[3:], False


def _backward(ctx: Any, grad: Tensor, rectified_grad: Tensor | None = None) -> Gradients:
    return ctx.kernel.backward(grad, Saved(*ctx.saved_tensors, *ctx.rest), rectified_grad, ctx.spends_grad)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, learned: Tensor | None, cast: Cast, kernel: Kernel, relu: int, spends: bool
    ) -> Any:
        y, saved = kernel.forward(x, cast, relu, True, None, spends)
        if y is x:
            ctx.mark_dirty(x)
        _save(ctx, kernel, saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_backward(ctx, grad), None, None, None, None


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


def _can_be_overwritten(x: Tensor) -> bool:
    return not (x.is_leaf or x._is_view() or x.retains_grad)


def rounded_by_kernel(x: Tensor, cast: Cast, relu: bool = False, spends: bool = False) -> Tensor | None:
    """`x`, or `relu(x)`, rounded and in its own dtype. None if no kernel serves it. Nothing may be tracing the call.

    If the caller `spends` `x`, the result may take its place.
    """
    if (kernel := kernel_for(x, cast, relu)) is None:
        return None
    learned = cast.learned
    if torch.is_grad_enabled() and (x.requires_grad or learned is not None):
        return _FakeQuantize.apply(x, learned, cast, kernel, relu, spends and _can_be_overwritten(x))
    return kernel.forward(x, cast, relu)[0]


def spending_gradient(y: Tensor) -> Tensor:
    """For a result with one reader, which makes a new tensor of its gradient: the kernel may then overwrite that."""
    if not torch.compiler.is_compiling() and type(node := y.grad_fn) is _FakeQuantize._backward_cls:
        node.spends_grad = True  # type: ignore[union-attr]
    return y


def fake_quantize(x: Tensor, grid: Grid, relu: bool = False) -> Tensor:
    """`x`, or `relu(x)`, on an integer grid and in its own dtype. A scale that requires grad gets LSQ's gradient."""
    y = None if needs_plain_gradients() else rounded_by_kernel(x, Cast.of(grid), relu)
    return differentiable(x, grid, relu) if y is None else y


def rectify_and_quantize(x: Tensor, cast: Cast, relu: int, in_place: bool) -> tuple[Tensor, Tensor] | None:
    """ReLU (`relu` 1) or ReLU6 (6) of `x`, and that rounded, in one pass each way. None if no kernel does that."""
    kernel = kernel_for(x, cast, relu)
    if kernel is None or isinstance(kernel, Reference) or (in_place and not _can_be_overwritten(x)):
        return None
    return _RectifyAndQuantize.apply(x, cast.learned, cast, kernel, relu, in_place)
