"""The model of `qh.convert`, which runs on integer kernels in torch itself."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat_harness.targets.base import Kernels, Run, Subject, Target

if TYPE_CHECKING:
    from torch import Tensor, nn


def _as_run(subject: Subject, model: nn.Module) -> Run:
    import torch

    from qat_harness.nn.calling import call
    from qat_harness.targets.signature import Signature

    signature = Signature(subject)

    @torch.no_grad()
    def run(inputs: Any) -> list[Tensor]:
        return list(signature.outputs(call(model, inputs)).values())

    return run


def _loaded(subject: Subject, path: Path) -> nn.Module:
    from qat_harness.checkpoint import load

    return load(path, subject.build().cpu())


def _left_float(model: nn.Module) -> list[str]:
    """The layers that have no quantizers."""
    from qat_harness.transform.apply import plan_of

    plan = plan_of(model)
    return [] if plan is None else [note.name for note in plan.notes if note.kind == "layer"]


class TorchInteger(Target):
    export = "torch"
    file = "model_int.pt"
    runtime = "torch integer"

    def write(self, subject: Subject, path: Path) -> None:
        from qat_harness.checkpoint import save
        from qat_harness.integer.convert import convert

        save(convert(subject.model), path)

    def open(self, subject: Subject, path: Path, threads: int | None = None) -> Run:
        return _as_run(subject, _loaded(subject, path))

    def write_float(self, subject: Subject, path: Path) -> None:
        from qat_harness.checkpoint import write_tensors

        write_tensors(subject.model.cpu().state_dict(), path)

    def open_float(self, subject: Subject, path: Path, threads: int | None = None) -> Run:
        return _as_run(subject, subject.model.cpu().eval())

    def kernels(self, subject: Subject, path: Path) -> Kernels:
        from qat_harness.integer.convert import kernels

        used = Counter(kernel.partition(",")[0] for _, _, kernel in kernels(_loaded(subject, path)))
        used.update("float32 layer" for _ in _left_float(subject.model))
        floats = Counter({name: count for name, count in used.items() if name.startswith("float")})
        return Kernels(used - floats, floats)

    def details(self, subject: Subject) -> dict[str, Any]:
        from qat_harness.integer.convert import convert, kernels
        from qat_harness.integer.formula import library

        found = kernels(convert(subject.model).cpu())
        packed = [name.rpartition(".")[0] or name for name, _, kernel in found if kernel.startswith("float")]
        return {
            "float_layers": [*dict.fromkeys(packed), *_left_float(subject.model)],
            "c_kernels": library() is not None,
        }
