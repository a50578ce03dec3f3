"""`freeze`: a trained model's weights as the codes, scales and folded biases that every deployed form is made of."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qat_harness.nn.folding import (
    changes_codes,
    fitting_scale,
    folded_bias,
    folded_scale,
    gain_of,
    per_output,
)
from qat_harness.nn.simulation import Simulation, StandIn, runners, standing_in
from qat_harness.numerics.grid import Grid
from qat_harness.numerics.pieces import grid_of_rows, row_slices

_WEIGHT_HOOKS = WeightNorm | SpectralNorm | BasePruningMethod
_Operands = dict[str, tuple[Tensor, Tensor | None]]  # by the weight's name: the weight, and the bias that goes with it


class FrozenWeight(NamedTuple):
    """A weight as deployed, with any BatchNorm folded in. `codes` are in its quantizer's `arranged` order."""

    codes: Tensor
    grid: Grid  # scales shaped as amax, or one for each output channel
    bias: Tensor | None
    bias_step: Tensor | None = None  # if the kernel adds the bias as int32


class _Recorder(StandIn):
    """Notes the tensors that the forward really hands to the layer's function, which may not be the stored ones."""

    def __init__(self, original: Simulation) -> None:
        super().__init__(original)
        self.operands: _Operands = {}

    def weight(self, name: str, weight: Tensor) -> Tensor:
        self.operands.setdefault(name, (weight, None))
        return super().weight(name, weight)

    def deployed_bias(self, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if "weight" in self.weights:
            self.operands["weight"] = weight, bias
        return super().deployed_bias(weight, bias)


def _stored_operands(runner: Simulation) -> _Operands:
    layer = runner.layer
    if layer.input_quantizer.static and not layer.input_quantizer.calibrated:  # calibration never reached it
        return {}
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):  # its weight is as old as the last forward
            hook(layer, ())
    bias = getattr(layer, "bias", None)
    bias = bias if isinstance(bias, Tensor) else None  # a recurrent layer's is a flag
    return {name: (getattr(layer, name), bias if name == "weight" else None) for name in runner.weights}


def _frozen(runner: Simulation, name: str, weight: Tensor, bias: Tensor | None) -> FrozenWeight:
    """Folding changes only the scales, and the signs of the codes where a gain is negative."""
    quantizer, norm = runner.quantizer(name), runner.batch_norm
    arranged = runner.arranged(name, weight)
    grid = quantizer.grid(arranged)
    codes = quantizer.codec.encode(arranged, quantizer.codec.spread(grid, arranged))
    if norm is not None and not changes_codes(quantizer.spec):
        codes *= per_output(torch.where(gain_of(norm) < 0, -1, 1), codes)
    grid = grid._replace(scale=folded_scale(norm, quantizer.spec, grid.scale))
    bias = folded_bias(norm, bias)
    if not runner.integer_bias or bias is None:
        return FrozenWeight(codes, grid, bias)
    input_scale = runner.layer.input_quantizer.grid().scale
    scale = fitting_scale(bias, input_scale, quantizer.spec, grid.scale)
    if bool((scale > grid.scale).any()):  # such a channel's weights are negligible beside its bias
        codes = (codes * per_output(grid.scale / scale, codes)).round()
        grid = grid._replace(scale=scale)
    return FrozenWeight(codes, grid, bias, input_scale * grid.scale)


def _frozen_weights(runner: Simulation, operands: _Operands) -> dict[str, FrozenWeight]:
    quantized = {name: each for name, each in operands.items() if runner.quantizer(name).enabled}
    return {name: _frozen(runner, name, weight, bias) for name, (weight, bias) in quantized.items()}


@torch.no_grad()
def freeze_layer(runner: Simulation) -> dict[str, FrozenWeight]:
    """One layer's stored weights, for a writer that need not hold all the codes at once."""
    return _frozen_weights(runner, _stored_operands(runner))


@torch.no_grad()
def freeze_rows(runner: Simulation) -> Iterator[FrozenWeight]:
    """A few rows at a time, of a weight that has no BatchNorm to fold. The bias is left aside."""
    quantizer, arranged = runner.quantizer("weight"), runner.arranged("weight", runner.layer.weight)
    whole = quantizer.grid(arranged)
    for rows in row_slices(arranged):
        grid = grid_of_rows(whole, rows)
        yield FrozenWeight(
            quantizer.codec.encode(arranged[rows], quantizer.codec.spread(grid, arranged[rows])), grid, None
        )


@torch.no_grad()
def freeze(model: nn.Module, run: Callable[[], object] | None = None) -> dict[str, dict[str, FrozenWeight]]:
    """The quantized weights, by the layer's name and then their own. The model is not changed.

    Given `run`, a forward pass, they are the tensors that it computes with. Without it they are the stored ones.

    >>> x = torch.randn(8, 16)
    >>> model = qh.calibrate(qh.quantize(nn.Sequential(nn.Linear(16, 4)), "int8_per_channel", x), [x])
    >>> frozen = freeze(model)["0"]["weight"]
    >>> frozen.codes.shape, frozen.grid.scale.shape, frozen.bias.shape
    (torch.Size([4, 16]), torch.Size([4]), torch.Size([4]))
    """
    layers = runners(model)
    if run is None:
        return {name: freeze_layer(runner) for name, runner in layers.items()}
    recorders = {name: _Recorder(runner) for name, runner in layers.items()}
    with standing_in(recorders.values()):
        run()
    return {name: _frozen_weights(runner, recorders[name].operands) for name, runner in layers.items()}
