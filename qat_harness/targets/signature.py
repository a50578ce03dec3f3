"""The flat lists of named tensors that stand for a model's inputs and outputs in an exported file."""

from typing import Any

from torch import Tensor

from qat_harness.errors import ConfigError, ExportError, suggestion
from qat_harness.nn.calling import map_tensors, named_inputs, named_tensors, split_inputs, tensors_in
from qat_harness.targets.base import Subject


class Signature:
    """Whatever is not a tensor in the example inputs is a constant of the export."""

    def __init__(self, subject: Subject) -> None:
        self._example, self._chosen = split_inputs(subject.example), subject.options.outputs
        self.names = [name for name, _ in named_inputs(subject.model, *self._example)]

    def _output_name(self, path: str) -> str:
        return path if path.isidentifier() and path not in self.names else f"output_{path}".rstrip("_")

    def outputs(self, returned: Any) -> dict[str, Tensor]:
        """Of what the model has returned, the tensors that the file has, by their names there."""
        found = {self._output_name(path): tensor for path, tensor in named_tensors(returned)}
        if not found:
            raise ExportError("The model returns no tensor, so there is nothing to export.")
        for name in self._chosen or ():
            if name not in found:
                raise ConfigError(
                    f"outputs: the model has no output {name!r}.{suggestion(name, found)} It has {', '.join(found)}."
                )
        return {name: found[name] for name in self._chosen or found}

    def tensors(self, inputs: Any) -> list[Tensor]:
        """On the CPU, floats as float32."""
        found = [tensor.detach().cpu() for tensor in tensors_in(split_inputs(inputs))]
        return [tensor.float() if tensor.is_floating_point() else tensor for tensor in found]

    def rebuild(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = iter(tensors)
        return map_tensors(lambda _: next(remaining), self._example)
