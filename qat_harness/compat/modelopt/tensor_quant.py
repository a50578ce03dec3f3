"""Fake quantization with ModelOpt's argument order."""

from typing import Any

from torch import Tensor

from qat_harness.compat.pytorch_quantization import tensor_quant


def fake_tensor_quant(
    inputs: Tensor,
    amax: Any,
    bias: Tensor | None = None,
    num_bits: int = 8,
    unsigned: bool = False,
    narrow_range: bool = True,
) -> Tensor:
    """`bias` is subtracted before quantizing, and added back."""
    if bias is None:
        return tensor_quant.fake_tensor_quant(inputs, amax, num_bits, unsigned, narrow_range)
    if not isinstance(bias, Tensor):
        raise TypeError(f"The third argument is bias, a tensor or None, not {bias!r}. Pass num_bits by name.")
    return tensor_quant.fake_tensor_quant(inputs - bias, amax, num_bits, unsigned, narrow_range) + bias
