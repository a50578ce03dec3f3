"""The base of the targets whose file is ONNX with Q/DQ nodes."""

from __future__ import annotations

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat_harness.targets.base import Kernels, Subject
from qat_harness.targets.traced import Loaded, TracedTarget

if TYPE_CHECKING:
    from qat_harness.targets.tracing.eager import Eager


def data_file(path: Path) -> Path:
    """Where the weights are, if they pass the limit of a single file."""
    return path.with_name(f"{path.name}.data")


class OnnxTarget(TracedTarget):
    export = "onnx"
    file = "model.onnx"
    runtime = "ONNX Runtime"
    lowering = "workarounds:ForOnnxRuntime"  # a `Lowering`, as `module:Class` in this folder
    optimized = True  # whether ONNX Runtime may rewrite the file, which is safe only with the workarounds

    def refuse_unsupported(self, subject: Subject) -> None:
        from qat_harness.targets.onnx.export import refuse_unsupported

        refuse_unsupported(subject)

    def write(self, subject: Subject, path: Path) -> None:
        from qat_harness.targets.onnx.export import write

        write(subject, pkgutil.resolve_name(f"{__package__}.{self.lowering}"), path)

    def files(self, path: Path) -> list[Path]:
        return [path, *filter(Path.exists, [data_file(path)])]

    def usual_files(self, path: Path) -> list[Path]:
        return [path, data_file(path)]

    def load(self, subject: Subject, path: Path, threads: int | None) -> Loaded:
        from qat_harness.targets.onnx.runtime import Session
        from qat_harness.targets.signature import Signature
        from qat_harness.transform.apply import is_portable

        session = Session(path, threads, portable=is_portable(subject.model), optimized=self.optimized)
        names = Signature(subject).names
        rows = session.fixed_rows
        return Loaded(lambda tensors: session(dict(zip(names, tensors, strict=True))), rows or 1, rows)

    def kernels(self, subject: Subject, path: Path) -> Kernels:
        from qat_harness.targets.onnx.runtime import kernels

        return Kernels(*kernels(path, self.optimized))

    def first_divergence(self, eager: Eager, path: Path) -> str | None:
        from qat_harness.targets.onnx.parity import first_divergence

        return None if data_file(path).exists() else first_divergence(path.read_bytes(), eager, self.optimized)

    def details(self, subject: Subject) -> dict[str, Any]:
        from qat_harness.nn.slots import quantizers
        from qat_harness.targets.onnx.runtime import int8_kernels_saturate
        from qat_harness.transform.apply import is_portable

        has_int8_weights = any(each.num_bits == 8 for each in quantizers(subject.model) if each.layout)
        portable = is_portable(subject.model) or not has_int8_weights
        return {"portable": portable, "exact_path": not portable and int8_kernels_saturate()}
