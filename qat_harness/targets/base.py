"""The protocol of a deployment target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from qat_harness.errors import ConfigError
from qat_harness.families import Family
from qat_harness.settings import Settings
from qat_harness.targets.onnx.opsets import NEWEST_OPSET, OLDEST_OPSET
from qat_harness.values import First, Limits, as_list

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qat_harness.spec import QuantSpec
    from qat_harness.transform.layers import Layer

# `skip` stands for the inputs of an add, but for the one that comes straight from the convolution it fuses into.
Tensors = tuple[Literal["inputs", "skip", "output"], ...]
Run = Callable[[Any], "list[Tensor]"]  # from a batch's inputs to all the outputs


@dataclass(frozen=True)
class TargetRules:
    """Where a runtime wants quantizers, beside those on each layer's input and weight, and what it can run."""

    title: str
    quantized: Mapping[Family, Tensors] = field(default_factory=dict)  # a family that is not listed stays float
    integer_layers: tuple[str, ...] = ()  # the torch functions whose kernels add an int32 bias
    integer_outputs: tuple[str, ...] = ()  # those whose kernels give codes, and cannot give floats
    signed_only: bool = False  # it has neither unsigned codes nor zero points
    zero_points: Literal["none", "lopsided", "all"] = "none"  # the activations that get one by default
    fuses_pointwise: bool = True  # a float operation between integer ones takes no pass over memory of its own
    runs_on_x86: bool = True  # so `quant.portable` bounds its int8 weights
    block_scale_type: str | None = None  # of a blockwise weight's scales, if that is not float32

    def objection(self, role: str, spec: QuantSpec) -> str | None:
        """Why a config may not ask for this `weight` or `activation`."""
        if self.signed_only and (spec.unsigned or spec.symmetric is False):
            return f"{self.title} has only signed symmetric integers: check {role}.symmetric, {role}.unsigned"
        return None

    def objection_to_both(self, weight: QuantSpec, activation: QuantSpec) -> str | None:
        """Why the two may not go together, as a config's own. A rule may still leave one of them float."""
        return None

    def layer_objection(self, layer: Layer) -> str | None:
        """The setting that it cannot run on this one layer, why, and what to type instead."""
        return None


class ByteRules(TargetRules):
    """For a runtime whose codes are integers of up to 8 bits."""

    def objection(self, role: str, spec: QuantSpec) -> str | None:
        if not spec.integer or spec.num_bits > 8:
            return f"{self.title} has only integers of up to 8 bits: check {role}.format and {role}.num_bits"
        return super().objection(role, spec)


# A tuple's outputs may be given by their places.
_Output = Annotated[str, First(lambda name: f"output_{name}" if type(name) is int else name)]


class ExportOptions(Settings):
    """Everything under `deploy.`. A kind of file that has no use for a key leaves it aside."""

    dynamic_shapes: Any = None  # see `targets/shapes.py`
    opset: Annotated[int, Limits(ge=OLDEST_OPSET, le=NEWEST_OPSET)] | None = None  # of an ONNX file
    outputs: Annotated[tuple[_Output, ...], as_list, Limits(ge=1)] | None = None  # None is all of them


class Subject(NamedTuple):
    """A model to deploy."""

    model: nn.Module
    example: Any  # one batch of inputs
    build: Callable[[], nn.Module]  # makes a fresh float model of the same kind
    options: ExportOptions = ExportOptions()
    tokenizer: Any = None  # of a language model, or its Hugging Face name. None: the one beside its weights


class Kernels(NamedTuple):
    """How often a runtime uses each of its kernels for a file."""

    integer: Counter[str]
    float: Counter[str]


class Target(ABC):
    """Writes a model for a runtime, and runs that file there. It imports torch and the runtime inside its methods.

    >>> from qat_harness.targets import target_named
    >>> x, target, path = torch.randn(8, 16), target_named("torch"), tmp_path / "model_int.pt"
    >>> model = qh.calibrate(qh.quantize(nn.Linear(16, 4), "int8_per_channel", x), [x])
    >>> subject = Subject(model, x, build=lambda: nn.Linear(16, 4))
    >>> target.write(subject, path)
    >>> [output.shape for output in target.open(subject, path)(x)]
    [torch.Size([8, 4])]
    """

    export: str  # its name under `export` and `deployed`
    file: str  # in a run's folder
    runtime: str  # what runs the file, as people call it
    rules: TargetRules | None = None  # with none it is no `quant.target`, and takes a model placed for another
    extra: str | None = None  # the name of a package that it needs, and of our extra that installs it

    for_language_models = False  # it holds a whole Hugging Face decoder, with no tracing, and has block formats

    def why_not_run(self) -> str | None:
        """If this machine can write its file, but lacks the runtime."""
        return None

    def timed(self, example: Any) -> Any:
        """The inputs on which its speed is measured."""
        return example

    def require_runtime(self) -> None:
        if self.extra is not None and find_spec(self.extra) is None:
            raise ConfigError(
                f"export={self.export} needs {self.runtime} support. Install qat_harness with its `{self.extra}` extra."
            )

    def refuse_unsupported(self, subject: Subject) -> None:
        """Raises what `write` would for the model's settings, at no cost, so that a run can ask before it trains."""
        return None

    def files(self, path: Path) -> list[Path]:
        """All that `write` makes for this path."""
        return [path]

    def usual_files(self, path: Path) -> list[Path]:
        """`files`, as far as they are known beforehand."""
        return self.files(path)

    @abstractmethod
    def write(self, subject: Subject, path: Path) -> None:
        """Stores the codes that `freeze` gives. An `ExportError` says why that cannot be done."""

    @abstractmethod
    def open(self, subject: Subject, path: Path, threads: int | None = None) -> Run:
        """The file in its runtime, on the CPU."""

    def write_float(self, subject: Subject, path: Path) -> None:
        """Stores a float model, for its size and speed."""
        self.write(subject, path)

    def open_float(self, subject: Subject, path: Path, threads: int | None = None) -> Run:
        return self.open(subject, path, threads)

    def kernels(self, subject: Subject, path: Path) -> Kernels:
        return Kernels(Counter(), Counter())

    def disagreement(self, subject: Subject, path: Path, always: bool) -> str | None:
        """A sentence on where the file leaves the simulation, if it does so by much, or `always`."""
        return None

    def caveats(self, subject: Subject, path: Path) -> list[str]:
        """What else `qh.export` and a run warn of."""
        return []

    def details(self, subject: Subject) -> dict[str, Any]:
        """What else `result.json` says of the file."""
        return {}
