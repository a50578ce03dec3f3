"""The protocol of a kernel, and the plain numbers that tell one how to round."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qat_harness.numerics.grid import Grid

Gradients = tuple[Tensor, Tensor | None]  # of `x`, and of what is `learned`

# How a group gets its scale. `fused.c` and `triton_code.py` have the same numbers.
GIVEN = 0  # `first` is the scale, and `second` any zero point
SYMMETRIC = 1  # here and below they are amax and amin, unless the group `fits` its own
AFFINE = 2
HALF = 3  # the further end takes the lowest code, under a scale in half precision
SIGNED_HALF = 4  # the same, with a negative scale where the upper end is further
POWER = 5  # MX: a power of two, from the group's largest element
NEAREST_POWER = 6  # the same, from that element once it is rounded
FP8_SHARE = 7  # NVFP4: an FP8 multiple of `first` over 448 `qmax`, which is the whole tensor's scale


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
        return [*map(int, self[:-1]), len(self.levels), *self.levels]  # type: ignore[arg-type]


class Cast(NamedTuple):
    """All that rounds one tensor. There is a scale for each index along `axis`, or for each `block` along it."""

    rounding: Rounding
    first: Tensor | None = None
    second: Tensor | None = None
    log_gain: Tensor | None = None  # of each scale
    axis: int | None = None
    block: int | None = None

    @classmethod
    def of(cls, grid: Grid) -> "Cast":
        """For a grid that broadcasts. If it varies along several axes, only the reference serves it."""
        scale, zero_point, qmin, qmax = grid
        if zero_point is not None and zero_point.shape != scale.shape:
            scale, zero_point = torch.broadcast_tensors(scale, zero_point)
        axes = [at - scale.ndim for at, size in enumerate(scale.shape) if size > 1]
        return cls(Rounding(qmin, qmax), scale, zero_point, axis=axes[0] if axes else None)

    @property
    def learned(self) -> Tensor | None:
        """The tensor that gets the scales' gradient."""
        found = self.first if self.log_gain is None else self.log_gain
        return found if found is not None and found.requires_grad else None


class Groups(NamedTuple):
    """In memory, each `run` of elements has one scale, and after `count` of them the scales repeat."""

    run: int
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, x: Tensor, cast: Cast) -> "Groups | None":
        """None if `x` is not dense, or its groups do not lie so."""
        if cast.axis is not None and cast.block is not None:
            run = x.shape[cast.axis] if cast.block == -1 else cast.block
            lies_so = x.is_contiguous() and math.prod(x.shape[cast.axis :]) == x.shape[cast.axis]
            found = cls(run, x.numel() // run) if lies_so and x.shape[cast.axis] % run == 0 else None
        elif not _is_dense(x):
            return None
        elif cast.axis is None or x.shape[cast.axis] == 1:
            found = cls(x.numel(), 1)
        else:
            found = cls(x.stride(cast.axis), x.shape[cast.axis])
        if found is None or (cast.rounding.fits and found.run * found.count != x.numel()):
            return None
        size = 1 if cast.rounding.scaling == FP8_SHARE else found.count
        for each in (cast.first, cast.second, cast.log_gain):
            if each is not None and not (each.numel() == size and each.dtype == torch.float32):
                return None
            if each is not None and not (each.device == x.device and each.is_contiguous()):
                return None
        return found

    def sums(self, dense: Tensor) -> Tensor:
        """Of a tensor that is laid out as `x`, under each scale."""
        period = self.run * self.count
        return dense.as_strided((dense.numel() // period, self.count, self.run), (period, self.run, 1)).sum((0, 2))


def _is_dense(x: Tensor) -> bool:
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return True
    expected = 1
    for stride, size in sorted((stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1):
        if stride != expected:
            return False
        expected *= size
    return True


def laid_out(grad: Tensor, strides: tuple[int, ...]) -> Tensor:
    if grad.stride() == strides:
        return grad
    if all(size == 1 or one == other for size, one, other in zip(grad.shape, grad.stride(), strides, strict=True)):
        return grad.as_strided(grad.shape, strides)
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


class Saved(NamedTuple):
    """What `backward` needs. The derivatives take less memory than `x`, and leave the model free to overwrite it."""

    masks: Tensor | None  # where the gradient passes, in the kernel's own form. None is everywhere
    slope: Tensor | None  # shaped as `x`: the output's derivative by what is `learned`
    strides: tuple[int, ...]  # of the output
    learned_shape: torch.Size | None
    groups: Groups | None = None
    spare: list[Tensor] | None = None  # zeros, into which the first backward pass may add up


def plain_backward(grad: Tensor, masks: list[Tensor], saved: Saved, rectified_grad: Tensor | None) -> Gradients:
    """From boolean masks, in operations that serve sparse gradients and second derivatives too."""
    by_x = grad if not masks else grad * masks[0] if grad.is_sparse else torch.where(masks[0], grad, 0)
    if rectified_grad is not None:
        by_x = by_x + torch.where(masks[1], rectified_grad, 0)
    if saved.slope is None or saved.learned_shape is None:
        return by_x, None
    products = (grad.to_dense() if grad.is_sparse else grad) * saved.slope
    if saved.groups is None:
        return by_x, products.sum_to_size(saved.learned_shape)
    return by_x, saved.groups.sums(laid_out(products, saved.strides)).view(saved.learned_shape)


class Kernel(Protocol):
    """Rounds `x` as a `Cast` says. Every kernel gives the values of the format's own codec, bit for bit.

    >>> from qat_harness.kernels import KERNELS
    >>> cast = Cast.of(Grid(torch.tensor(0.5), None, -2, 1))
    >>> y, saved = KERNELS["torch"].forward(torch.tensor([0.3, 4.0]), cast, for_backward=True)
    >>> y, KERNELS["torch"].backward(torch.ones(2), saved)[0]
    (tensor([0.5000, 0.5000]), tensor([1., 0.]))
    """

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool: ...

    def forward(
        self, x: Tensor, cast: Cast, relu: int = 0, for_backward: bool = False, rectified: Tensor | None = None
    ) -> tuple[Tensor, Saved | None]:
        """The values, in the dtype of `x`. `relu` is 1 to apply a ReLU first, and 6 for a ReLU6.

        `rectified`, which may be `x`, receives the ReLU's float result. It needs `for_backward`.
        """

    def backward(self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None) -> Gradients:
        """The gradients of `x`, which passes inside the range and is zero outside, and of the scales, as in LSQ."""
