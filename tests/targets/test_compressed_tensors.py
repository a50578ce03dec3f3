"""Folders in the compressed-tensors format, opened by Transformers itself."""

import json

import pytest
import torch
import transformers

import qat_harness as qh
from qat_harness.errors import ExportError, HarnessWarning
from tests import language
from tests.helpers import error, quantized
from tests.language import decoder, divergence, tokens

pytestmark = pytest.mark.filterwarnings("ignore:On calibration data", "ignore:The file has no tokenizer")
WEIGHTS_ONLY = "activation.enabled=false"


@pytest.mark.parametrize(
    ("preset", "overrides", "format"),
    [
        ("int4_weight_only", [], "pack-quantized"),
        ("int4_weight_only", ["weight.symmetric=false", "num_bits=3"], "pack-quantized"),
        ("int8_per_channel", [], "int-quantized"),
        ("int8_per_tensor", ["activation.calibrator=max", "target=layers"], "int-quantized"),
        ("int8_dynamic", ["activation.block_size=-1"], "int-quantized"),
        ("fp8", [], "float-quantized"),
        ("nvfp4", [], "nvfp4-pack-quantized"),
        ("nvfp4", [WEIGHTS_ONLY], "nvfp4-pack-quantized"),
        ("mxfp4", ["activation.format=mxfp4_even"], "mxfp4-pack-quantized"),
        ("mxfp4", [WEIGHTS_ONLY], "mxfp4-pack-quantized"),
    ],
)
def test_transformers_computes_what_the_simulation_does(preset, overrides, format, tmp_path):
    x, model = tokens(8), decoder("qwen2", outliers=4)
    exact = model(x).logits
    folder = qh.export(quantized(model, x, *overrides, preset=preset), x, tmp_path / "served", "compressed_tensors")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    simulated, found = model(x).logits, loaded(x).logits
    rounds_inputs = model.model.layers[0].mlp.up_proj.input_quantizer.enabled
    # Where inputs are rounded, a last bit's difference flips codes. One layer alone has no such difference, below.
    assert divergence(found, simulated) < divergence(exact, simulated) / (2 if rounds_inputs else 100)
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    assert groups["group_0"]["format"] == format
    own, theirs = (each.model.layers[1].mlp.up_proj for each in (model, loaded))
    torch.testing.assert_close(theirs.weight.float(), own.weight_quantizer(own.weight), rtol=2**-7, atol=0)
    inputs = torch.randn(2, 16, 64).to(loaded.dtype)
    unrounded = torch.nn.functional.linear(inputs.float(), own.weight)
    assert error(theirs(inputs), own(inputs.float())) < error(unrounded, own(inputs.float())) / 4


def test_the_folder_has_the_tokenizer_and_keeps_a_users_files(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(language.saved(tmp_path / "float"))
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "README.md").write_text("mine")
    x = tokens()
    folder = qh.export(quantized(model, x, preset="int4_weight_only"), x, tmp_path / "served", "compressed_tensors")
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == language.TEMPLATE
    assert (folder / "README.md").read_text() == "mine"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(*(each.generate(x[:1], max_new_tokens=5, do_sample=False) for each in (loaded, model)))


def test_mxfp4_activations_are_told_of_the_rule_that_transformers_has(tmp_path):
    with pytest.warns(HarnessWarning, match="mxfp4_even"):
        qh.export(quantized(decoder(), x := tokens(), preset="mxfp4"), x, tmp_path / "served", "compressed_tensors")


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("int8_per_channel", ["activation.smooth=0.5", "target=layers"], "no norm before it can take on"),
        ("int4_weight_only", ["weight.block_size=48"], "blocks of 48 do not divide"),
        ("q4_0", [], "is q4_0"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(preset, overrides, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        qh.export(
            quantized(decoder(), x := tokens(), *overrides, preset=preset), x, tmp_path / "s", "compressed_tensors"
        )
