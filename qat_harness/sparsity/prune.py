"""Decides which weights can be pruned, and prunes them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from qat_harness.errors import ConfigError
from qat_harness.nn.adapters import merged
from qat_harness.nn.calling import Forward
from qat_harness.nn.names import depth_of_match, require_match
from qat_harness.nn.registry import kind_of
from qat_harness.numerics.granularity import as_stored, channels_first
from qat_harness.numerics.paging import make_writable
from qat_harness.pattern import Pattern
from qat_harness.plan import Layout, MaskPlan
from qat_harness.sparsity.apex import apex_masks
from qat_harness.sparsity.by_error import prune_by_error
from qat_harness.sparsity.masks import MASK, mask_of, mask_plans, pruned_values, record, serve_trainer
from qat_harness.sparsity.patterns import mask_for
from qat_harness.sparsity.permute import permute_channels

Names = Sequence[str] | str


def plan_masks(
    model: nn.Module, pattern: Pattern, include: Names = (), exclude: Names = (), aligned: bool = True
) -> list[MaskPlan]:
    """A plan for each weight of each known layer, with the reason if it is skipped."""
    include = [include] if isinstance(include, str) else list(include)
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    modules = dict(model.named_modules())
    for key, names in (("include", include), ("exclude", exclude)):
        for name in names:
            require_match(name, list(modules), f"{key}: {name!r}")

    plans = []
    skipped_by = {}  # a layer's name, by the id of its weight
    for name, module in modules.items():
        kind = kind_of(module)
        if kind is None:
            continue
        for weight, layout in kind.weights(module).items():
            stored = module._parameters.get(weight)
            if not kind.prunable:
                reason: str | None = f"{type(module).__name__} layers have no sparse kernels"
            elif any(depth_of_match(each, name) is not None for each in exclude):
                reason = "excluded by name"
            elif include and all(depth_of_match(each, name) is None for each in include):
                reason = "not among the included layers"
            elif stored is None:
                reason = "its weight is computed, not stored"
            else:
                outputs, inputs = channels_first(stored.to("meta"), layout).shape[:2]
                reason = pattern.objection(outputs, inputs, aligned)
            if reason is not None:
                skipped_by[id(stored)] = name
            plans.append(MaskPlan(layer=name, weight=weight, pattern=pattern.name, skipped=reason))
    for index, plan in enumerate(plans):
        tied = skipped_by.get(id(modules[plan.layer]._parameters.get(plan.weight)))
        if plan.skipped is None and tied is not None:
            plans[index] = plan.changed(skipped=f"tied to {tied}, which is not pruned")
    return plans


@torch.no_grad()
def set_masks(model: nn.Module, plans: Sequence[MaskPlan], choose: Callable[[Tensor], Tensor]) -> None:
    """Masks each planned weight by `choose`, which sees it as `(outputs, inputs, ...)`."""
    chosen: dict[int, tuple[Tensor, Tensor]] = {}  # tied weights get one mask
    for plan in plans:
        layer = model.get_submodule(plan.layer)
        if plan.skipped is not None:
            if mask_of(layer, plan.weight) is None:
                record(layer, plan)
            continue
        record(layer, plan)
        weight = getattr(layer, plan.weight)
        pruned = pruned_values(layer, plan.weight)
        if id(weight) not in chosen:
            dense = weight.clone() if pruned is None else weight + pruned.to(weight.device)
            kind = kind_of(layer)
            layout = kind.weights(layer).get(plan.weight, Layout()) if kind else Layout()
            chosen[id(weight)] = dense, as_stored(choose(channels_first(dense, layout)).bool(), layout)
        dense, mask = chosen[id(weight)]
        layer.get_buffer(MASK.format(plan.weight)).copy_(mask)
        weight.copy_(dense.masked_fill(~mask, 0))
        if pruned is not None:
            pruned.copy_(dense.masked_fill(mask, 0))


def prune(
    model: nn.Module,
    pattern: str = "m4n2_1d",
    *,
    include: Names = (),
    exclude: Names = (),
    aligned: bool = True,
    fraction: float = 0.5,
    restorable: bool = False,
    permute: bool = False,
    permute_effort: float = 1.0,
    example_inputs: Any = None,
    backend: Literal["builtin", "apex"] = "builtin",
    batches: Iterable[Any] | None = None,
    forward: Forward | None = None,
) -> Any:
    """Zeroes the smallest weights in place, gives each pruned layer a mask, and returns the model.

    `pattern` is N:M along the input channels (`m4n2_1d`), along inputs and outputs (`m4n2_2d_best`), or blocks
    (`block1x4`) pruned up to `fraction`. `include` and `exclude` hold names, parents' names or globs. `aligned` skips
    N:M layers whose outputs are no multiple of 8 or inputs no multiple of 16, as apex does. `restorable` keeps the
    pruned values, which then compete again when `prune` is called anew. `permute` first reorders the channels of a
    float model to suit 2:4, and needs `example_inputs`. Use `keep_masks` to train the result.

    With `batches` and perhaps `forward`, as for `calibrate`, it prunes the weights that cost each layer's output least,
    and changes the others to make up for them, as SparseGPT does.

    >>> layer = qh.prune(nn.Linear(16, 8))  # the weight is (outputs, inputs)
    >>> int(layer.weight[0, :4].count_nonzero())
    2
    """
    parsed = Pattern.parse(pattern, fraction)
    if backend not in ("builtin", "apex"):
        raise ConfigError(f"The backend is {backend!r}; it must be builtin or apex.")
    if permute and (parsed.name != "m4n2_1d" or example_inputs is None):
        raise ConfigError("permute needs the pattern m4n2_1d, and example_inputs to follow the channels with.")
    if batches is not None and restorable:
        raise ConfigError("With batches, the kept weights make up for the pruned ones, so those are not restorable.")
    choose = apex_masks(parsed.name) if backend == "apex" else partial(mask_for, parsed)
    with merged(model) as plain:
        plans = plan_masks(plain, parsed, include, exclude, aligned)
        make_writable(plain)
        notes = permute_channels(plain, plans, example_inputs, permute_effort) if permute else {}
        plans = [plan.changed(restorable=restorable, permutation=notes.get(plan.layer, "")) for plan in plans]
        if batches is not None:
            prune_by_error(plain, plans, parsed, batches, forward, example_inputs)
        set_masks(plain, plans, choose)
        serve_trainer(plain)
    return model


def _active(model: nn.Module) -> list[MaskPlan]:
    return [plan for plan in mask_plans(model) if plan.skipped is None]


def recompute_masks(model: nn.Module, pattern: Pattern) -> None:
    """Chooses anew for the weights that have masks. Pruned values that were kept compete with the trained ones."""
    set_masks(model, _active(model), partial(mask_for, pattern))


def restore_pruned(model: nn.Module) -> None:
    """Puts back the values that `prune(..., restorable=True)` removed. The masks then keep everything.

    >>> layer = qh.prune(nn.Linear(16, 8), restorable=True)
    >>> qh.restore_pruned(layer)
    >>> int(layer.weight.count_nonzero())
    128
    """
    plans = _active(model)
    for plan in plans:
        if pruned_values(model.get_submodule(plan.layer), plan.weight) is None:
            raise ConfigError(f"The pruned values of {plan.layer} were not kept. Prune with restorable=True.")
    set_masks(model, plans, torch.ones_like)
