"""The one-pass CPU kernels of `fused.c`, where there is a C compiler."""

import ctypes
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from qat_harness.kernels.base import Cast, Gradients, Groups, Saved, laid_out, plain_backward
from qat_harness.kernels.operators import operator
from qat_harness.numerics.native import addresses, build, is_plain_cpu

_ELEMENTS_PER_THREAD = 2**15
_SHORTEST_RUN = 8  # that is worth a vector loop


@functools.cache
def library() -> ctypes.CDLL | None:
    source = Path(__file__).with_suffix(".c")
    return build(
        source,
        rows_forward=(9, 5),
        rows_backward=(6, 4),
        groups_forward=(8, 5),
        groups_backward=(3, 3),
        histogram=(3, 2),
    )


@functools.cache
def _as_array(*numbers: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _threads(x: Tensor) -> int:
    return torch.get_num_threads() if x.numel() > _ELEMENTS_PER_THREAD else 1


def _lanes_and_chunks(columns: int) -> tuple[int, int]:
    """How `fused.c` divides a row."""
    lanes = min(256, 16 * math.ceil(columns / 512))
    return lanes, math.ceil(columns / (32 * lanes))


def _rows_forward(
    x: Tensor,
    rectified: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    log_gain: Tensor | None,
    rounding: list[int],
    rows: int,
    relu: int,
    masked: bool,
    sloped: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the masks as bits, and the slope."""
    columns = x.numel() // rows
    lanes, chunks = _lanes_and_chunks(columns)
    y, slope = torch.empty_like(x), torch.empty_like(x) if sloped else None
    masks = x.new_empty((1 if rectified is None else 2, rows * chunks * lanes), dtype=torch.int32) if masked else None
    if not x.is_meta and (kernels := library()) is not None:
        pointers = addresses(x, y, rectified, masks, slope, first, second, log_gain)
        kernels.rows_forward(*pointers, _as_array(*rounding), rows, columns, lanes, relu, _threads(x))
    return y, masks, slope


def _rows_backward(
    grad: Tensor, rectified_grad: Tensor | None, masks: Tensor, slope: Tensor | None, shape: list[int]
) -> Gradients:
    rows = math.prod(shape)
    columns = grad.numel() // rows
    lanes, chunks = _lanes_and_chunks(columns)
    by_x, sums = torch.empty_like(grad), None if slope is None else grad.new_empty(*shape, chunks)
    if not grad.is_meta and (kernels := library()) is not None:
        pointers = addresses(grad, rectified_grad, masks, slope, by_x, sums)
        kernels.rows_backward(*pointers, rows, columns, lanes, _threads(grad))
    return by_x, None if sums is None else sums.sum(-1)


def _groups_forward(
    x: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    log_gain: Tensor | None,
    rounding: list[int],
    run: int,
    count: int,
    masked: bool,
    sloped: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the mask as booleans, and the slope."""
    y, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool) if masked else None
    slope = torch.empty_like(x, dtype=torch.float32) if sloped else None
    if not x.is_meta and (kernels := library()) is not None:
        pointers, sizes = addresses(x, y, mask, slope, first, second, log_gain), (x.numel(), run, count)
        kernels.groups_forward(*pointers, _as_array(*rounding), *sizes, x.dtype == torch.bfloat16, _threads(x))
    return y, mask, slope


def _groups_backward(grad: Tensor, mask: Tensor, slope: Tensor | None, run: int, shape: list[int]) -> Gradients:
    by_x = torch.empty_like(grad)
    if not grad.is_meta and (kernels := library()) is not None:
        kernels.groups_backward(*addresses(grad, mask, by_x), grad.numel(), grad.itemsize, _threads(grad))
    return by_x, None if slope is None else Groups(run, math.prod(shape)).sums(slope * grad).view(shape)


_ROWS_FORWARD = operator(
    "c_rows_forward(Tensor x, Tensor(a!)? rectified, Tensor first, Tensor? second, Tensor? log_gain, int[] rounding, "
    "int rows, int relu, bool masked, bool sloped) -> (Tensor, Tensor?, Tensor?)",
    _rows_forward,
)
_ROWS_BACKWARD = operator(
    "c_rows_backward(Tensor grad, Tensor? rectified_grad, Tensor masks, Tensor? slope, int[] shape) "
    "-> (Tensor, Tensor?)",
    _rows_backward,
)
_GROUPS_FORWARD = operator(
    "c_groups_forward(Tensor x, Tensor? first, Tensor? second, Tensor? log_gain, int[] rounding, int run, int count, "
    "bool masked, bool sloped) -> (Tensor, Tensor?, Tensor?)",
    _groups_forward,
)
_GROUPS_BACKWARD = operator(
    "c_groups_backward(Tensor grad, Tensor mask, Tensor? slope, int run, int[] shape) -> (Tensor, Tensor?)",
    _groups_backward,
)


def _needs_plain_backward(grad: Tensor) -> bool:
    return torch.is_grad_enabled() or grad.is_sparse or not is_plain_cpu(grad)  # such as for a second derivative


class Rows:
    """For float32 integers with one scale for each row of memory. It takes a ReLU on, and its masks are bits."""

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool:
        if not (cast.rounding.is_plain and cast.block in (None, -1) and x.dtype == torch.float32 and is_plain_cpu(x)):
            return False
        groups = Groups.of(x, cast)
        return groups is not None and groups.run * groups.count == x.numel() and library() is not None

    def forward(
        self, x: Tensor, cast: Cast, relu: int = 0, for_backward: bool = False, rectified: Tensor | None = None
    ) -> tuple[Tensor, Saved | None]:
        rounding, first, second, log_gain, *_ = cast
        assert first is not None
        rows, learned = first.numel(), cast.learned if for_backward else None
        switches = int(relu), for_backward, learned is not None
        y, masks, slope = _ROWS_FORWARD(x, rectified, first, second, log_gain, rounding.numbers(), rows, *switches)
        if not for_backward:
            return y, None
        return y, Saved(
            masks, slope, y.stride(), (first if learned is None else learned).shape, Groups(x.numel() // rows, rows)
        )

    def backward(self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None) -> Gradients:
        masks, slope, strides, shape, *_ = saved
        assert masks is not None
        if _needs_plain_backward(grad):
            ones = laid_out(torch.ones(grad.shape, dtype=torch.float32, device=masks.device), strides)
            booleans = [_ROWS_BACKWARD(ones, None, bits, None, shape)[0].bool() for bits in masks]
            return plain_backward(grad, booleans, saved, rectified_grad)
        if rectified_grad is not None:
            rectified_grad = laid_out(rectified_grad, strides)
        return _ROWS_BACKWARD(laid_out(grad, strides), rectified_grad, masks, slope, shape)


class AnyGroups:
    """For every other rounding, and for bfloat16."""

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool:
        if relu or cast.rounding.pairs or x.dtype not in (torch.float32, torch.bfloat16) or not is_plain_cpu(x):
            return False
        groups = Groups.of(x, cast)
        return groups is not None and groups.run >= _SHORTEST_RUN and library() is not None

    def forward(
        self, x: Tensor, cast: Cast, relu: int = 0, for_backward: bool = False, rectified: Tensor | None = None
    ) -> tuple[Tensor, Saved | None]:
        groups, learned = Groups.of(x, cast), cast.learned if for_backward else None
        assert groups is not None
        switches = for_backward and cast.rounding.clips, learned is not None
        y, mask, slope = _GROUPS_FORWARD(x, *cast[1:4], cast.rounding.numbers(), *groups, *switches)
        return y, Saved(
            mask, slope, y.stride(), None if learned is None else learned.shape, groups
        ) if for_backward else None

    def backward(self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None) -> Gradients:
        mask, slope, strides, shape, groups, _ = saved
        if mask is None or groups is None or _needs_plain_backward(grad):
            return plain_backward(grad, [] if mask is None else [mask], saved, None)
        return _GROUPS_BACKWARD(laid_out(grad, strides), mask, slope, groups.run, shape or ())


def histogram(row: Tensor, width: Tensor, bins: int) -> Tensor | None:
    """Counts of the positive magnitudes, of the negative ones, and then of the zeros. None if no kernel serves."""
    kernels = library()
    if kernels is None or not is_plain_cpu(row):
        return None
    row, counts = row.contiguous(), row.new_zeros(2 * bins + 1, dtype=torch.int64)
    kernels.histogram(*addresses(row, width, counts), len(row), bins)
    return counts
