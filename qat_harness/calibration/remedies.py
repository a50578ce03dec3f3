"""The rules that take a quantizer's harm away, and the warning that offers them."""

import glob
import json
import shlex
from collections.abc import Iterable
from typing import Any

from torch import nn

from qat_harness.calibration.fidelity import Fidelity
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.registry import kind_of
from qat_harness.nn.slots import quantizers
from qat_harness.plan import QuantizerPlan
from qat_harness.targets import rules_of
from qat_harness.transform.apply import plan_of, planned_quantizers

PlainRule = dict[str, Any]

_MOST_SEARCHED = 10**8  # parameters. The search for the worst quantizers takes some hundred passes


def remedy(planned: QuantizerPlan, modules: dict[str, nn.Module], target: str) -> list[PlainRule]:
    """Below 8 bits, the layers that need the quantizer get 8. From there on, they and the operations become float."""
    role, spec = "activation" if planned.layout is None else "weight", planned.spec
    layers = {name: kind for name in planned.users if name in modules and (kind := kind_of(modules[name]))}
    if spec.num_bits < 8 and layers:
        wider: PlainRule = {"num_bits": 8} if spec.uniform else {"format": "int", "num_bits": 8}
        wider = {"format": spec.widened(8).format} if spec.is_ggml else wider
        if spec.block_size is not None and rules_of(target).objection(role, spec.overridden(wider)):
            wider["block_size"] = None
        return [{"match": glob.escape(name), role: wider} for name in layers]
    rules = []
    for name in planned.users:
        # A convolution with a float operand runs in float, where integer weights would only cost time.
        keeps_other_operand = name in layers and not "".join(layers[name].functions).startswith("conv")
        change = {role: {"enabled": False}} if keeps_other_operand else {"enabled": False}
        rules.append({"match": glob.escape(name)} | change)
    return rules


def merged(rules: Iterable[PlainRule]) -> list[PlainRule]:
    """One rule for each name, in which later keys win."""
    by_name: dict[str, PlainRule] = {}
    for rule in rules:
        earlier = by_name.setdefault(rule["match"], {})
        for key, value in rule.items():
            earlier[key] = earlier.get(key, {}) | value if isinstance(value, dict) else value
    return list(by_name.values())


def _typed(value: Any) -> str:
    """`value` in the grammar that Hydra and YAML share."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_typed, value)) + "]"
    return json.dumps(value)


def _advice(model: nn.Module, culprits: Iterable[TensorQuantizer]) -> str:
    owner = next((module for module in model.modules() if plan_of(module) is not None), model)
    plan, plans, modules = plan_of(owner), planned_quantizers(owner), dict(owner.named_modules())
    planned = [plans[each] for each in culprits if each in plans]
    if plan is None or not planned:
        return ""
    own_rules = [rule.model_dump(exclude_defaults=True) for rule in plan.rules]
    rules = own_rules + merged(rule for each in planned for rule in remedy(each, modules, plan.target))
    advice = f" Try the override {shlex.quote(f'quant.rules={_typed(rules)}')}"
    is_set = [each for each in planned if "calibrator" not in each.chosen and not each.spec.learn_amax]
    if is_set:
        role = "activation" if is_set[0].layout is None else "weight"
        advice += f", or leave quant.{role}.calibrator unset"
    return advice + ". QAT may win the loss back, and in a run calibration.max_drop searches for such rules."


def warning_if_far(fidelity: Fidelity) -> str | None:
    """What went wrong, where, and what to try."""
    suspects = [each for each in quantizers(fidelity.model) if each.calibrated or not each.static]
    whole = fidelity.distance(set(suspects))
    if not whole.is_far:
        return None
    found = f"On calibration data, the quantized model's output is off by {whole.error:.0%} of the float model's."
    if sum(each.numel() for each in fidelity.model.parameters()) > _MOST_SEARCHED:
        return f"{found} Try calibration.gptq=true, or QAT. qh.sensitivity finds the worst layers."
    culprits, left = fidelity.culprits(suspects)
    named = ", ".join(f"{each.name} ({error:.0%} alone)" for each, error in culprits.items())
    advice = _advice(fidelity.model, culprits)
    return f"{found} The worst quantizers: {named}. Without them it is off by {left.error:.0%}.{advice}"
