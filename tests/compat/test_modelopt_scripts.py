"""The same script under ModelOpt's imports and under ours."""

import copy
import io

import onnxruntime
import pytest
import timm
import torch
import transformers
from torch import nn

import qat_harness as qh
import qat_harness.compat.modelopt as mtq
from qat_harness.compat.modelopt import opt as mto
from qat_harness.errors import ConfigError
from tests.helpers import error
from tests.language import decoder, tokens

pytestmark = pytest.mark.filterwarnings("ignore")


def image_model():
    return timm.create_model("resnet10t", num_classes=10).eval(), torch.randn(8, 3, 32, 32)


def language_model():
    return decoder(hidden_size=128, intermediate_size=256, outliers=10), tokens(8)


def logits(model, x):
    return getattr(y := model(x), "logits", y).detach()


def ptq(api, model, config, x):
    def forward_loop(given):
        for batch in x.split(4):
            given(batch)

    return api.quantize(copy.deepcopy(model), getattr(api, config) if isinstance(config, str) else config, forward_loop)


def ranges(api, model):
    found = {name: each for name, each in model.named_modules() if isinstance(each, api.nn.TensorQuantizer)}
    return {name: each.amax.flatten() for name, each in found.items() if each.is_enabled and each.amax is not None}


OWN_LIST = [
    *mtq.INT8_DEFAULT_CFG["quant_cfg"],
    {"quantizer_name": "*layer2*weight_quantizer", "cfg": {"num_bits": 4, "axis": None}},
    {"quantizer_name": "*", "parent_class": "nn.MaxPool2d", "enable": False},
    {"quantizer_name": "fc.input_quantizer", "enable": False},
]
OWN_DICT = {
    "default": {"enable": False},
    "*mlp*weight_quantizer": {"num_bits": 6, "axis": 0},
    "*k_proj.input_quantizer": {"num_bits": 8, "axis": -1},
}


@pytest.mark.parametrize(
    ("build", "config"),
    [
        *(
            (image_model, each)
            for each in ("INT8_DEFAULT_CFG", "FP8_DEFAULT_CFG", {"quant_cfg": OWN_LIST, "algorithm": "max"})
        ),
        *((language_model, f"{each}_CFG") for each in ("INT8_DEFAULT", "INT8_SMOOTHQUANT", "FP8_DEFAULT")),
        (language_model, "INT4_BLOCKWISE_WEIGHT_ONLY_CFG"),
        (language_model, {"quant_cfg": OWN_DICT, "algorithm": "max"}),
    ],
)
def test_the_ranges_and_outputs_are_modelopts(build, config):
    real = pytest.importorskip("modelopt.torch.quantization")
    model, x = build()
    theirs, ours = (ptq(api, model, config, x) for api in (real, mtq))
    torch.testing.assert_close(ranges(mtq, ours), ranges(real, theirs), rtol=1e-4, atol=1e-7)
    rounding = error(logits(theirs, x), logits(model, x))
    assert error(logits(ours, x), logits(theirs, x)) < rounding / 2  # a tie that falls the other way spreads
    for api, each in ((real, theirs), (mtq, ours)):
        api.disable_quantizer(each, "*input_quantizer")
        api.fold_weight(each)
    assert error(logits(ours, x), logits(theirs, x)) < rounding / 20


@pytest.mark.parametrize("name", [each for each in mtq.__all__ if each.endswith("_CFG")])
def test_each_stock_config_asks_for_what_modelopts_does(name):
    real, (model, x) = pytest.importorskip("modelopt.torch.quantization"), language_model()
    ours, from_theirs = (ptq(mtq, model, getattr(api, name), x) for api in (mtq, real))
    assert torch.equal(logits(ours, x), logits(from_theirs, x)) and 0 < error(logits(ours, x), logits(model, x)) < 0.8


@pytest.mark.parametrize("build", [image_model, language_model])
def test_ptq_then_qat_is_saved_restored_and_exported(build, tmp_path, capsys):
    fresh, x = build()
    model = ptq(mtq, fresh, "INT8_DEFAULT_CFG", x)
    mtq.disable_quantizer(model, lambda name: "layer1" in name or "layers.0" in name)
    mtq.print_quant_summary(model)
    assert "TensorQuantizer(disabled)" in capsys.readouterr().out
    before, optimizer = logits(model, x), torch.optim.SGD(model.parameters(), 1e-2)
    getattr(y := model.train()(x), "logits", y).square().mean().backward()
    optimizer.step()
    trained = logits(model.eval(), x)

    mto.save(model, tmp_path / "model.pth")
    mto.save(model, buffer := io.BytesIO())
    by_state = mto.restore_from_modelopt_state(copy.deepcopy(fresh), mto.modelopt_state(model))
    by_state.load_state_dict(model.state_dict())
    by_file = [
        mto.restore(copy.deepcopy(fresh), each) for each in (tmp_path / "model.pth", io.BytesIO(buffer.getvalue()))
    ]
    assert not torch.equal(trained, before) and all(
        torch.equal(logits(each, x), trained) for each in (by_state, *by_file)
    )

    session = onnxruntime.InferenceSession(qh.export(by_state, x, tmp_path / "model.onnx", "onnx"))
    assert error(torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), trained) < 0.05
    mtq.enable_quantizer(by_state, "*")
    mtq.calibrate(by_state, "max", lambda given: given(x))
    assert len(ranges(mtq, by_state)) > len(ranges(mtq, model))


def test_from_pretrained_opens_a_quantized_folder(tmp_path, monkeypatch):
    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])
    mto.enable_huggingface_checkpointing.__wrapped__()
    model, x = language_model()
    (model := ptq(mtq, model, "INT4_AWQ_CFG", x)).save_pretrained(tmp_path)
    for opened in (transformers.AutoModelForCausalLM.from_pretrained(tmp_path), qh.load(tmp_path)):
        assert torch.equal(logits(opened, x), logits(model, x))


def test_weights_need_no_forward_loop():
    model, x = language_model()
    alone = mtq.quantize(copy.deepcopy(model), mtq.INT8_WEIGHT_ONLY_CFG)
    assert torch.equal(logits(alone, x), logits(ptq(mtq, model, "INT8_WEIGHT_ONLY_CFG", x), x))


@pytest.mark.parametrize(
    ("entry", "algorithm", "message"),
    [
        ({"*[kv]_bmm_quantizer": {"num_bits": (4, 3)}}, "max", "bmm_quantizer: a quantizer inside attention"),
        ({"*output_quantizer": {"num_bits": 8}}, "max", "0.output_quantizer"),
        ({"*weight_quantizer": {"rotate": True}}, "max", "rotate=True"),
        ({"*weight_quantizer": [{"num_bits": 4}, {"num_bits": (4, 3)}]}, "max", "a sequence of quantizers"),
        ({"*weight_quantizer": {"block_sizes": {-1: 8, -2: 8}}}, "max", "block_sizes"),
        ({}, "svdquant", "'svdquant' is not supported"),
    ],
)
def test_what_we_cannot_do_is_refused_by_name(entry, algorithm, message):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ConfigError, match=message):
        mtq.quantize(model, {"quant_cfg": entry, "algorithm": algorithm}, lambda given: given(torch.ones(1, 8)))
    assert type(model[0]) is nn.Linear
    with pytest.raises(qh.HarnessError, match="auto_quantize is not supported"):
        mtq.auto_quantize(model)
