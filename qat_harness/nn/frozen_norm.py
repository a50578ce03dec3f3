"""A frozen BatchNorm, which detectors write out as a multiplication and an addition, seen as the BatchNorm it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat_harness.nn.frames import WrappedForward

_TENSORS = ("weight", "bias", "running_mean", "running_var")


def looks_frozen(module: nn.Module | None) -> bool:
    """Whether it has a BatchNorm's tensors, and is none of torch's own."""
    if module is None or isinstance(module, nn.modules.batchnorm._NormBase | torch.jit.ScriptModule):
        return False
    return "running_var" in module._buffers and all(isinstance(getattr(module, key, None), Tensor) for key in _TENSORS)


def _result(module: nn.Module, x: Tensor, tensors: dict[str, Tensor], training: bool) -> Tensor:
    """Of its class's own code, on a stand-in that has these tensors."""
    probe: Any = object.__new__(type(module))
    buffers = {key: tensor.clone() for key, tensor in tensors.items()}
    vars(probe).update(vars(module), _parameters={}, _buffers=buffers, training=training)
    return type(module).forward(probe, x.clone())


def frozen_eps(module: nn.Module) -> float | None:
    """The eps with which it computes what an eval-mode BatchNorm2d does, in both modes. None if it does anything else.

    No two libraries share a class for this, and some keep their eps in a local variable. So it is tried out.
    """
    if not looks_frozen(module):
        return None
    channels, generator = len(module.get_buffer("running_var")), torch.Generator().manual_seed(0)
    x = torch.randn(2, channels, 3, 3, generator=generator)
    weight, bias, mean, spread = torch.randn(4, channels, generator=generator)
    ones, zeros, variance = torch.ones(channels), torch.zeros(channels), spread.square() + 0.01
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            unit = dict(zip(_TENSORS, (ones, zeros, zeros, zeros), strict=True))
            measured = float(f"{float(_result(module, torch.ones_like(x), unit, False).max()) ** -2:.3g}")
            eps = float(getattr(module, "eps", measured))
            tensors = dict(zip(_TENSORS, (weight, bias, mean, variance), strict=True))
            wanted = _normalized(x, tensors, eps)
            is_norm = all(_result(module, x, tensors, mode).allclose(wanted, 1e-4, 1e-4) for mode in (False, True))
    except Exception:  # its code may refuse the probe in any way
        return None
    return eps if is_norm else None


def _normalized(x: Tensor, tensors: dict[str, Tensor], eps: float) -> Tensor:
    weight, bias, mean, variance = (tensors[key] for key in _TENSORS)
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps or torch.finfo().tiny)  # torch refuses an eps of 0


class FrozenForward(WrappedForward):
    """Computes the same in one `batch_norm` call, which can be folded."""

    def __init__(self, module: nn.Module, eps: float) -> None:
        super().__init__(module)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return _normalized(x, {key: getattr(self.module, key) for key in _TENSORS}, self.eps)


def as_batch_norm(module: nn.Module) -> FrozenForward | None:
    """Gives a frozen BatchNorm that forward, unless other code has given it one."""
    eps = None if "forward" in vars(module) else frozen_eps(module)
    return None if eps is None else FrozenForward(module, eps)
