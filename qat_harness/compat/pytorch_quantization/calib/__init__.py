"""Calibrators that a `TensorQuantizer` feeds while `enable_calib()` is on."""

from qat_harness.compat.pytorch_quantization.calib.histogram import HistogramCalibrator, calibrate_weights
from qat_harness.compat.pytorch_quantization.calib.max import MaxCalibrator

__all__ = ["HistogramCalibrator", "MaxCalibrator", "calibrate_weights"]
