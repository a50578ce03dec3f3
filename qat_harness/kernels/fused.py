"""The one-pass CPU kernels of `fused.c`, where there is a C compiler."""

import ctypes
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from qat_harness.kernels.cast import GRIDS, MASKS, NOTHING, REMAINDERS, Cast, Groups
from qat_harness.kernels.operators import operator
from qat_harness.kernels.saved import Gradients, Saved, all_laid_out, laid_out, plain_backward
from qat_harness.numerics.native import addresses, build, is_plain_cpu

_ELEMENTS_PER_THREAD = 2**15
_SHORTEST_RUN = 8  # that is worth a vector loop


@functools.cache
def library() -> ctypes.CDLL | None:
    source = Path(__file__).with_suffix(".c")
    return build(
        source,
        rows_forward=(12, 7),
        rows_backward=(9, 4),
        groups_forward=(8, 5),
        groups_backward=(3, 3),
        histogram=(3, 2),
    )


@functools.cache
def _as_array(*numbers: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _threads(x: Tensor) -> int:
    return torch.get_num_threads() if x.numel() > _ELEMENTS_PER_THREAD else 1


@functools.lru_cache(1024)
def _lanes_and_chunks(columns: int) -> tuple[int, int]:
    """How `fused.c` divides a row."""
    lanes = min(256, 16 * math.ceil(columns / 512))
    return lanes, math.ceil(columns / (32 * lanes))


def _rows_forward(
    x: Tensor,
    into: Tensor | None,
    rectified: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    log_gain: Tensor | None,
    signs: Tensor | None,
    factors: Tensor | None,
    rounding: list[int],
    relu: int,
    saves: int,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The output unless it goes `into` a tensor, the masks as bits, the remainders, and the grids."""
    rows = first.numel()
    columns = x.numel() // rows
    lanes, chunks = _lanes_and_chunks(columns)
    y = torch.empty_like(x) if into is None else into
    words = (1 if rectified is None else 2, rows * chunks * lanes)
    masks = x.new_empty(words, dtype=torch.int32) if saves >= MASKS else None
    grids = x.new_empty((rows, 4)) if saves >= GRIDS else None
    remainders = torch.empty_like(x, dtype=torch.int16) if saves == REMAINDERS else None
    if not x.is_meta and (kernels := library()) is not None:
        pointers = addresses(x, y, rectified, masks, remainders, grids, first, second, log_gain, signs, factors)
        sizes = rows, columns, lanes, *Groups.of_factors(x, factors)
        kernels.rows_forward(*pointers, _as_array(*rounding), *sizes, relu, _threads(x))
    return y if into is None else None, masks, remainders, grids


def _rows_backward(
    grad: Tensor,
    into: Tensor | None,
    rectified_grad: Tensor | None,
    masks: Tensor,
    slope: Tensor | None,
    grids: Tensor | None,
    shape: list[int],
) -> tuple[Tensor | None, Tensor | None]:
    rows = math.prod(shape)
    columns = grad.numel() // rows
    lanes, chunks = _lanes_and_chunks(columns)
    by_x = torch.empty_like(grad) if into is None else into
    parts, sums = (None, None) if grids is None else (grad.new_empty(rows * chunks), grad.new_empty(shape))
    if not grad.is_meta and (kernels := library()) is not None:
        remainders, x = (slope, None) if slope is not None and slope.dtype == torch.int16 else (None, slope)
        pointers = addresses(grad, rectified_grad, masks, remainders, x, grids, by_x, parts, sums)
        kernels.rows_backward(*pointers, rows, columns, lanes, _threads(grad))
    return by_x if into is None else None, sums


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


def _groups_backward(
    grad: Tensor, into: Tensor | None, mask: Tensor, slope: Tensor | None, run: int, shape: list[int]
) -> tuple[Tensor | None, Tensor | None]:
    sums = None if slope is None else Groups(run, math.prod(shape)).sums(slope * grad).view(shape)
    by_x = torch.empty_like(grad) if into is None else into
    if not grad.is_meta and (kernels := library()) is not None:
        kernels.groups_backward(*addresses(grad, mask, by_x), grad.numel(), grad.itemsize, _threads(grad))
    return by_x if into is None else None, sums


_ROWS_FORWARD = operator(
    "c_rows_forward(Tensor x, Tensor(a!)? into, Tensor(b!)? rectified, Tensor first, Tensor? second, Tensor? log_gain, "
    "Tensor? signs, Tensor? factors, int[] rounding, int relu, int saves) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _rows_forward,
)
_ROWS_BACKWARD = operator(
    "c_rows_backward(Tensor grad, Tensor(a!)? into, Tensor? rectified_grad, Tensor masks, Tensor? slope, "
    "Tensor? grids, int[] shape) -> (Tensor?, Tensor?)",
    _rows_backward,
)
_GROUPS_FORWARD = operator(
    "c_groups_forward(Tensor x, Tensor? first, Tensor? second, Tensor? log_gain, int[] rounding, int run, int count, "
    "bool masked, bool sloped) -> (Tensor, Tensor?, Tensor?)",
    _groups_forward,
)
_GROUPS_BACKWARD = operator(
    "c_groups_backward(Tensor grad, Tensor(a!)? into, Tensor mask, Tensor? slope, int run, int[] shape) "
    "-> (Tensor?, Tensor?)",
    _groups_backward,
)


def _needs_plain_backward(grad: Tensor) -> bool:
    return torch.is_grad_enabled() or not is_plain_cpu(grad)  # such as for a second derivative


class Rows:
    """For float32 integers with one scale for each row of memory. It takes a ReLU on, and its masks are bits."""

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool:
        if not (cast.rounding.is_plain and cast.block in (None, -1) and x.dtype == torch.float32 and is_plain_cpu(x)):
            return False
        groups = Groups.of(x, cast)
        return groups is not None and groups.run * groups.count == x.numel() and library() is not None

    def forward(
        self,
        x: Tensor,
        cast: Cast,
        relu: int = 0,
        for_backward: bool = False,
        rectified: Tensor | None = None,
        spends: bool = False,
    ) -> tuple[Tensor, Saved | None]:
        assert cast.first is not None
        saves, into = cast.saves(x, relu) if for_backward else NOTHING, x if spends else None
        y, masks, remainders, grids = _ROWS_FORWARD(
            x, into, rectified, *cast.tensors, cast.rounding.numbers(), int(relu), saves
        )
        y, rows, learned = x if spends else y, cast.first.numel(), cast.learned
        if not for_backward:
            return y, None
        slope, shape = x if saves == GRIDS else remainders, (cast.first if learned is None else learned).shape
        return y, Saved(masks, slope, grids, y.stride(), shape, Groups(x.numel() // rows, rows))

    def backward(
        self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None, spends: bool = False
    ) -> Gradients:
        masks, slope, grids, strides, shape, _, _ = saved
        assert masks is not None
        if _needs_plain_backward(grad):
            ones = laid_out(torch.ones(grad.shape, dtype=torch.float32, device=masks.device), strides)
            booleans = [_ROWS_BACKWARD(ones, None, None, bits, None, None, shape)[0].bool() for bits in masks]
            return plain_backward(grad, booleans, saved, rectified_grad)
        grad, rectified_grad, slope = all_laid_out(strides, grad, rectified_grad, slope)
        by_x, sums = _ROWS_BACKWARD(grad, grad if spends else None, rectified_grad, masks, slope, grids, shape)
        return grad if spends else by_x, sums


class AnyGroups:
    """For every other rounding, and for bfloat16."""

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool:
        if relu or cast.rounding.pairs or not cast.only_rounds:
            return False
        if x.dtype not in (torch.float32, torch.bfloat16) or not is_plain_cpu(x):
            return False
        groups = Groups.of(x, cast)
        return groups is not None and groups.run >= _SHORTEST_RUN and library() is not None

    def forward(
        self,
        x: Tensor,
        cast: Cast,
        relu: int = 0,
        for_backward: bool = False,
        rectified: Tensor | None = None,
        spends: bool = False,
    ) -> tuple[Tensor, Saved | None]:
        groups, learned = Groups.of(x, cast), cast.learned if for_backward else None
        assert groups is not None
        switches = for_backward and cast.rounding.clips, learned is not None
        y, mask, slope = _GROUPS_FORWARD(x, *cast.tensors[:3], cast.rounding.numbers(), *groups, *switches)
        if not for_backward:
            return y, None
        return y, Saved(mask, slope, None, y.stride(), None if learned is None else learned.shape, groups)

    def backward(
        self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None, spends: bool = False
    ) -> Gradients:
        mask, slope, _, strides, shape, groups, _ = saved
        if mask is None or groups is None or _needs_plain_backward(grad):
            return plain_backward(grad, [] if mask is None else [mask], saved, None)
        grad, mask, slope = all_laid_out(strides, grad, mask, slope)
        by_x, sums = _GROUPS_BACKWARD(grad, grad if spends else None, mask, slope, groups.run, shape or ())
        return grad if spends else by_x, sums


def histogram(row: Tensor, width: Tensor, bins: int) -> Tensor | None:
    """Counts of the positive magnitudes, of the negative ones, and then of the zeros. None if no kernel serves."""
    kernels = library()
    if kernels is None or not is_plain_cpu(row):
        return None
    row, counts = row.contiguous(), row.new_zeros(2 * bins + 1, dtype=torch.int64)
    kernels.histogram(*addresses(row, width, counts), len(row), bins)
    return counts
