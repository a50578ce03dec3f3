"""The bound that makes int8 weights portable.

Without VNNI, x86 kernels add two neighbouring uint8 × int8 products in 16 bits, and saturate. No input can cause that
if the two weight codes add up to at most 128 in magnitude, since 255 × 128 < 2¹⁵. Neighbours are the elements 2i and
2i + 1 of an output channel, in the order kernel row, kernel column, input channel.

A convolution with an odd number of input channels has other neighbours once a channel of zeros is added, as the export
and some runtimes do. Each of its codes therefore keeps to half the bound.

Weights here are shaped `(outputs, inputs, kernel...)`.
"""

import torch
from torch import Tensor

LARGEST_PAIR = 128


def as_matrix(weight: Tensor) -> Tensor:
    """A row for each output, along which the inputs vary fastest."""
    return weight.movedim(1, -1).reshape(len(weight), -1)


def has_fixed_neighbours(weight: Tensor) -> bool:
    return weight.shape[1] % 2 == 0 or weight[0, 0].numel() == 1


def _halves(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the first and the second of each pair. The last of an odd number has no neighbour."""
    paired = matrix.shape[1] // 2 * 2
    return matrix[:, 0:paired:2], matrix[:, 1:paired:2]


def widened_for_pairs(weight: Tensor, amin: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
    """The range, for each output or for the whole tensor, widened about its middle until the codes obey the bound."""
    low, high = amin.reshape(-1, 1), amax.reshape(-1, 1)
    middle = (low + high) / 2
    centred = as_matrix(weight.detach().float()).clamp(low, high) - middle
    first, second = _halves(centred) if has_fixed_neighbours(weight) else (centred, centred)
    if first.numel() == 0:
        return amin, amax
    reach = (first + second).abs().reshape(len(middle), -1).amax(1, keepdim=True)
    return torch.minimum(low, middle - reach).view_as(amin), torch.maximum(high, middle + reach).view_as(amax)


def bounded(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    """The codes, with any excess taken off the larger weight of its pair, so that a pruned one stays zero."""
    if not has_fixed_neighbours(codes):
        return codes.clamp(-LARGEST_PAIR // 2, LARGEST_PAIR // 2)
    matrix = as_matrix(codes).clone(memory_format=torch.contiguous_format)
    first, second = _halves(matrix)
    zero = 0 if zero_point is None else zero_point.reshape(-1, 1)
    total = first + second
    excess = total - total.clamp(-LARGEST_PAIR, LARGEST_PAIR)
    first_is_larger = (first - zero) * excess >= (second - zero) * excess
    first -= excess * first_is_larger
    second -= excess * ~first_is_larger
    outputs, inputs, *kernel = codes.shape
    return torch.empty_like(codes).copy_(matrix.view(outputs, *kernel, inputs).movedim(-1, 1))
