"""How far a calibrated model's output is from the float model's, and which quantizers that is due to."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qat_harness.calibration.sample import Sample, centred, energy
from qat_harness.nn.calling import evaluating
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.slots import Bypass, bypassed, swapped

# A classifier's logits can move by a third of their norm while its predictions hold, so those are judged by these.
_FAR, _FAR_FOR_LOGITS, _NEAR, _FAR_DIVERGENCE = 0.25, 0.5, 0.1, 0.15
_MOST_CULPRITS, _QUICK_BATCHES = 5, 2


@dataclass(frozen=True)
class Distance:
    error: float  # as a share of the float output's norm; of several outputs, the worst
    divergence: float | None  # Kullback-Leibler, in nats for each row, if the first output looks like logits

    @property
    def is_far(self) -> bool:
        if self.divergence is None:
            return self.error > _FAR
        return self.error > _FAR_FOR_LOGITS or (self.error > _NEAR and self.divergence > _FAR_DIVERGENCE)


def looks_like_logits(output: Tensor) -> bool:
    """Whether its rows, read as logits, make clear predictions."""
    if output.ndim not in (2, 3) or output.shape[-1] < 2:
        return False
    return float(output.float().softmax(-1).amax(-1).mean()) > max(0.2, min(0.7, 3 / output.shape[-1]))


def _divergence(found: Tensor, exact: Tensor) -> Tensor:
    """The sum over the rows, and their number."""
    wanted, own = exact.float().log_softmax(-1), found.float().log_softmax(-1)
    total = (wanted.exp() * (wanted - own)).where(wanted.isfinite(), 0).sum()
    return torch.tensor([float(total), exact[..., 0].numel()], dtype=torch.float64)


class Fidelity:
    """Holds the float model's outputs on a sample. A `reference` has its weights, if the model's have been changed."""

    def __init__(self, model: nn.Module, sample: Sample, reference: nn.Module | None = None) -> None:
        self.model, self.sample = model, sample
        exact = model if reference is None else reference
        with evaluating(exact), bypassed(exact):
            self.exact = [[each.clone() for each in sample.outputs(exact, batch)] for batch in sample.batches]

    def _sums(self, found: list[Tensor], exact: list[Tensor]) -> Iterator[tuple[int | str, Tensor]]:
        """A result whose shape depends on the values, as a list of detections does, cannot be compared."""
        for index, (own, wanted) in enumerate(zip(found, exact, strict=False)):
            if own.shape == wanted.shape:
                yield index, torch.stack([energy(centred(own) - centred(wanted)), energy(centred(wanted))])
                if index == 0 and looks_like_logits(wanted):
                    yield "divergence", _divergence(own, wanted)

    def distance(self, active: Collection[TensorQuantizer], quick: bool = False) -> Distance:
        """With only these quantizers at work. `quick` takes only the first samples, which is enough for a ranking."""
        compared = list(zip(self.sample.batches, self.exact, strict=True))
        sums: dict[int | str, Tensor] = {}
        with evaluating(self.model), swapped(self.model, lambda _, each: each if each in active else Bypass(each)):
            for batch, exact in compared[:_QUICK_BATCHES] if quick else compared:
                for key, pair in self._sums(self.sample.outputs(self.model, batch), exact):
                    sums[key] = sums.get(key, 0) + pair
        ratios = {key: float(part / whole.clamp_min(1e-30)) for key, (part, whole) in self.sample.total(sums).items()}
        divergence = ratios.pop("divergence", None)
        return Distance(math.sqrt(max(ratios.values(), default=0.0)), divergence)

    def culprits(self, quantizers: list[TensorQuantizer]) -> tuple[dict[TensorQuantizer, float], Distance]:
        """The worst few, each with the error that it causes alone, and the distance that is left without them.

        Each is found by halving the list and following the worse half, which takes a few passes, not one for each.
        """
        known: dict[frozenset[TensorQuantizer], float] = {}
        found: dict[TensorQuantizer, float] = {}

        def error_of(part: list[TensorQuantizer]) -> float:
            active = frozenset(part).difference(found)
            if active not in known:
                known[active] = self.distance(active, quick=True).error if active else -1.0
            return known[active]

        while True:
            part = quantizers
            while len(part) > 1:
                part = max(part[: len(part) // 2], part[len(part) // 2 :], key=error_of)
            found[part[0]] = error_of(part)
            left = self.distance(set(quantizers).difference(found))
            if not left.is_far or len(found) == min(_MOST_CULPRITS, len(quantizers)):
                return found, left
