"""TensorRT's explicit quantization. With no GPU to build an engine on, ONNX Runtime stands in for it."""

from __future__ import annotations

import hashlib
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat_harness.families import Family
from qat_harness.targets.base import Kernels, Subject
from qat_harness.targets.onnx.target import OnnxTarget, data_file
from qat_harness.targets.tensorrt.rules import TensorRTRules
from qat_harness.targets.traced import Loaded

if TYPE_CHECKING:
    from qat_harness.targets.tensorrt.engine import Engine
    from qat_harness.targets.tracing.eager import Eager

_MOST_NAMED = 3  # of the rules that a file breaks


def _can_build_engines() -> bool:
    import torch

    return find_spec("tensorrt") is not None and torch.cuda.is_available()


class TensorRT(OnnxTarget):
    lowering = "strict:Strict"
    optimized = False
    rules: TensorRTRules = TensorRTRules(
        "TensorRT",
        quantized={Family.ADD: ("skip",), Family.AVERAGE: ("inputs",), Family.MATMUL: ("inputs",)},
        signed_only=True,
        runs_on_x86=False,
    )

    def __init__(self) -> None:
        self._engines: dict[bytes, Engine] = {}  # by the file's digest, since one takes minutes to build

    @cached_property
    def runtime(self) -> str:  # type: ignore[override]
        return "TensorRT" if _can_build_engines() else "ONNX Runtime with its optimizer off"

    def caveats(self, subject: Subject, path: Path) -> list[str]:
        from qat_harness.targets.tensorrt.checker import summary, violations

        if data_file(path).exists():
            return ["Its weights are external data, so it was not checked against TensorRT's rules, nor built."]
        if not (found := violations(path.read_bytes())):
            return []
        # A model that was stored with a setting that is now refused still gets its file.
        causes = dict.fromkeys(objection for _, objection in self.objections(subject))
        return [" ".join([f"This file breaks TensorRT's documented rules. {summary(found, _MOST_NAMED)}", *causes])]

    def _engine(self, subject: Subject, path: Path) -> Engine:
        from qat_harness.targets.signature import Signature
        from qat_harness.targets.tensorrt.engine import Engine

        graph = path.read_bytes()
        digest = hashlib.sha256(graph).digest()
        if digest not in self._engines:
            signature = Signature(subject)
            self._engines[digest] = Engine(graph, signature.names, signature.tensors(subject.example))
        return self._engines[digest]

    def load(self, subject: Subject, path: Path, threads: int | None) -> Loaded:
        if not _can_build_engines():
            return super().load(subject, path, threads)
        engine = self._engine(subject, path)
        return Loaded(engine, engine.fixed_rows or 1, engine.fixed_rows)

    def kernels(self, subject: Subject, path: Path) -> Kernels:
        return self._engine(subject, path).kernels() if _can_build_engines() else super().kernels(subject, path)

    def first_divergence(self, eager: Eager, path: Path) -> str | None:
        """An engine has fused its inner tensors away."""
        return None if _can_build_engines() else super().first_divergence(eager, path)

    def disagreement(self, subject: Subject, path: Path, always: bool) -> str | None:
        """A file that breaks the rules gets its caveat, and is not lost to the error of a build."""
        if _can_build_engines() and self.caveats(subject, path):
            return None
        return super().disagreement(subject, path, always)

    def details(self, subject: Subject) -> dict[str, Any]:
        if not _can_build_engines():
            return {"ran_in": self.runtime, "stands_in_for": self.rules.title}
        import tensorrt
        import torch

        return {"ran_in": f"TensorRT {tensorrt.__version__}", "gpu": torch.cuda.get_device_name()}
