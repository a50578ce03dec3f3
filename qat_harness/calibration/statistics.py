"""Ranges and histograms of a stream of tensors, from which every calibrator and bit-width can be served."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qat_harness.kernels import fused, triton
from qat_harness.numerics.granularity import ends

BINS = 2048  # on each side of zero
_ELEMENTS_AT_ONCE = 2**22


def _two_largest(candidates: Tensor) -> Tensor:
    """From `(..., N, channels)` to `(..., 2, channels)`. Repeats count once: a sample may come twice."""
    first = candidates.amax(-2, keepdim=True)
    second = candidates.where(candidates < first, 0).amax(-2, keepdim=True)
    return torch.cat([first, second], -2)


def peaks_of(x: Tensor) -> Tensor:
    """`Statistics.peaks` for a batch shaped `(samples, channels, ...)`."""
    x = x.detach().float()
    positions = tuple(range(2, x.ndim))
    highs, lows = (x.amax(positions), x.amin(positions)) if positions else (x, x)
    return _two_largest(torch.stack([highs, -lows]).clamp_min(0))[None]


@dataclass(frozen=True)
class Statistics:
    """One entry for each of C channels.

    The histogram's limit is always a power of two. Widening it therefore merges whole bins, so that counts stay
    exact and do not depend on the order of the batches.
    """

    low: Tensor  # (C,) the least value, at most 0
    high: Tensor  # (C,) the greatest value, at least 0
    counts: Tensor | None = None  # (C, 2, BINS) magnitudes of the positive, then the negative values
    zeros: Tensor | None = None  # (C,) exact zeros, which no bin counts
    # For C = 1, (1, 2, 2, channels): upwards and then downwards, how far each index of the tensor's second dimension
    # reached in the sample that went furthest, and in the next.
    peaks: Tensor | None = None

    @property
    def amax(self) -> Tensor:
        return torch.maximum(self.high, -self.low)

    @property
    def exponent(self) -> Tensor:
        """The histogram of each channel spans magnitudes from 0 to `2 ** exponent`."""
        return torch.frexp(self.amax.clamp_min(2.0**-100)).exponent

    @property
    def bin_width(self) -> Tensor:
        return torch.exp2(self.exponent.double()) / BINS

    @classmethod
    def of(cls, rows: Tensor, histogram: bool = True) -> "Statistics":
        """The statistics of finite values shaped `(C, N)`."""
        rows = rows.detach().float()
        low, high = ends(rows)
        ranges = cls(low.clamp_max(0), high.clamp_min(0))
        return ranges.with_histogram(rows) if histogram else ranges

    def with_histogram(self, rows: Tensor) -> "Statistics":
        """A copy that also has the histogram of `rows`, the values whose extremes it holds."""
        rows, channels = rows.detach().float(), len(rows)
        width = self.bin_width.float()[:, None]
        if channels == 1 and (flat := fused.histogram(rows[0], width, BINS)) is not None:
            return Statistics(self.low, self.high, flat[:-1].view(1, 2, BINS), flat[-1:])
        if (found := triton.histogram(rows, width, BINS)) is not None:
            return Statistics(self.low, self.high, found[:, :-1].reshape(-1, 2, BINS), found[:, -1].clone())
        offsets = torch.arange(channels, device=rows.device, dtype=torch.int32)[:, None] * (2 * BINS)
        flat = torch.zeros(channels * 2 * BINS, dtype=torch.int64, device=rows.device)
        for part in rows.split(max(1, _ELEMENTS_AT_ONCE // channels), dim=1):
            index = (part / width).abs_().int().add_(offsets).add_(part < 0, alpha=BINS)
            flat += torch.bincount(index.reshape(-1), minlength=len(flat))
        counts, zeros = flat.view(channels, 2, BINS), rows.shape[1] - rows.count_nonzero(1)
        counts[:, 0, 0] -= zeros
        return Statistics(self.low, self.high, counts, zeros)

    def _widened(self, exponent: Tensor) -> Tensor:
        assert self.counts is not None
        shift = (exponent - self.exponent).clamp_max(30).long()[:, None, None]
        index = torch.arange(BINS, device=shift.device) >> shift
        return torch.zeros_like(self.counts).scatter_add_(2, index.expand_as(self.counts), self.counts)

    def __add__(self, other: "Statistics") -> "Statistics":
        ranges = Statistics(torch.minimum(self.low, other.low), torch.maximum(self.high, other.high))
        if self.zeros is None or other.zeros is None:
            return ranges
        counts = self._widened(ranges.exponent) + other._widened(ranges.exponent)
        peaks = None
        if self.peaks is not None and other.peaks is not None and self.peaks.shape == other.peaks.shape:
            peaks = _two_largest(torch.cat([self.peaks, other.peaks], -2))
        return Statistics(ranges.low, ranges.high, counts, self.zeros + other.zeros, peaks)

    def cpu(self) -> "Statistics":
        return Statistics(**self.tensors())

    def tensors(self) -> dict[str, Tensor]:
        """Its fields on the CPU, as `Statistics(**tensors)` takes them back."""
        return {name: value.cpu() for name, value in vars(self).items() if value is not None}
