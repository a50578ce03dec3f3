"""What plain torch layers become. `qh.quantize` changes a layer's class in place, so it keeps its Parameters."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qat_harness.nn.simulation import Simulation

CONVS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED_CONVS = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


class _Quantized:
    """It also holds an `input_quantizer` and a `weight_quantizer`."""

    runner: Simulation


class QuantLinear(_Quantized, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self.runner.linear(input, "input_quantizer", "weight", self.weight, self.bias)


class QuantEmbedding(_Quantized, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return self.runner.embedding(input, self.weight, *options)


class _QuantConv(_Quantized):
    def forward(self: Any, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":  # padded first, so that the quantizer stands next to the integer kernel
            input, padding = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode), 0
        options = self.stride, padding, self.dilation, self.groups
        return self.runner.conv(CONVS[len(self.kernel_size)], input, self.weight, self.bias, *options)


class _QuantConvTranspose(_Quantized):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return self.runner.conv(TRANSPOSED_CONVS[rank], input, self.weight, self.bias, *options)


class QuantConv1d(_QuantConv, nn.Conv1d):
    pass


class QuantConv2d(_QuantConv, nn.Conv2d):
    pass


class QuantConv3d(_QuantConv, nn.Conv3d):
    pass


class QuantConvTranspose1d(_QuantConvTranspose, nn.ConvTranspose1d):
    pass


class QuantConvTranspose2d(_QuantConvTranspose, nn.ConvTranspose2d):
    pass


class QuantConvTranspose3d(_QuantConvTranspose, nn.ConvTranspose3d):
    pass
