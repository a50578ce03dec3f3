"""One run: its stages in order, and the files that it leaves."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from pytorch_lightning.loggers import Logger
from torch import nn

from qat_harness.analysis.choices import chosen_rules
from qat_harness.analysis.mixed_precision import choose_bits
from qat_harness.analysis.ranges import ActivationHistograms, amax_table
from qat_harness.analysis.size import theoretical_size
from qat_harness.calibration.collecting import SlotStatistics
from qat_harness.checkpoint import save
from qat_harness.errors import ExportError
from qat_harness.files import write_text
from qat_harness.pipeline.config.schema import Training
from qat_harness.pipeline.folder import MODEL
from qat_harness.pipeline.setup.environment import environment
from qat_harness.pipeline.stages.baseline import CachedBaseline, try_exports
from qat_harness.pipeline.stages.deployment import deploy, export_failure
from qat_harness.pipeline.stages.differences import picture_differences
from qat_harness.pipeline.stages.max_drop import search
from qat_harness.pipeline.stages.quantizing import Quantizing
from qat_harness.pipeline.stages.runner import Stage, Stages
from qat_harness.pipeline.watching.tracking import log_summary
from qat_harness.report.plots import write_plots
from qat_harness.results import Result
from qat_harness.spec import QuantConfig
from qat_harness.tasks.pictured import Pictured
from qat_harness.training.callbacks import log_amax
from qat_harness.training.histograms import log_histograms


def _with_rules(quant: QuantConfig, rules: list[dict[str, Any]]) -> dict[str, Any]:
    return quant.plain() | {"rules": [*quant.plain()["rules"], *rules]}


def _write_preset(folder: Path, name: str, quant: dict[str, Any]) -> None:
    """A later run takes it with `--config-dir FOLDER quant=NAME`."""
    write_text(folder / "quant" / f"{name}.yaml", OmegaConf.to_yaml(quant))


def _recipe(quantizing: Quantizing, folder: Path) -> tuple[QuantConfig, Result]:
    """The run's `quant` with the rules that its searches add, and what `result.json` keeps of those."""
    config = quantizing.stages.config
    quant, wanted = config.quant, config.sensitivity
    details = Result()
    if wanted.average_bits is not None:
        rules = choose_bits(quantizing.sensitivity(quant, wanted.choices), wanted.average_bits)
        quant = QuantConfig.parse(_with_rules(quant, rules))
        _write_preset(folder, "mixed_precision", quant.plain())
    if config.calibration.max_drop is not None:
        details["max_drop"] = search(quantizing, quant)
        quant = QuantConfig.parse(details["max_drop"].pop("quant"))
        _write_preset(folder, "max_drop", quant.plain())
    return quant, details


def _log_ranges(model: nn.Module, statistics: SlotStatistics, logger: Logger) -> Result:
    """Returns what `result.json` keeps of them."""
    activations = ActivationHistograms(model, statistics)
    log_histograms(logger, {f"activations/{name}": each for name, each in activations.whole().items()}, 0)
    log_amax([logger], model, 0)
    return {"chosen": chosen_rules(model), "histograms": activations.summary()}


def run(stages: Stages, folder: Path, result: Result) -> None:
    """Adds to `result` each stage as it ends, so that a failure loses none of them."""
    bench, config, logger = stages.bench, stages.config, stages.logger
    result |= {"metric": bench.task.metric, "higher_is_better": bench.task.higher_is_better}
    result |= {"environment": environment(config, bench.device), "histograms": []}
    if bench.data.class_names:
        result["classes"] = list(bench.data.class_names)
    try_exports(stages)

    def finished(name: str, stage: Stage) -> Stage:
        result["stages"][name] = stage.row()
        return stage

    last = dense = finished("float", stages.float())
    repeated: dict[str, Training] = {}
    if config.sparsity.pattern is not None:
        last = finished("sparse", stages.sparse(last))
        repeated["sparse"] = config.sparsity
    if config.quant.quantizes:
        quantizing = Quantizing(stages, last)
        quant, found = _recipe(quantizing, folder)
        result |= found
        if config.sensitivity.enabled:
            result["sensitivity"] = quantizing.sensitivity(quant).to_dict("records")
        last, statistics = quantizing.ptq(quant)
        finished("ptq", last)
        result |= _log_ranges(bench.model(last["model"]), statistics, logger)
        _write_preset(folder, "chosen", _with_rules(quant, result["chosen"]))
        if config.qat.epochs:
            last = finished("qat", stages.qat(last, dense))
            repeated["qat"] = config.qat
    finished("control", stages.control(dense, repeated if bench.data.labelled else {}))

    model = bench.model(last["model"]).eval()
    save(model, folder / MODEL)
    result |= {"size": theoretical_size(model), "amax": amax_table(model)}
    result["deployed"] = deploy(bench, model, CachedBaseline(stages, dense), folder, stages.bars)
    write_plots(folder / "plots", result)
    if isinstance(bench.task, Pictured) and last is not dense:
        picture_differences(bench, bench.model(dense["model"]), model, result, folder)
    log_summary(logger, result)
    if failure := export_failure(result["deployed"]):
        raise ExportError(failure)
