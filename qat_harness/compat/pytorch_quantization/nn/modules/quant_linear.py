"""Linear layers with a quantized input and weight."""

from qat_harness import nn as core
from qat_harness.compat.pytorch_quantization import tensor_quant
from qat_harness.compat.pytorch_quantization.nn.modules._utils import WeightedLayer

__all__ = ["Linear", "QuantLinear"]


class QuantLinear(WeightedLayer, core.QuantLinear):
    default_quant_desc_weight = tensor_quant.QUANT_DESC_8BIT_LINEAR_WEIGHT_PER_ROW


Linear = QuantLinear
