"""GPTQ (Frantar et al., 2023): each weight's rounding error is made up for by the weights not yet rounded.

The inputs that vary most go first. The aim is the float layer's output, so earlier layers' errors are made up for too.
"""

import torch
from torch import Tensor

from qat_harness.calibration.blocks import Block
from qat_harness.calibration.range_search import searched_range
from qat_harness.methods.base import Method
from qat_harness.methods.compensation import Moments, as_matrices, as_weight, compensate
from qat_harness.methods.driver import Calibration
from qat_harness.methods.lattice import Lattice, rounds_freely, tied_weights
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation
from qat_harness.numerics.pieces import grid_of_rows, row_slices
from qat_harness.plan import QuantizerPlan
from qat_harness.transform.apply import planned_quantizers

_ELEMENTS_AT_ONCE = 2**24  # a dozen float32 tensors of this size stand beside a weight


def _searches_range(quantizer: TensorQuantizer, planned: QuantizerPlan | None) -> bool:
    """The `mse` calibrator, or one that is unset, can now weigh each error by what it costs."""
    is_asked = quantizer.spec.calibrator == "mse" or (planned is not None and planned.spec.calibrator is None)
    return quantizer.static and is_asked and not (quantizer.spec.power_of_two or quantizer.paired)


def _settled(weight: Tensor, lattice: Lattice, factor: Tensor, order: Tensor) -> Tensor:
    """A float weight that rounds to the chosen codes."""

    def in_order(like_weight: Tensor) -> Tensor:
        return as_matrices(like_weight.expand_as(weight), len(factor))[:, order]

    def settle(at: int, pending: Tensor) -> Tensor:
        return ordered.mapped(lambda each: each[:, at]).nearest(pending[:, 0])

    ordered = lattice.mapped(in_order)
    return lattice.latent(as_weight(compensate(in_order(weight), factor, settle)[:, order.argsort()], weight))


def _round(runner: Simulation, moments: Moments, planned: QuantizerPlan | None) -> None:
    quantizer, stored, groups = runner.quantizer("weight"), runner.layer.weight, runner.weights["weight"].groups
    weight = runner.arranged("weight", stored).to(torch.float32, copy=True)
    is_free = weight != 0  # a pruned weight stays at zero
    are_apart = groups == 1 and (quantizer.static or quantizer.granularity.axis is not None)
    pieces = list(row_slices(weight, _ELEMENTS_AT_ONCE)) if are_apart else [slice(None)]
    correct = moments.correcting(as_matrices(weight, groups))
    for rows in pieces:
        weight[rows] = as_weight(correct(as_matrices(weight[rows], groups)), weight[rows]) * is_free[rows]
    del correct
    order = moments.variances.mean(0).argsort(descending=True, stable=True)
    factor = moments.handing_on(order)
    if _searches_range(quantizer, planned):
        costs = factor.diagonal(dim1=1, dim2=2)[:, order.argsort(), None].pow(-2).expand(-1, -1, len(weight) // groups)
        quantizer.set_range(*searched_range(quantizer.codec, weight, as_weight(costs, weight)))
    grid = quantizer.grid(weight)
    for rows in pieces:
        lattice = Lattice.of(quantizer, weight[rows], is_free[rows], grid_of_rows(grid, rows))
        weight[rows] = _settled(weight[rows], lattice, factor, order)
    if torch.stack(weight.aminmax()).isfinite().all():
        stored.copy_(runner.stored("weight", weight))


class Gptq(Method):
    """A weight that several layers share is left alone: what suits one of its uses may not suit another."""

    needs = "a convolution or Linear whose weight is quantized by output channel, by block or whole, and not to signs"

    @classmethod
    def serves(cls, runner: Simulation) -> bool:
        return rounds_freely(runner)

    def on_model(self, calibration: Calibration) -> None:
        self._tied, self._planned = tied_weights(calibration.model), planned_quantizers(calibration.model)
        self._last: tuple[Block, Moments] | None = None

    def _moments(self, block: Block) -> Moments:
        """Attention's projections share theirs."""
        if self._last is None or not block.has_inputs_of(self._last[0]):
            self._last = None  # frees the earlier inputs first
            self._last = block, Moments.of(block)
        return self._last[1]

    def on_block(self, block: Block) -> None:
        if block.calls and self.serves(block.runner) and block.runner.layer.weight not in self._tied:
            with torch.autocast(block.calls[0].x.device.type, enabled=False):
                _round(block.runner, self._moments(block), self._planned.get(block.runner.quantizer("weight")))
