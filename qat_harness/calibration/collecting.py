"""Gathers the statistics of every activation, in one pass of the float model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from qat_harness.calibration.statistics import Statistics, peaks_of
from qat_harness.errors import CalibrationError
from qat_harness.nn.calling import Forward, call, evaluating
from qat_harness.nn.memo import Memo
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.slots import Bypass, quantizers, slots, swapped
from qat_harness.numerics.granularity import Granularity
from qat_harness.plan import display_name

SlotStatistics = dict[str, Statistics]


def observed_axes(model: nn.Module) -> dict[str, int | None]:
    """The slots that statistics are gathered for, and along which axis. Bit-widths and calibrators play no part."""
    activations = {slot: each for slot, each in slots(model).items() if each.enabled and each.layout is None}
    return {slot: each.spec.axis if each.takes_range else None for slot, each in activations.items()}


def needs_histograms(model: nn.Module) -> bool:
    specs = [each.spec for each in quantizers(model) if each.takes_range and each.layout is None]
    return any(spec.calibrator != "max" or spec.equalize for spec in specs)


class _Collector:
    def __init__(self, axes: dict[str, int | None], histograms: bool) -> None:
        self.axes, self.histograms = axes, histograms
        self.batch = 0
        self.statistics: SlotStatistics = {}
        self._seen = {axis: Memo[Statistics]() for axis in axes.values()}  # a shared edge shows up in several slots

    def _of(self, slot: str, axis: int | None, x: Tensor) -> Statistics:
        if axis is None:  # the order plays no part, and that of the memory needs no copy
            rows = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).reshape(1, -1)
        else:
            rows = Granularity(axis).rows(x)
        found = Statistics.of(rows, histogram=False)
        if not bool(found.amax.isfinite().all()):
            raise CalibrationError(f"{display_name(slot)} got NaN or Inf in calibration batch {self.batch}.")
        if not self.histograms:
            return found
        found = found.with_histogram(rows)
        return replace(found, peaks=peaks_of(x)) if axis is None and x.ndim > 1 else found

    def add(self, slot: str, x: Tensor) -> None:
        axis, before = self.axes[slot], self.statistics.get(slot)
        found = self._seen[axis].get(x) or self._of(slot, axis, x)
        self._seen[axis].set(x, found)
        if before is not None and before.low.shape != found.low.shape:
            raise CalibrationError(f"{display_name(slot)}: the size of axis {axis} varies, so it cannot have scales.")
        self.statistics[slot] = found if before is None else before + found


class _Observer(Bypass):
    def __init__(self, slot: str, quantizer: TensorQuantizer, collector: _Collector) -> None:
        super().__init__(quantizer)
        self.slot, self.collector = slot, collector

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        x = super().forward(x, relu)
        if self.slot in self.collector.axes and x.numel():
            self.collector.add(self.slot, x)
        return x


def collect(model: nn.Module, batches: Iterable[Any], forward: Forward | None, histograms: bool) -> SlotStatistics:
    """One pass over the batches with every quantizer off. Returns the statistics of each slot that was reached."""
    collector = _Collector(observed_axes(model), histograms)
    with evaluating(model), swapped(model, lambda slot, quantizer: _Observer(slot, quantizer, collector)):
        for batch in batches:
            try:
                if collector.axes or collector.batch == 0:  # for weights alone, it need only be seen to run
                    (forward or call)(model, batch)
            except TypeError as error:
                error.add_note("If the batches hold labels too, pass forward=lambda model, batch: model(batch[0]).")
                raise
            collector.batch += 1
    if collector.batch == 0:
        raise CalibrationError("The calibration loader is empty: it gave no batches.")
    return collector.statistics


def statistics_by_quantizer(model: nn.Module, statistics: SlotStatistics) -> dict[TensorQuantizer, Statistics]:
    """A shared quantizer must serve everything that its slots saw."""
    merged: dict[TensorQuantizer, Statistics] = {}
    for slot, quantizer in slots(model).items():
        if slot in statistics:
            merged[quantizer] = merged[quantizer] + statistics[slot] if quantizer in merged else statistics[slot]
    return merged
