"""Watching what each convolution and Linear is given, together with its arithmetic."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from qat_harness.nn.calling import Forward, call, evaluating
from qat_harness.nn.frames import Function, in_frame
from qat_harness.nn.simulation import Simulation, StandIn, runners, standing_in
from qat_harness.numerics.granularity import channels_first
from qat_harness.transform.apply import plan_of


@dataclass(frozen=True)
class Call:
    """One call of a layer."""

    layer: str
    runner: Simulation
    x: Tensor  # before the input quantizer
    compute: Callable[[Tensor, Tensor], Tensor]  # from an input and a stored weight to the output, with no bias
    channel_axis: int  # of the input and the output, counted from the end

    def output(self) -> Tensor:
        """The output as the layer would compute it now, with no bias."""
        layer = self.runner.layer
        return self.compute(layer.input_quantizer(self.x), self.runner.quantized_weight("weight", layer.weight))

    def kept(self) -> Self:
        return replace(self, x=self.x.clone())


class _Probe(StandIn):
    def __init__(self, name: str, original: Simulation, visit: Callable[[Call], object]) -> None:
        super().__init__(original)
        self.name, self.original, self.visit = name, original, visit
        self.reused = original.reused

    def linear(
        self, x: Tensor, input_slot: str, name: str, weight: Tensor, bias: Tensor | None, rows: slice | None = None
    ) -> Tensor:
        def compute(inputs: Tensor, stored: Tensor) -> Tensor:
            return F.linear(inputs, channels_first(stored, self.weights[name]))

        if name == "weight" and x.numel():
            in_frame({}, self.visit, Call(self.name, self.original, x, compute, -1))
        return super().linear(x, input_slot, name, weight, bias, rows)

    def conv(self, func: Function, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        def compute(inputs: Tensor, stored: Tensor) -> Tensor:
            return func(inputs, stored, None, *args, **kwargs)

        if x.numel():
            in_frame({}, self.visit, Call(self.name, self.original, x, compute, 1 - weight.ndim))
        return super().conv(func, x, weight, bias, *args, **kwargs)


def probe(model: nn.Module, batches: Iterable[Any], forward: Forward | None, visit: Callable[[Call], object]) -> None:
    """Runs the batches in eval mode. Calls with no rows, and layers that rework their weight, are not visited."""
    plan = plan_of(model)
    derived = {layer.name for layer in plan.layers if layer.derived_weight} if plan else set()
    probes = [
        _Probe(name, runner, visit)
        for name, runner in runners(model).items()
        if name not in derived and "weight" in runner.layer._parameters
    ]
    with standing_in(probes), evaluating(model):
        for batch in batches:
            (forward or call)(model, batch)


def by_channel(x: Tensor, axis: int) -> Tensor:
    """`x` as `(channels, everything else)`, in float32."""
    return x.movedim(axis, 0).reshape(x.shape[axis], -1).float()
