"""Writes a GGUF file with the `gguf` package, from the trained codes and scales."""

from collections import Counter
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn

from qat_harness.errors import ExportError
from qat_harness.nn.freezing import freeze_layer
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import quantizers
from qat_harness.soundness import deployable
from qat_harness.targets.base import Subject
from qat_harness.targets.language_models import float_state, tokenizer_of
from qat_harness.targets.llama_cpp.architecture import Architecture
from qat_harness.targets.llama_cpp.packing import packed
from qat_harness.targets.llama_cpp.target import PRESETS
from qat_harness.targets.llama_cpp.vocabulary import add_vocabulary, definition_of

_FILE_TYPES = {"q4_k": "Q4_K_S"}  # where a file's label is not its tensors' type
_HEAD = "output.weight"


def check(subject: Subject) -> Architecture:
    architecture = Architecture.of(subject.model)
    architecture.tensor_names(list(float_state(subject.model)))
    if unfit := [each for each in quantizers(subject.model) if not each.spec.is_ggml]:
        raise ExportError(
            f"export=gguf holds llama.cpp's own block types, but {unfit[0].name} is {unfit[0].spec.label}. "
            f"Use {PRESETS}."
        )
    if (tokenizer := tokenizer_of(subject)) is not None:
        definition_of(tokenizer)
    return architecture


def _stored(tensor: Tensor, runner: Simulation | None) -> tuple[Tensor, str]:
    """With the name of its type. A matrix that stays float takes half precision, as is usual."""
    if runner is not None and (quantizer := runner.layer.weight_quantizer).enabled:
        return packed(freeze_layer(runner)["weight"], quantizer.spec.format), quantizer.spec.format
    return (tensor.half(), "f16") if tensor.ndim > 1 else (tensor.float(), "f32")


def _tensors(model: nn.Module, architecture: Architecture) -> dict[str, tuple[Tensor, str]]:
    state, layers = float_state(model), {f"{name}.weight": runner for name, runner in runners(model).items()}
    names = architecture.tensor_names(list(state))
    found = {names[name]: _stored(tensor, layers.get(name)) for name, tensor in state.items()}
    if torch.equal(found[_HEAD][0], found["token_embd.weight"][0]):  # llama.cpp then reads the embedding
        del found[_HEAD]
    found |= {name: (tensor, "f32") for name, tensor in architecture.extra_tensors(model).items()}
    return {name: (architecture.reordered(name, tensor), kind) for name, (tensor, kind) in found.items()}


@torch.no_grad()
def write(subject: Subject, path: Path) -> None:
    architecture, model = check(subject), deployable(subject.model)
    tensors = _tensors(model, architecture)
    usual = Counter(kind for tensor, kind in tensors.values() if tensor.ndim > 1).most_common(1)[0][0]
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_name(Path(str(architecture.config.name_or_path)).name or architecture.name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(usual, usual.upper())}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.describe(writer)
    add_vocabulary(writer, tokenizer_of(subject), architecture.config.vocab_size)
    for name, (tensor, kind) in tensors.items():
        writer.add_tensor(name, tensor.contiguous().cpu().numpy(), raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
