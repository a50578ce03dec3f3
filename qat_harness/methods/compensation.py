"""Changing a layer's weight one input at a time, while the inputs still to come make up for it (Frantar et al., 2023).

Weights here are matrices `(groups, inputs, outputs)`, with the inputs in the order kernel position, input channel.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qat_harness.calibration.blocks import Block
from qat_harness.calibration.probing import Call, by_channel
from qat_harness.numerics.granularity import as_stored

# Shares of the mean variance of the inputs, which are added to each.
_DAMPING = 0.01
_DAMPING_OF_DRIFT = 0.1
_SPAN = 128  # inputs whose errors are handed on together

# From an input's place, and the weights of it and of some after it as they now are, to its final weights.
Settle = Callable[[int, Tensor], Tensor]


def as_matrices(weight: Tensor, groups: int) -> Tensor:
    """From `(outputs, inputs, kernel...)`."""
    return weight.movedim(1, -1).reshape(groups, len(weight) // groups, -1).mT


def as_weight(matrices: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_matrices`."""
    return matrices.mT.reshape(like.movedim(1, -1).shape).movedim(-1, 1)


def _patches(call: Call, x: Tensor) -> Tensor:
    """`(groups, inputs, samples)`: what each weight is multiplied by. A convolution's own call cuts them out."""
    layout, weight = call.runner.weights["weight"], call.runner.layer.weight
    if weight.ndim == 2:
        return by_channel(x, -1)[None]
    channels, kernel = x.shape[call.channel_axis] // layout.groups, weight.shape[2:]
    inputs = channels * kernel.numel()
    picks = torch.eye(inputs, device=x.device, dtype=x.dtype).repeat(layout.groups, 1)
    picks = picks.view(-1, *kernel, channels).movedim(-1, 1)
    return by_channel(call.compute(x, as_stored(picks, layout)), call.channel_axis).unflatten(0, (layout.groups, -1))


class Moments(NamedTuple):
    """Sums over the calibration data, each `(groups, inputs, inputs)`."""

    second: Tensor  # of the inputs that the layer now gets
    drift: Tensor  # of those, times how far the float model's are from them

    @classmethod
    def of(cls, block: Block) -> "Moments":
        """In the units of the weight as it is rounded."""
        quantizer, second, drift = block.runner.layer.input_quantizer, torch.zeros(()), torch.zeros(())
        are_paired = [each.x.shape for each in block.calls] == [each.x.shape for each in block.float_calls]
        for at, call in enumerate(block.calls):
            found = _patches(call, quantizer.equalized(quantizer(call.x)))
            second = second + found @ found.mT
            if are_paired:  # routers may send other tokens to an expert
                exact = _patches(call, quantizer.equalized(quantizer.prepared(block.float_calls[at].x)))
                drift = drift + found @ (exact - found).mT
        return cls(second, drift if are_paired else torch.zeros_like(second))

    @property
    def variances(self) -> Tensor:
        return self.second.diagonal(dim1=1, dim2=2)

    def _cholesky(self, second: Tensor, damping: float) -> Tensor:
        """With more damping, where rounding in the sums has left them short of positive definite."""
        mean = self.variances.mean(1).clamp_min(1e-20)[:, None, None]
        eye = torch.eye(second.shape[1], device=second.device)
        factor, failed = torch.linalg.cholesky_ex(second + damping * mean * eye)
        return self._cholesky(second, 10 * damping) if failed.any() and damping < 1 else factor

    def corrected(self, weight: Tensor) -> Tensor:
        """The weight that comes nearest to the float layer's outputs, from inputs that earlier layers have spoilt."""
        return weight + torch.cholesky_solve(self.drift @ weight, self._cholesky(self.second, _DAMPING_OF_DRIFT))

    def handing_on(self, order: Tensor) -> Tensor:
        """The upper Cholesky factor of the inverse, with the inputs in this order.

        An error in an input's weight costs its square over that of the diagonal. The rest of the row spreads it.
        """
        backwards = order.flip(0)
        lower = self._cholesky(self.second[:, backwards][:, :, backwards], _DAMPING)
        eye = torch.eye(len(order), device=lower.device).expand_as(lower)
        return torch.linalg.solve_triangular(lower.flip(1, 2), eye, upper=True)


def compensate(weight: Tensor, factor: Tensor, settle: Settle, step: int = 1) -> Tensor:
    """Each weight as it stood when it was settled. `settle` sees at least as far as the next multiple of `step`."""
    weight, span = weight.clone(memory_format=torch.contiguous_format), max(_SPAN // step, 1) * step
    for start in range(0, weight.shape[1], span):
        end = start + span
        part, local = weight[:, start:end], factor[:, start:end, start:end]
        errors = torch.empty_like(part)
        for at in range(part.shape[1]):
            errors[:, at] = error = (part[:, at] - settle(start + at, part[:, at:])) / local[:, at, at, None]
            part[:, at + 1 :].addcmul_(local[:, at, at + 1 :, None], error[:, None], value=-1)
        weight[:, end:] -= factor[:, start:end, end:].mT @ errors
    return weight
