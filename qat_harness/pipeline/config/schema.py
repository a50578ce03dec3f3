"""The typed schema of a run's config. It imports no torch, so a mistake is reported at once."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from qat_harness.errors import HarnessError, suggestion
from qat_harness.methods import MethodKeys
from qat_harness.pattern import Pattern
from qat_harness.pipeline.config.datasets import DATASET_KEYS, DATASET_TASKS, DatasetName
from qat_harness.settings import Settings
from qat_harness.spec import NumBits, QuantConfig, check_roles, require_zero
from qat_harness.targets import exporter, exports, target_named
from qat_harness.targets.base import ExportOptions, Target
from qat_harness.tasks import TASKS
from qat_harness.values import BadValueError, First, Limits, Text, as_list, one_of

Positive = Annotated[int, Limits(gt=0)]
Share = Annotated[float, Limits(ge=0, le=1)]
TaskName = Annotated[str, one_of(TASKS.keys)]
ExportName = Annotated[str, one_of(exports)]
_SHORT_FORMS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
Precision = Annotated[
    Literal["32-true", "bf16-mixed", "16-mixed"], First(lambda value: _SHORT_FORMS.get(str(value).lower(), value))
]


class Buildable(Settings):
    """One of ours, or the user's `_target_`, whose arguments are then any further keys."""

    takes_other_keys, spelled = True, {"target": "_target_"}
    target: str | None = None

    def _further_keys(self) -> type[Settings]:
        """Those that only one of ours takes. They are no fields, so that a `_target_` may have arguments so named."""
        return Settings

    def own_keys(self) -> Any:
        return self._further_keys().parse({} if self.target else self.model_extra)

    def _check(self) -> None:
        known = [*type(self).model_fields, *self._further_keys().model_fields]
        for key in self.model_extra:
            if self.target is None and key not in known:
                raise ValueError(f"unknown key {key!r}.{suggestion(key, known)}")
        self.own_keys()


class ModelConfig(Buildable):
    source: Literal["builtin", "torchvision", "timm", "huggingface"] | None = None
    name: Text | None = None
    pretrained: bool | None = None  # None: whenever the name stands for weights, as `resnet18.a1_in1k` does
    checkpoint: Text | None = None
    options: dict[str, Any] = {}
    dtype: str | None = None  # None: float32, or what a `_target_` builds. That may also take it, with any value

    def _check(self) -> None:
        super()._check()
        if self.target is None and self.dtype not in (None, "float32", "bfloat16"):
            raise ValueError(f"dtype should be float32 or bfloat16, not {self.dtype!r}")
        if self.target is None and self.source is None:
            raise ValueError("it needs a `_target_`, or a `source` and a `name`")
        if self.target is None and self.name is None:
            raise ValueError(f"say which {self.source} model with model.name=NAME")
        if self.target is None and self.source == "builtin" and self.pretrained:
            raise ValueError(f"{self.name} has no pretrained weights; give yours as model.checkpoint=PATH")


class DatasetConfig(Buildable):
    name: DatasetName | None = None
    root: Text | None = None
    train_size: Annotated[int, Limits(ge=2)] | None = None
    test_size: Positive | None = None
    val_fraction: Annotated[float, Limits(gt=0, lt=1)] = 0.1
    batch_size: Positive | None = None
    augment: bool | None = None
    num_workers: Annotated[int, Limits(ge=0)] | None = None
    image_size: Annotated[int, Limits(ge=4, le=4096)] | None = None
    sequence_length: Positive | None = None

    def _check(self) -> None:
        super()._check()
        if self.target is None and self.name is None:
            raise ValueError("it needs a `_target_` or a `name`")
        if self.target is None and self.root is None and self.name != "fashion_small":
            raise ValueError(f"say where the {self.name} files are with dataset.root=PATH")
        if getattr(self.own_keys(), "square", False) and self.image_size is None:
            raise ValueError("square needs the length of the side, as dataset.image_size")

    def _further_keys(self) -> type[Settings]:
        return DATASET_KEYS.get(str(self.name), Settings)


class LoggedMetricKeys(Settings):
    """Which of the values that a LightningModule logs is its score."""

    monitor: Text | None = None
    mode: Literal["min", "max"] | None = None


class TaskConfig(Buildable):
    name: TaskName | None = None  # None: the data set's own

    def _further_keys(self) -> type[Settings]:
        return LoggedMetricKeys


class Training(Settings):
    """The recipe of one training stage."""

    epochs: Annotated[int, Limits(ge=0)] = 1
    optimizer: Literal["sgd", "adam", "adamw"] = "adamw"
    lr: Annotated[float, Limits(ge=0)] = 1e-3
    weight_decay: Annotated[float, Limits(ge=0)] = 0.0
    momentum: Annotated[float, Limits(ge=0, lt=1)] = 0.9
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup: Annotated[float, Limits(ge=0, lt=1)] = 0.0

    def recipe(self) -> "Training":
        """Without the keys that a subclass adds: what the control repeats."""
        return Training(**{key: getattr(self, key) for key in Training.model_fields})


class QatConfig(Training):
    amax_lr: Annotated[float, Limits(ge=0)] | None = None
    start_after: Annotated[float, Limits(ge=0, lt=1)] = 0.0  # the share of the steps that are taken in float
    freeze_after: Share | None = None  # of the steps
    distill: Share | None = None  # of the loss. None: all of it on images with no labels, else none
    temperature: Annotated[float, Limits(gt=0)] = 1.0
    lora_rank: Positive | None = None
    reestimate_bn: Annotated[int, Limits(ge=0)] = 0  # batches
    log_oscillation: bool = False
    dampening: Annotated[float, Limits(ge=0)] = 0.0
    freeze_oscillating: Annotated[float, Limits(gt=0, lt=1)] | None = None  # reversals in a step


class SparsityConfig(Training):
    pattern: str | None = None
    include: tuple[Text, ...] = ()
    exclude: tuple[Text, ...] = ()
    aligned: bool = True
    fraction: Annotated[float, Limits(ge=0, lt=1)] = 0.5
    permute: bool = False
    permute_effort: Annotated[float, Limits(gt=0)] = 1.0
    recompute_every: Positive | None = None  # optimizer steps
    backend: Literal["builtin", "apex"] = "builtin"

    def pruning(self) -> dict[str, Any]:
        """The arguments of `prune`."""
        arguments = self.model_dump(exclude={*Training.model_fields, "recompute_every"})
        return arguments | {"restorable": self.recompute_every is not None}

    def _check(self) -> None:
        if self.pattern is not None and Pattern.parse(self.pattern, self.fraction).name != "m4n2_1d" and self.permute:
            raise ValueError("permute serves only the pattern m4n2_1d")


class CalibrationConfig(MethodKeys):
    batches: Positive = 8
    max_drop: Annotated[float, Limits(ge=0)] | None = None  # on the validation split, in the metric's unit

    def method_keys(self) -> dict[str, Any]:
        return self.model_dump(include=set(MethodKeys.model_fields))


class SensitivityConfig(Settings):
    enabled: bool = False
    batches: Positive = 2
    average_bits: Annotated[float, Limits(ge=2, le=16)] | None = None
    choices: Annotated[tuple[NumBits, ...], Limits(ge=2)] = (2, 3, 4, 5, 6, 8)

    def _check(self) -> None:
        if self.average_bits is not None and self.average_bits < min(self.choices):
            raise ValueError(f"average_bits is below the narrowest of the choices, {min(self.choices)}")


class TrainerConfig(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Positive = 1  # on each node
    num_nodes: Positive = 1
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"  # on several devices, auto is ddp
    checkpoint_activations: bool = False
    compile: bool = False
    precision: Precision = "32-true"
    gradient_clip_val: Annotated[float, Limits(gt=0)] | None = None
    accumulate_grad_batches: Positive = 1
    limit_train_batches: Positive | None = None
    channels_last: bool = True
    progress_bar: bool = True

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


class LoggerConfig(Settings):
    name: Literal["wandb", "csv", "tensorboard"] = "wandb"
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: Text = "qat_harness"
    entity: Text | None = None
    group: Text | None = None  # None: the sweep's folder
    tags: tuple[Text, ...] = ()


class RunConfig(Settings):
    seed: Annotated[int, Limits(ge=0)] = 0
    output_dir: Text = "outputs/run"
    cache_dir: Text | None = "outputs/cache"
    model: ModelConfig
    dataset: DatasetConfig
    task: TaskConfig = TaskConfig()
    train: Training = Training()
    sparsity: SparsityConfig = SparsityConfig()
    quant: QuantConfig = QuantConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    sensitivity: SensitivityConfig = SensitivityConfig()
    qat: QatConfig = QatConfig()
    export: Annotated[tuple[ExportName, ...], as_list] = None  # type: ignore[assignment]  # the target's own
    deploy: ExportOptions = ExportOptions()
    trainer: TrainerConfig = TrainerConfig()
    logger: LoggerConfig = LoggerConfig()

    @classmethod
    def _as_typed(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in data.items() if not (key == "export" and value is None)}

    @classmethod
    def _as_read(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Filled in here, a key makes the same run as if it had been typed."""
        if values["export"] is None:
            values["export"] = (target_named(values["quant"].target).export,)
        if values["qat"].distill is None and values["dataset"].name != "image_folder":  # no other can lack labels
            values["qat"] = values["qat"].changed(distill=0.0)
        return values

    @property
    def scratch(self) -> Path:
        """A folder for files that may be too large for the system's temporary one."""
        return Path(self.cache_dir or Path(self.output_dir).parent).expanduser()

    def exporters(self) -> dict[str, Target]:
        """Each export, with the target that writes it."""
        return {name: exporter(name, self.quant.target) for name in self.export}

    def _check(self) -> None:
        self._check_shapes()
        wanted, own = self.task.name, DATASET_TASKS.get(str(self.dataset.name))
        if self.dataset.target is None and wanted not in (None, own) and {wanted, own} & {"segmentation", "detection"}:
            raise ValueError(f"task.name={wanted} cannot be scored on dataset={self.dataset.name}")
        if self.calibration.max_drop is not None and not self.quant.quantizes:
            raise ValueError("calibration.max_drop bounds what quantizing loses, but quant.enabled is false")
        if self.sparsity.pattern is not None and self.quant.enabled:
            require_zero(self.quant.weight)
        self._refuse_keys_that_need_whole_weights()
        for bits in self.sensitivity.choices if self.sensitivity.average_bits is not None else ():
            weight = self.quant.weight.model_copy(update={"format": "int", "num_bits": bits})
            check_roles(weight, self.quant.activation, self.quant.target, f"With {bits} in sensitivity.choices: ")

    def _refuse_keys_that_need_whole_weights(self) -> None:
        is_sharded = self.trainer.strategy == "fsdp"
        keys = ("start_after", "log_oscillation", "dampening", "freeze_oscillating")
        asked = [f"qat.{key}" for key in keys if getattr(self.qat, key)]
        if asked and self.qat.lora_rank:
            raise ValueError(f"{asked[0]} works on the weights themselves, which qat.lora_rank freezes")
        asked += ["sparsity.recompute_every"] if self.sparsity.recompute_every else []
        if asked and is_sharded:
            raise ValueError(f"{asked[0]} needs whole weights, which trainer.strategy=fsdp spreads over the ranks")
        if is_sharded and self.trainer.ranks == 1:
            raise ValueError("trainer.strategy=fsdp needs several devices: set trainer.devices")

    def _check_shapes(self) -> None:
        """The inputs' names and ranks are checked once there is a model."""
        given = self.deploy.dynamic_shapes
        is_by_input = isinstance(given, dict) and all(
            each == "auto" or isinstance(each, dict) for each in given.values()
        )
        if not (given in (None, "auto", "fixed") or is_by_input):
            advice = "Give auto, fixed, or as in {x: {0: auto, 2: auto}}"
            raise BadValueError(f"dynamic_shapes is {given!r}. {advice}", ("deploy",))

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every key, so that Hydra can override any of them and knows a misspelt one."""
        model, dataset = ModelConfig.model_construct(), DatasetConfig.model_construct()
        built = cls.model_construct(model=model, dataset=dataset, export=())
        return built.plain() | {"quant": QuantConfig.defaults(), "export": None}


def normalized(config: dict[str, Any]) -> dict[str, Any]:
    """With every default filled in, if it is valid."""
    with suppress(HarnessError):
        return RunConfig.parse(config).plain()
    return config
