"""Predicting the next token."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat_harness.errors import DataError
from qat_harness.tasks.base import Task, divergence
from qat_harness.tasks.labels import IGNORED, check_range, class_indices, mean_cross_entropy

_TOKENS_AT_ONCE = 64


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
        return F.cross_entropy(logits, indices, reduction="none")[indices != IGNORED]

    def imitation_loss(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return divergence(output, teacher, temperature, -1)

    def closeness(self, output: Tensor, exact: Tensor, targets: Tensor) -> dict[str, Tensor]:
        (own, indices), (wanted, _) = _by_token(output, targets), _by_token(exact, targets)
        pieces = zip(own.split(_TOKENS_AT_ONCE), wanted.split(_TOKENS_AT_ONCE), strict=True)
        found = {
            "kl": torch.cat([_divergences(*pair) for pair in pieces]),
            "same_top": own.argmax(1) == wanted.argmax(1),
        }
        return {name: values[indices != IGNORED] for name, values in found.items()}

    def summarize(self, mean_score: float) -> float:
        return math.exp(min(mean_score, 700))
