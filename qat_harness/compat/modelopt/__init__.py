"""Stands in for parts of `modelopt.torch.quantization`."""

from qat_harness.compat.modelopt import conversion, nn, tensor_quant

__all__ = ["conversion", "nn", "tensor_quant"]
