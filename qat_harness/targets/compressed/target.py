"""A Hugging Face folder whose Linear layers are in the compressed-tensors format."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from qat_harness.targets.base import Run, Subject, Target

_USUAL_FILES = ("config.json", "generation_config.json", "model.safetensors")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

_RUNS_AS = {"mxfp4": "mxfp4_even"}  # the activation formats that Transformers takes for another


class CompressedTensors(Target):
    export = "compressed_tensors"
    file = "model_compressed"
    runtime = "Transformers"
    extra = "compressed_tensors"
    for_language_models = True

    def refuse_unsupported(self, subject: Subject) -> None:
        from qat_harness.targets.compressed.schemes import schemes

        schemes(subject.model)

    def files(self, path: Path) -> list[Path]:
        return sorted(each for each in path.rglob("*") if each.is_file())

    def usual_files(self, path: Path) -> list[Path]:
        return [path / name for name in (*_USUAL_FILES, *_TOKENIZER_FILES)]

    def write(self, subject: Subject, path: Path) -> None:
        from qat_harness.targets.compressed.writing import write

        write(subject, path)

    def open(self, subject: Subject, path: Path, threads: int | None = None) -> Run:
        from qat_harness.targets.compressed.runtime import loaded

        return loaded(path)

    def disagreement(self, subject: Subject, path: Path, always: bool) -> str | None:
        from qat_harness.targets.language_models import disagreement

        return disagreement(subject, self.open(subject, path), self.runtime)

    def caveats(self, subject: Subject, path: Path) -> list[str]:
        from qat_harness.nn.slots import quantizers
        from qat_harness.targets.language_models import NO_TOKENIZER, tokenizer_of

        found = [NO_TOKENIZER] if tokenizer_of(subject) is None else []
        used = {each.spec.format for each in quantizers(subject.model) if each.layout is None}
        for name in used & _RUNS_AS.keys():
            found.append(
                f"Transformers gives {name.upper()} activations their scales by another rule than the standard's. "
                f"quant.activation.format={_RUNS_AS[name]} simulates that one."
            )
        return found

    def details(self, subject: Subject) -> dict[str, Any]:
        """Transformers unpacks the weights and computes in float, so its speed is not that of the format."""
        return {"stands_in_for": "vLLM", "ran_in": self.runtime}
