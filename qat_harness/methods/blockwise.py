"""Trains each section's weights, roundings and ranges against the float section, as AutoRound and EfficientQAT do.

The loss weighs the result's channels by how much they move the model's output.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from qat_harness.calibration.curvature import channel_axis, curvatures
from qat_harness.calibration.probing import by_channel
from qat_harness.calibration.sections import Entry, entries, exits, sections
from qat_harness.calibration.walking import walk
from qat_harness.methods.base import Method
from qat_harness.methods.driver import Calibration
from qat_harness.methods.latent import LatentWeight, can_train
from qat_harness.methods.lattice import tied_weights
from qat_harness.nn.calling import evaluating
from qat_harness.nn.simulation import Simulation, runners, standing_in
from qat_harness.nn.streaming import resident

# How far each kind of value can travel in all, however many the steps.
_WEIGHT_TRAVEL = 0.5  # in steps of its grid
_GAIN_TRAVEL = 0.03  # the logarithm of a scale, or a share of a norm's gain or of a bias
_HELD_OUT = 8  # one batch in so many only judges the result
_USUAL_TOKEN = 3  # times the median norm. A decoder's first token can be a thousand times that, and counts no more

Sample = tuple[Entry, Tensor]  # with the float section's result


def _loss(result: Tensor, wanted: Tensor, curvature: Tensor | None) -> Tensor:
    axis = channel_axis(wanted)
    errors, norms = by_channel(result - wanted, axis), by_channel(wanted, axis).norm(dim=0).clamp_min(1e-30)
    errors = errors * (_USUAL_TOKEN * norms.median() / norms).clamp_max(1)
    is_known = curvature is not None and len(curvature) == len(errors)
    return (errors * (curvature @ errors if curvature is not None and is_known else errors)).mean()


def _mean_loss(section: nn.Module, samples: list[Sample], curvature: Tensor | None) -> float:
    found = [(entry.result(section), wanted) for entry, wanted in samples]
    return sum(float(_loss(result, wanted, curvature)) for result, wanted in found if result is not None) / len(found)


@contextmanager
def _only_training(section: nn.Module, trained: list[Tensor]) -> Iterator[None]:
    flags = {each: (each.requires_grad, each.grad) for each in section.parameters()}
    try:
        for each in flags:
            each.requires_grad_(any(each is other for other in trained)).grad = None
        yield
    finally:
        for each, (flag, gradient) in flags.items():
            each.requires_grad_(flag).grad = gradient


def _descend(loss: Callable[[int], Tensor], weights: list[LatentWeight], vectors: list[Tensor], steps: int) -> None:
    travels = [(each.moved, _WEIGHT_TRAVEL) for each in weights] + [(each.log_gain, _GAIN_TRAVEL) for each in weights]
    travels += [(each, _GAIN_TRAVEL * float(each.abs().median())) for each in vectors]
    groups = [{"params": [tensor], "lr": 2 * travel / steps} for tensor, travel in travels]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for step in range(steps):
        with torch.enable_grad():
            if (value := loss(step)).requires_grad:
                value.backward()
        for each in weights:
            each.take_gradient()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        for each in weights:
            each.round()


def _train(section: nn.Module, samples: list[Sample], curvature: Tensor | None, tied: set[Tensor], steps: int) -> None:
    """The section keeps what it had, unless the result is better on batches that training has not seen."""
    held = len(samples) // _HELD_OUT or int(len(samples) > 3)
    judged, taught = samples[:held] or samples, samples[held:]
    weights = [LatentWeight(each) for each in runners(section).values() if can_train(each, tied)]
    vectors: list[Tensor] = [
        each
        for name, each in section.named_parameters()
        if each.ndim == 1 and each.requires_grad and each not in tied and not name.endswith("log_gain")
    ]
    norms = {
        each for runner in runners(section).values() if runner.batch_norm for each in runner.batch_norm.parameters()
    }
    vectors = [each for each in vectors if each not in norms]
    before, start = [each.clone() for each in vectors], _mean_loss(section, judged, curvature)
    if not start > 0:
        return
    order = torch.randperm(len(taught), generator=torch.Generator().manual_seed(0))

    def loss(step: int) -> Tensor:
        entry, wanted = taught[order[step % len(taught)]]
        result = entry.result(section)
        assert result is not None
        return _loss(result, wanted, curvature) / start

    with standing_in(weights), _only_training(section, vectors):
        _descend(loss, weights, vectors, steps)
        end = _mean_loss(section, judged, curvature)
    if end < start:
        for each in weights:
            each.store()
    else:
        for vector, old in zip(vectors, before, strict=True):
            vector.copy_(old)


class Blockwise(Method):
    """Its setting is the number of steps for each section, of one batch each."""

    needs = "a convolution or Linear with a quantized weight of its own"

    @classmethod
    def serves(cls, runner: Simulation) -> bool:
        return can_train(runner, set())

    def on_model(self, calibration: Calibration) -> None:
        model, tied = calibration.model, tied_weights(calibration.model)
        names = [
            name
            for name in sections(model)
            if any(can_train(each, tied) for each in runners(model.get_submodule(name)).values())
        ]
        if not names:
            return
        found = curvatures(model, calibration.sample, names)
        watches = partial(entries, names), partial(exits, names)
        stops = walk(model, calibration.reference, list(calibration.batches), calibration.forward, *watches)
        with evaluating(model), closing(stops):
            for name, own, exact in stops:
                if len(own) == len(exact) and all(each.result is not None and each.result.numel() for each in exact):
                    samples = [(entry, wanted.result) for entry, wanted in zip(own, exact, strict=True)]
                    with resident(section := model.get_submodule(name)):
                        _train(section, samples, found.get(name), tied, self.setting)
