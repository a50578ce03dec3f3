"""One launch forward and one backward on a GPU, with no wait for the host. `TRITON_INTERPRET=1` runs them on a CPU."""

import functools
import math
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qat_harness.kernels.cast import GRIDS, MASKS, NOTHING, REMAINDERS, SLOPE, Cast, Groups, Rounding
from qat_harness.kernels.operators import operator
from qat_harness.kernels.saved import Gradients, Saved, all_laid_out, plain_backward
from qat_harness.numerics.native import fall_back, is_untraced

_TILE = 2048  # elements
_LONGEST_FITTED = 2**15  # a group that finds its own range is one tile
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_SLOPES = {REMAINDERS: torch.int16, SLOPE: torch.float32}
_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def code() -> ModuleType | None:
    """Triton builds its launchers with a C compiler, so only a first launch shows whether it works here."""
    try:
        from qat_harness.kernels import triton_code

        x = torch.zeros(1, device="cpu" if _IS_INTERPRETED else "cuda", dtype=torch.float32)
        _launch(triton_code.backward, x, 1, *(x, None, x.byte(), None, None, x.clone(), None, 1, 1, 1))
    except Exception as error:  # its errors share no base
        fall_back("Triton", f"{type(error).__name__}: {error}")
        return None
    return triton_code


def _launch(kernel: Any, x: Tensor, run: int, /, *arguments: Any, **constants: Any) -> None:
    columns = 2 ** (run - 1).bit_length()
    columns = columns if constants.get("fits") else min(columns, _TILE)
    rows = max(1, _TILE // columns)
    programs = math.ceil(x.numel() // run / rows) * math.ceil(run / columns)
    options = {"enable_fp_fusion": False, "num_warps": min(16, rows * columns // 512)}
    with torch.cuda.device(x.device if x.is_cuda else -1):
        kernel[(programs,)](*arguments, **constants, rows=rows, columns=columns, **options)


@functools.cache
def _levels(levels: tuple[int, ...], device: torch.device) -> Tensor | None:
    return torch.tensor(levels, dtype=torch.float32, device=device) if levels else None


def _forward(
    x: Tensor,
    rectified: Tensor | None,
    first: Tensor | None,
    second: Tensor | None,
    log_gain: Tensor | None,
    signs: Tensor | None,
    factors: Tensor | None,
    numbers: list[int],
    run: int,
    count: int,
    relu: int,
    saves: int,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The output, the masks, the slope, the grids, and zeros for the scales' gradient."""
    y, masks = torch.empty_like(x), torch.empty_like(x, dtype=torch.uint8) if saves >= MASKS else None
    slope = torch.empty_like(x, dtype=_SLOPES[saves]) if saves in _SLOPES else None
    grids = x.new_empty((count, 4), dtype=torch.float32) if saves in (GRIDS, REMAINDERS) else None
    sums = x.new_empty(count, dtype=torch.float32) if saves > MASKS else None
    if not x.is_meta and (kernels := code()) is not None:
        rounding = Rounding.of(numbers)
        given = first, second, log_gain, signs, factors, _levels(rounding.levels, x.device)
        sizes = x.numel() // run, run, count, *Groups.of_factors(x, factors)
        ends = rounding.qmin, rounding.qmax, rounding.margin, 2**rounding.least_exponent, 2**-rounding.mantissa_bits
        switches = {"scaling": rounding.scaling, "fits": rounding.fits, "relu": relu, "pairs": rounding.pairs}
        switches |= {"has_margin": rounding.margin > 0, "has_floats": rounding.mantissa_bits > 0}
        tensors = x, y, rectified, masks, slope, grids, sums, *given
        _launch(kernels.forward, x, run, *tensors, *sizes, *map(float, ends), **switches)
    return y, masks, slope, grids, sums


def _backward(
    grad: Tensor,
    rectified_grad: Tensor | None,
    masks: Tensor,
    slope: Tensor | None,
    grids: Tensor | None,
    sums: Tensor | None,
    run: int,
    count: int,
) -> Tensor:
    by_x = torch.empty_like(grad)
    if not grad.is_meta and (kernels := code()) is not None:
        tensors = grad, rectified_grad, masks, slope, grids, by_x, sums
        _launch(kernels.backward, grad, run, *tensors, grad.numel() // run, run, count)
    return by_x


_FORWARD = operator(
    "triton_forward(Tensor x, Tensor(a!)? rectified, Tensor? first, Tensor? second, Tensor? log_gain, Tensor? signs, "
    "Tensor? factors, int[] rounding, int run, int count, int relu, int saves) "
    "-> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _forward,
)
_BACKWARD = operator(
    "triton_backward(Tensor grad, Tensor? rectified_grad, Tensor masks, Tensor? slope, Tensor? grids, "
    "Tensor(a!)? sums, int run, int count) -> Tensor",
    _backward,
)


def _is_served(x: Tensor) -> bool:
    return (x.is_cuda or (_IS_INTERPRETED and x.is_cpu)) and x.dtype in _DTYPES and is_untraced(x)


class Triton:
    """Its masks are bytes. A learned scale's gradient is added up in no fixed order, unless torch is deterministic."""

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool:
        if not _is_served(x) or (groups := Groups.of(x, cast)) is None or (relu and not cast.rounding.clips):
            return False
        return not (cast.rounding.fits and groups.run > _LONGEST_FITTED) and code() is not None

    def forward(
        self,
        x: Tensor,
        cast: Cast,
        relu: int = 0,
        for_backward: bool = False,
        rectified: Tensor | None = None,
        spends: bool = False,
    ) -> tuple[Tensor, Saved | None]:
        groups, learned, saves = Groups.of(x, cast), cast.learned, cast.saves(x, relu) if for_backward else NOTHING
        assert groups is not None
        y, masks, slope, grids, sums = _FORWARD(
            x, rectified, *cast.tensors, cast.rounding.numbers(), *groups, int(relu), saves
        )
        if not for_backward:
            return y, None
        shape = None if learned is None else learned.shape
        return y, Saved(masks, x if saves == GRIDS else slope, grids, y.stride(), shape, groups, [sums])

    def backward(
        self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None, spends: bool = False
    ) -> Gradients:
        masks, slope, grids, strides, shape, groups, spare = saved
        if masks is None or groups is None:
            return grad, None
        is_ordered = slope is not None and torch.are_deterministic_algorithms_enabled()
        if torch.is_grad_enabled() or not _is_served(grad) or is_ordered:
            return plain_backward(grad, [masks & 1 != 0, masks & 2 != 0], saved, rectified_grad)
        sums = None
        if shape is not None:
            sums = spare.pop().view(shape) if spare else grad.new_zeros(shape, dtype=torch.float32)
        return _BACKWARD(*all_laid_out(strides, grad, rectified_grad, masks, slope), grids, sums, *groups), sums


def histogram(rows: Tensor, widths: Tensor, bins: int) -> Tensor | None:
    """As `fused.histogram`, for each row of float32 values. None if no kernel serves."""
    if not _is_served(rows) or (kernels := code()) is None:
        return None
    rows, counts = rows.contiguous(), rows.new_zeros(len(rows), 2 * bins + 1, dtype=torch.int64)
    _launch(kernels.histogram, rows, rows.shape[1], rows, widths.contiguous(), counts, *rows.shape, bins=bins)
    return counts
