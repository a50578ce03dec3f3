"""Kernels of fake quantization. The first in the table that serves a tensor is used."""

import torch

from qat_harness.kernels.base import Kernel
from qat_harness.kernels.cast import Cast
from qat_harness.kernels.fused import AnyGroups, Rows
from qat_harness.kernels.reference import Reference
from qat_harness.kernels.triton import Triton
from qat_harness.numerics.grid import Grid

KERNELS: dict[str, Kernel] = {
    "triton": Triton(),
    "c_rows": Rows(),
    "c_groups": AnyGroups(),
    "torch": Reference(),
}


def in_use(device: torch.device) -> str:
    """The names of those that serve a plain tensor there."""
    x = torch.ones(2, 32, device=device)
    cast = Cast.of(Grid(x.new_ones(()), None, -127, 127))
    return ", ".join(name for name, kernel in KERNELS.items() if kernel.serves(x, cast))
