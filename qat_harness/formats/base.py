"""The protocol of a number format."""

import pkgutil
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from qat_harness.formats import FORMATS
from qat_harness.kernels.autograd import kernel_for, rounded_by_kernel
from qat_harness.kernels.cast import Cast, Rounding
from qat_harness.numerics.granularity import Granularity
from qat_harness.numerics.grid import SLACK, Grid, grid_for, straight_through, values
from qat_harness.numerics.recording import needs_plain_gradients
from qat_harness.spec import QuantSpec


def moved_by_gain(x: Tensor, rounded: Tensor, inside: Tensor | None) -> Tensor:
    """The gradient of each rounded value by the logarithm of its scale, as in LSQ."""
    return rounded - (x if inside is None else x * inside)


class Codec(ABC):
    """Turns the tensors of one quantizer into codes, and back. Only `encode` has no default.

    A weight comes as `(outputs, inputs, kernel...)`, an activation as it is. A grid's scales are shaped as amax until
    `spread` fits them to a tensor.

    >>> codec = codec_for(QuantSpec(num_bits=3, symmetric=True))
    >>> x = torch.tensor([0.4, -1.0, 1.5])
    >>> grid = codec.spread(codec.fit(x), x)
    >>> codec.encode(x, grid), codec.decode(codec.encode(x, grid), grid)
    (tensor([ 1., -2.,  3.]), tensor([ 0.5000, -1.0000,  1.5000]))
    """

    float_type: str | None = None  # the name in `ml_dtypes` of codes that are floats, if plain scales decode them

    scales_by_extremes = True  # so that no other element has a say in a scale
    has_signed_scales = False  # so that the mirror image of a range has other values

    def __init__(self, spec: QuantSpec, is_weight: bool = False, channel_axis: int = -1) -> None:
        self.spec = spec
        self.granularity = Granularity.of(spec, is_weight, channel_axis)
        self.input_axis = 1 if is_weight else channel_axis  # the one that a layer sums along

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`(amin, amax)` of the range that clips nothing of `x`."""
        low, high = self.granularity.extremes(x.detach())
        if not self.spec.symmetric:
            return low, high
        high = torch.maximum(high, -low)
        return -high, high

    def grid(self, amin: Tensor | None, amax: Tensor, gain: Tensor | None = None) -> Grid:
        """That of a range, which training may have learned to widen by a `gain`."""
        grid = grid_for(self.spec, amax, amin)
        return grid if gain is None else grid._replace(scale=grid.scale * gain)

    def fit(self, x: Tensor) -> Grid:
        """The grid that a dynamic quantizer takes from `x` itself."""
        return self.grid(*self.extremes(x))

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Within these, the elements of `x` can move and leave its scales as they are. They broadcast against it."""
        if not self.spec.dynamic:
            return x.new_tensor(-torch.inf), x.new_tensor(torch.inf)
        least, most = (self.granularity.spread(end, x) for end in self.extremes(x))
        return least, most

    def spread(self, grid: Grid, x: Tensor) -> Grid:
        """`grid` as `encode` and `decode` take it: its tensors broadcast against `x`."""
        if self.granularity.axis is None:
            return grid
        zero_point = None if grid.zero_point is None else self.granularity.spread(grid.zero_point, x)
        return Grid(self.granularity.spread(grid.scale, x), zero_point, grid.qmin, grid.qmax)

    @abstractmethod
    def encode(self, x: Tensor, grid: Grid) -> Tensor:
        """The codes, in a new float32 tensor shaped as `x`. Zero stays zero, if the format `has_zero`."""

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        """The float32 values that the codes stand for."""
        return values(codes, grid)

    def unclipped(self, x: Tensor, grid: Grid) -> Tensor | None:
        """Where the gradient passes. None means everywhere."""
        return None if self.spec.dynamic else x.abs() <= grid.scale * (grid.qmax * SLACK)

    def fake_quantize(self, x: Tensor, grid: Grid, relu: bool = False) -> Tensor:
        """`decode(encode(x))`, or that of `relu(x)`, in the dtype of `x` and with a straight-through gradient.

        `grid` is not yet spread.
        """
        x = x.relu() if relu else x
        plain = x.detach().float()
        learned = self.spread(grid, plain)
        grid = learned._replace(scale=learned.scale.detach())
        y = self.decode(self.encode(plain, grid), grid)
        if not (torch.is_grad_enabled() or needs_plain_gradients()):
            return y.to(x.dtype)
        inside = self.unclipped(plain, grid)
        if not learned.scale.requires_grad:
            return straight_through(x, y, inside)
        by_scale = learned.scale / grid.scale * moved_by_gain(plain, y, inside)
        return straight_through((x if inside is None else x * inside) + by_scale.to(x.dtype), y)

    @property
    def rounding(self) -> Rounding | None:
        """How a kernel does all of this, from a stored range or from the tensor's own. None if none can."""
        return None

    def cast(self, amin: Tensor | None, amax: Tensor, log_gain: Tensor | None) -> Cast | None:
        if (rounding := self.rounding) is None or self.spec.power_of_two or self.spec.scale_type is not None:
            return None
        axis, block = self.granularity.axis, self.granularity.block_size
        if not self.spec.dynamic:
            return Cast(rounding, amax, amin, log_gain, axis, block)
        return None if axis is None else Cast(rounding._replace(fits=True), axis=axis, block=block)

    def in_one_kernel(self, x: Tensor, cast: Cast, relu: bool, spends: bool = False) -> Tensor | None:
        """What `fake_quantize` would give, if a kernel serves it. If the caller `spends` `x`, it may be overwritten."""
        y = rounded_by_kernel(x, cast, relu, spends)
        return rounded_by_kernel(x.relu(), cast) if y is None and relu and kernel_for(x, cast) else y

    def typical_step(self, grid: Grid) -> Tensor:
        """From one value to the next, where most weights lie."""
        return grid.scale.abs()

    @property
    def code_bits(self) -> int:
        return self.spec.num_bits

    def scale_bits(self, x: Tensor) -> int:
        """What all the scales and zero points of a tensor shaped as `x` take to store."""
        scales = self.granularity.rows(x).shape[:-1].numel()
        return scales * (32 if self.spec.symmetric else 32 + self.spec.num_bits)


def codec_for(spec: QuantSpec, is_weight: bool = False, channel_axis: int = -1) -> Codec:
    codec_type = pkgutil.resolve_name(f"{__package__}.{FORMATS[spec.format].codec}")
    return codec_type(spec, is_weight, channel_axis)
