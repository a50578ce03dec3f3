"""The table that ends a run."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qat_harness.errors import first_few
from qat_harness.report import wording
from qat_harness.results import STAGES, Result, measured_files, reported, setbacks, speed_up
from qat_harness.targets import exporter, target_named

_CLOSENESS = {"kl": ("KL", ".4f"), "same_top": ("same top", ".1%")}  # to the float model
_FEW_PREDICTIONS = 100


def _slower_remark(deployed: Result) -> str:
    remark = "On this machine the file is slower than float."
    if layers := deployed.get("float_layers"):
        remark += f" These layers compute in float: {first_few(layers)}."
    if deployed.get("c_kernels") is False:
        remark += " With a C compiler, convolutions would stay in integers from one to the next."
    return remark


def file_remarks(name: str, deployed: Result, target: str) -> list[str]:
    """On one export of a model that was placed for `target`."""
    if "simulation_only" in deployed:
        return [f"Simulation only, no {name} file: {deployed['simulation_only']}"]
    if "not_run" in deployed:
        size = wording.size(deployed["bytes"])
        return [
            f"The {name} file of {size} is written, but was not run, so the scores are simulated: {deployed['not_run']}"
        ]
    warnings = [f"Warning: {deployed['warning']}"] if deployed.get("warning") else []
    if "outputs" in deployed:
        listed = ", ".join(f"{each['name']} {tuple(each['shape'])}" for each in deployed["outputs"])
        warnings.insert(
            0, f"On the example batch, the {name} file gives {listed}. {deployed.get('decoding', '')}".strip()
        )
    if meant_for := deployed.get("stands_in_for"):
        return [f"{meant_for} did not run this file, so no speed is shown. {deployed['ran_in']} scored it.", *warnings]
    runtime, device = deployed.get("ran_in", exporter(name, target).runtime), deployed.get("gpu", "one thread")
    floats = ", ".join(f"{count} {op}" for op, count in deployed["float_kernels"].items())
    operators = f"{deployed['integer_ops']} integer and {deployed['float_ops']} float operators"
    if floats:
        operators += f" ({floats})"
    timed = f"for {deployed['timed']}" if "timed" in deployed else f"at batch {deployed['batch_size']}"
    remarks = [
        f"{runtime}: {operators}; {deployed['latency_ms']:.2f} ms against "
        f"{deployed['float_latency_ms']:.2f} ms in float, {timed} on {device}."
    ]
    if deployed["latency_ms"] > deployed["float_latency_ms"]:
        remarks.append(_slower_remark(deployed))
    if deployed.get("portable") is False and deployed["integer_ops"]:
        ran = ", as on this one, where slower exact kernels ran instead" if deployed["exact_path"] else ""
        remarks.append(f"The file is not portable: a default session saturates on an x86 CPU without VNNI{ran}.")
    return [*remarks, *warnings]


def _search_remark(found: Result, metric: str, runtime: str) -> str:
    reference, before, after = (wording.score(found[key], metric) for key in ("reference", "before", "after"))
    changes = [f"activation.{key}={str(value).lower()}" for key, value in found["activation"].items()]
    changes += [f"{len(found['rules'])} rule(s)"] if found["rules"] else []
    outcome = f"calibration.max_drop is {'met' if found['met'] else 'NOT met'}"
    if not changes:
        return f"{outcome} with no change: validation {metric} is {after} after PTQ, and {reference} before."
    remark = (
        f"{outcome} with {', '.join(changes)}, in quant/max_drop.yaml: validation {metric} is {after}, "
        f"against {before} without that and {reference} before PTQ."
    )
    if "latency_after_ms" in found:
        now, then = found["latency_after_ms"], found["latency_before_ms"]
        remark += f" In {runtime} that takes {now:.2f} ms against {then:.2f} ms ({now / then - 1:+.0%})."
    return remark


def _ptq_lost_nothing(result: Result) -> bool:
    stages = result["stages"]
    before, after = stages.get("sparse", stages["float"])["val"], stages["ptq"]["val"]
    return None not in (before, after) and (after >= before if result["higher_is_better"] else after <= before)


def print_run(console: Console, result: Result) -> None:
    metric, stages = result["metric"], result["stages"]
    closeness = {key: shown for key, shown in _CLOSENESS.items() if any(key in each for each in stages.values())}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=bool(closeness), padding=(0, not closeness))
    table.add_column("stage", overflow="fold")
    titles = [title for title, _ in closeness.values()]
    for title in (f"test {metric}", "vs control", *titles, "agreement", "size", "speed-up"):
        table.add_column(Text(title), justify="right")

    def scored(row: Result, is_control: bool = False) -> tuple[str, ...]:
        known = None not in (row["test"], stages["control"]["test"]) and not is_control
        change = wording.change(row["test"] - stages["control"]["test"], metric) if known else ""
        near = ("" if row.get(key) is None else format(row[key], style) for key, (_, style) in closeness.items())
        return wording.score(row["test"], metric), change, *near

    stalled = setbacks(result)
    ran, counted = measured_files(result), reported(result, "test").source
    target = result["config"]["quant"]["target"]
    for stage in (each for each in STAGES if each in stages):
        size = wording.size(ran[counted]["float_bytes"]) if stage == "float" and ran else ""
        label = f"{stage} *" if stage in stalled else stage
        table.add_row(label, *scored(stages[stage], stage == "control"), "", size)
    for name, each in ran.items():
        cells = f"{each['agreement']:.2%}", wording.size(each["bytes"]), wording.speed_up(speed_up(each))
        table.add_row(f"deployed ({name})", *scored(each), *cells, style="bold" if name == counted else None)
    console.print(table)
    remarks = [f"* {text}" for text in stalled.values()]
    remarks += [remark for name, each in result["deployed"].items() for remark in file_remarks(name, each, target)]
    if "qat" in stalled and stages["qat"].get("best_epoch") == 0 and _ptq_lost_nothing(result):
        remarks.insert(len(stalled), "PTQ had lost nothing on the validation split, so QAT had nothing to win back.")
    if ran and wording.is_fraction(metric) and 0 < (count := ran[counted].get("predictions", 0)) < _FEW_PREDICTIONS:
        remarks.append(f"The test split gives only {count} predictions, so these scores are rough.")
    if len(ran) > 1:
        remarks.append(f"The score that counts is that of the {wording.source(counted)}, as is the float size.")
    if "max_drop" in result:
        runtime = target_named(target).runtime
        remarks.append(_search_remark(result["max_drop"], metric, runtime))
    if "ptq" in stages and (bits := result["config"]["quant"].get("first_last_bits")):
        remarks.append(
            f"The first and the last layer keep {bits} bits, unless a rule says otherwise (quant.first_last_bits)."
        )
    if result["size"]["sparsity"]:
        remarks.append(
            f"{result['size']['sparsity']:.1%} of the parameters are pruned. Packed, the model would take "
            f"{wording.size(result['size']['packed_bytes'])}. Zeros alone make no dense kernel faster."
        )
    for remark in remarks:
        console.print(Text(remark))
