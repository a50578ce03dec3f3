"""The Triton source of the kernels. Memory is seen as `(groups, run)`, of which each program takes a tile.

Every division is `div_rn`, since Triton's `/` is approximate, and they are launched with no fused multiply-add.
"""

import triton
import triton.language as tl

from qat_harness.kernels import cast, saved
from qat_harness.numerics import pairs as bound

GIVEN, SYMMETRIC, AFFINE = tl.constexpr(cast.GIVEN), tl.constexpr(cast.SYMMETRIC), tl.constexpr(cast.AFFINE)
SIGNED_HALF, NEAREST_POWER = tl.constexpr(cast.SIGNED_HALF), tl.constexpr(cast.NEAREST_POWER)
FP8_SHARE, SLACK = tl.constexpr(cast.FP8_SHARE), tl.constexpr(1 + 2**-21)
LARGEST_PAIR = tl.constexpr(float(bound.LARGEST_PAIR))
PER_STEP, CLIPPED = tl.constexpr(float(saved.PER_STEP)), tl.constexpr(float(saved.CLIPPED))


@triton.jit
def _clamped(x, low, high):
    """NaN passes."""
    return tl.where(x > high, high, tl.where(x < low, low, x))


@triton.jit
def _whole(x):
    """Ties go to even, and no zero is negative. Below 2 ** 22, the sum has no bits for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _over(x, divisor):
    return tl.math.div_rn(x, tl.zeros_like(x) + divisor)


@triton.jit
def _power_below(x):
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _narrowed(x, least_normal, unit):
    """The nearest float with so few bits. `unit` is two to the minus their number."""
    step = tl.maximum(_power_below(x), least_normal) * unit
    return _whole(tl.math.div_rn(x, step)) * step


@triton.jit
def _store(pointers, x, is_real):
    """Rounds to bfloat16 by hand, which Triton's interpreter would cut off."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x == x, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True), x)
    tl.store(pointers, x.to(pointers.dtype.element_ty), is_real)


@triton.jit
def _grid(upper, lower, gain, whole, qmin, qmax, scaling: tl.constexpr):
    """The scale and the zero point."""
    reach, zero_point = tl.maximum(upper, -lower), tl.zeros_like(upper)
    if scaling == GIVEN:
        scale, zero_point = upper, lower
    elif scaling == SYMMETRIC:
        scale = _over(tl.maximum(reach, 1e-12), qmax) * gain
    elif scaling == AFFINE:
        scale = _over(tl.maximum(upper - lower, 1e-12), qmax - qmin)
        zero_point = _whole(_clamped(qmin - tl.math.div_rn(lower, scale), qmin, qmax))
        scale = scale * gain
    elif scaling <= SIGNED_HALF:
        scale = _narrowed(_clamped(_over(reach, -qmin) * gain, 2.0**-24, 65504.0), 2.0**-14, 2.0**-10)
        if scaling == SIGNED_HALF:
            scale = tl.where(-lower < upper, -scale, scale)
    elif scaling == FP8_SHARE:
        scale = _narrowed(_clamped(_over(_over(reach, qmax), whole), 2.0**-6, 448.0), 2.0**-6, 0.125) * whole
    else:
        if scaling == NEAREST_POWER:
            reach = reach + _power_below(reach) * 0.25
        scale = tl.maximum(tl.math.div_rn(_power_below(reach), _power_below(zero_point + qmax)), 2.0**-126)
    return scale, zero_point


@triton.jit
def _tile(groups, run, rows: tl.constexpr, columns: tl.constexpr):
    """Each row's group, and each element's offset and whether it is there."""
    across, program = tl.cdiv(run, columns), tl.program_id(0).to(tl.int64)
    group = (program // across * rows + tl.arange(0, rows))[:, None]
    column = (program % across * columns + tl.arange(0, columns))[None, :]
    return group, group * run + column, (group < groups) & (column < run)


@triton.jit
def forward(
    x,
    y,
    rectified,
    masks,
    slope,
    grids,
    sums,
    first,
    second,
    log_gains,
    signs,
    factors,
    levels,
    groups,
    run,
    count,
    factor_run,
    factor_count,
    qmin,
    qmax,
    margin,
    least_normal,
    unit,
    scaling: tl.constexpr,
    fits: tl.constexpr,
    has_margin: tl.constexpr,
    has_floats: tl.constexpr,
    relu: tl.constexpr,
    pairs: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
):
    """A mask's bit 0 is where the gradient passes, and bit 1 where the ReLU's does. `sums` is zeroed for `backward`."""
    group, offsets, is_real = _tile(groups, run, rows, columns)
    value = tl.load(x + offsets, is_real, 0.0).to(tl.float32)
    passes = is_real
    if relu > 0:
        top = 6.0 if relu == 6 else float("inf")
        passes = (value > 0) & (value < top)
        value = _clamped(value, 0.0, top)
    at, zeros = group % count, tl.zeros((rows, 1), tl.float32)
    upper, lower, gain, whole = zeros, zeros, zeros + 1.0, zeros + 1.0
    if fits:
        upper, lower = tl.maximum(tl.max(value, 1)[:, None], 0.0), tl.minimum(tl.min(value, 1)[:, None], 0.0)
        if scaling == FP8_SHARE:
            whole = _over(tl.maximum(zeros + tl.load(first), 1e-12), 448.0 * qmax)
    else:
        upper = tl.load(first + at)
        if second is not None:
            lower = tl.load(second + at)
    if log_gains is not None:
        gain = tl.exp(tl.load(log_gains + at).to(tl.float64)).to(tl.float32)
    scale, zero_point = _grid(upper, lower, gain, whole, qmin, qmax, scaling)
    if signs is not None:
        scale = tl.where(tl.load(signs + at) < 0, -scale, scale)
    stretched = value
    if factors is not None:
        factor = tl.load(factors + offsets // factor_run % factor_count)
        stretched = value * factor

    steps, low, high = _over(stretched, scale), qmin - zero_point, qmax - zero_point
    if levels is not None:
        place, code = 2.0 * steps + 256.0, tl.zeros_like(steps) + tl.load(levels)
        for k in tl.static_range(1, 16):
            code = tl.where(place >= tl.load(levels + k - 1) + tl.load(levels + k) + 256.0, tl.load(levels + k), code)
    elif has_floats:
        code = _narrowed(_clamped(steps, low, high), least_normal, unit)
    else:
        code = _whole(_clamped(steps, low, high))
    bounded = code
    if pairs < 0:
        bounded = _clamped(code, -LARGEST_PAIR / 2, LARGEST_PAIR / 2)
    if pairs > 0:
        is_first = offsets // pairs % 2 == 0
        other = tl.load(x + offsets + tl.where(is_first, pairs, -pairs), is_real, 0.0).to(tl.float32)
        other = _whole(_clamped(_over(other, scale), low, high))
        excess = code + other - _clamped(code + other, -LARGEST_PAIR, LARGEST_PAIR)
        is_larger = (code * excess > other * excess) | ((code == other) & is_first)
        bounded = tl.where(is_larger, code - excess, code)
    rounded = bounded * scale
    if factors is not None:
        rounded = _over(rounded, factor)
    _store(y + offsets, rounded, is_real)

    if rectified is not None:
        _store(rectified + offsets, value, is_real)
    if masks is not None:
        slack = 1.0 if has_margin else SLACK
        within = (steps >= low * slack - margin) & (steps <= high * slack + margin)
        tl.store(masks + offsets, (within & passes).to(tl.uint8) + 2 * passes.to(tl.uint8), is_real)
        if sums is not None:
            tl.store(sums + group, zeros, group < count)
            moved, per_step = code - tl.where(within, steps, 0.0), zeros + 1.0
            if log_gains is not None:
                per_step = scale
            if grids is None:
                tl.store(slope + offsets, moved * per_step, is_real)
            else:
                tl.store(grids + 4 * group, scale, group < count)
                tl.store(grids + 4 * group + 1, low, group < count)
                tl.store(grids + 4 * group + 2, high, group < count)
                tl.store(grids + 4 * group + 3, per_step, group < count)
                if slope is not None:
                    remainder = tl.where(within, _whole(moved * PER_STEP), tl.where(steps > high, CLIPPED, -CLIPPED))
                    tl.store(slope + offsets, remainder.to(tl.int16), is_real)


@triton.jit
def _derivative(kept, grid):
    """From remainders, or from the tensor itself."""
    low, high = tl.load(grid + 1), tl.load(grid + 2)
    if kept.dtype == tl.int16:
        remainder = kept.to(tl.float32)
        moved = tl.where(remainder == CLIPPED, high, tl.where(remainder == -CLIPPED, low, remainder * (1 / PER_STEP)))
    else:
        steps = _over(kept.to(tl.float32), tl.load(grid))
        within = (steps >= low * SLACK) & (steps <= high * SLACK)
        moved = _whole(_clamped(steps, low, high)) - tl.where(within, steps, 0.0)
    return moved * tl.load(grid + 3)


@triton.jit
def backward(
    grad, rectified_grad, masks, slope, grids, by_x, sums, groups, run, count, rows: tl.constexpr, columns: tl.constexpr
):
    group, offsets, is_real = _tile(groups, run, rows, columns)
    incoming, bits = tl.load(grad + offsets, is_real, 0.0).to(tl.float32), tl.load(masks + offsets, is_real, 0)
    passed = tl.where((bits & 1) != 0, incoming, 0.0)
    if rectified_grad is not None:
        passed += tl.where((bits & 2) != 0, tl.load(rectified_grad + offsets, is_real, 0.0).to(tl.float32), 0.0)
    _store(by_x + offsets, passed, is_real)
    if slope is not None:
        moved = tl.load(slope + offsets, is_real, 0)
        if grids is not None:
            moved = _derivative(moved, grids + 4 * (group % count))
        total = tl.sum(incoming * moved, 1)[:, None]
        tl.atomic_add(sums + group % count, total, group < groups, sem="relaxed")


@triton.jit
def histogram(x, widths, counts, groups, run, bins: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr):
    """For each group: the positive magnitudes, the negative ones, and then the zeros, which a ReLU makes many of."""
    group, offsets, is_real = _tile(groups, run, rows, columns)
    value, own = tl.load(x + offsets, is_real, 0.0), counts + group * (2 * bins + 1)
    place = _over(tl.abs(value), tl.load(widths + group, group < groups, 1.0)).to(tl.int32)
    tl.atomic_add(own + place + tl.where(value < 0, bins, 0), 1, is_real & (value != 0), sem="relaxed")
    zeros = tl.sum((is_real & (value == 0)).to(tl.int64), 1)[:, None]
    tl.atomic_add(own + 2 * bins, zeros, group < groups, sem="relaxed")
