"""peft's LoRA on a quantized model, beside peft's own merge."""

import copy

import peft
import pytest
import torch

import qat_harness as qh
from qat_harness.errors import ConfigError
from tests.helpers import Residual, images
from tests.language import decoder, tokens

pytestmark = pytest.mark.filterwarnings("ignore:On calibration data", "ignore:The file")


def wrapped(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))


def train(model, loss, steps=8):
    optimizer = torch.optim.Adam([each for each in model.train().parameters() if each.requires_grad], 1e-2)
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


@pytest.mark.parametrize("wraps_first", [False, True])
@pytest.mark.parametrize(("preset", "dtype"), [("q4_0", torch.bfloat16), ("int8_per_channel", torch.float32)])
def test_merging_changes_nothing_and_the_file_is_what_was_trained(wraps_first, preset, dtype, tmp_path):
    x, fresh = tokens(), decoder().to(dtype)
    model = qh.prune(copy.deepcopy(fresh))
    model = qh.calibrate(qh.quantize(wrapped(model) if wraps_first else model, preset, x), [x])
    model = model if wraps_first else wrapped(model)
    before = model(x, labels=x).loss
    train(model, lambda: model(x, labels=x).loss)
    trained = model(x, labels=x)
    assert trained.loss < 0.7 * before

    qh.save(model, tmp_path / "model.pt")
    assert not qh.describe(model).name.str.contains("lora|base_layer").any()
    assert torch.equal(qh.load(tmp_path / "model.pt", fresh)(x).logits, trained.logits)
    assert torch.equal(copy.deepcopy(model)(x).logits, trained.logits)
    unwrapped = copy.deepcopy(model).merge_and_unload()
    assert torch.equal(unwrapped(x).logits, trained.logits)
    if preset == "q4_0":
        files = [qh.export(each, x, tmp_path / f"{at}.gguf", "gguf") for at, each in enumerate((model, unwrapped))]
        assert files[0].read_bytes() == files[1].read_bytes()


def test_a_trained_adapter_counts_in_calibration_and_stays_an_adapter():
    x, model = images(), wrapped(Residual(), target_modules=["conv1", "conv2"], modules_to_save=["fc"])
    train(model, lambda: model(x).square().mean())
    plain = copy.deepcopy(model).merge_and_unload()
    for each in (model, plain):
        qh.calibrate(qh.quantize(each, "int8_per_channel", x), [x], gptq=True)
    torch.testing.assert_close(model(x), plain(x), atol=1e-5, rtol=0)
    assert model.conv1.lora_B["default"].weight.any()


def test_what_cannot_be_merged_exactly_is_refused():
    model = wrapped(qh.calibrate(qh.quantize(decoder(), "q4_0", x := tokens()), [x]), lora_bias=True)
    with pytest.raises(ConfigError, match="Only plain LoRA"):
        model(x)
