"""GGUF files, read back by the gguf package and run by llama.cpp."""

import os
import subprocess
import warnings

import gguf
import numpy as np
import pytest
import torch
import transformers

import qat_harness as qh
from qat_harness.errors import ConfigError, ExportError, HarnessWarning
from qat_harness.targets.llama_cpp.runtime import Session, find_library
from tests import language
from tests.helpers import Residual, images, quantized
from tests.language import decoder, divergence, tokens

pytestmark = pytest.mark.filterwarnings("ignore:On calibration data", "ignore:The file has no tokenizer")
needs_llama_cpp = pytest.mark.skipif(not (find_library() or os.environ.get("CI")), reason="needs llama.cpp")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def read(path):
    return {each.name: each for each in gguf.GGUFReader(path).tensors}


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32)


@pytest.mark.parametrize("preset", ["q8_0", "q4_0", "iq4_nl", "q4_k"])
def test_the_file_holds_the_trained_weights_bit_for_bit(preset, tmp_path):
    x, model = tokens(), decoder("qwen2", **WIDE | {"intermediate_size": 96})
    model.model.layers[0].mlp.up_proj.weight.data[:3, :40] = 0
    with warnings.catch_warnings(action="ignore"):
        qh.quantize(model, qh.QuantConfig.preset(preset, "weight.learn_amax=true"), x)
    qh.calibrate(model, x.split(2), awq=True, gptq=True, blockwise=4)
    model(x, labels=x).loss.backward()
    assert model.model.layers[0].mlp.up_proj.weight_quantizer.log_gain.grad.any()
    torch.optim.Adam(model.parameters(), 1e-3).step()

    stored, names = (
        read(qh.export(model, x, tmp_path / "m.gguf", "gguf")),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1),
    )
    layers = {
        name: each for name, each in model.named_modules() if hasattr(each, "weight_quantizer") and name != "lm_head"
    }
    for name, layer in layers.items():
        tensor = stored[f"{names.get_name(name)}.weight"]
        found = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(bits(found), bits(layer.weight_quantizer(layer.weight).detach()))
        wanted = "q8_0" if "embed" in name else "q5_0" if (preset, name[-9:]) == ("q4_k", "down_proj") else preset
        assert tensor.tensor_type.name.lower() == wanted
        assert 8 * tensor.n_bytes == (codec := layer.weight_quantizer.codec).code_bits * found.size + codec.scale_bits(
            layer.weight
        )
    assert len(layers) == 8 and "output.weight" not in stored


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q5_0"])
def test_the_max_calibrator_rounds_as_ggml_does(name):
    layer = quantized(
        torch.nn.Linear(256, 64), torch.randn(2, 256), f"weight.format={name}", "weight.calibrator=max", preset="q8_0"
    )
    kind = gguf.GGMLQuantizationType[name.upper()]
    wanted = gguf.dequantize(gguf.quantize(layer.weight.detach().numpy(), kind), kind)
    # ggml rounds under a scale that it has yet to cut to half precision.
    assert (layer.weight_quantizer(layer.weight).detach().numpy() == wanted).mean() > 0.97


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 64}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "preset", "options"),
    [
        ("llama", "q4_0", {"attention_bias": True, "mlp_bias": True}),
        ("llama", "iq4_nl", {"rope_parameters": LLAMA3 | SHORT, "tie_word_embeddings": False}),
        ("llama", "q8_0", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("mistral", "q4_0", {"sliding_window": None}),
        ("qwen2", "q4_k", WIDE | {"head_dim": 64, "initializer_range": 0.04}),
        (
            "qwen3",
            "q4_0",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT, "max_position_embeddings": 256},
        ),
    ],
)
def test_llama_cpp_computes_what_the_simulation_does(kind, preset, options, tmp_path):
    x, model = tokens(2, 48), decoder(kind, **options)
    exact = model(x).logits
    quantized(model, x, preset=preset)
    (found,) = Session(qh.export(model, x, tmp_path / "m.gguf", "gguf"))(x)
    assert divergence(found, model(x).logits) < max(0.01, divergence(exact, model(x).logits) / 15)


@needs_llama_cpp
def test_padding_is_left_out_and_a_damaged_file_is_named(tmp_path):
    x = tokens(2, 8)
    path = qh.export(quantized(decoder(), x, preset="q8_0"), x, tmp_path / "m.gguf", "gguf")
    file, mask = Session(path), torch.arange(8) >= torch.tensor([[0], [3]])
    torch.testing.assert_close(file({"input_ids": x, "attention_mask": mask})[0][1, 3:], file(x[1:, 3:])[0][0])
    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ExportError, match=r"llama\.cpp cannot run the file: .*load"):
        Session(tmp_path / "cut.gguf")(x)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["gpt2", "smollm", "qwen2", "llama3", "sentencepiece"])
def test_llama_cpp_tokenizes_as_the_model_does(kind, tmp_path):
    x, tokenizer = tokens(), language.tokenizer(kind)
    model = quantized(decoder(), x, preset="q8_0")
    with warnings.catch_warnings(action="error", category=HarnessWarning):
        path = qh.export(model, x, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer)
    text = language.TEXT[-600:] + " Ünïcode 1234567"
    assert Session(path).tokenize(text) == tokenizer(text)["input_ids"]
    assert gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents() == language.TEMPLATE


@needs_llama_cpp
def test_llama_perplexity_gives_the_simulations_figure(tmp_path):
    tokenizer, model = language.tokenizer(), decoder()
    ids = torch.tensor(tokenizer(language.TEXT)["input_ids"][:1024]).view(4, 256)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(20):
        model(ids[:2], labels=ids[:2]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    qh.export(quantized(model, ids, preset="q4_0"), ids, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer)
    (tmp_path / "text").write_text(language.TEXT)
    command = "llama-perplexity -m m.gguf -f text -c 256 --chunks 4 -t 1".split()
    said = subprocess.run(
        command, cwd=tmp_path, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout
    loss = torch.nn.functional.cross_entropy(model(ids).logits[:, 128:-1].flatten(0, 1), ids[:, 129:].flatten())
    assert float(said.partition("PPL = ")[2].split()[0]) == pytest.approx(float(loss.detach().exp()), rel=0.01)


def test_rows_that_fit_no_block_fall_back_with_a_warning(tmp_path):
    x, model = tokens(), decoder(intermediate_size=80)
    with pytest.warns(HarnessWarning) as said:
        qh.quantize(model, "q4_k", x)
    assert "12 layer(s) fall back to q5_0" in str(said[0].message) and "2 layer(s) fall back to float" in str(
        said[1].message
    )
    stored = read(qh.export(qh.calibrate(model, [x]), x, tmp_path / "m.gguf", "gguf"))
    assert [stored[f"blk.1.ffn_{name}.weight"].tensor_type.name for name in ("up", "down")] == ["Q5_0", "F16"]


def test_with_no_llama_cpp_the_file_is_still_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(HarnessWarning, match="was not run: no llama-cli"):
        assert qh.export(quantized(decoder(), x := tokens(), preset="q4_0"), x, tmp_path / "m.gguf", "gguf").exists()


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    )


@pytest.mark.parametrize(
    ("build", "preset", "message"),
    [
        (gpt2, "q4_0", "its architecture is gpt2"),
        (lambda: decoder(hidden_act="gelu"), "q4_0", "its activation is gelu"),
        (lambda: decoder("mistral", sliding_window=8), "q4_0", "sliding window"),
        (decoder, "int4_weight_only", "Use quant=q8_0"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(build, preset, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        qh.export(quantized(build(), x := tokens(), preset=preset), x, tmp_path / "m.gguf", "gguf")
    assert not list(tmp_path.iterdir())


def test_other_models_and_pruned_weights_with_no_zero_are_refused(tmp_path):
    with pytest.raises(ExportError, match="this is a Residual"):
        qh.export(Residual(), images(), tmp_path / "m.gguf", "gguf")
    with pytest.raises(ConfigError, match="iq4_nl has no value for zero"):
        qh.export(quantized(qh.prune(decoder()), x := tokens(), preset="iq4_nl"), x, tmp_path / "m.gguf", "gguf")
