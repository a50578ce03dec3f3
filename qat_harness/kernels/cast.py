"""The plain numbers that tell a kernel how to round, and how the elements under each scale lie in memory."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat_harness.numerics.grid import Grid

# How a group gets its scale. `fused.c` and `triton_code.py` have the same numbers.
GIVEN = 0  # `first` is the scale, and `second` any zero point
SYMMETRIC = 1  # here and below they are amax and amin, unless the group `fits` its own
AFFINE = 2
HALF = 3  # the further end takes the lowest code, under a scale in half precision
SIGNED_HALF = 4  # the same, with a negative scale where the upper end is further
POWER = 5  # MX: a power of two, from the group's largest element
NEAREST_POWER = 6  # the same, from that element once it is rounded
FP8_SHARE = 7  # NVFP4: an FP8 multiple of `first` over 448 `qmax`, which is the whole tensor's scale

# What a forward pass saves for the backward one, as `Saved` describes it.
NOTHING, MASKS, GRIDS, REMAINDERS, SLOPE = range(5)


class Rounding(NamedTuple):
    qmin: int
    qmax: int
    scaling: int = GIVEN
    fits: bool = False
    clips: bool = True  # whether the gradient stops beyond the codes
    margin: int = 0  # for so many steps it does not
    mantissa_bits: int = 0  # with any, the codes are floats
    least_exponent: int = 0  # of a normal one
    pairs: int = 0  # how far apart in memory the neighbours of `numerics/pairs.py` are. At -1 each keeps to half
    levels: tuple[int, ...] = ()  # with any, the codes are these 16

    @property
    def is_plain(self) -> bool:
        """Integers under a stored range, with the gradient of LSQ."""
        return self.scaling <= AFFINE and not (self.fits or self.margin or self.mantissa_bits or self.levels)

    @classmethod
    def of(cls, numbers: list[int]) -> "Rounding":
        qmin, qmax, scaling, fits, clips, margin, bits, exponent, pairs, _, *levels = numbers
        return cls(qmin, qmax, scaling, bool(fits), bool(clips), margin, bits, exponent, pairs, tuple(levels))

    def numbers(self) -> list[int]:
        """As an operator takes them."""
        return _numbers(self)


@functools.lru_cache(1024)
def _numbers(rounding: Rounding) -> list[int]:
    return [*map(int, rounding[:-1]), len(rounding.levels), *rounding.levels]  # type: ignore[arg-type]


class Cast(NamedTuple):
    """All that rounds one tensor. There is a scale for each index along `axis`, or for each `block` along it."""

    rounding: Rounding
    first: Tensor | None = None
    second: Tensor | None = None
    log_gain: Tensor | None = None  # of each scale
    axis: int | None = None
    block: int | None = None
    signs: Tensor | None = None  # where one is negative, so is its scale
    factors: Tensor | None = None  # shaped `(channels, 1, ...)`: they stretch before the rounding, and shrink after it

    @classmethod
    def of(cls, grid: Grid) -> "Cast":
        """For a grid that broadcasts. If it varies along several axes, only the reference serves it."""
        scale, zero_point, qmin, qmax = grid
        if zero_point is not None and zero_point.shape != scale.shape:
            scale, zero_point = torch.broadcast_tensors(scale, zero_point)
        axes = [at - scale.ndim for at, size in enumerate(scale.shape) if size > 1]
        return cls(Rounding(qmin, qmax), scale, zero_point, axis=axes[0] if axes else None)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.first, self.second, self.log_gain, self.signs, self.factors

    @property
    def only_rounds(self) -> bool:
        return self.signs is None and self.factors is None

    @property
    def learned(self) -> Tensor | None:
        """The tensor that gets the scales' gradient."""
        found = self.first if self.log_gain is None else self.log_gain
        return found if found is not None and found.requires_grad else None

    def saves(self, x: Tensor, relu: int) -> int:
        """The least from which the gradients can be had. A Parameter lives anyway, and nothing overwrites it."""
        if self.learned is None:
            return MASKS if self.rounding.clips else NOTHING
        if not self.rounding.is_plain:
            return SLOPE
        return GRIDS if isinstance(x, nn.Parameter) and not relu else REMAINDERS


class Groups(NamedTuple):
    """In memory, each `run` of elements has one scale, and after `count` of them the scales repeat."""

    run: int
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, x: Tensor, cast: Cast) -> "Groups | None":
        """None if `x` is not dense, its groups do not lie so, or the cast's tensors do not fit them."""
        found = _groups(x.shape, x.stride(), cast.axis, cast.block, cast.rounding.fits)
        if found is None:
            return None
        size = 1 if cast.rounding.scaling == FP8_SHARE else found.count
        for each in (cast.first, cast.second, cast.log_gain, cast.signs):
            if each is not None and not _is_row(each, size, x):
                return None
        if not (cast.only_rounds or cast.rounding.is_plain):
            return None
        return found if cast.factors is None or _can_stretch(x, cast, cast.factors) else None

    @classmethod
    def of_factors(cls, x: Tensor, factors: Tensor | None) -> "Groups":
        return _ONE if factors is None else cls(max(1, x.stride(-factors.ndim)), factors.numel())

    def viewed(self, dense: Tensor) -> Tensor:
        """A tensor that is laid out as `x`, as `(repeats, count, run)`."""
        period = self.run * self.count
        return dense.as_strided((dense.numel() // period, self.count, self.run), (period, self.run, 1))

    def sums(self, dense: Tensor) -> Tensor:
        """Under each scale."""
        return self.viewed(dense).sum((0, 2))


_ONE = Groups(1, 1)


def _is_row(numbers: Tensor, size: int, x: Tensor) -> bool:
    is_plain = numbers.dtype == torch.float32 and numbers.is_contiguous()
    return is_plain and numbers.numel() == size and numbers.device == x.device


def _can_stretch(x: Tensor, cast: Cast, factors: Tensor) -> bool:
    if cast.learned is not None or cast.rounding.pairs or not 0 < factors.ndim <= x.ndim:
        return False
    return factors.numel() == len(factors) and _is_row(factors, x.shape[-factors.ndim], x)


@functools.lru_cache(4096)
def _groups(
    shape: torch.Size, strides: tuple[int, ...], axis: int | None, block: int | None, fits: bool
) -> Groups | None:
    spans = [(stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1]
    total = 1
    for stride, size in sorted(spans):
        if stride != total:
            return None
        total *= size
    if axis is not None and block is not None:
        run, is_contiguous = shape[axis] if block == -1 else block, spans == sorted(spans, reverse=True)
        lies_so = is_contiguous and math.prod(shape[axis:]) == shape[axis] and shape[axis] % run == 0
        return Groups(run, total // run) if lies_so else None
    found = Groups(total, 1) if axis is None or shape[axis] == 1 else Groups(strides[axis], shape[axis])
    return None if fits and found.run * found.count != total else found
