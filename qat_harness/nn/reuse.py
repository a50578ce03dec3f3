"""A weight that is quantized once serves several forward and backward passes, as under gradient accumulation."""

from typing import Any

import torch
from torch import Tensor, nn


class _Again(torch.autograd.Function):
    """Each use is a node of its own in its pass's graph, so DDP and hooks see a gradient for each pass as usual."""

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.quantized, ctx.sources = kept[0], kept[1:]
        return kept[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *torch.autograd.grad(ctx.quantized, ctx.sources, grad, retain_graph=True)


def _stand_in(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.detach(), tensor.requires_grad)


class Kept:
    """The quantizer works on stand-ins of the weight and its gain, whose gradients reach the real ones by `use`."""

    def __init__(self, quantizer: Any, weight: Tensor) -> None:
        self.weight, gain = weight, quantizer.log_gain
        self.sources = [each for each in (weight, gain) if each is not None and each.requires_grad]
        own, own_gain = (each if each is None else _stand_in(each) for each in (weight, gain))
        quantized = torch.func.functional_call(quantizer, {} if own_gain is None else {"log_gain": own_gain}, own)
        self._kept = [quantized, *(each for each in (own, own_gain) if each is not None and each.requires_grad)]

    def use(self) -> Tensor:
        return _Again.apply(self._kept, *self.sources) if self.sources else self._kept[0]
