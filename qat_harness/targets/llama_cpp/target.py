"""llama.cpp, which runs a language model's weights in its own block types."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat_harness.targets.base import Kernels, Run, Subject, Target, TargetRules

if TYPE_CHECKING:
    from qat_harness.spec import QuantSpec

PRESETS = "quant=q8_0, q4_0, iq4_nl or q4_k"


class LlamaCppRules(TargetRules):
    def objection(self, role: str, spec: QuantSpec) -> str | None:
        if role == "activation":
            return f"{self.title} rounds activations by itself: set activation.enabled=false, as {PRESETS} do."
        return None if spec.is_ggml else f"{self.title} has only its own block types: use {PRESETS}."


class LlamaCpp(Target):
    export = "gguf"
    file = "model.gguf"
    runtime = "llama.cpp"
    extra = "gguf"
    rules = LlamaCppRules("llama.cpp", runs_on_x86=False)
    for_language_models = True

    def refuse_unsupported(self, subject: Subject) -> None:
        from qat_harness.targets.llama_cpp.writing import check

        check(subject)

    def write(self, subject: Subject, path: Path) -> None:
        from qat_harness.targets.llama_cpp.writing import write

        write(subject, path)

    def why_not_run(self) -> str | None:
        from qat_harness.targets.llama_cpp.runtime import NOT_FOUND, find_library

        return None if find_library() else NOT_FOUND

    def open(self, subject: Subject, path: Path, threads: int | None = None) -> Run:
        from qat_harness.targets.llama_cpp.runtime import Session

        return Session(path, threads)

    def timed(self, example: Any) -> Any:
        """One token, as in generating. That is bound by the reading of the weights, which a prompt is not."""
        from qat_harness.nn.calling import map_tensors

        return map_tensors(lambda each: each[:1, -1:], example)

    def kernels(self, subject: Subject, path: Path) -> Kernels:
        import gguf

        used = Counter(each.tensor_type.name for each in gguf.GGUFReader(path).tensors if len(each.shape) > 1)
        floats = Counter({name: count for name, count in used.items() if name.startswith("F")})
        return Kernels(used - floats, floats)

    def disagreement(self, subject: Subject, path: Path, always: bool) -> str | None:
        from qat_harness.targets.language_models import disagreement

        return None if self.why_not_run() else disagreement(subject, self.open(subject, path), self.runtime)

    def caveats(self, subject: Subject, path: Path) -> list[str]:
        from qat_harness.targets.llama_cpp.vocabulary import caveats

        return caveats(subject, path)

    def details(self, subject: Subject) -> dict[str, Any]:
        return {"timed": "one token"}
