"""`export` and `export_onnx`: write, check against the simulation, and only then put the file in its place."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from qat_harness.errors import ConfigError, HarnessWarning, suggestion
from qat_harness.files import PathLike
from qat_harness.models.one_stage import Heads, is_one_stage, stacked
from qat_harness.nn.adapters import merged
from qat_harness.nn.calling import evaluating, tensors_in, uncompiled
from qat_harness.targets import UNPLACED, exporter, exports
from qat_harness.targets.base import ExportOptions, Subject
from qat_harness.targets.onnx.target import OnnxTarget
from qat_harness.targets.traced import TracedTarget
from qat_harness.transform.apply import plan_of
from qat_harness.transform.fit import fitting


def _cannot_build() -> NoReturn:
    raise ConfigError("qh.export has only the quantized model, and cannot build a float one.")


def _up_to_head(detector: nn.Module, example_inputs: Any) -> tuple[nn.Module, Tensor]:
    """The part of a torchvision detector that a file can hold, and its example."""
    heads, plan = Heads(detector), plan_of(fitting(detector))
    if plan is not None:
        inside = [site for site in plan.sites if site.owner.partition(".")[0] in ("backbone", "head")]
        vars(heads)["_quant_plan"] = plan.changed(sites=inside)
    images = [each for given in tensors_in(example_inputs) for each in given.reshape(-1, *given.shape[-3:])]
    example = stacked([heads.resized(image) for image in images])
    with evaluating(heads):
        names = ", ".join(heads(example))
    warnings.warn(f"The file of this {heads.kind} gives {names}. {heads.decoding}", HarnessWarning, stacklevel=4)
    return heads, example


def _export(
    model: nn.Module, example_inputs: Any, path: Path, name: str, options: ExportOptions, tokenizer: Any = None
) -> Path:
    model = uncompiled(model)
    plan = plan_of(model)
    target = exporter(name, UNPLACED if plan is None else plan.target)
    target.require_runtime()
    if is_one_stage(model) and isinstance(target, TracedTarget):
        model, example_inputs = _up_to_head(model, example_inputs)
    subject = Subject(model, example_inputs, _cannot_build, options, tokenizer)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, path.name)
        target.write(subject, draft)
        problems = [target.disagreement(subject, draft, always=False), *target.caveats(subject, draft)]
        if (why := target.why_not_run()) is not None:
            problems.append(f"The file is written, but was not run: {why}")
        for written in target.files(draft):
            final = path.parent / written.relative_to(folder)
            final.parent.mkdir(parents=True, exist_ok=True)
            written.replace(final)
    for problem in filter(None, problems):
        warnings.warn(problem, HarnessWarning, stacklevel=3)
    return path


def export(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    format: str,
    dynamic_shapes: Any = None,
    *,
    opset: int | None = None,
    outputs: Sequence[str | int] | None = None,
    tokenizer: Any = None,
) -> Path:
    """Writes the model with its trained codes as `onnx`, `openvino`, `executorch` or `torch`. It is not changed.

    A Hugging Face language model can also be a `gguf` file or a `compressed_tensors` folder. They hold the `tokenizer`,
    which may be a name, and is by default the one beside the model's weights.

    The file is run on the example in its runtime, with a warning if it disagrees with the simulation.

    By default the batch may have any size, and so may the length of tokens or of a sequence. `dynamic_shapes` is as in
    `torch.export`, or "auto" for all that can vary, or "fixed". ExecuTorch plans its memory ahead, so there a size
    with no `max` may be at most the example's.

    `outputs` names those of the model's outputs that the file has, in order: a dict's by key, a tuple's by place.

    >>> x = torch.randn(8, 16)
    >>> model = qh.calibrate(qh.quantize(nn.Linear(16, 4), "int8_per_channel", x), [x])
    >>> qh.export(model, x, tmp_path / "model_int.pt", "torch").name
    'model_int.pt'
    """
    if (name := str(format).lower()) not in exports():
        raise ConfigError(
            f"There is no format {format!r}.{suggestion(name, exports())} Formats: {', '.join(exports())}."
        )
    options = ExportOptions.parse({"dynamic_shapes": dynamic_shapes, "opset": opset, "outputs": outputs})
    with merged(model) as plain:
        return _export(plain, example_inputs, Path(path), name, options, tokenizer)


def export_onnx(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    dynamic_shapes: Any = None,
    *,
    opset: int | None = None,
    outputs: Sequence[str | int] | None = None,
) -> Path:
    """`export` as ONNX, with integer weights and Q/DQ nodes. A warning names the place where the file disagrees.

    >>> x = torch.randn(8, 3, 8, 8)
    >>> model = qh.calibrate(qh.quantize(nn.Conv2d(3, 4, 3), "int8_per_channel", x), [x])
    >>> qh.export_onnx(model, x, tmp_path / "model.onnx", dynamic_shapes="auto").name
    'model.onnx'
    """
    options = ExportOptions.parse({"dynamic_shapes": dynamic_shapes, "opset": opset, "outputs": outputs})
    with merged(model) as plain:
        return _export(plain, example_inputs, Path(path), OnnxTarget.export, options)
