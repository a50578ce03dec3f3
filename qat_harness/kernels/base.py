"""The protocol of a kernel."""

from typing import Protocol

from torch import Tensor

from qat_harness.kernels.cast import Cast
from qat_harness.kernels.saved import Gradients, Saved


class Kernel(Protocol):
    """Rounds `x` as a `Cast` says. Every kernel gives the values of the format's own codec, bit for bit.

    >>> from qat_harness.kernels import KERNELS
    >>> from qat_harness.numerics.grid import Grid
    >>> cast = Cast.of(Grid(torch.tensor(0.5), None, -2, 1))
    >>> y, saved = KERNELS["torch"].forward(torch.tensor([0.3, 4.0]), cast, for_backward=True)
    >>> y, KERNELS["torch"].backward(torch.ones(2), saved)[0]
    (tensor([0.5000, 0.5000]), tensor([1., 0.]))
    """

    def serves(self, x: Tensor, cast: Cast, relu: int = 0) -> bool: ...

    def forward(
        self,
        x: Tensor,
        cast: Cast,
        relu: int = 0,
        for_backward: bool = False,
        rectified: Tensor | None = None,
        spends: bool = False,
    ) -> tuple[Tensor, Saved | None]:
        """The values, in the dtype of `x`. `relu` is 1 to apply a ReLU first, and 6 for a ReLU6.

        `rectified`, which may be `x`, receives the ReLU's float result. It needs `for_backward`. If the caller
        `spends` `x`, the kernel may overwrite and return it.
        """

    def backward(
        self, grad: Tensor, saved: Saved, rectified_grad: Tensor | None = None, spends: bool = False
    ) -> Gradients:
        """The gradients of `x`, which passes inside the range and is zero outside, and of the scales, as in LSQ.

        If the caller `spends` `grad`, the kernel may overwrite and return it.
        """
