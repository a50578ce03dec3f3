"""What a kernel's forward pass leaves for its backward one, and that backward pass in torch's own operations."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat_harness.kernels.cast import Groups
from qat_harness.numerics.grid import within

Gradients = tuple[Tensor, Tensor | None]  # of `x`, and of what is `learned`

PER_STEP = 65532  # a remainder is how far an element was rounded, in so many parts of a step
CLIPPED = 32767  # or this above the range, and minus this below it


class Saved(NamedTuple):
    """What `backward` needs. It takes less memory than `x`, and leaves the model free to overwrite that.

    With no `grids`, `slope` is the output's derivative by what is `learned`. With them it is what that is computed
    from: the int16 remainders, or a Parameter `x` itself.
    """

    masks: Tensor | None  # where the gradient passes, in the kernel's own form. None is everywhere
    slope: Tensor | None  # shaped as `x`
    grids: Tensor | None  # for each scale: itself, its two ends in steps, and a step's derivative by what is `learned`
    strides: tuple[int, ...]  # of the output
    learned_shape: torch.Size | None
    groups: Groups | None = None
    spare: list[Tensor] | None = None  # zeros, into which the first backward pass may add up


def laid_out(grad: Tensor, strides: tuple[int, ...]) -> Tensor:
    if grad.stride() == strides:
        return grad
    if all(size == 1 or one == other for size, one, other in zip(grad.shape, grad.stride(), strides, strict=True)):
        return grad.as_strided(grad.shape, strides)
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def all_laid_out(strides: tuple[int, ...], *tensors: Tensor | None) -> list[Any]:
    """Saved tensors need it too: a hook that offloads them may bring them back in another order."""
    return [None if each is None else laid_out(each, strides) for each in tensors]


def _derivative(slope: Tensor, saved: Saved) -> Tensor:
    if saved.grids is None or saved.groups is None:
        return slope
    scale, low, high, factor = saved.grids[:, None].unbind(-1)
    kept = saved.groups.viewed(laid_out(slope.detach(), saved.strides))
    if kept.dtype == torch.int16:
        moved = torch.where(kept == CLIPPED, high, torch.where(kept == -CLIPPED, low, kept.float() / PER_STEP))
    else:
        steps = kept.float() / scale
        moved = steps.round().clamp(low, high) - torch.where(within(steps, low, high), steps, 0)
    return (moved * factor).contiguous().as_strided(slope.shape, saved.strides)


def plain_backward(grad: Tensor, masks: list[Tensor], saved: Saved, rectified_grad: Tensor | None) -> Gradients:
    """From boolean masks, in operations that serve sparse gradients and second derivatives too."""
    by_x = grad if not masks else grad * masks[0] if grad.is_sparse else torch.where(masks[0], grad, 0)
    if rectified_grad is not None:
        by_x = by_x + torch.where(masks[1], rectified_grad, 0)
    if saved.slope is None or saved.learned_shape is None:
        return by_x, None
    products = (grad.to_dense() if grad.is_sparse else grad) * _derivative(saved.slope, saved)
    if saved.groups is None:
        return by_x, products.sum_to_size(saved.learned_shape)
    return by_x, saved.groups.sums(laid_out(products, saved.strides)).view(saved.learned_shape)
