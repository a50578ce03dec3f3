"""Changing a layer's weight one input at a time, while the inputs still to come make up for it (Frantar et al., 2023).

Weights here are matrices `(groups, inputs, outputs)`, with the inputs in the order kernel position, input channel.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from qat_harness.calibration.blocks import Block
from qat_harness.calibration.probing import Call, by_channel
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.numerics.granularity import as_stored

_DAMPING = 0.02  # of the inputs' median variance, which is added to each
_DOUBT = 2.0  # of an input's own variance, which is added to it if there are as many inputs as samples
_TRIED_OUTPUTS = 128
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


class _Sums(NamedTuple):
    """Over a part of the calibration data, each `(groups, inputs, inputs)`."""

    second: Tensor  # of the inputs that the layer now gets
    drift: Tensor  # of those, times how far the float model's are from them
    samples: int

    @classmethod
    def of(cls, pairs: list[tuple[Call, Call | None]], quantizer: TensorQuantizer) -> "_Sums":
        second = drift = None
        samples = 0
        for call, float_call in pairs:
            found = _patches(call, quantizer.equalized(quantizer(call.x)))
            if second is None or drift is None:
                second, drift = found.new_zeros(2, *found.shape[:2], found.shape[1])
            second.baddbmm_(found, found.mT)
            samples += found.shape[2]
            if float_call is not None:
                exact = _patches(call, quantizer.equalized(quantizer.prepared(float_call.x)))
                drift.baddbmm_(found, (exact - found).mT)
        assert second is not None and drift is not None
        return cls(second, drift, samples)

    def cholesky(self, damping: float, order: Tensor | None = None) -> Tensor:
        """Few samples show relations between inputs that are not there, so each input's own variance counts more."""
        second = self.second.clone() if order is None else self.second[:, order][:, :, order]
        variances = second.diagonal(dim1=1, dim2=2)
        typical = variances.median(1, keepdim=True).values + 1e-4 * variances.mean(1, keepdim=True) + 1e-20
        variances += damping * typical + min(_DOUBT * second.shape[1] / self.samples, 1) * variances
        factor, failed = torch.linalg.cholesky_ex(second)
        # Rounding in the sums may have left them short of positive definite.
        return self.cholesky(10 * damping, order) if failed.any() and damping < 1e4 else factor

    def correction(self, weight: Tensor) -> Tensor:
        return torch.cholesky_solve(self.drift @ weight, self.cholesky(_DAMPING))


class Moments(NamedTuple):
    """Of a layer's inputs, in the units of the weight as it is rounded."""

    whole: _Sums
    half: _Sums | None  # every other batch

    @classmethod
    def of(cls, block: Block) -> "Moments":
        # Routers may send other tokens to an expert than the float model does.
        are_paired = [each.x.shape for each in block.calls] == [each.x.shape for each in block.float_calls]
        pairs = list(zip_longest(block.calls, block.float_calls if are_paired else ()))
        quantizer = block.runner.layer.input_quantizer
        if len(pairs) == 1:
            return cls(_Sums.of(pairs, quantizer), None)
        half, rest = (_Sums.of(pairs[start::2], quantizer) for start in range(2))
        return cls(_Sums(rest.second.add_(half.second), rest.drift.add_(half.drift), rest.samples + half.samples), half)

    @property
    def variances(self) -> Tensor:
        return self.whole.second.diagonal(dim1=1, dim2=2)

    def _trust(self, weight: Tensor) -> float:
        """The share of a correction that holds on unseen data, told from how one half's does on the other half."""
        if self.half is None:
            return self.whole.samples / (self.whole.samples + 10 * weight.shape[1])
        weight = weight[..., :: max(1, weight.shape[2] // _TRIED_OUTPUTS)]
        change = self.half.correction(weight)
        gain = (change * ((self.whole.drift - self.half.drift) @ weight)).sum()
        price = (change * ((self.whole.second - self.half.second) @ change)).sum()
        share = float((gain / price).nan_to_num(0).clamp(0, 1))
        return 2 * share / (1 + share)  # twice the data has half the noise

    def correcting(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Makes any of its outputs come nearest to the float layer's, from inputs that earlier layers have spoilt."""
        trust, lower = self._trust(weight), self.whole.cholesky(_DAMPING)
        return lambda part: part + trust * torch.cholesky_solve(self.whole.drift @ part, lower)

    def handing_on(self, order: Tensor) -> Tensor:
        """The upper Cholesky factor of the inverse, with the inputs in this order.

        An error in an input's weight costs its square over that of the diagonal. The rest of the row spreads it.
        """
        lower = self.whole.cholesky(_DAMPING, order.flip(0))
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
