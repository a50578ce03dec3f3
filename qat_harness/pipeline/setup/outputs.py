"""Which of the model's outputs a run's files have, and which of them its task reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qat_harness.data.base import Data
from qat_harness.errors import ConfigError
from qat_harness.nn.calling import tensors_in
from qat_harness.targets.base import ExportOptions, Run, Subject
from qat_harness.targets.signature import Signature
from qat_harness.tasks.base import FileOutputs, Task, overrides
from qat_harness.tasks.detection import Detection
from qat_harness.tasks.scoring import Predict, SelfScoring


@dataclass(frozen=True)
class Outputs:
    names: list[str]  # of all that the model returns
    read: Sequence[str] | None  # by the task; None if it does not say
    options: ExportOptions  # the config's, with what it leaves unset chosen for the task and the data
    description: dict[str, Any]  # for `result.json`, if the files lack an output or the task says what they mean

    @classmethod
    def choose(cls, subject: Subject, returned: Any, task: Task, data: Data) -> "Outputs":
        asked = subject.options
        names = list(Signature(subject._replace(options=ExportOptions())).outputs(returned))
        read = task.needed_outputs(names)
        defaults = {"outputs": read and tuple(read), "dynamic_shapes": data.dynamic_shapes}
        options = asked.model_copy(
            update={key: value for key, value in defaults.items() if getattr(asked, key) is None}
        )
        kept = Signature(subject._replace(options=options)).outputs(returned)
        reads_first = not (
            isinstance(task, SelfScoring) or overrides(task, "read_outputs") or overrides(task, "output_of")
        )
        if missing := [name for name in read or names[:reads_first] if name not in kept]:
            raise ConfigError(f"deploy.outputs needs {' and '.join(missing)} too, or the file cannot be scored.")
        description: dict[str, Any] = {}
        if options.outputs is not None:
            description["outputs"] = [{"name": name, "shape": list(each.shape)} for name, each in kept.items()]
        if isinstance(task, Detection):
            description["decoding"] = task.detector.decoding
        return cls(names, read, options, description)

    def needed(self, returned: Any) -> Any:
        """Of what the model has returned, that by which it is judged."""
        if self.read is None:
            return returned
        return [each for name, each in zip(self.names, tensors_in(returned), strict=False) if name in self.read]

    def named(self, file: Run) -> Predict:
        def predict(inputs: Any) -> list[Tensor]:
            found = dict(zip(self.options.outputs or self.names, file(inputs), strict=False))
            return FileOutputs({name: found[name] for name in self.names if name in found})

        return predict
