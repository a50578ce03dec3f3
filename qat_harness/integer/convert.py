"""`convert`: from a simulated model to one with integer weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.arithmetic import sums_in_integers
from qat_harness.errors import ConfigError, ExportError, UnsupportedError
from qat_harness.integer.coding import CodingForward
from qat_harness.integer.deferred import DeferringForward
from qat_harness.integer.linear import IntLinear
from qat_harness.integer.runner import IntegerRunner
from qat_harness.integer.semi_structured import use_semi_structured
from qat_harness.integer.weight import PackedWeight
from qat_harness.models.recipe import recipe_of, remember
from qat_harness.nn.adapters import merged
from qat_harness.nn.calling import copied
from qat_harness.nn.frames import FoldedForward, FramedForward, WrappedForward
from qat_harness.nn.freezing import FrozenWeight, freeze
from qat_harness.nn.layers import QuantLinear
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.registry import kind_of
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import quantizers, slots
from qat_harness.numerics.granularity import channels_first
from qat_harness.pattern import Pattern
from qat_harness.plan import SITE_HOLDER, LayerPlan, Plan, join
from qat_harness.soundness import deployable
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
            kernel = layer.kernel if isinstance(layer, IntLinear) else layer.runner.kernel(name)
            yield join(layer_name, name), packed, kernel


def _pack(runner: Simulation, name: str, frozen: FrozenWeight, known: list[PackedWeight]) -> PackedWeight:
    mask, pattern = mask_of(runner.layer, name), pattern_of(runner.layer, name)
    block = Pattern.parse(pattern).tile if pattern is not None and pattern.startswith("block") else None
    packed = PackedWeight.of(frozen, runner.quantizer(name), mask, block)
    for other in known:  # tied weights are stored once
        if other.packing == packed.packing and all(map(torch.equal, other.buffers(), packed.buffers())):
            return other
    return packed


def _pack_all(model: nn.Module, plan: Plan) -> Packed:
    """A weight that its layer's forward reworks stays simulated."""
    static = [quantizer for quantizer in quantizers(model) if quantizer.static]
    if static and not any(quantizer.calibrated for quantizer in static):
        static[0].grid()  # raises the error that says to calibrate
    frozen, layers = freeze(model), runners(model)
    packed: Packed = {}
    known: list[PackedWeight] = []
    for name in (layer.name for layer in plan.layers if not layer.derived_weight and frozen.get(layer.name)):
        packed[name] = {weight: _pack(layers[name], weight, each, known) for weight, each in frozen[name].items()}
        known += packed[name].values()
    return packed


def _set_grid(buffer: Tensor, quantizer: TensorQuantizer | None, shift: int = 0) -> None:
    """Where the range is missing, as while loading, the stored state fills the buffer in."""
    if quantizer is not None and quantizer.static and quantizer.calibrated:
        grid = quantizer.grid()
        buffer[0] = grid.scale
        buffer[1] = (0 if grid.zero_point is None else grid.zero_point) - shift


def _is_replaceable(layer: Any, plan: LayerPlan) -> bool:
    """Whether an `IntLinear` can take the layer's place, as nothing else hangs on it."""
    has_hooks = bool(layer._forward_hooks or layer._forward_pre_hooks)
    holds_quantizers = hasattr(layer, SITE_HOLDER) or hasattr(layer, "output_quantizer")
    is_needed = plan.weight_is_read or holds_quantizers or layer.input_quantizer.spec.multiplies
    return type(layer) is QuantLinear and not has_hooks and not is_needed


def _replacement(layer: Any, packed: PackedWeight, following: TensorQuantizer | None) -> IntLinear:
    quantizer = layer.input_quantizer
    linear = IntLinear(packed, quantizer.spec, layer.bias is not None, quantizer.factors)
    _set_grid(linear.input_grid, quantizer)
    _set_grid(linear.output_grid, following, shift=128 if following is not None and following.spec.unsigned else 0)
    if layer.bias is not None and (quantizer.spec.dynamic or quantizer.calibrated):
        linear.get_buffer("bias").copy_(layer.runner.deployed_bias(layer.weight, layer.bias))
    if "forward" in vars(layer):  # without a frame like the layer's, its arithmetic would hit its caller's sites
        FramedForward(linear, {})
    return linear


def _drop_float_weight(layer: Any, name: str, is_read: bool) -> None:
    forget_mask(layer, name)
    delattr(layer, layer.runner.slots[name])
    if name in layer._parameters and not is_read:
        # Takes no memory and keeps the shape. It is NaN so that a use which was never observed cannot go unnoticed.
        weight = layer._parameters.pop(name)
        layer.register_buffer(name, weight.new_full((), torch.nan).expand(weight.shape), persistent=False)


def _convert_layer(
    layer: Any, plan: LayerPlan, weights: dict[str, PackedWeight], following: TensorQuantizer | None
) -> nn.Module:
    """Returns the layer, or the module that takes its place."""
    kind, activation, first = kind_of(layer), layer.input_quantizer.spec, next(iter(weights.values()))
    function = kind.functions[0] if kind and kind.functions and plan.method != "wrap" else ""
    is_integer = sums_in_integers(first.packing.spec, activation)
    is_conv = function[:-2] == "conv" and first.zero_point is None and activation.block_size is None
    # Attention with keys from elsewhere has other input quantizers than the one that an IntLinear takes over.
    is_gemm = function in ("linear", "addmm", "multi_head_attention_forward") and not hasattr(layer, "key_quantizer")
    layer.runner = IntegerRunner(layer.runner, integer_conv=is_integer and is_conv)
    layer.packed = nn.ModuleDict(weights)
    if is_integer and is_gemm:
        if _is_replaceable(layer, plan):
            return _replacement(layer, first, following)
        for name, packed in weights.items():
            layer.packed[name] = IntLinear(packed, activation, has_bias=False, equalizer=layer.input_quantizer.factors)
            _set_grid(layer.packed[name].input_grid, layer.input_quantizer)
    for name in weights:
        _drop_float_weight(layer, name, plan.weight_is_read)
    if isinstance(layer, nn.RNNBase):
        layer._init_flat_weights()
    if layer.runner.batch_norm is not None:
        FoldedForward(layer.runner.batch_norm)
    return layer


def _pass_codes(model: nn.Module) -> None:
    """Lets its integer convolutions hand codes on, if it has any."""
    if any(isinstance(runner, IntegerRunner) and runner.integer_conv for runner in runners(model).values()):
        DeferringForward(model)
        for quantizer in filter(CodingForward.serves, quantizers(model)):
            CodingForward(quantizer)


def _refuse_scripting() -> None:
    raise ExportError("torch.jit.script would miss the quantizers between this model's layers. Use torch.jit.trace.")


@torch.no_grad()
def install(model: nn.Module, packed: Packed) -> nn.Module:
    """Gives a quantized model its packed weights, in place. The result differs only if the model is one layer."""
    plan, found, recipe = plan_of(model), slots(model), recipe_of(model)
    assert plan is not None
    drop_training_sites(model, plan)
    layers = {each.name: (each, model.get_submodule(each.name)) for each in plan.layers}
    replacements: dict[Any, nn.Module] = {}
    for name, weights in packed.items():
        layer_plan, layer = layers[name]
        for weight, each in weights.items():
            if channels_first(getattr(layer, weight).to("meta"), each.packing.layout).shape != each.packing.shape:
                raise ConfigError(f"its {join(name, weight)} has another shape than the model's.")
            each.to(getattr(layer, weight).device)
        replacements[layer] = _convert_layer(layer, layer_plan, weights, found.get(layer_plan.feeds or ""))
    for holder in list(model.modules()):
        for name, child in holder._modules.items():
            holder._modules[name] = replacements.get(child, child)
    converted = replacements.get(model, model)
    converted.__dict__.update(_quant_plan=plan, _packed_weights=packed)
    remember(converted, recipe)
    _pass_codes(converted)
    has_frames = any(isinstance(each.__dict__.get("forward"), WrappedForward) for each in converted.modules())
    if has_frames or slots(converted):
        converted.__dict__["__prepare_scriptable__"] = _refuse_scripting
    return converted.eval().requires_grad_(False)


@torch.inference_mode(False)  # so that its tensors count their writes, which `Prepared` needs
def convert(model: nn.Module, *, semi_structured: bool = False) -> Any:
    """A new model for inference, whose quantized layers hold packed integers and run on integer kernels.

    Layers left float stay as they are. With `semi_structured`, those of them that are 2:4-pruned Linear layers in half
    precision run on a GPU's sparse tensor cores. `describe` names each layer's kernel.

    >>> x = torch.randn(8, 16)
    >>> model = qh.calibrate(qh.quantize(nn.Linear(16, 4), "int8_per_channel", x), [x])
    >>> qh.convert(model).packed.codes.dtype
    torch.int8
    """
    with merged(model) as plain:
        model = deployable(plain)
        plan, converted = plan_of(model), copied(model).eval()
    if packed_weights(converted):
        raise ExportError("The model is already converted.")
    if plan is None and not semi_structured:
        raise UnsupportedError(
            "The model has no integer weights to convert to. Call qh.quantize and qh.calibrate first."
        )
    for quantizer in quantizers(converted):
        if not quantizer.spec.integer:
            raise UnsupportedError(
                f"{quantizer.name} is {quantizer.spec.format}, and qh.convert makes only integer models."
            )
    if plan is not None:
        converted = install(converted, _pack_all(converted, plan))
    return use_semi_structured(converted) if semi_structured else converted
