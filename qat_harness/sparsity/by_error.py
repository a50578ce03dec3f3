"""SparseGPT (Frantar and Alistarh, 2023): prunes what costs a layer's output least, and the rest makes up for it."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.calibration.blocks import Block, blocks
from qat_harness.errors import ConfigError
from qat_harness.methods.compensation import Moments, as_matrices, as_weight, compensate
from qat_harness.methods.lattice import tied_weights
from qat_harness.nn.calling import Forward, copied, evaluating
from qat_harness.nn.slots import disabled
from qat_harness.numerics.granularity import as_stored, channels_first
from qat_harness.pattern import Pattern
from qat_harness.plan import MaskPlan
from qat_harness.sparsity.patterns import mask_for
from qat_harness.spec import QuantConfig
from qat_harness.transform.apply import plan_of, quantize

_WATCHED = {"target": "layers", "weight": {"num_bits": 16}, "activation": {"enabled": False}}


def _pruned(block: Block, pattern: Pattern) -> Tensor:
    """N:M masks are chosen group by group, from the weights as they then are. Other patterns are chosen first."""
    layout, moments = block.runner.weights["weight"], Moments.of(block)
    quantizer = block.runner.quantizer("weight")
    weight = channels_first(quantizer.equalized(quantizer.prepared(block.runner.layer.weight)), layout).float()
    matrices = as_matrices(weight, layout.groups)
    matrices = moments.correcting(matrices)(matrices)
    factor = moments.handing_on(torch.arange(matrices.shape[1], device=weight.device))
    ease, (height, width) = factor.diagonal(dim1=1, dim2=2)[..., None], pattern.tile
    kept = as_matrices(mask_for(pattern, as_weight(matrices / ease, weight)), layout.groups).clone()
    chooses_late = height == 1 and pattern.fraction is None and weight.shape[1] % width == 0

    def settle(at: int, pending: Tensor) -> Tensor:
        if chooses_late and at % width == 0:
            costs = (pending[:, :width] / ease[:, at : at + width]).mT
            kept[:, at : at + width] = mask_for(pattern, costs.flatten(0, 1)).view(costs.shape).mT
        return pending[:, 0] * kept[:, at]

    settled = as_stored(as_weight(compensate(matrices, factor, settle, width) * kept, weight), layout)
    return quantizer.unequalized(settled) / quantizer.prepared(torch.ones_like(settled))


@torch.no_grad()
def prune_by_error(
    model: nn.Module,
    plans: Sequence[MaskPlan],
    pattern: Pattern,
    batches: Iterable[Any],
    forward: Forward | None,
    example_inputs: Any,
) -> None:
    """Gives each planned weight that the batches reach its zeros, by which a mask then goes."""
    if not (listed := list(batches)):
        raise ConfigError("`batches` is empty, so it cannot choose the masks.")
    watched = model
    if plan_of(model) is None:  # the walk needs quantized layers, so a twin with the same Parameters gets them
        example = listed[0] if example_inputs is None else example_inputs
        watched = quantize(copied(model, model.parameters()), QuantConfig.parse(_WATCHED), example)
    planned = {model.get_submodule(plan.layer)._parameters.get(plan.weight) for plan in plans if plan.skipped is None}
    planned -= tied_weights(model)
    with evaluating(watched), disabled(watched), closing(blocks(watched, copied(watched), listed, forward)) as walk:
        for block in walk:
            if block.calls and (weight := block.runner.layer.weight) in planned:
                with torch.autocast(weight.device.type, enabled=False):
                    weight.copy_(_pruned(block, pattern))
