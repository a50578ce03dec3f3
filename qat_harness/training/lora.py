"""A stage that trains LoRA adapters through peft, and then merges them."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qat_harness.errors import ConfigError
from qat_harness.models.libraries import library
from qat_harness.nn.adapters import merge
from qat_harness.numerics.paging import is_paged, make_writable
from qat_harness.transform.apply import plan_of


def _takes_adapter(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.groups == 1
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"


def adapted_layers(model: nn.Module) -> list[str]:
    """Every Linear and ungrouped conv whose own forward uses its own weight, but for a language model's head."""
    library("peft", "qat.lora_rank", "lora")
    uses, plan = Counter(each for _, each in model.named_parameters(remove_duplicate=False)), plan_of(model)
    read = {each.name for each in plan.layers if each.weight_is_read or each.derived_weight} if plan else set()
    others: list[Any] = [each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)]
    others.append(getattr(model, "get_output_embeddings", lambda: None)())
    names = [
        name
        for name, each in model.named_modules()
        if name and _takes_adapter(each) and name not in read and each not in others
        if uses[each._parameters.get("weight")] == 1  # type: ignore[index]
    ]
    if not names:
        raise ConfigError("qat.lora_rank needs a Linear or an ungrouped conv with a weight of its own.")
    return names


def share_equal_weights(teacher: nn.Module, model: nn.Module) -> None:
    """For a model whose weights stay frozen: the teacher is then those weights with no quantizers."""
    own = {name.replace(".base_layer.", "."): each for name, each in model.named_parameters()}
    for name, weight in teacher.named_parameters():
        if name in own and not is_paged(weight) and torch.equal(weight, own[name].to(weight.device)):
            weight.data = own[name].data


@contextmanager
def adapting(model: nn.Module, rank: int) -> Iterator[None]:
    """Only the adapters and any learned ranges train. At a given `lr`, a weight moves as fast as in full training."""
    names, peft = adapted_layers(model), library("peft")
    flags = {each: each.requires_grad for each in model.parameters()}
    transposed = any(type(model.get_submodule(name)).__name__ == "Conv1D" for name in names)
    config = peft.LoraConfig(r=rank, target_modules="|".join(map(re.escape, names)), fan_in_fan_out=transposed)
    peft.inject_adapter_in_model(config, model)
    for name in names:
        wrapper: Any = model.get_submodule(name)
        down = wrapper.lora_A.float()["default"].weight
        wrapper.lora_B.float()
        wrapper.scaling["default"] = math.sqrt(3 * down[0].numel() / rank)  # one over the norm of a column of `down`
    for name, each in model.named_parameters():
        if name.endswith("log_gain"):
            each.requires_grad_(flags[each])
    yield
    make_writable(model)
    merge(model)
    for key in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(key, None)
    for each, flag in flags.items():
        each.requires_grad_(flag)
