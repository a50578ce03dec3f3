"""Predicting the next token."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qat_harness.errors import DataError
from qat_harness.tasks.base import Task, divergence
from qat_harness.tasks.labels import IGNORED, check_range, class_indices, mean_cross_entropy

_LOGITS_AT_ONCE = 2**22


def _in_pieces(by_token: Callable[[Tensor, Tensor], Tensor], logits: Tensor, other: Tensor) -> Tensor:
    """What stands beside the logits is then small, in the backward pass too."""
    tokens = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    if logits.requires_grad and len(logits) > tokens:
        by_token = partial(checkpoint, by_token, use_reentrant=False)
    return torch.cat([by_token(*pair) for pair in zip(logits.split(tokens), other.split(tokens), strict=True)])


def _divergences(logits: Tensor, wanted: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), wanted.softmax(1), reduction="none").nan_to_num_(0).sum(1)


def _by_token(output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Logits `(tokens, vocabulary)` and targets `(tokens,)`."""
    if targets.ndim == 1:  # already flattened, as in torch's own examples
        output = output.flatten(0, -2)
    indices = class_indices(targets, output, -1)
    return output.flatten(0, -2), indices.flatten()


class CausalLM(Task):
    """Logits `(batch, length, vocabulary)` against each position's next token. Targets of -100 are left out.

    >>> tokens = torch.tensor([[5, 6, 7]])
    >>> CausalLM().split({"input_ids": tokens, "labels": tokens})[1].tolist()
    [[6, 7, -100]]
    """

    metric = "perplexity"
    higher_is_better = False

    def split(self, batch: Any) -> tuple[Any, Any]:
        inputs, targets = super().split(batch)
        if isinstance(batch, Mapping):  # Hugging Face's collators give `labels` that are not yet shifted
            if targets.ndim < 2:
                raise DataError(f"`labels` has the shape {tuple(targets.shape)}. Give it that of `input_ids`.")
            targets = targets.long().roll(-1, 1)
            targets[:, -1] = IGNORED
        return inputs, targets

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return mean_cross_entropy(*_by_token(output, targets))

    def scores(self, output: Tensor, targets: Tensor) -> Tensor:
        logits, indices = _by_token(output, targets)
        check_range(indices, logits.shape[1])
        return _in_pieces(partial(F.cross_entropy, reduction="none"), logits, indices)[indices != IGNORED]

    def imitation_loss(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        def of_piece(own: Tensor, wanted: Tensor) -> Tensor:
            return divergence(own, wanted, temperature, -1).expand(len(own))

        return _in_pieces(of_piece, output.flatten(0, -2), teacher.flatten(0, -2)).mean()

    def closeness(self, output: Tensor, exact: Tensor, targets: Tensor) -> dict[str, Tensor]:
        (own, indices), (wanted, _) = _by_token(output, targets), _by_token(exact, targets)
        found = {"kl": _in_pieces(_divergences, own, wanted), "same_top": own.argmax(1) == wanted.argmax(1)}
        return {name: values[indices != IGNORED] for name, values in found.items()}

    def summarize(self, mean_score: float) -> float:
        return math.exp(min(mean_score, 700))
