"""Masks from NVIDIA's apex, for those who want its own code to choose them."""

import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from qat_harness.errors import ConfigError

_HOW = (
    "NVIDIA's apex is built from https://github.com/NVIDIA/apex and needs CUDA. "
    "Without it, the builtin backend gives the same masks."
)


def apex_masks(pattern: str) -> Callable[[Tensor], Tensor]:
    if pattern not in ("m4n2_1d", "m4n2_2d_best"):
        raise ConfigError(f"apex has no pattern {pattern}. Use the builtin backend.")
    try:
        create_mask = importlib.import_module("apex.contrib.sparsity.sparse_masklib").create_mask
    except Exception as error:  # PyPI's package fails in its own ways
        spec = importlib.util.find_spec("apex")
        if spec is None:
            raise ConfigError(f"The apex backend needs apex, which is not installed. {_HOW}") from None
        raise ConfigError(
            f"The installed `apex` has no working contrib.sparsity ({error}). The package of that name on PyPI is an "
            f"unrelated web toolkit: pip uninstall apex. {_HOW}"
        ) from None

    def choose(weight: Tensor) -> Tensor:
        shaped = weight.flatten(3) if weight.ndim > 4 else weight  # apex knows no more than four dimensions
        mask = create_mask(shaped.cuda() if torch.cuda.is_available() else shaped, pattern)
        return mask.to(weight.device).reshape(weight.shape)

    return choose
