"""What the stages of one run work with: its data, task, device and starting model."""

import gc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import hydra
import torch
from torch import Tensor, nn

from qat_harness.checkpoint import Snapshot, restore
from qat_harness.data.base import Data
from qat_harness.errors import ConfigError, HarnessWarning, UnsupportedError
from qat_harness.methods.driver import chosen_methods
from qat_harness.nn.calling import call, copied, evaluating
from qat_harness.nn.slots import quantizers
from qat_harness.nn.streaming import placed
from qat_harness.numerics.paging import is_large, page_out, return_free_memory
from qat_harness.pipeline.caching.fingerprint import code_digest, state_digest
from qat_harness.pipeline.config.schema import RunConfig, TrainerConfig
from qat_harness.pipeline.ranks.gpus import claim
from qat_harness.pipeline.ranks.launch import launched_ranks
from qat_harness.pipeline.setup.callbacks import warn_of_idle_keys
from qat_harness.pipeline.setup.components import build_model, build_task
from qat_harness.pipeline.setup.datasets import build_data
from qat_harness.pipeline.setup.outputs import Outputs
from qat_harness.pipeline.setup.own_module import (
    AnyLayout,
    check_own_training,
    logged_metric,
    may_score_itself,
    sparing_helpers,
)
from qat_harness.sparsity.masks import mask_plans, masked_weights
from qat_harness.sparsity.prune import prune
from qat_harness.targets.base import ExportOptions, Subject
from qat_harness.tasks.base import Task, first_output
from qat_harness.tasks.classification import Agreement, Classification
from qat_harness.tasks.detection import Detection
from qat_harness.tasks.segmentation import Segmentation
from qat_harness.training.epochs import seed_all
from qat_harness.training.lora import adapted_layers
from qat_harness.training.own_module import trains_itself
from qat_harness.training.pseudo_labels import PseudoLabelled
from qat_harness.transform.apply import quantize


def _device(trainer: TrainerConfig) -> torch.device:
    if trainer.accelerator == "mps":
        raise ConfigError("trainer.accelerator=mps has no float64, which calibration and scoring need. Use cpu.")
    gpus = ["cuda"] if torch.cuda.is_available() else []
    named = [name for name in gpus if name == trainer.accelerator]
    wanted = {"auto": [*gpus, "cpu"], "gpu": gpus, "cpu": ["cpu"]}.get(trainer.accelerator, named)
    if not wanted:
        raise ConfigError(f"trainer.accelerator is {trainer.accelerator}, but torch finds no such device here.")
    if trainer.precision == "16-mixed" and wanted[0] == "cpu":
        raise ConfigError("trainer.precision=16-mixed needs a GPU. On the CPU, use bf16-mixed.")
    most = torch.cuda.device_count() if wanted[0] == "cuda" else trainer.devices
    if trainer.devices > most:
        raise ConfigError(f"trainer.devices is {trainer.devices}, but this machine has {most} {wanted[0]} device(s).")
    if (launched_ranks() or trainer.devices) != trainer.ranks:
        raise ConfigError(
            f"trainer.devices × trainer.num_nodes is {trainer.ranks}, so torchrun must start as many processes, "
            f"but it started {launched_ranks()}."
        )
    if wanted[0] == "cuda" and trainer.ranks == 1 and most > 1:
        torch.cuda.set_device(index := claim(most)[0])
        return torch.device("cuda", index)
    return torch.device(wanted[0])


def _example_outputs(model: nn.Module, data: Data, inputs: Any) -> Any:
    try:
        with evaluating(model):
            return call(model, inputs)
    except Exception as error:
        raise ConfigError(
            f"The model fails on inputs of shape {data.shape}: {type(error).__name__}: {error}"
        ) from error


def _check_fit(data: Data, task: Task, output: Tensor) -> None:
    if not data.labelled and (output.ndim < 2 or output.shape[1] < 2):
        raise ConfigError(f"Agreement needs a score for each class, but the model's output is {tuple(output.shape)}.")
    if not data.num_classes:
        return
    is_misfit = isinstance(task, Classification | Segmentation) and output.shape[1:2] != (data.num_classes,)
    if is_misfit or (isinstance(task, Detection) and output.shape[-1] - data.num_classes not in (0, 1)):
        raise ConfigError(
            f"The data set has {data.num_classes} classes, but the model's output is {tuple(output.shape)}."
        )


def _without_float_training(config: RunConfig) -> RunConfig:
    """The config with no float epochs, for images that have no labels."""
    if config.task.target is not None or config.task.name not in (None, "classification"):
        raise ConfigError(f"{config.dataset.root} has no class folders, so its images have no labels for your task.")
    if config.train.epochs:
        warnings.warn(
            f"The images have no labels, so train.epochs={config.train.epochs} has nothing to train on. "
            "The float model and the control stay the starting model.",
            HarnessWarning,
            stacklevel=2,
        )
    return config.model_copy(update={"train": config.train.changed(epochs=0)})


def _labelled_by(model: nn.Module, data: Data, device: torch.device) -> Data:
    """Training batches differ each time, so a teacher labels those as they come."""
    judge = copied(model)
    return replace(data, val=PseudoLabelled(data.val, judge, device), test=PseudoLabelled(data.test, judge, device))


def _channels_last(model: nn.Module, inputs: Any) -> nn.Module:
    """A copy in the faster memory format, unless the model's own `view` calls need the usual one."""
    if not any(parameter.ndim == 4 for parameter in model.parameters()):
        return model
    changed = copied(model)
    for parameter in changed.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    try:
        with evaluating(changed):
            call(changed, inputs)
    except RuntimeError:
        return model
    return changed


def _tokenizer(config: RunConfig) -> str | None:
    return config.model.name if config.model.target is None and config.model.source == "huggingface" else None


def _try_settings(config: RunConfig, model: nn.Module, example: Any, options: ExportOptions) -> None:
    """Prunes and quantizes a copy of the model, so that a mistake in the settings costs no training."""
    trial = copied(model)
    if config.qat.lora_rank and config.quant.quantizes and config.qat.epochs:
        adapted_layers(trial)
    if config.sparsity.pattern is not None:
        prune(trial, **config.sparsity.changed(permute=False).pruning())
        if not masked_weights(trial.modules()):
            reasons = "; ".join(f"{plan.layer}: {plan.skipped}" for plan in mask_plans(trial)[:3])
            raise ConfigError(f"sparsity would prune no layer ({reasons}). See sparsity.aligned and .include.")
    quantized = quantize(trial, config.quant, example)
    chosen_methods(quantized, config.calibration.method_keys())
    _warn_of_no_file(config, Subject(quantized, example, lambda: copied(model), options, _tokenizer(config)))
    warn_of_idle_keys(config, quantized)


def _warn_of_no_file(config: RunConfig, subject: Subject) -> None:
    found = quantizers(subject.model)
    unstorable = [each for each in found if not each.spec.integer and each.codec.float_type is None]
    targets = config.exporters()
    if targets and unstorable and not any(target.for_language_models for target in targets.values()):
        spec = unstorable[0].spec
        message = f"{spec.format} cannot be exported as {' or '.join(targets)}, so this run's scores will be simulated."
        holder = "gguf" if spec.is_ggml else "compressed_tensors"
        return warnings.warn(f"{message} For a language model, see export={holder}.", HarnessWarning, stacklevel=2)
    for name, target in targets.items():
        try:
            target.refuse_unsupported(subject)
        except UnsupportedError as error:
            warnings.warn(f"This run will have no {name} file. {error}", HarnessWarning, stacklevel=2)


def _targets(value: Any) -> Iterator[str]:
    """Every `_target_` in plain settings, those among another's arguments too."""
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value["_target_"]
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _targets(each)


def _code(config: RunConfig, model: nn.Module, task: Task) -> str:
    built = [section.plain() for section in (config.model, config.dataset, config.task) if section.target]
    targets = list(_targets(built))
    classes = {type(task), *map(type, model.modules())}
    return code_digest([*classes, *map(hydra.utils.get_object, targets)], targets)


@dataclass(frozen=True)
class Workbench:
    config: RunConfig
    data: Data
    task: Task
    device: torch.device
    start: nn.Module
    example: Any  # one batch of inputs
    context: dict[str, Any]  # what every stage's result depends on, beside its settings
    outputs: Outputs

    @classmethod
    def prepare(
        cls, config: RunConfig, build: Callable[[RunConfig, Data, Task], nn.Module] = build_model
    ) -> "Workbench":
        """Builds all that the config names, and checks that the model suits the data and the settings."""
        for target in config.exporters().values():
            target.require_runtime()
        device = _device(config.trainer)
        task = build_task(config)
        seed_all(0)
        is_open = may_score_itself(config) and type(task) is Classification
        data = build_data(config, AnyLayout() if is_open else task)
        if not data.labelled:
            config, task = _without_float_training(config), Agreement()
        if config.qat.distill is None:
            config = config.model_copy(update={"qat": config.qat.changed(distill=0.0 if data.labelled else 1.0)})
        seed_all(0)
        first_batch = next(iter(data.calibration))
        seed_all(config.seed)
        model = build(config, data, task)
        task = (logged_metric(config, model, first_batch) if data.labelled else None) or task
        task.adapt_to(model)
        example = task.split(first_batch)[0]
        returned = _example_outputs(model, data, example)
        _check_fit(data, task, first_output(returned))
        outputs = Outputs.choose(Subject(model, example, lambda: copied(model), config.deploy), returned, task, data)
        if trains_itself(model) and data.labelled:
            check_own_training(config, model)
            if config.trainer.strategy == "fsdp":
                raise ConfigError("trainer.strategy=fsdp shards a plain model, and no LightningModule of your own.")
            config = sparing_helpers(config, model, example)
        if config.trainer.channels_last:
            model = _channels_last(model, example)
        if not data.labelled:
            data = _labelled_by(model, data, device)
        page_out(model, config.scratch)
        _try_settings(config, model, example, outputs.options)

        context = {
            "data": data.fingerprint,
            "weights": state_digest(model.state_dict()),
            "code": _code(config, model, task),
            "machine": [torch.__version__, device.type, config.trainer.channels_last],
        }
        return cls(config, data, task, device, model, example, context, outputs)

    def unplaced(self, stored: Snapshot | None = None) -> nn.Module:
        """A new model on the CPU: the starting one, or a stage's. A large one shares its paged weights."""
        if is_large(self.start):
            gc.collect()  # a quantized model holds cycles
            return_free_memory()
        model = copied(self.start)
        return model if stored is None else restore(stored, model)

    def model(self, stored: Snapshot | None = None) -> nn.Module:
        """The same, for the device."""
        return placed(self.unplaced(stored), self.device)

    def subject(self, model: nn.Module) -> Subject:
        return Subject(model, self.example, self.model, self.outputs.options, _tokenizer(self.config))
