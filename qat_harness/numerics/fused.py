"""The one-pass CPU kernels of `fused.c`, where there is a C compiler. The plain path gives the same codes."""

import ctypes
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from qat_harness.numerics.integer import Grid
from qat_harness.numerics.native import addresses, build, is_plain_cpu

Result = tuple[Tensor, Tensor | None, Tensor | None]

_CHUNK = 8192  # as in fused.c
_ELEMENTS_PER_THREAD = 2**15


@functools.cache
def library() -> ctypes.CDLL | None:
    return build(Path(__file__).with_suffix(".c"), forward=(6, 6), backward=(5, 3))


def _is_rows(x: Tensor, scale_shape: torch.Size) -> bool:
    """Whether `x` is dense CPU memory in which each scale covers one run of elements."""
    if not is_plain_cpu(x) or x.dtype != torch.float32:
        return False
    rows = math.prod(scale_shape)
    if rows > 1 and (len(scale_shape) != x.ndim or scale_shape[0] != rows or x.stride(0) * rows != x.numel()):
        return False
    return x.is_contiguous() or x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def serves(x: Tensor, grid: Grid) -> bool:
    scale = grid.scale
    if not _is_rows(x, scale.shape) or not scale.is_cpu or scale.dtype != torch.float32 or not scale.is_contiguous():
        return False
    return library() is not None


def serves_backward(grad: Tensor, inside: Tensor, slope: Tensor | None, scale_shape: torch.Size) -> bool:
    if torch.is_grad_enabled() or not _is_rows(grad, scale_shape) or grad.stride() != inside.stride():
        return False
    return (slope is None or slope.stride() == grad.stride()) and library() is not None


def _threads(elements: int) -> int:
    return torch.get_num_threads() if elements > _ELEMENTS_PER_THREAD else 1


def forward(x: Tensor, grid: Grid, relu: bool, masked: bool, sloped: bool) -> Result:
    kernels, rows, elements = library(), grid.scale.numel(), x.numel()
    assert kernels is not None
    y = torch.empty_like(x)
    inside = torch.empty_like(x, dtype=torch.bool) if masked else None
    slope = torch.empty_like(x) if sloped else None
    zero_point = None if grid.zero_point is None else grid.zero_point.float().expand_as(grid.scale).contiguous()
    pointers = addresses(x, y, inside, slope, grid.scale, zero_point)
    kernels.forward(*pointers, rows, elements // rows, grid.qmin, grid.qmax, relu, _threads(elements))
    return y, inside, slope


def backward(grad: Tensor, inside: Tensor, slope: Tensor | None, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
    kernels, rows, elements = library(), math.prod(shape), grad.numel()
    assert kernels is not None
    by_x = torch.empty_like(grad)
    sums = None if slope is None else grad.new_empty(rows, math.ceil(elements // rows / _CHUNK))
    kernels.backward(*addresses(grad, inside, slope, by_x, sums), rows, elements // rows, _threads(elements))
    return by_x, None if sums is None else sums.sum(1).view(shape)
