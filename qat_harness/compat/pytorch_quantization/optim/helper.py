"""Picks parameters by regular expressions, which may match anywhere in a name."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from qat_harness.compat.pytorch_quantization.calib.histogram import quantized_weights

Numbers = Sequence[float] | None


def match_parameters(model: nn.Module, patterns: Sequence[str]) -> Iterator[nn.Parameter]:
    """Each parameter that any pattern matches, once."""
    if isinstance(patterns, str):
        raise TypeError(f"Patterns come in a list: write [{patterns!r}].")
    named = model.named_parameters()
    return (parameter for name, parameter in named if any(re.search(pattern, name) for pattern in patterns))


def group_parameters(
    model: nn.Module,
    patterns_list: Sequence[Sequence[str]],
    lrs: Numbers = None,
    momentums: Numbers = None,
    weight_decays: Numbers = None,
) -> list[dict[str, Any]]:
    """An optimizer's parameter groups: one for each list of patterns, with the settings at the same index."""
    if any(isinstance(patterns, str) for patterns in patterns_list):
        raise TypeError("patterns_list must be list of list of patterns: put each group's in a list of their own.")
    for key, settings in (("lr", lrs), ("momentum", momentums), ("weight_decay", weight_decays)):
        if settings is not None and len(settings) != len(patterns_list):
            raise TypeError(
                f"{key}s has {len(settings)} values, which must match the {len(patterns_list)} lists of patterns."
            )
    groups: list[dict[str, Any]] = [{"params": match_parameters(model, patterns)} for patterns in patterns_list]
    for key, settings in (("lr", lrs), ("momentum", momentums), ("weight_decay", weight_decays)):
        for group, setting in zip(groups, settings or (), strict=False):
            group[key] = setting
    return groups


def freeze_parameters(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in match_parameters(model, patterns):
        parameter.requires_grad_(False)


@torch.no_grad()
def quant_weight_inplace(model: nn.Module) -> None:
    """Overwrites each layer's weight with what its quantizer makes of it."""
    for layer in quantized_weights(model):
        layer.weight.copy_(layer.weight_quantizer(layer.weight))
