"""The grid of values that codes stand for, and rounding to it as ONNX defines that."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qat_harness.numerics.recording import needs_plain_gradients
from qat_harness.spec import QuantSpec

# Keeps the scale of an all-zero tensor positive, and the product of two scales a normal float32.
SMALLEST_RANGE = 1e-12
# `amax / (amax / qmax)` can round to just above `qmax`, and the value that set the range is inside it.
SLACK = 1 + 2**-21
_TIE_LATTICE = 2**-12  # of a step: wider than float32's noise in a layer's result, and too narrow to catch much else


class Grid(NamedTuple):
    """The values `(code - zero_point) * scale` for codes from `qmin` to `qmax`. The tensors broadcast."""

    scale: Tensor
    zero_point: Tensor | None
    qmin: int
    qmax: int


def power_above(x: Tensor, slack: float = SLACK) -> Tensor:
    """The least power of two that is at least a positive `x`, give or take its last bits. It has no gradient."""
    x = x.detach()
    nearest = torch.exp2(torch.log2(x).round())  # a runtime's logarithm is too rough to be rounded up
    return torch.where(nearest * slack < x, nearest * 2, nearest)


def divided(x: Tensor, number: int) -> Tensor:
    """On a GPU, torch would multiply by a Python number's inverse, and so get other last bits."""
    return x / x.new_full((), number) if x.is_cuda else x / number


def spanning(
    amax: Tensor,
    amin: Tensor | None,
    qmin: int,
    qmax: int,
    power_of_two: bool = False,
    smallest: float = SMALLEST_RANGE,
) -> Grid:
    """The grid that spans ±`amax` or, with a zero point, `amin` to `amax`.

    With `power_of_two`, it is stretched about zero until its scale is one.
    """
    zero_point: Tensor | None = None
    if amin is None:
        scale = divided(amax.clamp_min(smallest), qmax)
    else:
        scale = divided((amax - amin).clamp_min(smallest), qmax - qmin)
        zero_point = (qmin - (amin / scale).detach()).round().clamp(qmin, qmax)
    return Grid(power_above(scale) if power_of_two else scale, zero_point, qmin, qmax)


def grid_for(spec: QuantSpec, amax: Tensor, amin: Tensor | None = None) -> Grid:
    return spanning(amax, amin if spec.symmetric is False else None, *spec.code_range, spec.power_of_two)


def learned_gain(spec: QuantSpec, log_gain: Tensor) -> Tensor:
    """What training multiplies a scale by. For powers of two it is the nearest one, with the gradient of the exact."""
    if not spec.power_of_two:
        return log_gain.double().exp().float()  # which is the same number on every device and in every kernel
    plain = log_gain.detach()
    return torch.exp2((plain / math.log(2)).round()) * (log_gain - plain).exp()


def codes(x: Tensor, grid: Grid) -> Tensor:
    """`clamp(round_half_even(x / scale) + zero_point)`, as whole numbers in a new float32 tensor."""
    steps = torch.div(x.float(), grid.scale).round_()
    zero_point = grid.zero_point  # TorchScript can tell only of a local that it is not None
    if zero_point is not None:
        steps.add_(zero_point)
    return steps.clamp_(grid.qmin, grid.qmax)


def values(stored: Tensor, grid: Grid) -> Tensor:
    """The float32 values that codes stand for."""
    return (stored.float() if grid.zero_point is None else stored.float() - grid.zero_point) * grid.scale


def within(steps: Tensor, low: Tensor | int, high: Tensor | int) -> Tensor:
    """Where the gradient passes. The ends are codes less the zero point."""
    return (steps >= low * SLACK) & (steps <= high * SLACK)


def straight_through(x: Tensor, quantized: Tensor, inside: Tensor | None = None) -> Tensor:
    """`quantized`, in the dtype of `x` and with its gradient, everywhere or only `inside`."""
    quantized = quantized.to(x.dtype)
    if not ((torch.is_grad_enabled() and x.requires_grad) or needs_plain_gradients()):
        return quantized
    passed = x if inside is None else torch.where(inside, x, 0)
    return quantized - (passed.detach() - passed)  # which keeps the sign of a zero


def with_exact_ties(x: Tensor, scale: Tensor) -> Tensor:
    """`x` with the values that lie within float noise of a tie between two codes moved onto it."""
    unit = scale.detach() * _TIE_LATTICE
    return straight_through(x, (x.detach().float() / unit).round() * unit)
