"""Masks as buffers beside the weights, and the optimizer hooks that keep pruned weights at zero."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.plan import MaskPlan, join

MASK = "_sparsity_mask"  # after a weight's name: a bool buffer, true where the weight is kept
PRUNED = "_pruned_values"  # after a weight's name: what pruning removed, if that was asked for
LOADED = "loaded"  # in place of a pattern's name: the mask came with a checkpoint


def mask_plans(model: nn.Module) -> tuple[MaskPlan, ...]:
    """Every weight that pruning looked at, skipped ones included. Records stay with their layers."""
    return tuple(
        plan.changed(layer=name)
        for name, module in model.named_modules()
        for plan in module.__dict__.get("_mask_plans", {}).values()
    )


def record(layer: nn.Module, plan: MaskPlan) -> None:
    """Notes the plan on its layer and, unless the weight is skipped, gives it a mask that keeps everything."""
    layer.__dict__.setdefault("_mask_plans", {})[plan.weight] = plan
    if plan.skipped is None:
        weight = getattr(layer, plan.weight).detach()
        if not hasattr(layer, plan.weight + MASK):
            layer.register_buffer(plan.weight + MASK, torch.ones_like(weight, dtype=torch.bool))
        if plan.restorable and not hasattr(layer, plan.weight + PRUNED):
            layer.register_buffer(plan.weight + PRUNED, torch.zeros_like(weight))


def mask_of(layer: nn.Module, weight: str) -> tuple[Tensor | None, str | None]:
    """A weight's mask and the name of its pattern, if it is pruned."""
    mask = layer._buffers.get(weight + MASK)
    return (None, None) if mask is None else (mask, layer.__dict__["_mask_plans"][weight].pattern)


def forget_mask(layer: nn.Module, weight: str) -> None:
    layer.__dict__.get("_mask_plans", {}).pop(weight, None)
    for suffix in (MASK, PRUNED):
        layer._buffers.pop(weight + suffix, None)


def masked_weights(modules: Iterable[nn.Module]) -> list[tuple[Tensor, Tensor]]:
    """`(weight, mask)` pairs."""
    return [
        (getattr(module, name.removesuffix(MASK)), mask)
        for module in modules
        for name, mask in module._buffers.items()
        if name.endswith(MASK) and mask is not None
    ]


class MaskKeeper:
    """Masks the gradients before a step and the weights after it, whatever momentum or decay did in between."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())

    @torch.no_grad()
    def mask_gradients(self, *_: Any) -> None:
        for weight, mask in masked_weights(self.modules):
            if weight.grad is not None:
                weight.grad.mul_(mask)

    @torch.no_grad()
    def mask_weights(self, *_: Any) -> None:
        for weight, mask in masked_weights(self.modules):
            weight.mul_(mask)


def keep_masks(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Makes every step of `optimizer` leave the pruned weights exactly zero. Pruning may come before or after."""
    keeper = MaskKeeper(model)
    optimizer.register_step_pre_hook(keeper.mask_gradients)
    optimizer.register_step_post_hook(keeper.mask_weights)


def adopt_masks(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Gives the model the masks in a state dict, ours or apex's, and returns the rest, its weights masked."""
    rest = dict(state)
    for key, mask in state.items():
        path, _, name = key.rpartition(".")
        found = re.fullmatch(r"__(\w+)_mma_mask", name) or re.fullmatch(rf"(\w+){MASK}", name)
        if not found or (weight := join(path, found[1])) not in state or weight not in model.state_dict():
            continue
        layer, mask = model.get_submodule(path), rest.pop(key).bool()
        pruned = rest.pop(join(path, f"__{found[1]}_mma_pruned_p"), rest.pop(weight + PRUNED, None))
        if mask.shape != getattr(layer, found[1]).shape:
            continue  # loading its weight reports this
        record(layer, MaskPlan(layer=path, weight=found[1], pattern=LOADED, restorable=pruned is not None))
        getattr(layer, found[1] + MASK).copy_(mask)
        if pruned is not None:
            getattr(layer, found[1] + PRUNED).copy_(pruned * ~mask)
        rest[weight] = rest[weight] * mask
    return rest
