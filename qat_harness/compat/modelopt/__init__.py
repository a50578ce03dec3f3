"""Stands in for `modelopt.torch.quantization`, and `opt` for `modelopt.torch.opt`."""

from typing import Any

from qat_harness.compat.modelopt import config, conversion, nn, opt, tensor_quant
from qat_harness.compat.modelopt.config import *  # noqa: F403
from qat_harness.compat.modelopt.model_quant import calibrate, fold_weight, print_quant_summary, quantize
from qat_harness.compat.modelopt.switches import disable_quantizer, enable_quantizer
from qat_harness.errors import UnsupportedError

_CONFIGS = [name for name in vars(config) if name.endswith("_CFG")]
__all__ = ["calibrate", "disable_quantizer", "enable_quantizer", "fold_weight", "print_quant_summary", "quantize"]
__all__ += ["config", "conversion", "nn", "opt", "tensor_quant"]
__all__ += _CONFIGS


class _Absent(UnsupportedError, AttributeError):
    pass


def __getattr__(name: str) -> Any:
    known = _CONFIGS if name.endswith("_CFG") else [each for each in __all__ if each not in _CONFIGS]
    raise _Absent(f"ModelOpt's {name} is not supported here. These are: {', '.join(known)}.")
