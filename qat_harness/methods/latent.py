"""A quantized weight under training, in steps of its own grid, with gradients that are worked out by hand."""

import torch
from torch import Tensor

from qat_harness.nn.simulation import Simulation, StandIn


def can_train(runner: Simulation, tied: set[Tensor]) -> bool:
    weight = runner.layer._parameters.get("weight")
    is_own = "weight" in runner.weights and weight is not None and weight not in tied
    is_looked_up = isinstance(runner.layer, torch.nn.Embedding)  # most of whose rows no batch reaches
    return is_own and runner.layer.weight_quantizer.enabled and not is_looked_up


class LatentWeight(StandIn):
    """Training changes `moved` and `log_gain`. A gain scales weights with their range, so that no code flips by chance.

    A pruned weight stays at zero.
    """

    def __init__(self, original: Simulation) -> None:
        super().__init__(original)
        self.own = self.quantizer("weight")
        self.start = self.arranged("weight", self.layer.weight.detach()).to(torch.float32, copy=True)
        grid = self.own.grid(self.start)
        self.step = self.own.codec.typical_step(self.own.codec.spread(grid, self.start)) * (self.start != 0)
        self.learns_range = self.own.static and not (self.own.spec.power_of_two or self.own.spec.own_blocks)
        self.range = self.own.stored_range()
        if self.own.log_gain is not None:
            gain = self.own.learned().exp()
            self.range = (self.range[0] * gain, self.range[1] * gain)
        self.moved, self.log_gain = torch.zeros_like(self.start), torch.zeros_like(self.range[1])
        self.round()

    def _range(self) -> tuple[Tensor, Tensor]:
        return self.range[0] * self.log_gain.exp(), self.range[1] * self.log_gain.exp()

    def round(self) -> None:
        codec, self.latent = self.own.codec, self.start.addcmul(self.moved, self.step)
        if self.learns_range:
            self.latent *= self.own.granularity.spread(self.log_gain.exp(), self.latent)
        grid = self.own.as_stored(codec.grid(*self._range())) if self.learns_range else self.own.grid(self.latent)
        self.grid = codec.spread(grid, self.latent)
        self.rounded = codec.decode(codec.encode(self.latent, self.grid), self.grid).requires_grad_()

    def weight(self, name: str, weight: Tensor) -> Tensor:
        return self.own.prepared(self.stored(name, self.rounded)).to(weight.dtype)

    def take_gradient(self) -> None:
        if (gradient := self.rounded.grad) is None:
            return
        if self.learns_range:
            self.log_gain.grad = self.own.granularity.rows(self.rounded.detach() * gradient).sum(-1)
        self.moved.grad = torch.mul(gradient, self.step, out=torch.empty_like(self.moved))

    def store(self) -> None:
        self.layer.weight.copy_(self.stored("weight", self.latent))
        if self.learns_range:
            self.own.set_range(*self._range())
