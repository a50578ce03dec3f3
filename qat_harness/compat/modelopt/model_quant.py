"""`quantize`, `calibrate` and what goes with them. The model gets the core's Plan, so `qh.export` serves it."""

import glob
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.compat.modelopt.switches import make_switchable
from qat_harness.compat.modelopt.translation import Choice, choices, entries_of
from qat_harness.errors import CalibrationError, ConfigError
from qat_harness.files import write_text
from qat_harness.methods import driver
from qat_harness.methods.ranges.method import weight_range
from qat_harness.nn.adapters import merged
from qat_harness.nn.calling import call, evaluating, map_tensors, named_arguments
from qat_harness.nn.folding import changes_codes
from qat_harness.nn.frames import WrappedForward
from qat_harness.nn.registry import kind_of
from qat_harness.nn.simulation import runners
from qat_harness.nn.slots import bypassed, slots
from qat_harness.plan import Plan, join
from qat_harness.spec import QuantConfig
from qat_harness.transform.apply import apply_plan, plan_of, require_plain
from qat_harness.transform.fit import fitting
from qat_harness.transform.graph import Graph
from qat_harness.transform.observe import observe
from qat_harness.transform.placement import place

Loop = Callable[[Any], object] | None

_ROLES = {"weight": "weight", "input": "activation"}
_AS_MODELOPT = {"enabled": False, "target": "layers", "portable": False}
_AS_MODELOPT |= {"weight": {"calibrator": "max"}, "activation": {"calibrator": "max"}}
# The keywords of the core's `calibrate`, and the calibrator of integer weights.
_ALGORITHMS: dict[str, tuple[dict[str, Any], str]] = {
    "max": ({}, "max"),
    "mse": ({}, "mse"),
    "smoothquant": ({}, "max"),
    "awq_lite": ({"awq": True}, "max"),
    "awq_clip": ({}, "mse"),
    "awq_full": ({"awq": True}, "mse"),
    "gptq": ({"gptq": True}, "max"),
}


class _Recording(WrappedForward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.batches: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(self.module, args, kwargs) if kwargs else args
        self.batches.append(map_tensors(lambda each: each.detach().to("cpu", copy=True), given))
        return self.original(*args, **kwargs)


def _batches(model: nn.Module, plain: nn.Module, forward_loop: Loop) -> list[Any]:
    """What the loop gives the model. It runs once, in float."""
    if forward_loop is None:
        return []
    recording = _Recording(plain)
    try:
        with evaluating(model), bypassed(plain):
            forward_loop(model)
    finally:
        recording.remove()
    if not recording.batches:
        raise CalibrationError("forward_loop never called the model that it was given.")
    return recording.batches


def _algorithm(given: Any) -> dict[str, Any]:
    options = dict(given) if isinstance(given, Mapping) else {"method": given or "max"}
    if not isinstance(method := options.get("method"), str) or method not in _ALGORITHMS:
        raise ConfigError(f"The algorithm {method!r} is not supported here. These are: {', '.join(_ALGORITHMS)}.")
    return options


def _rules(model: nn.Module, chosen: dict[str, dict[str, Choice]]) -> list[dict[str, Any]]:
    """Every conv and Linear gets its quantizers, so that they can be switched on later. Others only if they are on."""
    rules = []
    for name, roles in chosen.items():
        keys = {_ROLES[role]: choice.keys for role, choice in roles.items()}
        is_wanted = len(roles) == 2 or any(choice.enable for choice in roles.values())
        rules.append({"match": glob.escape(name), "enabled": is_wanted} | (keys if is_wanted else {}))
    return rules


def _as_modelopt_has_it(model: nn.Module, plan: Plan) -> Plan:
    """No two slots share a quantizer, and no BatchNorm has a say in a weight's codes."""
    apart = [
        each.changed(slots=[slot], needed_by=each.needed_by[at : at + 1])
        for each in plan.quantizers
        for at, slot in enumerate(each.slots)
    ]
    specs, layers = {each.slots[0]: each.spec for each in apart}, []
    for layer in plan.layers:
        norm: Any = layer.batch_norm and model.get_submodule(layer.batch_norm)
        has_say = norm and changes_codes(specs[join(layer.name, "weight_quantizer")])
        layers.append(layer.changed(batch_norm=None) if has_say else layer)
    return plan.changed(quantizers=apart, layers=layers)


def _respecify(model: nn.Module, options: dict[str, Any]) -> None:
    for runner in runners(model).values():
        weights, inputs = runner.layer.weight_quantizer, runner.layer.input_quantizer
        calibrator = _ALGORITHMS[options["method"]][1]
        for each in (weights, inputs) if options["method"] == "mse" else (weights,):
            if each.static and each.spec.integer:
                each.spec = each.spec.changed(calibrator=calibrator)
        is_int8 = all(each.static and each.spec.integer and each.num_bits == 8 for each in (weights, inputs))
        is_linear = (kind := kind_of(runner.layer)) is not None and {"linear", "addmm"}.intersection(kind.functions)
        if options["method"] == "smoothquant" and is_int8 and is_linear:
            inputs.spec = inputs.spec.changed(smooth=options.get("alpha", 1.0))


@torch.no_grad()
def _calibrate(model: nn.Module, options: dict[str, Any], batches: list[Any]) -> None:
    _respecify(model, options)
    fitting(model)
    if batches:
        driver.calibrate(model, batches, call, **_ALGORITHMS[options["method"]][0])
        return
    if _ALGORITHMS[options["method"]][0] or options["method"] == "smoothquant":
        raise ConfigError(f"The algorithm {options['method']!r} needs a forward_loop.")
    for runner in runners(model).values():
        for name in runner.weights:
            if (quantizer := runner.quantizer(name)).takes_range:
                quantizer.set_range(*weight_range(quantizer, runner.arranged(name, getattr(runner.layer, name))))


def quantize(model: nn.Module, config: Mapping[str, Any], forward_loop: Loop = None) -> Any:
    """Adds the quantizers that `config` asks for, in place, and calibrates them on what `forward_loop(model)` runs."""
    if not isinstance(config, Mapping) or "quant_cfg" not in config or config.keys() - {"quant_cfg", "algorithm"}:
        raise ConfigError('The config must be a dict of "quant_cfg" and perhaps "algorithm", as INT8_DEFAULT_CFG is.')
    if slots(model):
        raise ConfigError("The model is already quantized. Pass a fresh float model, or call `calibrate`.")
    options = _algorithm(config.get("algorithm", "max"))
    with merged(model) as plain:
        require_plain(plain)
        chosen = choices(plain, entries_of(config["quant_cfg"]))
        settings = QuantConfig.parse(_AS_MODELOPT | {"rules": _rules(plain, chosen)})
        batches = _batches(model, plain, forward_loop)
        graph = observe(plain, batches[0]) if batches else Graph(depends_on_values=True)
        apply_plan(plain, _as_modelopt_has_it(plain, place(plain, settings, graph)))
        make_switchable(plain)
        for slot, quantizer in slots(plain).items():
            path = slot.rpartition(".")[0]
            choice = chosen.get(path, {}).get("input" if quantizer.layout is None else "weight")
            if choice is not None and not choice.enable:
                quantizer.switch(False)
        _calibrate(plain, options, batches)
    return model


def calibrate(model: nn.Module, algorithm: Any = "max", forward_loop: Loop = None) -> Any:
    """Sets the ranges of the enabled quantizers anew."""
    options = _algorithm(algorithm)
    with merged(model) as plain:
        if plan_of(plain) is None:
            raise ConfigError("The model has no quantizers. Call `quantize` first.")
        _calibrate(plain, options, _batches(model, plain, forward_loop))
    return model


def print_quant_summary(model: nn.Module, output_dir: str | None = None) -> None:
    found = slots(model)
    lines = [f"{name:80} TensorQuantizer({each.extra_repr()})" for name, each in found.items()]
    text = "\n".join([*lines, f"{len(found)} TensorQuantizers found in model"])
    if output_dir is None:
        print(text)
    else:
        write_text(Path(output_dir, ".quant_summary.txt"), text + "\n")


@torch.no_grad()
def fold_weight(model: nn.Module, keep_attrs: bool = False) -> None:
    """Overwrites each weight with its rounded values, and switches its quantizer off. Export before this."""
    rounded: list[tuple[Tensor, Tensor]] = []
    for runner in runners(model).values():
        for name in runner.weights:
            if (quantizer := runner.quantizer(name)).enabled:
                rounded.append((weight := getattr(runner.layer, name), runner.quantized_weight(name, weight)))
                quantizer.switch(False)
                if quantizer.pre_quant_scale is not None:
                    quantizer.pre_quant_scale.fill_(1)
    for weight, values in rounded:
        weight.copy_(values)
    fitting(model)
