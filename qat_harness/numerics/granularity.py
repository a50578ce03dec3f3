"""Which elements of a tensor share a scale."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from qat_harness.plan import Layout
from qat_harness.spec import QuantSpec


def _regroup(weight: Tensor, groups: int) -> Tensor:
    """Swaps the first two dimensions within each group: `(g * a, b, ...)` becomes `(g * b, a, ...)`."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _axes(layout: Layout, inputs: bool) -> tuple[int, int]:
    return (layout.input_axis, layout.output_axis) if inputs else (layout.output_axis, layout.input_axis)


def channels_first(weight: Tensor, layout: Layout, inputs: bool = False) -> Tensor:
    """A stored weight as `(output channels, inputs of each, ...)`, or the other way round for `inputs`."""
    axes = _axes(layout, inputs)
    if axes == (0, 1):
        return weight
    return _regroup(weight, layout.groups) if layout.groups > 1 else weight.movedim(axes, (0, 1))


def as_stored(weight: Tensor, layout: Layout, inputs: bool = False) -> Tensor:
    """Undoes `channels_first`."""
    axes = _axes(layout, inputs)
    if axes == (0, 1):
        return weight
    return _regroup(weight, layout.groups) if layout.groups > 1 else weight.movedim((0, 1), axes)


def ends(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each row. One pass is faster on a GPU, and two on a CPU."""
    return rows.aminmax(dim=-1) if rows.is_cuda else (rows.amin(-1), rows.amax(-1))


@dataclass(frozen=True)
class Granularity:
    """One scale in all, one for each index along `axis`, or one for each `block_size` elements along `axis`."""

    axis: int | None = None
    block_size: int | None = None

    @classmethod
    def of(cls, spec: QuantSpec, is_weight: bool, channel_axis: int = -1) -> "Granularity":
        """For a weight, this describes its `channels_first` form."""
        if spec.block_size is not None:
            return cls(1 if is_weight else channel_axis, spec.block_size)
        return cls(0 if is_weight and spec.axis is not None else spec.axis)

    def block_length(self, x: Tensor) -> int:
        assert self.axis is not None and self.block_size is not None
        return x.shape[self.axis] if self.block_size == -1 else self.block_size

    def rows(self, x: Tensor) -> Tensor:
        """`x` with the elements that share a scale along the last dimension. A short block is filled with zeros."""
        if self.axis is None:
            return x.reshape(-1)
        if self.block_size is None:
            return x.movedim(self.axis, 0).reshape(x.shape[self.axis], -1)
        length, last = self.block_length(x), x.movedim(self.axis, -1)
        if short := -last.shape[-1] % length:
            last = F.pad(last, (0, short))
        return last.unflatten(-1, (-1, length)).movedim(-2, self.axis % x.ndim)

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest value under each scale, in float32, widened to include zero."""
        if self.axis is None:
            low, high = x.aminmax() if x.is_cuda else (x.min(), x.max())
        else:
            low, high = ends(self.rows(x))
        return low.float().clamp_max(0), high.float().clamp_min(0)

    def spread(self, scales: Tensor, x: Tensor) -> Tensor:
        """One value for each scale, shaped to broadcast against `x`."""
        if self.axis is None or self.block_size == -1:
            return scales
        if self.block_size is None:
            return scales.reshape([-1 if dim == self.axis % x.ndim else 1 for dim in range(x.ndim)])
        axis = self.axis % x.ndim
        repeated = scales.unsqueeze(axis + 1).expand(
            *scales.shape[: axis + 1], self.block_size, *scales.shape[axis + 1 :]
        )
        return repeated.flatten(axis, axis + 1).narrow(axis, 0, x.shape[axis])
