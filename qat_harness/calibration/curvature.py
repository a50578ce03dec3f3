"""How much an error in each section's result moves the model's output: a matrix over the result's channels.

It is the mean outer product of the result's gradient, for a random direction in the output. Where that holds logits,
the direction is drawn so that the matrix is the Fisher information, whose quadratic form is the KL divergence.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.calibration.fidelity import looks_like_logits
from qat_harness.calibration.probing import by_channel
from qat_harness.calibration.sample import Sample, centred
from qat_harness.calibration.sections import first_float, hooked
from qat_harness.nn.calling import device_of, evaluating, map_tensors
from qat_harness.nn.slots import bypassed

_MOST_CHANNELS = 8192
_EVEN_SHARE = 0.2  # of the mean of the diagonal, which every channel gets


def channel_axis(result: Tensor) -> int:
    return 1 if result.ndim > 3 else -1


def _projected(output: Tensor, directions: torch.Generator) -> Tensor:
    signs = torch.randint(2, output.shape, generator=directions).to(output.device) * 2 - 1
    if not looks_like_logits(output.detach()):
        return (centred(output) * signs).sum() / centred(output.detach()).norm().clamp_min(1e-30)
    chances = output.detach().float().softmax(-1)
    noise = chances.sqrt() * signs
    return (output * (noise - chances * noise.sum(-1, keepdim=True))).where(chances > 0, 0).sum()


def _steadied(total: Tensor, rows: int) -> Tensor:
    """Few rows say little of how channels go together, so that part is shrunk."""
    diagonal, trust = total.diagonal(), rows / (rows + len(total))
    return (trust * total + torch.diag((1 - trust) * diagonal + _EVEN_SHARE * diagonal.mean())) / diagonal.mean()


def curvatures(model: nn.Module, sample: Sample, names: Collection[str]) -> dict[str, Tensor]:
    """Of the float model. A section that no gradient reaches has none."""
    totals: dict[str, Tensor] = {}
    counts = dict.fromkeys(names, 0)
    zero = torch.zeros((), device=device_of(model), requires_grad=True)

    def add(name: str, gradient: Tensor) -> None:
        rows = by_channel(gradient, channel_axis(gradient))
        if len(rows) <= _MOST_CHANNELS and (name not in totals or len(totals[name]) == len(rows)):
            totals[name], counts[name] = totals.get(name, 0) + rows @ rows.T, counts[name] + rows.shape[1]

    def tap(name: str, returned: Any) -> Any:
        if (result := first_float(returned)) is None or result.ndim < 2:
            return None
        tapped = result + zero
        if tapped.requires_grad:
            tapped.register_hook(partial(add, name))
        return map_tensors(lambda each: tapped if each is result else each, returned)

    directions = torch.Generator().manual_seed(0)
    with evaluating(model), bypassed(model), hooked(model, names, tap), torch.enable_grad():
        try:
            for batch in sample.batches:
                outputs = [each for each in sample.outputs(model, batch) if each.requires_grad]
                torch.autograd.grad([_projected(each, directions) for each in outputs], zero, allow_unused=True)
        except RuntimeError:  # a model that is only ever run for inference need not be differentiable
            return {}
    found = {name: _steadied(total, counts[name]) for name, total in totals.items()}
    return {name: each for name, each in found.items() if each.isfinite().all()}
