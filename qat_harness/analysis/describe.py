"""`describe`: what is quantized and pruned, and what is not and why."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from torch import nn

from qat_harness.analysis.choices import chosen_keys
from qat_harness.integer.convert import kernels
from qat_harness.nn.adapters import merged
from qat_harness.nn.quantizer import UNNAMED, TensorQuantizer
from qat_harness.nn.simulation import runners
from qat_harness.nn.slots import slots
from qat_harness.plan import Plan, display_name, join
from qat_harness.sparsity.masks import mask_plans, regrown
from qat_harness.transform.apply import plan_of, planned_quantizers
from qat_harness.transform.fit import fitting

_COLUMNS = """name kind status op format num_bits axis unsigned calibrator amax shared_with
    pattern sparsity kernel reason symmetric equalized paired chosen power_of_two"""


def _quantizer_rows(model: nn.Module) -> Iterator[dict[str, Any]]:
    plans = planned_quantizers(model)
    for slot, quantizer in slots(model).items():
        is_weight = quantizer.layout is not None or "weight_quantizer" in slot
        name, spec, amax = display_name(slot), quantizer.spec, quantizer.amax
        row: dict[str, Any] = {"name": name, "kind": "weight" if is_weight else "activation"}
        if not quantizer.enabled:
            yield row | {"status": "float", "reason": "this quantizer is disabled"}
            continue
        missing = quantizer.static and amax is None
        chosen = chosen_keys(quantizer, plans[quantizer]) if quantizer in plans else {}
        yield row | {
            "status": "uncalibrated" if missing else "quantized",
            "format": spec.format,
            "num_bits": spec.num_bits,
            "axis": spec.axis,
            "unsigned": bool(spec.unsigned),
            "calibrator": "dynamic" if spec.dynamic else spec.calibrator,
            "amax": None if amax is None else float(amax.max()),
            "shared_with": None if quantizer.name in (name, UNNAMED) else quantizer.name,
            "reason": "calibration has not run it" if missing else "",
            "symmetric": spec.symmetric,
            "power_of_two": spec.power_of_two,
            "equalized": quantizer.equalizes,
            "paired": quantizer.paired if is_weight else None,
            "chosen": ", ".join(f"{key}={str(value).lower()}" for key, value in chosen.items()),
        }


def _mask_rows(model: nn.Module) -> Iterator[dict[str, Any]]:
    for plan in mask_plans(model):
        row = {"name": join(plan.layer, plan.weight), "kind": "mask", "pattern": plan.pattern}
        if plan.skipped is not None:
            yield row | {"status": "skipped", "reason": plan.skipped}
            continue
        layer = model.get_submodule(plan.layer)
        weight = getattr(layer, plan.weight)
        row["sparsity"] = 1 - int(weight.count_nonzero()) / weight.numel()
        if count := regrown(layer, plan.weight):
            yield row | {"status": "broken", "reason": f"{count} pruned values are not zero; see qh.keep_masks"}
        else:
            yield row | {"status": "pruned", "reason": plan.permutation}


def _unowned_weight_rows(model: nn.Module, plan: Plan) -> Iterator[dict[str, Any]]:
    """For the matrices that have no row otherwise."""
    noted = {note.name for note in plan.notes if note.kind == "layer"}
    layers = runners(model)
    for path, module in model.named_modules():
        is_listed = path in noted or ".parametrizations." in f".{path}." or isinstance(module, TensorQuantizer)
        quantized = tuple(layers[path].weights) if path in layers else ()
        for name, parameter in module.named_parameters(recurse=False):
            is_matrix = sum(size > 1 for size in parameter.shape) > 1
            if is_matrix and not is_listed and not name.startswith(quantized):
                row = {"name": join(path, name), "kind": "weight", "status": "float", "op": type(module).__name__}
                yield row | {"reason": "it belongs to no quantized layer; see qh.register_layer"}


def _kernel_rows(model: nn.Module) -> Iterator[dict[str, Any]]:
    for name, packed, kernel in kernels(model):
        spec, form = packed.packing.spec, packed.packing.form
        stored = {
            "format": spec.format,
            "num_bits": spec.num_bits,
            "axis": spec.axis,
            "pattern": None if form == "dense" else form,
        }
        yield {"name": name, "kind": "weight", "status": "packed", "kernel": kernel, "reason": ""} | stored


def describe(model: nn.Module) -> pd.DataFrame:
    """One row for each use of a quantizer, each mask, each operation, and each weight left float or dense.

    `amax` is the largest over a quantizer's channels, and `sparsity` the share of zeros that a weight really has.
    `reason` says why something is float, fused or skipped.
    `chosen` lists what was chosen for the keys that the config left unset, and `paired` marks the weights whose codes
    are bounded for CPUs without VNNI. For a converted model, `kernel` names what each weight runs on.

    >>> table = qh.describe(qh.prune(nn.Linear(16, 8)))
    >>> table[["name", "status", "sparsity"]].values.tolist()
    [['weight', 'pruned', 0.5]]
    """
    with merged(model) as plain:
        return _table(fitting(plain))


def _table(model: nn.Module) -> pd.DataFrame:
    plan = plan_of(model)
    notes = [
        {"name": note.name, "kind": note.kind, "status": note.treatment, "op": note.op, "reason": note.reason}
        for note in (plan.notes if plan else ())
    ]
    unowned = _unowned_weight_rows(model, plan) if plan else ()
    rows = [*_kernel_rows(model), *_quantizer_rows(model), *_mask_rows(model), *notes, *unowned]
    table = pd.DataFrame(rows, columns=_COLUMNS.split())
    flags = dict.fromkeys(("unsigned", "symmetric", "equalized", "paired", "power_of_two"), "boolean")
    return table.astype({"num_bits": "Int64", "axis": "Int64", "amax": float, "sparsity": float} | flags)
