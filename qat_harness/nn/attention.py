"""Multi-head attention with its projections spelled out, since torch's function hides them from quantizers."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_SEPARATE_WEIGHTS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def _project(layer: Any, given: dict[str, Any]) -> list[Tensor]:
    inputs, bias, width = (given["query"], given["key"], given["value"]), given["in_proj_bias"], layer.embed_dim
    if not given["use_separate_proj_weight"] and inputs[0] is inputs[1] is inputs[2]:
        packed = layer.runner.linear(inputs[0], "input_quantizer", "in_proj_weight", given["in_proj_weight"], bias)
        return list(packed.chunk(3, dim=-1))
    projected = []
    for index, slot in enumerate(("input_quantizer", "key_quantizer", "value_quantizer")):
        x, rows = inputs[index], slice(index * width, (index + 1) * width)
        slot = slot if hasattr(layer, slot) else "input_quantizer"
        if given["use_separate_proj_weight"]:
            name = _SEPARATE_WEIGHTS[index]
            projected.append(layer.runner.linear(x, slot, name, given[name], None if bias is None else bias[rows]))
        else:
            projected.append(layer.runner.linear(x, slot, "in_proj_weight", given["in_proj_weight"], bias, rows))
    return projected


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)


def _mask(given: dict[str, Any], query: Tensor, added_keys: int) -> Tensor | None:
    """Both masks as one, to add to scores shaped `(batch, heads, queries, keys)`."""
    mask, padding = given["attn_mask"], given["key_padding_mask"]
    if mask is not None:
        mask = _additive(mask, query.dtype)
        mask = mask.unflatten(0, (-1, given["num_heads"])) if mask.ndim == 3 else mask
    if padding is not None:
        padding = _additive(padding, query.dtype).reshape(-1, 1, 1, padding.shape[-1])
        mask = padding if mask is None else mask + padding
    return F.pad(mask, (0, added_keys)) if mask is not None and added_keys else mask


def attention_call(layer: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Answers a call of `F.multi_head_attention_forward`, whose tensors are `(length, batch, features)`."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if given["is_causal"] and given["attn_mask"] is None:
        raise RuntimeError("is_causal is only a hint: pass the causal mask as attn_mask too.")
    batched = given["query"].ndim == 3
    query, key, value = (x if batched else x.unsqueeze(1) for x in _project(layer, given))
    added = [(given["bias_k"], given["bias_v"])] if given["bias_k"] is not None else []
    if given["add_zero_attn"]:
        added.append((key.new_zeros(1, 1, key.shape[2]),) * 2)
    for extra_key, extra_value in added:
        key = torch.cat([key, extra_key.expand(1, key.shape[1], -1)])
        value = torch.cat([value, extra_value.expand(1, key.shape[1], -1)])
    query, key, value = (x.unflatten(2, (given["num_heads"], -1)).permute(1, 2, 0, 3) for x in (query, key, value))

    mask, dropout = _mask(given, query, len(added)), given["dropout_p"] if given["training"] else 0.0
    weights = None
    if given["need_weights"]:
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        weights = F.dropout(weights, dropout) if dropout else weights
        attended = weights @ value
        weights = weights.mean(1) if given["average_attn_weights"] else weights
    else:
        attended = F.scaled_dot_product_attention(query, key, value, mask, dropout)
    output = layer.out_proj(attended.permute(2, 0, 1, 3).flatten(2))
    return (output, weights) if batched else (output.squeeze(1), None if weights is None else weights.squeeze(0))
