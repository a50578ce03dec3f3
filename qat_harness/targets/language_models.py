"""What the targets that hold a Hugging Face language model have in common."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat_harness.errors import ConfigError, ExportError
from qat_harness.models import huggingface
from qat_harness.nn.calling import call, evaluating, map_tensors, tensors_in
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.slots import disabled
from qat_harness.plan import SITE_HOLDER
from qat_harness.sparsity.masks import is_mask_state
from qat_harness.targets.base import Run, Subject

NO_TOKENIZER = "The file has no tokenizer, so it takes only token ids. Give qh.export the model's as `tokenizer`."
_NOISE = 0.02  # nats. llama.cpp rounds each layer's input to 8 bits, and keeps keys and values in half precision


def config_of(model: nn.Module, export: str) -> Any:
    config = getattr(model, "config", None)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if not hasattr(config, "model_type") or head is None or getattr(config, "is_encoder_decoder", False):
        raise ExportError(
            f"export={export} holds a Hugging Face causal language model, but this is a {type(model).__name__}."
        )
    return config


def tokenizer_of(subject: Subject) -> Any:
    """The one that was given or named, or else the one beside the model's weights. None if there is none."""
    if subject.tokenizer is not None and not isinstance(subject.tokenizer, str):
        return subject.tokenizer
    name = subject.tokenizer or getattr(subject.model, "name_or_path", "")
    try:
        found = huggingface.load_tokenizer(name) if name else None
    except ConfigError:
        if subject.tokenizer is not None:
            raise
        return None
    return found if found is not None and len(found) > len(found.added_tokens_decoder) else None


def float_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without what quantizing and pruning have added."""
    modules = model.named_modules(remove_duplicate=False)
    added = {name for name, module in modules if isinstance(module, TensorQuantizer)}
    return {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name.rpartition(".")[0] not in added and SITE_HOLDER not in name and not is_mask_state(name)
    }


def disagreement(subject: Subject, file: Run, runtime: str) -> str | None:
    """A sentence, if the file's predictions on the example's first sequence are far from the simulation's."""
    example = map_tensors(lambda each: each[:1], subject.example)
    with evaluating(subject.model):
        wanted = tensors_in(call(subject.model, example))[0].float().cpu().log_softmax(-1)
        with disabled(subject.model):
            unrounded = tensors_in(call(subject.model, example))[0].float().cpu().log_softmax(-1)
    mask = token_inputs(example)[1]
    counted = torch.ones(wanted.shape[:2], dtype=torch.bool) if mask is None else mask.bool().cpu()
    of_file, of_rounding = (
        float(F.kl_div(each[counted], wanted[counted], reduction="batchmean", log_target=True))
        for each in (file(example)[0].float().log_softmax(-1), unrounded)
    )
    if of_file <= max(_NOISE, 2 * of_rounding):  # where activations are rounded, a last bit's difference spreads
        return None
    return f"In {runtime}, the file's predictions are {of_file:.3f} nats of KL divergence from the simulation's."


def token_inputs(inputs: Any) -> tuple[Tensor, Tensor | None]:
    """The ids, and any attention mask."""
    if isinstance(inputs, Mapping):
        return inputs["input_ids"], inputs.get("attention_mask")
    ids, *others = tensors_in(inputs)
    return ids, others[0] if others else None
