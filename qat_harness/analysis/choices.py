"""What was chosen for the keys that a config left unset, as the rules that ask for just that."""

import glob
from typing import Any

from torch import nn

from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.plan import QuantizerPlan
from qat_harness.spec import AUTO
from qat_harness.transform.apply import plan_of, planned_quantizers


def chosen_keys(quantizer: TensorQuantizer, planned: QuantizerPlan) -> dict[str, Any]:
    """`equalize` says what calibration made of it."""
    keys = {key: getattr(quantizer.spec, key) for key in planned.chosen}
    return keys | {"equalize": quantizer.equalizes} if "equalize" in keys else keys


def chosen_rules(model: nn.Module) -> list[dict[str, Any]]:
    """A rule for each activation's quantizer, and for the weights of each layer."""
    rules = {}
    for quantizer, planned in planned_quantizers(model).items():
        role, names = ("activation", [quantizer.name]) if planned.layout is None else ("weight", planned.users)
        for name in names if planned.chosen else ():
            rules[name] = {"match": glob.escape(name), role: chosen_keys(quantizer, planned)}
    plan = plan_of(model)
    for layer in (each for each in (plan.layers if plan else ()) if each.chose_smoothing):
        rules.setdefault(layer.name, {"match": glob.escape(layer.name)})["activation"] = {"smooth": AUTO}
    return list(rules.values())
