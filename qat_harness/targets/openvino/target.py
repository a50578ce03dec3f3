"""OpenVINO's CPU plugin, whose convolutions take codes, and apply what follows them in float before they round."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from qat_harness.errors import ConfigError
from qat_harness.families import Family
from qat_harness.targets.base import ByteRules, Kernels, Subject
from qat_harness.targets.traced import Loaded, TracedTarget

if TYPE_CHECKING:
    from qat_harness.spec import QuantSpec


class _Rules(ByteRules):
    def objection(self, role: str, spec: QuantSpec) -> str | None:
        if objection := super().objection(role, spec):
            return objection
        if role == "activation" and spec.dynamic:
            return f"{self.title} has no dynamic ranges that training could simulate: set activation.dynamic=false"
        return None


class OpenVino(TracedTarget):
    export = extra = "openvino"
    file = "model.xml"
    runtime = "OpenVINO"
    rules = _Rules(
        "OpenVINO",
        quantized={
            Family.ADD: ("inputs", "output"),
            Family.MUL: ("inputs", "output"),
            Family.AVERAGE: ("inputs", "output"),
            Family.MATMUL: ("inputs",),
        },
        zero_points="lopsided",  # with one, a convolution may get a slower kernel
    )

    def files(self, path: Path) -> list[Path]:
        return [path, path.with_suffix(".bin")]

    def write(self, subject: Subject, path: Path) -> None:
        from qat_harness.targets.onnx.export import write
        from qat_harness.targets.openvino.lowering import ForOpenVino
        from qat_harness.targets.openvino.runtime import save

        if path.suffix != ".xml":
            raise ConfigError(f"{self.runtime} needs a path that ends in .xml, and not {path.name}.")
        self.refuse_unsupported(subject)
        options = subject.options.model_copy(update={"opset": None})
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
            write(subject._replace(options=options), ForOpenVino, graph := Path(folder, "model.onnx"))
            save(graph, path)

    def load(self, subject: Subject, path: Path, threads: int | None) -> Loaded:
        from qat_harness.targets.openvino.runtime import load

        return load(path, threads)

    def kernels(self, subject: Subject, path: Path) -> Kernels:
        from qat_harness.targets.openvino.runtime import kernels

        return kernels(path)
