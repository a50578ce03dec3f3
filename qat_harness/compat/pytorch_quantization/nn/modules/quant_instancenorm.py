"""InstanceNorm layers with a quantized input."""

from torch import nn

from qat_harness.compat.pytorch_quantization.nn.modules._utils import InputLayer

__all__ = ["QuantInstanceNorm1d", "QuantInstanceNorm2d", "QuantInstanceNorm3d"]


class QuantInstanceNorm1d(InputLayer, nn.InstanceNorm1d):
    pass


class QuantInstanceNorm2d(InputLayer, nn.InstanceNorm2d):
    pass


class QuantInstanceNorm3d(InputLayer, nn.InstanceNorm3d):
    pass
