"""The base of the targets whose file is a traced graph, which takes and gives flat lists of tensors."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qat_harness.errors import UnsupportedError
from qat_harness.targets.base import Run, Subject, Target

if TYPE_CHECKING:
    from qat_harness.targets.tracing.agreement import File
    from qat_harness.targets.tracing.eager import Eager


class Loaded(NamedTuple):
    """A file in its runtime, and the sizes that it takes along its first input's first dimension."""

    run: File
    least_rows: int = 1
    most_rows: int | None = None


class TracedTarget(Target):
    @abstractmethod
    def load(self, subject: Subject, path: Path, threads: int | None) -> Loaded:
        """Its `run` raises an `ExportError` where the runtime fails."""

    def objections(self, subject: Subject) -> list[tuple[str, str]]:
        """What its rules say against the model's quantizers, each with that one's name."""
        from qat_harness.nn.slots import quantizers

        assert self.rules is not None
        found = []
        for quantizer in quantizers(subject.model):
            role = "activation" if quantizer.layout is None else "weight"
            if objection := self.rules.objection(role, quantizer.spec):
                found.append((quantizer.name, objection))
        return found

    def refuse_unsupported(self, subject: Subject) -> None:
        """For a model that was placed for another target, and so never met these rules."""
        for name, objection in self.objections(subject):
            raise UnsupportedError(f"{name} cannot be exported: {objection}.")

    def first_divergence(self, eager: Eager, path: Path) -> str | None:
        """Where the file first leaves the simulation, if the runtime can show that."""
        return None

    def open(self, subject: Subject, path: Path, threads: int | None = None) -> Run:
        from qat_harness.targets.signature import Signature
        from qat_harness.targets.tracing.batches import for_any_batch

        run, signature = for_any_batch(*self.load(subject, path, threads)), Signature(subject)
        return lambda inputs: run(signature.tensors(inputs))

    def disagreement(self, subject: Subject, path: Path, always: bool) -> str | None:
        from qat_harness.targets.tracing.agreement import disagreement
        from qat_harness.targets.tracing.eager import Eager

        eager, file = Eager(subject), self.load(subject, path, None).run
        return disagreement(eager, file, always, locate=lambda: self.first_divergence(eager, path))
