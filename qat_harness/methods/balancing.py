"""The factor on each input channel that makes the rounding noise of some layers least, and how it is folded.

The inputs are divided by the factors, and the weights multiplied. A scale's noise grows with the largest element under
it. With a high norm in the place of that maximum, the sum is smooth, and convex in the factors' logarithms.
"""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat_harness.calibration.probing import Call, by_channel, probe
from qat_harness.methods.driver import Calibration
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import bypassed
from qat_harness.nn.streaming import resident
from qat_harness.numerics.granularity import Granularity, as_stored, channels_first
from qat_harness.numerics.paging import release
from qat_harness.plan import Absorber

_NORM, _ROUNDS, _MOST_ROWS = 8, 20, 2048
_USUAL_TOKEN = 3  # times the median norm. A decoder's first token can be a thousand times that, and counts no more
_PEAK_OVER_TYPICAL = 4
_LARGEST_FACTOR = 256


class Inputs(NamedTuple):
    """Of each input channel of a layer, in the float model."""

    amax: Tensor
    energy: Tensor  # the mean square


def seen_inputs(calibration: Calibration, layers: Collection[str], batches: int | None = None) -> dict[str, Inputs]:
    peaks: dict[str, list[Tensor]] = {}
    energies: dict[str, list[Tensor]] = {}

    def visit(call: Call) -> None:
        if call.layer in layers:
            rows = by_channel(call.x, call.channel_axis)
            norms = rows.norm(dim=0).clamp_min(1e-30)
            tamed = rows * (_USUAL_TOKEN * norms.median() / norms).clamp_max(1)
            peaks.setdefault(call.layer, []).append(rows.abs().amax(1))
            energies.setdefault(call.layer, []).append(tamed.square().mean(1))

    with bypassed(calibration.model):
        probe(calibration.model, islice(calibration.batches, batches), calibration.forward, visit)
    return {name: Inputs(torch.stack(peaks[name]).amax(0), torch.stack(energies[name]).mean(0)) for name in peaks}


def _by_scale(x: Tensor, block_size: int | None) -> Tensor:
    """`(..., inputs)` as `(..., scales, inputs under each)`."""
    return Granularity(x.ndim - 1, block_size or -1).rows(x)


class _Noise:
    """Of one layer's output. The factors come twice: where a larger one adds noise, and where it removes some."""

    def __init__(self, runner: Simulation, inputs: Inputs) -> None:
        self.weight, self.activation = runner.quantizer("weight").spec, runner.layer.input_quantizer.spec
        with resident(runner.layer):
            stored = runner.to_quantize("weight", runner.layer.weight.detach())
        weight = channels_first(stored, runner.weights["weight"])
        stride = max(1, len(weight) // _MOST_ROWS)
        rows = weight[::stride].movedim(1, -1).flatten(0, -2).double()
        self.share = len(weight) / len(weight[::stride])
        self.powers = _by_scale(rows.abs() ** _NORM, self.weight.block_size).transpose(0, 1).contiguous()
        self.columns = rows.square().sum(0) + 1e-4 * rows.square().mean()
        self.energy = (inputs.energy + 1e-3 * inputs.energy.median() + 1e-6 * inputs.energy.mean()).double()
        # A channel may reach further than calibration shows. A token's own range follows what is typical.
        reach = inputs.amax if self.activation.block_size is None else _PEAK_OVER_TYPICAL * inputs.energy.sqrt()
        self.reach = (reach + reach.median() + 1e-3 * reach.mean()).double()

    def __call__(self, adding: Tensor, removing: Tensor) -> Tensor:
        blocks, noise = self.weight.block_size, adding.new_zeros(())
        if self.weight.enabled:
            largest = (self.powers @ _by_scale(adding**_NORM, blocks)[..., None]).clamp_min(1e-300) ** (2 / _NORM)
            signal = _by_scale(self.energy / removing**2, blocks).sum(-1)
            noise = noise + (largest.sum((1, 2)) * signal).sum() / 4**self.weight.num_bits
        if self.activation.enabled:
            blocks = self.activation.block_size
            largest = _by_scale((self.reach / removing) ** _NORM, blocks).sum(-1) ** (2 / _NORM)
            signal = _by_scale(self.columns * adding**2, blocks).sum(-1)
            noise = noise + (largest * signal).sum() / 4**self.activation.num_bits
        return noise * self.share


def _repeated(factors: Tensor, run: int, repeats: int) -> Tensor:
    return factors.view(-1, run).repeat_interleave(repeats, 0).flatten()


def balanced(readers: list[tuple[Simulation, Inputs]], run: int = 1, repeats: int = 1) -> Tensor:
    """Each round moves a factor towards the place where it adds as much noise as it removes."""
    noises = [_Noise(*each) for each in readers]
    factors = torch.ones_like(noises[0].energy[: len(noises[0].energy) // repeats])
    for _ in range(_ROUNDS):
        with torch.enable_grad():
            both = [factors.clone().requires_grad_() for _ in range(2)]
            total = torch.stack([noise(*(_repeated(each, run, repeats) for each in both)) for noise in noises]).sum()
            added, removed = torch.autograd.grad(total, both)
        factors = factors * (-removed / added).nan_to_num(1, 1).clamp(1e-6, 1e6) ** (1 / (_NORM + 2))
        factors = (factors / factors.log().mean().exp()).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return factors.float()


def can_balance(runner: Simulation) -> bool:
    """Whether every output reads every input channel, and something of the layer is rounded."""
    layer = runner.layer
    is_dense = "weight" in runner.weights and runner.weights["weight"].groups == 1
    return is_dense and (layer.weight_quantizer.enabled or layer.input_quantizer.enabled)


def divide_outputs(model: nn.Module, absorber: Absorber, factors: Tensor) -> None:
    for parameter in map(model.get_parameter, absorber.parameters):
        parameter.div_(factors.view(-1, *[1] * (parameter.ndim - 1)).to(parameter.device))


def fold_balanced(model: nn.Module, absorbers: list[Absorber], inputs: dict[str, Inputs]) -> None:
    """The float model computes what it did. The last go first, as they rescale the rows of earlier readers."""
    layers = runners(model)
    for absorber in reversed(absorbers):
        if not all(name in inputs for name in absorber.readers):
            continue
        readers = [(layers[name], inputs[name]) for name in absorber.readers]
        factors = balanced(readers, absorber.run, absorber.repeats)
        divide_outputs(model, absorber, factors)
        by_input = _repeated(factors, absorber.run, absorber.repeats)
        for runner, _ in readers:
            weight = runner.layer.weight
            with resident(runner.layer):
                weight.mul_(as_stored(by_input.view(1, -1, *[1] * (weight.ndim - 2)), runner.weights["weight"]))
        release()
