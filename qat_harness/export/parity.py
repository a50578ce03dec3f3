"""Compares an exported graph with the simulation and, if they disagree, finds where that begins."""

from collections.abc import Callable

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from qat_harness.export.onnx_qdq import QUANTIZER_KEY
from qat_harness.export.runtime import Session
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.slots import quantizers

# A value on a rounding tie may take either code, and later layers spread that: exact equality cannot be asked for.
_TOLERANCE = 0.05


def relative_error(found: Tensor, expected: Tensor) -> float:
    if found.numel() != expected.numel():
        return float("inf")
    found, expected = found.double().flatten(), expected.double().flatten()
    kept = expected.isfinite()
    error = (found[kept] - expected[kept]).norm() / expected[kept].norm().clamp_min(1e-30)
    return float(error.nan_to_num(torch.inf))


def first_divergence(graph: bytes, model: nn.Module, simulate: Callable[[], object], feeds: dict[str, Tensor]) -> str:
    """The first activation quantizer at which the file is off by more than rounding ties explain."""
    simulated: dict[str, Tensor] = {}

    def keep(quantizer: TensorQuantizer, _: object, output: Tensor) -> None:
        simulated.setdefault(quantizer.name, quantizer.equalized(output).clone())

    hooks = [quantizer.register_forward_hook(keep) for quantizer in quantizers(model) if quantizer.layout is None]
    try:
        simulate()
    finally:
        for hook in hooks:
            hook.remove()
    probed = onnx.load_from_string(graph)
    marked = [(p.value, node) for node in probed.graph.node for p in node.metadata_props if p.key == QUANTIZER_KEY]
    outputs = {name: node.output[0] for name, node in reversed(marked)}
    del probed.graph.output[:]
    probed.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs.values())
    deployed = dict(zip(outputs, Session(probed.SerializeToString())(feeds), strict=True)) if outputs else {}
    for name, expected in simulated.items():
        if name not in deployed or relative_error(deployed[name], expected) > _TOLERANCE / 2:
            return name
    return "the layers after the last activation quantizer"


def disagreement(
    graph: bytes, model: nn.Module, simulate: Callable[[], list[Tensor]], feeds: dict[str, Tensor], always: bool
) -> str | None:
    """A sentence if the outputs differ by more than rounding ties explain, or `always`."""
    error = max(map(relative_error, Session(graph)(feeds), simulate()), default=0.0)
    if error <= _TOLERANCE and not always:
        return None
    where = first_divergence(graph, model, simulate, feeds)
    return f"The export differs from the simulation by {error:.1%} of the output's norm, beginning at {where}."
