"""Carries a Plan out on a float model, in place."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from qat_harness.errors import ConfigError
from qat_harness.nn.adapters import merged
from qat_harness.nn.calling import device_of, uncompiled
from qat_harness.nn.frames import FramedForward, Handler, Handlers, Owner, needs_frame
from qat_harness.nn.frozen_norm import as_batch_norm
from qat_harness.nn.handlers import LayerCall, OperationCall, QuantizedForward, ReluCall
from qat_harness.nn.names import lineage
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.registry import kind_of, subclass_for
from qat_harness.nn.simulation import NormPlace, Simulation, runners
from qat_harness.nn.slots import slots
from qat_harness.numerics.granularity import as_stored, channels_first
from qat_harness.plan import SITE_HOLDER, LayerPlan, Plan, QuantizerPlan, Site, display_name, join
from qat_harness.spec import QuantConfig
from qat_harness.transform.observe import observe
from qat_harness.transform.operations import RELU_OPS
from qat_harness.transform.placement import place
from qat_harness.transform.pretrained_folders import save_additions_with
from qat_harness.transform.provenance import outline
from qat_harness.transform.state_hooks import add_state_hooks

# These switches send torch's transformer layers down fused paths that would bypass their children.
_FAST_PATHS = {nn.TransformerEncoderLayer: "activation_relu_or_gelu", nn.TransformerEncoder: "use_nested_tensor"}


def plan_of(model: nn.Module) -> Plan | None:
    return model.__dict__.get("_quant_plan")


def planned_quantizers(model: nn.Module) -> dict[TensorQuantizer, QuantizerPlan]:
    """Each enabled quantizer with its part of the Plan, also where `model` only holds the quantized model."""
    found: dict[TensorQuantizer, QuantizerPlan] = {}
    for module in model.modules():
        if (plan := plan_of(module)) is not None:
            held = slots(module)
            found |= {held[each.slots[0]]: each for each in plan.quantizers if each.slots[0] in held}
    return {quantizer: planned for quantizer, planned in found.items() if quantizer.enabled}


def is_portable(model: nn.Module) -> bool:
    """Whether its file can run on the fast int8 kernels of any x86 CPU."""
    plan = plan_of(model)
    bounded = all(quantizer.paired == planned.paired for quantizer, planned in planned_quantizers(model).items())
    return plan is not None and plan.portable and bounded


def in_forward_order(model: nn.Module) -> list[TensorQuantizer]:
    """Each enabled quantizer once, the activations in the order in which the example reached them."""
    plan, found = plan_of(model), slots(model)
    ordered = [found[planned.slots[0]] for planned in plan.quantizers] if plan else dict.fromkeys(found.values())
    return [quantizer for quantizer in ordered if quantizer.enabled]


def require_plain(model: nn.Module) -> None:
    """Refuses a model that quantizers cannot be put into."""
    for name, module in model.named_modules():
        if uncompiled(module) is not module:
            which = repr(name) if name else "The model"
            raise ConfigError(f"{which} is wrapped by torch.compile. Pass the plain model, and compile it afterwards.")
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise ConfigError("The model is on the meta device, so it holds no values. Build it on the CPU or a GPU.")


def quantize(model: nn.Module, config: QuantConfig | str, example_inputs: Any) -> Any:
    """Adds quantizers to `model` in place and returns it. Call `calibrate` next.

    `config` may be a preset's name. `example_inputs` (a tensor, a tuple of arguments or a dict of keywords) are run
    through the model to see what happens between its layers. The model keeps its class, signature and Parameters.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    >>> qh.quantize(model, "int8_per_channel", torch.randn(2, 3, 8, 8))[0].weight_quantizer
    TensorQuantizer(int8, axis=0, uncalibrated)
    """
    if not isinstance(config, QuantConfig):
        config = QuantConfig.preset(config) if isinstance(config, str) else QuantConfig.parse(config, "quant")
    if plan_of(model) is not None or slots(model):
        raise ConfigError("The model is already quantized. Pass a fresh float model, or a deepcopy made beforehand.")
    if config.quantizes:
        require_plain(model)
        with merged(model) as plain:
            plan = place(plain, config, observe(plain, example_inputs))
            apply_plan(plain, plan.model_copy(update={"example": outline(example_inputs)}))
    return model


def misfit(model: nn.Module, plan: Plan) -> str | None:
    """Why a Plan cannot be applied to this model, if it cannot."""
    modules = dict(model.named_modules())
    holders = [slot.rpartition(".")[0] for planned in plan.quantizers for slot in planned.slots]
    hosts = [holder.removesuffix(SITE_HOLDER).rstrip(".") for holder in holders]
    norms = [layer.batch_norm for layer in plan.layers if layer.batch_norm is not None]
    for name in (*hosts, *norms, *(site.owner for site in plan.sites)):
        if name not in modules:
            return f"it has no module {name!r}"
    for layer in plan.layers:
        module = modules[layer.name]
        if kind_of(module) is None or (layer.method == "subclass" and subclass_for(module) is None):
            return f"its {layer.name!r} is a {type(module).__name__}, which is another or an unregistered layer type"
    return None


def _convert_layer(model: nn.Module, layer: LayerPlan) -> None:
    module: Any = model.get_submodule(layer.name)
    kind = kind_of(module)
    assert kind is not None
    if weights := kind.weights(module):
        norm = None
        if layer.batch_norm is not None:
            norm = NormPlace(model.get_submodule(layer.batch_norm.rpartition(".")[0]), layer.batch_norm)
            if frozen := as_batch_norm(norm.find()):
                norm.find().eps = frozen.eps
        module.runner = Simulation(module, weights, norm, layer.integer_bias)
    if layer.method == "subclass":
        module.__class__ = kind.subclass
    elif layer.method == "wrap":
        QuantizedForward(module)


def _attach(model: nn.Module, slot: str, quantizer: TensorQuantizer) -> None:
    path, _, name = slot.rpartition(".")
    host_path, _, last = path.rpartition(".")
    host = model.get_submodule(host_path if last == SITE_HOLDER else path)
    quantizer.to(device_of(host) or device_of(model)).train(host.training)
    if last == SITE_HOLDER and not hasattr(host, SITE_HOLDER):
        host.add_module(SITE_HOLDER, nn.ModuleDict().train(host.training))
    model.get_submodule(path).add_module(name, quantizer)


def _make_room_for_smoothing(runner: Simulation) -> None:
    """So that a copy made before calibration has the same buffers."""
    layer = runner.layer
    if layer.input_quantizer.enabled and layer.input_quantizer.spec.multiplies:
        layout = runner.weights["weight"]
        ones = torch.ones(channels_first(layer.weight, layout).shape[1], device=device_of(layer))
        layer.input_quantizer.pre_quant_scale = ones
        layer.weight_quantizer.pre_quant_scale = as_stored(ones[None], layout)


def _handler(model: nn.Module, site: Site) -> Handler:
    if site.layer is not None:
        return LayerCall(model.get_submodule(site.layer))
    # All the slots of one site hang on the same module.
    slots = [slot for slot in (*site.inputs, site.output, site.feeds) if slot]
    holder = model.get_submodule(slots[0].rpartition(".")[0])
    names = {slot: slot.rpartition(".")[2] for slot in slots}
    if site.op in RELU_OPS:
        return ReluCall(holder, names[slots[0]], has_output=site.output is not None, needs_float=not site.is_relu)
    inputs = tuple(slot and names[slot] for slot in site.inputs)
    return OperationCall(holder, inputs, site.output and names[site.output])


def _open_frames(model: nn.Module, sites: tuple[Site, ...], modules: dict[str, nn.Module]) -> None:
    if not sites:
        return
    in_eval: dict[str, Handlers] = defaultdict(dict)  # by owner
    in_training: dict[str, Handlers] = defaultdict(dict)
    for site in sites:
        handler = _handler(model, site)
        if not site.only_speeds_training:
            in_eval[site.owner].setdefault(site.op, {})[site.index] = handler
        if site.train_index is not None:
            in_training[site.owner].setdefault(site.op, {})[site.train_index] = handler
    owners: dict[str, Owner] = {}
    for site in sites:
        if not site.only_speeds_training:
            owners.setdefault(site.owner, Owner(site.owner, [])).calls.append(site.name)
    with_sites = {site.owner for site in sites}
    for name, module in modules.items():
        if name in with_sites or needs_frame(module):
            computes_a_weight = "parametrizations" in name.split(".")  # which any code may read
            within = [owners[above] for above in lineage(name)[:-1] if above in owners and not computes_a_weight]
            FramedForward(module, in_eval[name], in_training[name], within)


def _only_speeds_training(handler: Handler) -> bool:
    return isinstance(handler, ReluCall) and not handler.has_output


def drop_training_sites(model: nn.Module, plan: Plan) -> None:
    """For a model that will only infer. If no other site is left, its frames go too."""
    only_feeds = all(site.only_speeds_training for site in plan.sites)
    for module in model.modules():
        if not isinstance(forward := module.__dict__.get("forward"), FramedForward):
            continue
        if only_feeds:
            forward.remove()
        for calls in forward.train_handlers.values():
            for index in [index for index, handler in calls.items() if _only_speeds_training(handler)]:
                del calls[index]


def _meets_ties(planned: QuantizerPlan, layers: dict[str, Simulation]) -> bool:
    """Whether it rounds the result of an integer layer with a BatchNorm, and all their scales are powers of two.

    The kernel then only shifts its sum, which often leaves it exactly half-way between two codes.
    """
    if planned.layout is not None or not (planned.spec.power_of_two and planned.spec.static_per_tensor):
        return False
    for slot, user in zip(planned.slots, planned.needed_by, strict=True):
        runner = layers.get(user)
        if runner is None or slot == join(user, "input_quantizer") or not runner.integer_bias:
            continue
        operands = runner.layer.input_quantizer, runner.layer.weight_quantizer
        if runner.norm_place is not None and all(each.spec.power_of_two for each in operands):
            return True
    return False


def apply_plan(model: nn.Module, plan: Plan) -> None:
    modules = {name: module for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule)}
    for layer in plan.layers:
        _convert_layer(model, layer)
    for planned in plan.quantizers:
        quantizer = TensorQuantizer(
            planned.spec,
            name=display_name(planned.slots[0]),
            shape=planned.shape,
            layout=planned.layout,
            channel_axis=planned.channel_axis,
            paired=planned.paired,
            equalizer_shape=None if planned.equalizer is None else planned.equalizer.shape,
        )
        if len(planned.slots) > 1:
            quantizer.main_slot = max(planned.slots, key=len)  # no other slot ends with this one
        for slot in planned.slots:
            _attach(model, slot, quantizer)
    layers, placed = runners(model), slots(model)
    for runner in layers.values():
        _make_room_for_smoothing(runner)
    for planned in plan.quantizers:
        if _meets_ties(planned, layers):
            placed[planned.slots[0]].restores_ties = True
    _open_frames(model, plan.sites, modules)
    for module in modules.values():
        for cls, switch in _FAST_PATHS.items():
            if isinstance(module, cls):
                setattr(module, switch, False)
    model.__dict__["_quant_plan"] = plan
    add_state_hooks(model)
    save_additions_with(model)
