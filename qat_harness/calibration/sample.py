"""A few calibration samples, kept so that the model's outputs can be compared on them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.calibration import ranks
from qat_harness.models.one_stage import is_one_stage
from qat_harness.nn.calling import Forward, call, evaluating, map_tensors, tensors_in
from qat_harness.nn.slots import bypassed

_SAMPLES, _TOKENS = 16, 64
_PIECE = 4  # samples in one forward pass, which bounds the memory of a backward pass


def _length(batch: Any) -> int | None:
    """The number of samples, if all its tensors have them along their first dimension."""
    lengths = {len(tensor) if tensor.ndim else None for tensor in tensors_in(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def _worth(batch: Any) -> int:
    """A long sequence of tokens counts as several samples."""
    first = next(iter(tensors_in(batch)), None)
    is_tokens = first is not None and first.ndim == 2 and not first.is_floating_point()
    return max(1, first.shape[1] // _TOKENS) if first is not None and is_tokens else 1


def _count(batches: list[Any]) -> int:
    return sum((_length(batch) or _PIECE) * _worth(batch) for batch in batches)


def _pieces(batch: Any) -> list[Any]:
    def piece(start: int) -> Any:
        return map_tensors(lambda tensor: tensor[start : start + size].clone(), batch)

    length, size = _length(batch), max(1, _PIECE // _worth(batch))
    return [batch] if length is None else [piece(start) for start in range(0, min(length, _SAMPLES), size)]


@dataclass
class Sample:
    """With `over_ranks`, each rank of the process group holds its own part, and all get the same totals."""

    forward: Forward | None = None
    over_ranks: bool = False
    batches: list[Any] = field(default_factory=list)
    select: Callable[[Any], Any] = lambda outputs: outputs  # those of the model's outputs that count

    def kept_from(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Passes the batches on, and keeps the first of them."""
        for batch in batches:
            if _count(self.batches) < _SAMPLES:
                self.batches.append(batch)
            yield batch

    def complete(self, model: nn.Module, batches: Iterable[Any]) -> None:
        """Reads the first batches unless it has them, and cuts them into small pieces if the model takes those."""
        if not self.batches:
            for _ in self.kept_from(batches):
                if _count(self.batches) >= _SAMPLES:
                    break
        pieces: list[Any] = []
        for piece in (piece for batch in self.batches for piece in _pieces(batch)):
            if _count(pieces) < _SAMPLES:
                pieces.append(piece)
        try:
            with evaluating(model), bypassed(model):
                for piece in {_length(piece): piece for piece in pieces}.values():
                    self.outputs(model, piece)
        except Exception:  # the model's own code can fail in any way
            return
        self.batches = pieces

    def outputs(self, model: nn.Module, batch: Any) -> list[Tensor]:
        """The model's floating-point results, also where `forward` does not hand them back."""
        returned: list[Any] = []
        judged = model.get_submodule("head") if is_one_stage(model) else model  # NMS keeps other boxes at any change
        with judged.register_forward_hook(lambda _, __, output: returned.append(output)):
            handed_back = (self.forward or call)(model, batch)
        counted = list(map(self.select, returned or [handed_back]))
        return [each for each in tensors_in(counted) if each.is_floating_point() and each.numel()]

    def total(self, own: dict[Any, Tensor]) -> dict[Any, Tensor]:
        """The sums over the ranks. Keys must mean the same on each."""
        return ranks.summed({key: value.cpu() for key, value in own.items()}) if self.over_ranks else own


def centred(output: Tensor) -> Tensor:
    """The output in float32, with masked logits as zero, and less any offset of a row, which a softmax ignores."""
    output = output.float().where(output.isfinite(), 0)
    has_rows = output.ndim in (2, 3) and output.shape[-1] >= 8
    return output - output.mean(-1, keepdim=True) if has_rows else output


def energy(x: Tensor) -> Tensor:
    return x.detach().square().sum().to("cpu", torch.float64)
