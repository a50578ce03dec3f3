"""The size that a model's tensors need when packed. This is a count, not the size of any file."""

import math

from torch import nn

from qat_harness.nn.simulation import runners
from qat_harness.pattern import Pattern
from qat_harness.plan import MASK
from qat_harness.sparsity.masks import LOADED, mask_plans


def _position_bits(name: str, elements: int, kept: int) -> float:
    """N:M stores each kept weight's place in its group, and blocks store a 16-bit column for each kept block."""
    if name == LOADED:
        return elements
    pattern = Pattern.parse(name)
    if pattern.keep is not None:
        return min(kept * math.ceil(math.log2(pattern.tile[1])), elements)
    return 16 * kept / math.prod(pattern.tile)


def theoretical_size(model: nn.Module) -> dict[str, float]:
    """`packed_bytes` counts codes, scales, zero points, sparsity metadata and float parameters, tied weights once."""
    parameters = {id(each): each for name, each in model.named_parameters() if not name.endswith("log_gain")}
    bits, extra = {key: 8 * each.itemsize for key, each in parameters.items()}, dict.fromkeys(parameters, 0.0)
    kept = {key: each.numel() for key, each in parameters.items()}
    for runner in runners(model).values():
        for name in runner.weights:
            quantizer, weight = runner.quantizer(name), runner.layer._parameters.get(name)
            if weight is not None and quantizer.enabled:
                bits[id(weight)] = quantizer.codec.code_bits
                extra[id(weight)] = quantizer.codec.scale_bits(quantizer.arranged(weight.to("meta")))
    positions = {}
    for plan in mask_plans(model):
        layer = model.get_submodule(plan.layer)
        if plan.skipped is None:
            key, mask = id(getattr(layer, plan.weight)), layer.get_buffer(MASK.format(plan.weight))
            kept[key] = int(mask.sum())
            positions[key] = _position_bits(plan.pattern, mask.numel(), kept[key])
    count = sum(each.numel() for each in parameters.values())
    packed = sum(kept[key] * bits[key] + extra[key] for key in parameters) + sum(positions.values())
    return {
        "parameters": count,
        "sparsity": 1 - sum(kept.values()) / max(count, 1),
        "packed_bytes": math.ceil(packed / 8),
        "float_bytes": sum(each.nbytes for each in parameters.values()),
    }
