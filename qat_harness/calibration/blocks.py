"""A block is one convolution or Linear, with whatever the model computes up to the next."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch import nn

from qat_harness.calibration.probing import Call, probe
from qat_harness.calibration.walking import walk
from qat_harness.nn.calling import Forward
from qat_harness.nn.simulation import Simulation, runners


@dataclass(frozen=True)
class Block:
    runner: Simulation
    calls: list[Call]  # on all batches, with the inputs that the blocks before it now give
    float_calls: list[Call]  # the same in the float model, with its own weights

    def has_inputs_of(self, other: "Block") -> bool:
        """Whether both are Linear layers that are given the very same tensors, and round them alike."""
        own, others = (each.runner.layer.input_quantizer for each in (self, other))
        round_alike = own is others or all(not each.enabled and each.pre_quant_scale is None for each in (own, others))
        are_linear = self.runner.layer.weight.ndim == other.runner.layer.weight.ndim == 2
        return (
            round_alike and are_linear and [id(each.x) for each in self.calls] == [id(each.x) for each in other.calls]
        )


def blocks(
    model: nn.Module, reference: nn.Module, batches: list[Any], forward: Forward | None
) -> Generator[Block, None, None]:
    """In the order in which they run. `reference` is a copy of the model, which stands for the float one."""
    layers = runners(model)
    with closing(walk(model, reference, batches, forward, probe, probe)) as stops:
        for name, calls, float_calls in stops:
            yield Block(layers[name], calls, float_calls)
            del calls, float_calls
