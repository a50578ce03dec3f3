"""A model as its file will be: in float32 on the CPU, and called with a flat list of tensors."""

from itertools import islice, product

import torch
from torch import Tensor, nn

from qat_harness.nn.calling import copied
from qat_harness.nn.quantizer import UNNAMED
from qat_harness.nn.slots import slots
from qat_harness.nn.streaming import unstreamed
from qat_harness.targets.base import Subject
from qat_harness.targets.shapes import FreeDimensions, free_dimensions, has_tokens
from qat_harness.targets.signature import Signature

_MOST_GUESSES = 16


def deployable_copy(model: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, in eval mode."""
    deployable = unstreamed(copied(model)).cpu().float().eval().requires_grad_(False)
    for parameter in deployable.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    for slot, quantizer in slots(deployable).items():
        quantizer.name = slot if quantizer.name == UNNAMED else quantizer.name
    return deployable


class Eager:
    """`free` holds, for each tensor of the `example`, the dimensions that may have another size in the file."""

    def __init__(self, subject: Subject) -> None:
        self.signature, self.model = Signature(subject), deployable_copy(subject.model)
        self.example = self.signature.tensors(subject.example)
        self.free = free_dimensions(subject.model, subject.example, subject.options.dynamic_shapes)
        self.needs_other_sizes = subject.options.dynamic_shapes is not None or has_tokens(self.example)

    @torch.no_grad()
    def __call__(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        args, kwargs = self.signature.rebuild([tensor.clone() for tensor in tensors])
        return self.signature.outputs(self.model(*args, **kwargs))

    def takes(self, tensors: list[Tensor]) -> bool:
        try:
            self(tensors)
        except Exception:  # the model's own code may refuse a size in any way
            return False
        return True

    def output_names(self) -> list[str]:
        return list(self(self.example))

    def _with_a_batch(self) -> list[Tensor]:
        """torch.export fixes a dimension of size 1, so a batch of one is doubled, along whatever the model takes."""
        choices = []
        for tensor, free in zip(self.example, self.free, strict=True):
            doubled = [torch.cat([tensor, tensor], dim) for dim in free if tensor.shape[dim] == 1]
            choices.append(doubled or [tensor])
        for guess in islice(product(*choices), _MOST_GUESSES):
            is_changed = any(new is not old for new, old in zip(guess, self.example, strict=True))
            if is_changed and self.takes(list(guess)):
                return list(guess)
        return self.example

    def traceable(self) -> tuple[list[Tensor], FreeDimensions]:
        """The example to trace with, and its free dimensions. One that is still of size 1 may be there to broadcast."""
        example = self._with_a_batch()
        free = [
            {dim: each for dim, each in dims.items() if tensor.shape[dim] > 1 or each.required}
            for tensor, dims in zip(example, self.free, strict=True)
        ]
        return example, free
