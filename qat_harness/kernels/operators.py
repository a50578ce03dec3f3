"""Kernels are registered as operators, so that torch's profiler and dispatch modes see what they read and write."""

from collections.abc import Callable
from typing import Any

import torch

_OPERATORS = torch.library.Library("qat_harness", "FRAGMENT")  # `custom_op` would cost several times as much a call


def operator(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` must also take tensors on the meta device."""
    name = _OPERATORS.define(schema)
    for device in ("CPU", "CUDA", "Meta"):
        _OPERATORS.impl(name, function, device)
    registered = getattr(torch.ops.qat_harness, name).default

    def call(*arguments: Any) -> Any:
        is_watched = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
        return (registered if is_watched else function)(*arguments)

    return call
