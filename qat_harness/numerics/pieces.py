"""Working on a weight a few rows at a time, which bounds the float32 tensors that stand beside it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from qat_harness.numerics.grid import Grid

ELEMENTS = 2**20


def row_slices(x: Tensor, elements: int | None = None) -> Iterator[slice]:
    step = max(1, (elements or ELEMENTS) * len(x) // max(x.numel(), 1))
    return (slice(start, start + step) for start in range(0, len(x), step))


def grid_of_rows(grid: Grid, rows: slice) -> Grid:
    """Of a weight's grid that is not yet spread."""
    if grid.scale.ndim == 0:
        return grid
    return grid._replace(scale=grid.scale[rows], zero_point=None if grid.zero_point is None else grid.zero_point[rows])


def ranges_by_rows(find: Callable[[slice], tuple[Tensor, Tensor]], weight: Tensor) -> tuple[Tensor, Tensor]:
    """For a weight in which no scale serves two rows."""
    lows, highs = zip(*map(find, row_slices(weight)), strict=True)
    return torch.cat(lows), torch.cat(highs)
