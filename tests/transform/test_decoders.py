"""Defaults for decoders, and factors that fold into the layer before."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.errors import ConfigError
from qat_harness.transform.apply import plan_of
from tests.helpers import quantized
from tests.language import decoder, divergence, tokens

pytestmark = pytest.mark.filterwarnings("ignore:On calibration data")


@pytest.mark.parametrize("preset", ["int8_per_channel", "int8_dynamic"])
def test_outlying_channels_cost_little_by_default(preset):
    x, unseen, dense = tokens(16), tokens(), decoder(outliers=60)
    default = quantized(copy.deepcopy(dense), x, preset=preset)
    plain = quantized(copy.deepcopy(dense), x, "activation.calibrator=max", preset=preset)
    exact = dense(unseen).logits
    assert divergence(default(unseen).logits, exact) < divergence(plain(unseen).logits, exact) / 10


def test_the_onnx_file_of_a_smoothed_decoder_is_the_simulation(tmp_path):
    x, dense = tokens(), decoder(outliers=60, num_hidden_layers=1)
    model = quantized(copy.deepcopy(dense), x)
    session = onnxruntime.InferenceSession(qh.export(model, x, tmp_path / "m.onnx", "onnx"))
    found = torch.from_numpy(np.asarray(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]))
    assert divergence(found, model(x).logits) < divergence(dense(x).logits, model(x).logits) / 3


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_folded_factors_leave_the_float_function_alone(kind):
    x, dense = tokens(), decoder(kind, outliers=20)
    model = qh.calibrate(qh.quantize(copy.deepcopy(dense), "q4_0", x), [x], awq=True)
    readers = {name.rpartition(".")[2] for each in plan_of(model).absorbers for name in each.readers}
    assert readers >= {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert not torch.allclose(
        model.model.layers[0].input_layernorm.weight, dense.model.layers[0].input_layernorm.weight
    )
    with qh.disabled(model):
        torch.testing.assert_close(model(x).logits, dense(x).logits, atol=2e-3, rtol=0)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(x := self.norm(x)) + x


def test_a_norm_whose_result_goes_elsewhere_takes_no_factors():
    x = torch.randn(8, 32)
    with pytest.raises(ConfigError, match="awq would have no effect"):
        qh.calibrate(qh.quantize(Skipping(), "int4_weight_only", x), [x], awq=True)
