"""A Hugging Face model's architecture, in llama.cpp's terms."""

from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor, nn

from qat_harness.errors import ExportError
from qat_harness.targets.language_models import config_of

_LLAMA = gguf.MODEL_ARCH.LLAMA
_KNOWN = {"llama": _LLAMA, "mistral": _LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}


def _objection(config: Any) -> str | None:
    if config.model_type not in _KNOWN:
        return f"its architecture is {config.model_type}, and we write only {', '.join(_KNOWN)}"
    rope, window = config.rope_parameters, getattr(config, "sliding_window", None)
    ropes = ["default", "linear", "yarn", *(["llama3"] if _KNOWN[config.model_type] == _LLAMA else [])]
    if rope["rope_type"] not in ropes or rope.get("partial_rotary_factor", 1) != 1:
        return f"its rotary embedding is {rope['rope_type']}, and we write only a whole one of {', '.join(ropes)}"
    own_yarn = [key for key in ("attention_factor", "mscale", "beta_fast", "beta_slow") if rope.get(key) is not None]
    if own_yarn:
        return f"its rotary embedding has its own {own_yarn[0]}"
    if config.hidden_act not in ("silu", "swish"):
        return f"its activation is {config.hidden_act}, and llama.cpp would compute silu"
    if window and window < config.max_position_embeddings and "sliding_attention" in _layer_types(config):
        return "its attention has a sliding window, which llama.cpp would ignore"
    own_head_size = getattr(config, "head_dim", None)
    if config.model_type == "qwen2" and own_head_size not in (None, config.hidden_size // config.num_attention_heads):
        return "its heads are together not as wide as the model, as llama.cpp's qwen2 has them"
    if config.model_type == "qwen3" and config.attention_bias:
        return "its attention has biases, which llama.cpp would ignore"
    return None


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"]


class Architecture(NamedTuple):
    config: Any
    kind: gguf.MODEL_ARCH

    @classmethod
    def of(cls, model: nn.Module) -> "Architecture":
        config = config_of(model, "gguf")
        if (why := _objection(config)) is not None:
            raise ExportError(f"export=gguf cannot hold this model: {why}.")
        return cls(config, _KNOWN[config.model_type])

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.kind]

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def tensor_names(self, own_names: list[str]) -> dict[str, str]:
        table = gguf.get_tensor_name_map(self.kind, self.config.num_hidden_layers)
        names = {name: table.get_name(name, (".weight", ".bias")) for name in own_names}
        if unknown := [name for name, found in names.items() if found is None]:
            raise ExportError(f"export=gguf cannot hold this model: llama.cpp's {self.name} has no {unknown[0]}.")
        return {name: str(found) for name, found in names.items()}

    def reordered(self, name: str, rows: Tensor) -> Tensor:
        """Its Llama rotates neighbouring channels of a head, where Hugging Face's pairs the two halves."""
        if self.kind != _LLAMA or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return rows
        return rows.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)

    def extra_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """Llama 3 slows each rotary frequency by a factor of its own."""
        rope = self.config.rope_parameters
        if rope["rope_type"] != "llama3":
            return {}
        plain = rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        return {"rope_freqs.weight": plain / model.get_buffer("model.rotary_emb.inv_freq").float().cpu()}

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self.config.rope_parameters
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
