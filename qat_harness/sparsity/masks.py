"""Masks as buffers beside the weights, and the optimizer hooks that keep pruned weights at zero.

The buffers have apex's names, so state dicts and pruned models pass between the two in both directions.
"""

import functools
import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from qat_harness.numerics.shards import local, spread_like
from qat_harness.plan import MASK, MaskPlan, join
from qat_harness.transform.pretrained_folders import is_pretrained, save_additions_with

PRUNED = "__{}_mma_pruned_p"  # what pruning removed, if that was asked for
LOADED = "loaded"  # in place of a pattern's name: the mask was made elsewhere
_MASK_NAME = re.compile(MASK.format(r"(\w+)"))


def is_mask_state(key: str) -> bool:
    return key.endswith((MASK.partition("{}")[2], PRUNED.partition("{}")[2]))


def _masks(layer: nn.Module) -> dict[str, Tensor]:
    """The layer's own masks, by the name of their weight."""
    masks = {}
    for name, mask in layer._buffers.items():
        match = name.startswith("__") and _MASK_NAME.fullmatch(name)
        if match and mask is not None:
            masks[match[1]] = mask
    return masks


def _plans(layer: nn.Module) -> dict[str, MaskPlan]:
    foreign = {
        weight: MaskPlan(layer="", weight=weight, pattern=LOADED, restorable=PRUNED.format(weight) in layer._buffers)
        for weight in _masks(layer)
    }
    return foreign | layer.__dict__.get("_mask_plans", {})


def mask_plans(model: nn.Module) -> tuple[MaskPlan, ...]:
    """Every weight that pruning looked at, skipped ones included. Records stay with their layers."""
    return tuple(plan.changed(layer=name) for name, module in model.named_modules() for plan in _plans(module).values())


def record(layer: nn.Module, plan: MaskPlan) -> None:
    """Notes the plan on its layer and, unless the weight is skipped, gives it a mask that keeps everything."""
    layer.__dict__.setdefault("_mask_plans", {})[plan.weight] = plan
    if plan.skipped is None:
        weight = getattr(layer, plan.weight).detach()
        if MASK.format(plan.weight) not in layer._buffers:
            layer.register_buffer(MASK.format(plan.weight), torch.ones_like(weight, dtype=torch.bool))
        if plan.restorable and pruned_values(layer, plan.weight) is None:
            layer.register_buffer(PRUNED.format(plan.weight), torch.zeros_like(weight))


def mask_of(layer: nn.Module, weight: str) -> Tensor | None:
    return layer._buffers.get(MASK.format(weight))


def pattern_of(layer: nn.Module, weight: str) -> str | None:
    return None if mask_of(layer, weight) is None else _plans(layer)[weight].pattern


def pruned_values(layer: nn.Module, weight: str) -> Tensor | None:
    return layer._buffers.get(PRUNED.format(weight))


def regrown(layer: nn.Module, weight: str) -> int:
    """How many of the values that its mask removes are not zero."""
    mask = mask_of(layer, weight)
    return 0 if mask is None else int((getattr(layer, weight).detach().ne(0) & ~mask.bool()).sum())


def forget_mask(layer: nn.Module, weight: str) -> None:
    layer.__dict__.get("_mask_plans", {}).pop(weight, None)
    for name in (MASK, PRUNED):
        layer._buffers.pop(name.format(weight), None)


def masked_weights(modules: Iterable[nn.Module]) -> list[tuple[Tensor, Tensor]]:
    """`(weight, mask)` pairs."""
    return [(getattr(module, name), mask) for module in modules for name, mask in _masks(module).items()]


def expect_masks(model: nn.Module, state: dict[str, Any]) -> None:
    """Gives the model a buffer for each mask in a state dict, so that loading it brings the masks along."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for key in state:
        path, _, name = key.rpartition(".")
        found = _MASK_NAME.fullmatch(name)
        if found and join(path, found[1]) in own:
            restorable = join(path, PRUNED.format(found[1])) in state
            plan = MaskPlan(layer=path, weight=found[1], pattern=LOADED, restorable=restorable)
            record(model.get_submodule(path), plan)


def _apply(mask: Tensor, tensor: Tensor) -> None:
    # On a CPU, bytes multiply three times as fast as bools.
    local(tensor).mul_(local(spread_like(mask.view(torch.uint8), tensor)))


class MaskKeeper:
    """Masks the gradients before a step and the weights after it, whatever momentum or decay did in between."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [module for module in model.modules() if module._parameters]

    @torch.no_grad()
    def mask_gradients(self, *_: Any) -> None:
        for weight, mask in masked_weights(self.modules):
            if weight.grad is not None:
                _apply(mask, weight.grad)

    @torch.no_grad()
    def mask_weights(self, only_trained: bool = False) -> None:
        for weight, mask in masked_weights(self.modules):
            if weight.requires_grad or not only_trained:
                _apply(mask, weight)

    def after_step(self, *_: Any) -> None:
        self.mask_weights(only_trained=True)


def keep_masks(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Makes every step of `optimizer` leave the pruned weights exactly zero. Pruning may come before or after.

    >>> model = qh.prune(nn.Linear(16, 8))
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> qh.keep_masks(model, optimizer)
    """
    keeper = MaskKeeper(model)
    optimizer.register_step_pre_hook(keeper.mask_gradients)
    optimizer.register_step_post_hook(keeper.after_step)


@functools.cache
def _trained_models() -> weakref.WeakSet[nn.Module]:
    """After a step of any optimizer, those that have run in train mode since the last one are masked."""
    models = weakref.WeakSet[nn.Module]()

    def mask(*_: Any) -> None:
        while models:
            MaskKeeper(models.pop()).after_step()

    register_optimizer_step_post_hook(mask)
    return models


def _note_training(model: nn.Module, _: Any) -> None:
    if model.training and not torch.compiler.is_exporting():
        _trained_models().add(model)


def serve_trainer(model: nn.Module) -> None:
    """Hugging Face's Trainer makes its own optimizer, so that library's models keep their masks unasked."""
    if is_pretrained(model) and masked_weights(model.modules()):
        save_additions_with(model)
        if _note_training not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_note_training)
