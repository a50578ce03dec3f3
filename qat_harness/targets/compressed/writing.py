"""Writes the folder. The format's own compressors do the packing, and are given values that are on the grid already."""

import copy
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from safetensors.torch import save_file
from torch import Tensor, nn

from qat_harness.nn.freezing import freeze_layer
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.streaming import resident
from qat_harness.numerics.grid import Grid
from qat_harness.numerics.paging import release
from qat_harness.soundness import deployable
from qat_harness.targets.base import Subject
from qat_harness.targets.compressed.schemes import has_zero_point, schemes, sole_absorber
from qat_harness.targets.language_models import float_state, tokenizer_of


def _scales(role: str, quantizer: TensorQuantizer, grid: Grid, shape: tuple[int, ...]) -> dict[str, Tensor]:
    found = {f"{role}_scale": grid.scale.reshape(shape)}
    if has_zero_point(quantizer.spec):
        zero_point = torch.zeros_like(grid.scale) if grid.zero_point is None else grid.zero_point
        shift = 2 ** (quantizer.num_bits - 1) if quantizer.spec.unsigned else 0
        found[f"{role}_zero_point"] = (zero_point - shift).reshape(shape).to(torch.int8)
    return found


def _weight_tensors(runner: Simulation, scheme: Any) -> dict[str, Tensor]:
    quantizer, frozen = runner.layer.weight_quantizer, freeze_layer(runner)["weight"]
    arranged = runner.arranged("weight", runner.layer.weight)
    spread = quantizer.codec.spread(frozen.grid, arranged)
    found = {"weight": quantizer.codec.decode(frozen.codes, spread)}
    if not quantizer.spec.own_blocks:
        shape = (1,) if scheme.weights.strategy == "tensor" else (len(arranged), -1)
        return found | _scales("weight", quantizer, frozen.grid, shape)
    block_scales = spread.scale[:, :: scheme.weights.group_size]
    if scheme.weights.strategy != "tensor_group":
        return found | {"weight_scale": block_scales}
    relative = (block_scales / frozen.grid.scale).to(torch.float8_e4m3fn).float()
    return found | {"weight_scale": relative, "weight_global_scale": 1 / frozen.grid.scale.reshape(1)}


def _layer_tensors(runner: Simulation, scheme: Any) -> dict[str, Tensor]:
    found = BaseCompressor.get_value_from_registry(scheme.format.value).compress(
        _weight_tensors(runner, scheme), scheme
    )
    quantizer = runner.layer.input_quantizer
    if not quantizer.static:
        return found
    if scheme.input_activations.strategy == "tensor_group":
        return found | {"input_global_scale": 1 / quantizer.grid().scale.reshape(1)}
    return found | _scales("input", quantizer, quantizer.grid(), (1,))


def _state(model: nn.Module, found: dict[str, QuantizationScheme], dtype: torch.dtype) -> dict[str, Tensor]:
    state = float_state(model)
    for name, runner in runners(model).items():
        layer = runner.layer
        del state[f"{name}.weight"]
        with resident(layer):
            if name not in found:
                state[f"{name}.weight"] = runner.weight("weight", layer.weight).detach().cpu()
                continue
            state |= {f"{name}.{key}": tensor.cpu() for key, tensor in _layer_tensors(runner, found[name]).items()}
        release(layer.weight)
        if (factors := layer.input_quantizer.pre_quant_scale) is not None and (norm := sole_absorber(model, name)):
            state |= {each: state[each] * factors.to(state[each].dtype) for each in norm.parameters}
    return {
        name: each.to(dtype) if each.dtype == torch.float32 and not name.endswith("global_scale") else each
        for name, each in state.items()
    }


def _quantization_config(model: nn.Module, found: dict[str, QuantizationScheme]) -> QuantizationConfig:
    by_kind: dict[str, QuantizationScheme] = {}
    for name, scheme in found.items():
        by_kind.setdefault(scheme.model_dump_json(), copy.deepcopy(scheme)).targets.append(name)
    groups = sorted(by_kind.values(), key=lambda scheme: -len(scheme.targets))
    if len(groups) == 1:
        groups[0].targets = ["Linear"]
    formats: Any = {scheme.format for scheme in groups}
    return QuantizationConfig(
        config_groups={f"group_{at}": scheme for at, scheme in enumerate(groups)},
        format=formats.pop().value if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=[name for name, module in model.named_modules() if isinstance(module, nn.Linear) and name not in found],
    )


@torch.no_grad()
def write(subject: Subject, path: Path) -> None:
    model: Any = deployable(subject.model)
    found = schemes(model)
    # Transformers unpacks 4-bit floats to bfloat16, and then runs in no other type.
    has_fp4 = any(runners(model)[name].layer.weight_quantizer.spec.own_blocks for name in found)
    dtype = torch.bfloat16 if has_fp4 else model.dtype
    state, config = _state(model, found, dtype), copy.deepcopy(model.config)
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    head, embedding = names[model.get_output_embeddings()], names[model.get_input_embeddings()]
    is_head_dense = head.removesuffix(".weight") not in found
    config.tie_word_embeddings = is_head_dense and torch.equal(state[head], state[embedding])
    if config.tie_word_embeddings:
        del state[head]
    config.architectures, config.dtype, config.use_cache = [type(model).__name__], dtype, True
    config.save_pretrained(path)
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        generation.use_cache = True
        generation.to_json_file(path / "generation_config.json")
    save_file(
        {name: each.contiguous().cpu() for name, each in state.items()}, path / "model.safetensors", {"format": "pt"}
    )
    if found:
        ModelCompressor(quantization_config=_quantization_config(model, found)).update_config(str(path))
    if (tokenizer := tokenizer_of(subject)) is not None:
        tokenizer.save_pretrained(path)
