"""`convert`: from a simulated model to one with integer weights."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qat_harness.errors import ConfigError, ExportError
from qat_harness.integer.linear import IntLinear, has_int8_gemm
from qat_harness.integer.runner import IntegerRunner
from qat_harness.integer.semi_structured import use_semi_structured
from qat_harness.integer.weight import PackedWeight
from qat_harness.nn.frames import FoldedForward, FramedForward, WrappedForward
from qat_harness.nn.layers import QuantLinear
from qat_harness.nn.registry import kind_of
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import quantizers, slots
from qat_harness.numerics.granularity import channels_first
from qat_harness.pattern import Pattern
from qat_harness.plan import SITE_HOLDER, LayerPlan, join
from qat_harness.sparsity.masks import forget_mask, mask_of, pattern_of
from qat_harness.transform.apply import drop_training_sites, plan_of

Packed = dict[str, dict[str, PackedWeight]]  # by layer, then by weight


def packed_weights(model: nn.Module) -> Packed:
    """Empty unless the model is converted."""
    return model.__dict__.get("_packed_weights", {})


def kernels(model: nn.Module) -> Iterator[tuple[str, PackedWeight, str]]:
    """Each packed weight's name, and the kernel that it runs on, on this machine."""
    for layer_name, weights in packed_weights(model).items():
        layer: Any = model.get_submodule(layer_name)
        for name, packed in weights.items():
            yield (
                join(layer_name, name),
                packed,
                layer.kernel if isinstance(layer, IntLinear) else layer.runner.kernel(name),
            )


def _pack(runner: Simulation, name: str, known: list[PackedWeight]) -> PackedWeight:
    layer = runner.layer
    frozen = runner.freeze(name, getattr(layer, name), layer.bias if runner.integer_bias else None)
    mask, pattern = mask_of(layer, name), pattern_of(layer, name)
    block = Pattern.parse(pattern).tile if pattern is not None and pattern.startswith("block") else None
    packed = PackedWeight.of(frozen, runner.quantizer(name), mask, block)
    for other in known:  # tied weights are stored once
        if other.packing == packed.packing and all(map(torch.equal, other.buffers(), packed.buffers())):
            return other
    return packed


def _set_grids(linear: IntLinear, runner: IntegerRunner, following: Any) -> None:
    """Where ranges are missing, as while loading, the stored state fills these in."""
    for quantizer, buffer in ((runner.layer.input_quantizer, linear.input_grid), (following, linear.output_grid)):
        if quantizer is not None and quantizer.static and quantizer.calibrated:
            grid = quantizer.grid()
            buffer[0], buffer[1] = grid.scale, 0 if grid.zero_point is None else grid.zero_point
            buffer[1] -= 128 * (buffer is linear.output_grid and bool(quantizer.spec.unsigned))


def _convert_layer(layer: Any, plan: LayerPlan, weights: dict[str, PackedWeight], following: Any) -> nn.Module:
    """Returns the layer, or the module that takes its place."""
    kind, activation, first = kind_of(layer), layer.input_quantizer.spec, next(iter(weights.values()))
    function = kind.functions[0] if kind and kind.functions and plan.method != "wrap" else ""
    gemm = has_int8_gemm(first.packing.spec, activation)
    integer_conv = gemm and function[:-2] == "conv" and first.zero_point is None and activation.block_size is None
    runner = layer.runner = IntegerRunner(layer.runner, integer_conv)
    # Attention with keys from elsewhere has other input quantizers than the one that an IntLinear takes over.
    gemm &= function in ("linear", "addmm", "multi_head_attention_forward") and not hasattr(layer, "key_quantizer")
    replaced = gemm and type(layer) is QuantLinear and not plan.weight_is_read and not hasattr(layer, SITE_HOLDER)
    replaced &= not (layer._forward_hooks or layer._forward_pre_hooks) and activation.smooth is None
    layer.packed = nn.ModuleDict(weights)
    for name, packed in weights.items() if gemm else ():
        has_bias = replaced and layer.bias is not None
        layer.packed[name] = IntLinear(packed, activation, has_bias, layer.input_quantizer._equalizer)
        _set_grids(layer.packed[name], runner, following if replaced else None)
    if replaced:
        if layer.bias is not None and (activation.dynamic or layer.input_quantizer.calibrated):
            layer.packed["weight"].bias.copy_(runner.deployed_bias(layer.weight, layer.bias))
        if "forward" in vars(layer):  # without a frame like the layer's, its arithmetic would hit its caller's sites
            FramedForward(layer.packed["weight"], {})
        return layer.packed["weight"]
    for name in weights:
        forget_mask(layer, name)
        delattr(layer, runner.slots[name])
        if name in layer._parameters and not plan.weight_is_read:
            # Takes no memory and keeps the shape. It is NaN so that a use which was never observed cannot go unnoticed.
            stand_in = (
                layer._parameters.pop(name).new_full((), torch.nan).expand(runner.packed(name).dequantized().shape)
            )
            layer.register_buffer(name, stand_in, persistent=False)
    if isinstance(layer, nn.RNNBase):
        layer._init_flat_weights()
    if runner.batch_norm is not None:
        FoldedForward(runner.batch_norm)
    return layer


def _refuse_scripting() -> None:
    raise ExportError("torch.jit.script would miss the quantizers between this model's layers. Use torch.jit.trace.")


@torch.no_grad()
def install(model: nn.Module, packed: Packed) -> nn.Module:
    """Gives a quantized model its packed weights, in place. The result differs only if the model is one layer."""
    plan, found = plan_of(model), slots(model)
    assert plan is not None
    drop_training_sites(model, plan)
    layers = {each.name: (each, model.get_submodule(each.name)) for each in plan.layers}
    replacements = {}
    for name, weights in packed.items():
        layer_plan, layer = layers[name]
        for weight, each in weights.items():
            if channels_first(getattr(layer, weight).to("meta"), each.packing.layout).shape != each.packing.shape:
                raise ConfigError(f"its {join(name, weight)} has another shape than the model's.")
            each.to(getattr(layer, weight).device)
        replacements[layer] = _convert_layer(layer, layer_plan, weights, found.get(layer_plan.feeds or ""))
    for holder in list(model.modules()):
        holder._modules.update(
            {name: replacements[child] for name, child in holder._modules.items() if child in replacements}
        )
    converted = replacements.get(model, model)
    converted.__dict__.update(_quant_plan=plan, _packed_weights=packed, _recipe=model.__dict__.get("_recipe"))
    if slots(converted) or any(
        isinstance(each.__dict__.get("forward"), WrappedForward) for each in converted.modules()
    ):
        converted.__dict__["__prepare_scriptable__"] = _refuse_scripting
    return converted.eval().requires_grad_(False)


def convert(model: nn.Module, *, semi_structured: bool = False) -> Any:
    """A new model for inference, whose quantized layers hold packed integers and run on integer kernels.

    Layers left float stay as they are. With `semi_structured`, those of them that are 2:4-pruned Linear layers in half
    precision run on a GPU's sparse tensor cores. `describe` names each layer's kernel.
    """
    plan, converted = plan_of(model), copy.deepcopy(model).eval()
    if packed_weights(model):
        raise ExportError("The model is already converted.")
    if plan is None and not semi_structured:
        raise ExportError("The model has no integer weights to convert to. Call qh.quantize and qh.calibrate first.")
    for quantizer in quantizers(converted):
        if not quantizer.spec.integer:
            raise ExportError(f"{quantizer.name} is {quantizer.spec.format}, and qh.convert makes only integer models.")
    if plan is not None:
        static = [quantizer for quantizer in quantizers(converted) if quantizer.static]
        if static and not any(quantizer.calibrated for quantizer in static):
            static[0].grid()  # raises the error that says to calibrate
        found, packed, known = runners(converted), Packed(), list[PackedWeight]()
        for layer in plan.layers:
            runner = found.get(layer.name)
            if runner is None or layer.derived_weight or not runner.layer.weight_quantizer.enabled:
                continue
            if not runner.layer.input_quantizer.static or runner.layer.input_quantizer.calibrated:
                packed[layer.name] = {name: _pack(runner, name, known) for name in runner.weights}
                known += packed[layer.name].values()
        converted = install(converted, packed)
    return use_semi_structured(converted) if semi_structured else converted
