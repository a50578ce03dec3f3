"""The percentile, mse and entropy calibrators of the core, behind one histogram."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from qat_harness.calibration.calibrators import range_from_statistics, range_from_values
from qat_harness.calibration.statistics import Statistics
from qat_harness.compat.pytorch_quantization.calib.max import Axis, require_finite
from qat_harness.errors import ConfigError, HarnessWarning
from qat_harness.nn.registry import kind_of
from qat_harness.spec import QuantSpec


def _spec(method: str, num_bits: int, unsigned: bool, percentile: float) -> QuantSpec:
    if method not in ("max", "percentile", "mse", "entropy"):
        raise TypeError(f"Unknown calibration method {method}")
    if not 0 < percentile <= 100:
        raise ValueError("Invalid percentile. Its range is above 0 and up to 100.")
    return QuantSpec.parse({"calibrator": method, "num_bits": num_bits, "unsigned": unsigned, "percentile": percentile})


class HistogramCalibrator:
    """`num_bins`, `grow_method`, `torch_hist`, `stride` and `start_bin` are accepted, and change nothing."""

    def __init__(
        self,
        num_bits: int = 8,
        axis: Axis = None,
        unsigned: bool = False,
        num_bins: int = 2048,
        grow_method: Any = None,
        skip_zeros: bool = False,
        torch_hist: bool = True,
    ) -> None:
        if axis is not None:
            raise NotImplementedError("Calibrator histogram collection only supports per tensor scaling")
        self._num_bits, self._axis, self._unsigned, self._skip_zeros = num_bits, axis, unsigned, skip_zeros
        self._statistics: Statistics | None = None

    def collect(self, x: Tensor) -> None:
        require_finite(x)
        found = Statistics(**Statistics.of(x.abs().reshape(1, -1)).tensors())
        if self._skip_zeros and found.zeros is not None:
            found = replace(found, zeros=found.zeros * 0)
        self._statistics = found if self._statistics is None else self._statistics + found

    def reset(self) -> None:
        self._statistics = None

    def compute_amax(
        self, method: str, *, stride: int = 1, start_bin: int = 128, percentile: float = 99.99
    ) -> Tensor | None:
        spec = _spec(method, self._num_bits, self._unsigned, percentile)
        return None if self._statistics is None else range_from_statistics(self._statistics, spec)[1][0]

    def __repr__(self) -> str:
        return f"HistogramCalibrator(num_bits={self._num_bits} axis={self._axis} unsigned={self._unsigned})"


def quantized_weights(model: nn.Module) -> Iterator[Any]:
    """Each module that has a `weight` and a `weight_quantizer`, with a warning for one whose weights are elsewhere."""
    for name, module in model.named_modules():
        quantizer = getattr(module, "weight_quantizer", None)
        where = name or type(module).__name__
        if quantizer is not None and not hasattr(quantizer, "load_calib_amax"):
            raise ConfigError(f"The weight quantizer of {where} is not this adapter's. Use qh.calibrate for it.")
        if quantizer is not None and isinstance(getattr(module, "weight", None), Tensor):
            yield module
        elif quantizer is not None or hasattr(module, "_weight_quantizers"):
            warnings.warn(
                f"{where} is skipped: it has no `weight`. Calibrate it with enable_calib() and a forward pass.",
                HarnessWarning,
                stacklevel=3,
            )


def _output_axis(layer: nn.Module) -> int:
    kind = kind_of(layer)
    layout = kind.weights(layer).get("weight") if kind else None
    return 0 if layout is None else layout.output_axis


def calibrate_weights(
    model: nn.Module,
    method: str = "percentile",
    perchannel: bool = True,
    percentile: float = 99.99,
    num_bins: int = 2048,
) -> None:
    """Sets the amax of each layer's `weight_quantizer` from its `weight`."""
    for layer in quantized_weights(model):
        weight, quantizer, axis = layer.weight, layer.weight_quantizer, _output_axis(layer)
        channels = weight.shape[axis] if perchannel else 1
        spec = _spec(method, quantizer.num_bits, quantizer.unsigned, percentile)
        _, amax = range_from_values(weight.movedim(axis, 0).reshape(channels, -1), spec)
        shape = [channels if at == axis else 1 for at in range(weight.ndim)] if perchannel else []
        quantizer.axis = axis if perchannel else None
        quantizer.set_range(-amax.reshape(shape), amax.reshape(shape))
