"""Folding a BatchNorm into the layer before it, and the int32 bias of integer kernels."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from qat_harness.nn.frozen_norm import looks_frozen
from qat_harness.numerics.grid import power_above
from qat_harness.spec import QuantSpec

BatchNorm = nn.modules.batchnorm._BatchNorm

SMALLEST_GAIN = 1e-12
_LARGEST_BIAS_CODE = 2**30  # leaves half of int32 for the products


def is_foldable(module: nn.Module | None) -> TypeGuard[BatchNorm]:
    """A frozen one has a BatchNorm's attributes once it is part of a Plan."""
    return module.running_var is not None if isinstance(module, BatchNorm) else looks_frozen(module)


def uses_batch_statistics(norm: BatchNorm) -> bool:
    return norm.training and isinstance(norm, BatchNorm)


def per_output(factors: Tensor, like: Tensor) -> Tensor:
    """`(outputs,)` factors, shaped to broadcast against `(outputs, ...)`."""
    return factors.reshape(-1, *[1] * (like.ndim - 1))


def gain_of(norm: BatchNorm) -> Tensor:
    """What a BatchNorm in eval mode multiplies each channel by."""
    assert norm.running_var is not None
    gain = torch.rsqrt(norm.running_var.float() + norm.eps)
    return gain if norm.weight is None else gain * norm.weight.detach().float()


def folded_bias(norm: BatchNorm | None, bias: Tensor | None) -> Tensor | None:
    """The one float32 bias that the layer and its BatchNorm add together."""
    bias = None if bias is None else bias.detach().float()
    if norm is None:
        return bias
    assert norm.running_mean is not None
    shifted = ((0 if bias is None else bias) - norm.running_mean.float()) * gain_of(norm)
    return shifted if norm.bias is None else shifted + norm.bias.detach().float()


def has_output_scales(spec: QuantSpec) -> bool:
    """Whether no scale is shared between output channels."""
    return spec.axis == 0 or spec.block_size is not None


def absorbs_gain(spec: QuantSpec) -> bool:
    """Whether each output channel's scales can be multiplied by any number."""
    return has_output_scales(spec) and not spec.power_of_two


def changes_codes(spec: QuantSpec) -> bool:
    """Whether folding a BatchNorm can: by its gain, or by the sign of that where the codes are not symmetric."""
    return not (absorbs_gain(spec) and spec.symmetric and spec.narrow_range and not spec.unsigned)


def simulated_gain(norm: BatchNorm | None, spec: QuantSpec) -> Tensor | None:
    """The part of the BatchNorm's gain that changes the codes, which training must therefore apply before rounding."""
    if norm is None or not changes_codes(spec):
        return None
    gain = gain_of(norm)
    sign = torch.where(gain < 0, -1.0, 1.0)
    return sign if absorbs_gain(spec) else sign * gain.abs().clamp_min(SMALLEST_GAIN)


def folded_scale(norm: BatchNorm | None, spec: QuantSpec, scale: Tensor) -> Tensor:
    """A weight's scales, with the part of the BatchNorm's gain that leaves the codes as they are."""
    if norm is None or not absorbs_gain(spec):
        return scale
    return scale * per_output(gain_of(norm).abs().clamp_min(SMALLEST_GAIN), scale)


def fitting_scale(bias: Tensor, input_scale: Tensor, spec: QuantSpec, weight_scale: Tensor) -> Tensor:
    """Each output channel's weight scale, raised where the bias would overflow int32 in steps that fine."""
    scale = torch.maximum(weight_scale, bias.abs() / (input_scale * _LARGEST_BIAS_CODE))
    return power_above(scale) if spec.power_of_two else scale
