"""Each layer's quantizers as a compressed-tensors scheme, or the reason why they make none."""

from typing import Any

import torch
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from torch import nn

from qat_harness.errors import ExportError
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import quantizers
from qat_harness.plan import Absorber
from qat_harness.spec import QuantSpec
from qat_harness.targets.language_models import config_of
from qat_harness.transform.apply import plan_of

_E4M3 = torch.float8_e4m3fn
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
_BLOCK_FLOATS: dict[str, dict[str, Any]] = {
    "mxfp4": _MX,
    "mxfp4_even": _MX,
    "nvfp4": {"type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": _E4M3, "zp_dtype": _E4M3},
}
_TYPES = {"int": "int", "fp8_e4m3": "float"}


def _refusal(why: str) -> ExportError:
    return ExportError(f"export=compressed_tensors cannot hold this model: {why}.")


def has_zero_point(spec: QuantSpec) -> bool:
    """Its codes are all signed, so our unsigned ones need one too."""
    return bool(spec.unsigned) or not spec.symmetric


def _strategy(quantizer: TensorQuantizer) -> dict[str, Any]:
    spec, is_weight = quantizer.spec, quantizer.layout is not None
    if spec.block_size == -1 or (is_weight and spec.axis == 0 and spec.block_size is None):
        return {"strategy": "channel" if is_weight else "token"}
    if spec.block_size is not None:
        return {"strategy": "group", "group_size": spec.block_size}
    if spec.axis is not None:
        raise _refusal(f"{quantizer.name} has scales along axis {spec.axis}. Set that axis to null")
    return {"strategy": "tensor"}


def _arguments(quantizer: TensorQuantizer, inputs: int) -> QuantizationArgs | None:
    spec = quantizer.spec
    if not spec.enabled:
        return None
    if spec.format not in (*_BLOCK_FLOATS, *_TYPES) or spec.num_bits > 8:
        raise _refusal(f"{quantizer.name} is {spec.label}, and it has integers up to 8 bits, FP8 E4M3, NVFP4 and MXFP4")
    kind: dict[str, Any] = _BLOCK_FLOATS.get(spec.format) or {"type": _TYPES[spec.format]} | _strategy(quantizer)
    if inputs % kind.get("group_size", 1):
        raise _refusal(f"{quantizer.name} has {inputs} inputs, which its blocks of {kind['group_size']} do not divide")
    dynamic: Any = quantizer.layout is None and ("local" if kind["strategy"] == "tensor_group" else spec.dynamic)
    return QuantizationArgs(num_bits=spec.num_bits, symmetric=not has_zero_point(spec), dynamic=dynamic, **kind)


def sole_absorber(model: nn.Module, layer: str) -> Absorber | None:
    """The norm that can take on the factors which this one layer's input is multiplied by."""
    plan, layers = plan_of(model), runners(model)
    for absorber in plan.absorbers if plan else ():
        if absorber.readers == (layer,) and absorber.parameters[0].rpartition(".")[0] not in layers:
            return absorber
    return None


def _scheme(model: nn.Module, name: str, runner: Simulation) -> QuantizationScheme | None:
    layer = runner.layer
    is_head = layer is getattr(model, "get_output_embeddings")()  # noqa: B009
    if isinstance(layer, nn.Embedding) or (is_head and not layer.input_quantizer.enabled):
        return None
    if not isinstance(layer, nn.Linear) or not layer.weight_quantizer.enabled:
        raise _refusal(f"it quantizes Linear layers along with their weights, and {name} is none of those")
    if layer.input_quantizer.pre_quant_scale is not None and sole_absorber(model, name) is None:
        raise _refusal(
            f"the input of {name} is multiplied by smoothing factors, which no norm before it can take on. "
            "Use quant.activation.smooth=auto or, for none, quant.activation.calibrator=max quant.target=layers"
        )
    weights, inputs = (_arguments(each, layer.in_features) for each in (layer.weight_quantizer, layer.input_quantizer))
    scheme = QuantizationScheme(targets=[], weights=weights, input_activations=inputs)
    return scheme.model_copy(update={"format": infer_module_format(nn.Linear, scheme)})


def schemes(model: nn.Module) -> dict[str, QuantizationScheme]:
    """By layer. Servers expect the embedding in float, and the head too unless its input is quantized."""
    config_of(model, "compressed_tensors")
    layers = runners(model)
    own = {each for runner in layers.values() for each in (runner.layer.input_quantizer, runner.layer.weight_quantizer)}
    if others := [each.name for each in quantizers(model) if each not in own]:
        raise _refusal(f"it quantizes only the inputs and weights of layers, not {others[0]}. Set quant.target=layers")
    found = {name: _scheme(model, name, runner) for name, runner in layers.items()}
    return {name: scheme for name, scheme in found.items() if scheme is not None}
