"""Narrow floating-point elements, and FP8: one of them under a float32 scale."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from qat_harness.formats.base import Codec
from qat_harness.kernels.cast import SYMMETRIC, Rounding
from qat_harness.numerics.grid import Grid

_EXPONENT_BITS = 0x7F800000


class Element(NamedTuple):
    mantissa_bits: int
    smallest_normal: float
    largest: float

    def rounding(self, scaling: int, clips: bool) -> Rounding:
        largest, exponent = int(self.largest), int(math.log2(self.smallest_normal))
        return Rounding(
            -largest, largest, scaling, clips=clips, mantissa_bits=self.mantissa_bits, least_exponent=exponent
        )

    @property
    def typical_step(self) -> float:
        return self.largest / 6 / 2**self.mantissa_bits


E4M3 = Element(3, 2.0**-6, 448)
E5M2 = Element(2, 2.0**-14, 57344)
E2M1 = Element(1, 1.0, 6)


def power_below(x: Tensor) -> Tensor:
    """The greatest power of two that is at most `|x|`."""
    if torch.jit.is_tracing():  # it cannot record a view as another dtype
        return torch.where(x == 0, 0, torch.exp2(torch.frexp(x).exponent - 1.0))
    return (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def rounded(x: Tensor, element: Element) -> Tensor:
    """The nearest of the element's values, ties to even, saturating."""
    x = x.clamp(-element.largest, element.largest)
    step = power_below(x).clamp_min_(element.smallest_normal).mul_(2.0**-element.mantissa_bits)
    return x.div_(step).round_().mul_(step)


class Fp8E4M3(Codec):
    element = E4M3
    float_type = "float8_e4m3fn"

    @cached_property
    def rounding(self) -> Rounding:
        return self.element.rounding(SYMMETRIC, clips=not self.spec.dynamic)

    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        return rounded(x.float() / grid.scale, self.element)

    def typical_step(self, grid: Grid) -> Tensor:
        return grid.scale * self.element.typical_step


class Fp8E5M2(Fp8E4M3):
    element = E5M2
    float_type = "float8_e5m2"
