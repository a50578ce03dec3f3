"""Whether a Plan still describes the model that it was applied to, which its user may have changed since."""

import warnings
from typing import Any

from torch import nn

from qat_harness.errors import ConfigError, HarnessWarning
from qat_harness.nn.calling import uncompiled
from qat_harness.nn.folding import BatchNorm
from qat_harness.nn.frames import FramedForward, needs_frame
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation
from qat_harness.nn.slots import slots
from qat_harness.numerics.granularity import channels_first
from qat_harness.plan import SITE_HOLDER, LayerPlan, Note, Plan, display_name
from qat_harness.transform.apply import plan_of


def _at(model: nn.Module, name: str) -> Any:
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def _is_in_place(model: nn.Module, layer: LayerPlan) -> bool:
    module = _at(model, layer.name)
    return module is not None and isinstance(getattr(module, "input_quantizer", None), TensorQuantizer)


def _can_be_dropped(model: nn.Module, plan: Plan, layer: LayerPlan) -> bool:
    """Whether a float module has taken the place of a layer that nothing else hangs on, as with a new head."""
    replacement, prefix = _at(model, layer.name), f"{layer.name}."
    own = [slot.removeprefix(prefix) for each in plan.quantizers for slot in each.slots if slot.startswith(prefix)]
    is_plain = layer.batch_norm is None and set(own) <= {"input_quantizer", "weight_quantizer"}
    return is_plain and replacement is not None and not slots(replacement)


def _without(plan: Plan, name: str, replacement: nn.Module) -> Plan:
    prefix = f"{name}."
    quantizers = []
    for each in plan.quantizers:
        kept = [at for at, slot in enumerate(each.slots) if not slot.startswith(prefix)]
        users = tuple(user for at, user in enumerate(each.needed_by) if at in kept)
        if kept:
            quantizers.append(each.changed(slots=tuple(each.slots[at] for at in kept), needed_by=users))
    layers = [each.changed(feeds=None) if (each.feeds or "").startswith(prefix) else each for each in plan.layers]
    sites = [each for each in plan.sites if each.layer != name and not (each.feeds or "").startswith(prefix)]
    kind = type(replacement).__name__
    note = Note(name=name, kind="layer", op=kind, treatment="float", reason="it was replaced after qh.quantize")
    return plan.changed(
        layers=[each for each in layers if each.name != name],
        quantizers=quantizers,
        sites=sites,
        notes=(*plan.notes, note),
    )


def _resized_weight(runner: Simulation) -> str | None:
    for name, layout in runner.weights.items():
        quantizer = runner.quantizer(name)
        if quantizer.amax is not None:
            arranged = channels_first(getattr(runner.layer, name).to("meta"), layout, quantizer.axis == 1)
            if quantizer.granularity.rows(arranged).shape[:-1] != quantizer.amax.shape:
                return name
    return None


def _layer_change(model: nn.Module, layer: LayerPlan) -> str | None:
    if not _is_in_place(model, layer):
        return f"The layer {layer.name!r} was removed, replaced or wrapped"
    runner = getattr(_at(model, layer.name), "runner", None)
    if runner is None:
        return None
    if layer.batch_norm is not None and runner.batch_norm is not _at(model, layer.batch_norm):
        return f"The BatchNorm {layer.batch_norm!r} was moved"
    if (name := _resized_weight(runner)) is not None:
        return f"The {name} of {layer.name!r} was given another shape"
    return None


def _site_change(model: nn.Module, plan: Plan) -> str | None:
    for site in plan.sites:
        if site.only_speeds_training:
            continue
        if not _has_frame(_at(model, site.owner)):
            return f"The module {site.owner!r}, whose call {site.name} is quantized, was removed or replaced"
        if site.made_by is not None:
            name, kind = site.made_by
            maker = _at(model, name)
            if type(maker).__name__ != kind and not (site.op == "batch_norm" and isinstance(maker, BatchNorm)):
                return f"The {kind} {name!r}, whose call {site.name} is quantized, was removed or replaced"
    for slot in (slot for each in plan.quantizers for slot in each.slots):
        if not isinstance(_at(model, slot), TensorQuantizer):
            host = slot.rpartition(".")[0].removesuffix(f".{SITE_HOLDER}")
            return f"The module {host!r}, which held the quantizer {display_name(slot)}, was removed or replaced"
    return None


def _has_frame(module: nn.Module | None) -> bool:
    """Other code may have wrapped its forward since."""
    return module is not None and "forward" in vars(module)


def _with_current_specs(model: nn.Module, plan: Plan) -> Plan:
    """A quantizer may have been switched on or off, or been given smoothing."""
    held, found = slots(model), []
    for each in plan.quantizers:
        own = held[each.slots[0]].spec if each.slots[0] in held else each.spec
        changes = {
            key: getattr(own, key) for key in ("enabled", "smooth") if getattr(own, key) != getattr(each.spec, key)
        }
        found.append(each.changed(spec=each.spec.changed(**changes)) if changes else each)
    if tuple(found) == plan.quantizers:
        return plan
    layers = list(plan.layers)
    for at, layer in enumerate(layers):
        if layer.batch_norm is not None and not _at(model, layer.name).weight_quantizer.enabled:
            _at(model, layer.name).runner.norm_place = None  # a BatchNorm folds only into scales
            layers[at] = layer.changed(batch_norm=None)
    return plan.model_copy(update={"quantizers": tuple(found), "layers": tuple(layers)})


def _follow_or_refuse(model: nn.Module, plan: Plan) -> None:
    plan = model.__dict__["_quant_plan"] = _with_current_specs(model, plan)
    gone = [each for each in plan.layers if not _is_in_place(model, each)]
    dropped = [each.name for each in gone if _can_be_dropped(model, plan, each)]
    for name in dropped:
        plan = _without(plan, name, _at(model, name))
    changes = [_layer_change(model, layer) for layer in plan.layers]
    if change := next(filter(None, changes), None) or _site_change(model, plan):
        raise ConfigError(f"{change} after qh.quantize. Change the float model first, and then quantize it.")
    for name, module in model.named_modules():
        if uncompiled(module) is not module and slots(module):
            raise ConfigError(
                f"{name!r} was wrapped by torch.compile, which renames its tensors. Use {name}.compile()."
            )
    if plan.sites:
        for module in model.modules():
            is_ours = isinstance(module, TensorQuantizer)
            if needs_frame(module) and not is_ours and not _has_frame(module):
                FramedForward(module, {})
    if dropped:
        model.__dict__["_quant_plan"] = plan
        names = ", ".join(map(repr, dropped))
        warnings.warn(f"What replaced {names} after qh.quantize stays float.", HarnessWarning, stacklevel=4)


def fitting(model: nn.Module) -> nn.Module:
    """The model, without `torch.compile`'s wrapper, once each Plan in it has followed the changes that it can.

    Those are another kind of BatchNorm, a new head, and a switch. Any other change to what the Plan names is refused.
    """
    model = uncompiled(model)
    for module in model.modules():
        if (plan := plan_of(module)) is not None and "_packed_weights" not in vars(module):
            _follow_or_refuse(module, plan)
    return model
