"""Writes a GGUF file with the `gguf` package, from the trained codes and scales."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from qat_harness.errors import ExportError
from qat_harness.nn.freezing import freeze_rows
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import quantizers
from qat_harness.nn.streaming import resident
from qat_harness.numerics.paging import release
from qat_harness.numerics.pieces import row_slices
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


class _Stored(NamedTuple):
    tensor: Tensor
    runner: Simulation | None = None

    @property
    def kind(self) -> str:
        """A matrix that stays float takes half precision, as is usual."""
        if self.runner is not None and (quantizer := self.runner.layer.weight_quantizer).enabled:
            return quantizer.spec.format
        return "f16" if self.tensor.ndim > 1 else "f32"

    def pieces(self) -> Iterator[Tensor]:
        """Its rows, as the file has them."""
        if self.runner is not None and self.runner.layer.weight_quantizer.enabled:
            with resident(self.runner.layer):
                yield from (packed(each, self.kind).cpu() for each in freeze_rows(self.runner))
        else:
            dtype = torch.float16 if self.tensor.ndim > 1 else torch.float32
            yield from (self.tensor[rows].to("cpu", dtype) for rows in row_slices(self.tensor))
        release()

    def whole(self) -> Tensor:
        found = None
        for rows, piece in zip(row_slices(self.tensor), self.pieces(), strict=True):
            found = piece.new_empty(len(self.tensor), *piece.shape[1:]) if found is None else found
            found[rows] = piece
        assert found is not None
        return found


def _tensors(model: nn.Module, architecture: Architecture) -> dict[str, _Stored]:
    state, layers = float_state(model), {f"{name}.weight": runner for name, runner in runners(model).items()}
    names = architecture.tensor_names(list(state))
    found = {names[name]: _Stored(tensor, layers.get(name)) for name, tensor in state.items()}
    head, embedding = found[_HEAD], found["token_embd.weight"]
    if head.kind == embedding.kind and all(map(torch.equal, head.pieces(), embedding.pieces())):
        del found[_HEAD]  # llama.cpp then reads the embedding
    return found | {name: _Stored(tensor) for name, tensor in architecture.extra_tensors(model).items()}


@torch.no_grad()
def write(subject: Subject, path: Path) -> None:
    architecture, model = check(subject), deployable(subject.model)
    tensors = _tensors(model, architecture)
    usual = Counter(each.kind for each in tensors.values() if each.tensor.ndim > 1).most_common(1)[0][0]
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_name(Path(str(architecture.config.name_or_path)).name or architecture.name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(usual, usual.upper())}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.describe(writer)
    add_vocabulary(writer, tokenizer_of(subject), architecture.config.vocab_size)
    for name, each in tensors.items():
        kind, shape = gguf.GGMLQuantizationType[each.kind.upper()], tuple(each.tensor.shape)
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, each in tensors.items():
            writer.write_tensor_data(architecture.reordered(name, each.whole()).contiguous().numpy())
    finally:
        writer.close()
