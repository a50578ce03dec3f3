import copy

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.targets.onnx.runtime import Session, int8_kernels_saturate, kernels
from tests.helpers import Lambda, Residual, assert_parity, error, images, initializers, quantized, run_onnx, runtime_ops
from tests.layer_cases import CASES

SETTINGS = [
    "num_bits=8",
    "num_bits=2",
    "num_bits=4 weight.axis=null",
    "num_bits=12",
    "num_bits=16 activation.symmetric=false",
    "weight.axis=null",
    "weight.axis=1",
    "weight.narrow_range=false activation.narrow_range=true activation.unsigned=false",
    "weight.symmetric=false activation.symmetric=false",
    "weight.symmetric=false weight.axis=null num_bits=5",
    "activation.axis=1",
    "activation.dynamic=true activation.symmetric=false",
    "activation.dynamic=true activation.axis=0 weight.dynamic=true num_bits=6",
    "activation.enabled=false",
    "weight.enabled=false",
    "num_bits=4 weight.block_size=8 activation.enabled=false",
    "num_bits=4 weight.block_size=6 weight.symmetric=false activation.dynamic=true activation.block_size=-1",
    "num_bits=3 target=layers",
    "target=tensorrt",
    "rules=[{match:conv1,enabled:false}]",
    "rules=[{match:conv1,activation:{calibrator:percentile,percentile:90}}]",
]


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_file_matches_the_simulation_on_new_and_saturating_inputs(setting, tmp_path):
    model = quantized(Residual(), x := images(16), *(each.replace(":", ": ") for each in setting.split()))
    path = assert_parity(model, x, tmp_path, tolerance=5e-3)
    for other in (images(3), images(5) * 10):
        assert error(run_onnx(path, other)[0], model(other)) < 5e-3


@pytest.mark.parametrize("setting", ["weight.axis=0", "weight.axis=null", "num_bits=4", "activation.unsigned=false"])
def test_every_conv_add_pool_and_linear_is_an_integer_operator(setting, tmp_path):
    path = qh.export_onnx(quantized(Residual(), images(), setting), images(), tmp_path / "model.onnx")
    expected = {"QLinearConv": 3, "QLinearAdd": 1, "QLinearGlobalAveragePool": 1, "QGemm": 1}
    ops, requantized = runtime_ops(path), setting == "num_bits=4"  # the 8-bit skip edge also feeds a 4-bit conv
    assert {op: ops[op] for op in expected} == expected and ops["DequantizeLinear"] == requantized
    assert kernels(path) == (expected, {})


def test_operators_left_in_float_are_counted(tmp_path):
    model = quantized(Residual(), images(), "rules=[{match: conv1, enabled: false}]")
    integer, floats = kernels(qh.export_onnx(model, images(), tmp_path / "model.onnx"))
    assert integer["QLinearConv"] == 2 and floats.total() == 1


@pytest.mark.parametrize(("bits", "dtype"), [(2, "int4"), (4, "int4"), (6, "int8"), (8, "int8"), (12, "int16")])
def test_codes_and_scales_are_the_trained_ones_at_ties_and_ends(bits, dtype, tmp_path):
    qmax = 2 ** (bits - 1) - 1
    steps = torch.tensor([-qmax, qmax, 0.5, -0.5, qmax - 0.5, 0.5 - qmax, 0.49, 0.0])
    layer = nn.Linear(8, 2)
    layer.weight.data = torch.stack([steps / 4, steps * 8])
    quantized(layer, x := torch.randn(4, 8), f"num_bits={bits}", "weight.calibrator=max")
    layer.weight.data[:, -1] = torch.tensor([1e6, -1e6])  # trained past the range
    stored = initializers(assert_parity(layer, x, tmp_path))
    expected = np.rint(steps.numpy())[:-1].tolist()
    assert stored["weight.codes"].dtype.name == dtype
    assert stored["weight.codes"].astype(int).tolist() == [[*expected, qmax], [*expected, -qmax]]
    assert stored["weight.scale"].tolist() == [0.25, 8]


def test_batch_norm_folds_into_the_scales_without_a_second_rounding(tmp_path):
    model = quantized(Residual(), images())
    stored = initializers(path := assert_parity(model, images(), tmp_path))
    gain = (model.bn1.weight / (model.bn1.running_var + model.bn1.eps).sqrt()).detach()
    scale = model.conv1.weight_quantizer.amax / 127
    trained = (model.conv1.weight / scale[:, None, None, None]).round().detach()
    assert np.array_equal(stored["conv1.weight.codes"], trained * gain.sign()[:, None, None, None])
    assert np.allclose(stored["conv1.weight.scale"], scale * gain.abs(), rtol=1e-6)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("axis", [0, "null"])
def test_extreme_gains_weights_and_biases(axis, tmp_path):
    model = Residual()
    model.bn1.weight.data[:4] = torch.tensor([0, 1e-20, -1e-7, 30])
    model.bn1.running_var[4:6] = torch.tensor([0, 1e8])
    model.conv2.weight.data[0] = 0
    model.conv2.weight.data[1] *= 1e-12
    model.fc.weight.data *= 1e-6
    model.fc.bias.data[0] = 1e3
    stored = initializers(path := assert_parity(quantized(model, x := images(), f"weight.axis={axis}"), x, tmp_path))
    assert error(run_onnx(path, x)[0][:, 1:], model(x)[:, 1:]) < 1e-3
    scales = [value for name, value in stored.items() if "scale" in name]
    assert scales and all(np.isfinite(each).all() and (each > 0).all() for each in scales)


def test_transposed_scales_run_along_the_output_channels(tmp_path):
    layer = quantized(nn.ConvTranspose2d(4, 4, 2), x := torch.randn(2, 4, 3, 3))
    stored = initializers(assert_parity(layer, x, tmp_path))
    assert np.allclose(stored["weight.scale"], layer.weight.detach().abs().amax((0, 2, 3)) / 127)


def test_tied_weights_stay_tied_and_are_stored_once(tmp_path):
    model, ids = CASES["tied embedding"]()
    stored = initializers(assert_parity(quantized(model, ids), ids, tmp_path))
    assert model[0].weight is model[1].weight and model[0].weight_quantizer is model[1].weight_quantizer
    assert sum(each.size == 160 for each in stored.values()) == 1


def test_exported_integers_are_two_of_four(tmp_path):
    stored = initializers(assert_parity(quantized(qh.prune(Residual()), images()), images(), tmp_path))
    for name in ("conv1", "conv2", "fc"):
        groups = np.moveaxis(stored[f"{name}.weight.codes"], 1, -1).reshape(-1, 4)
        assert np.count_nonzero(groups, axis=1).max() == 2


def test_tensorrt_gets_symmetric_int8_before_layers_the_skip_branch_and_pooling(tmp_path):
    model = quantized(Residual(), images(), "target=tensorrt")
    graph = onnx.load(path := assert_parity(model, images(), tmp_path, 5e-3)).graph
    made_by, stored = {node.output[0]: node.op_type for node in graph.node}, initializers(path)
    points = [stored[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len(points) == 5 and all(each.dtype == np.int8 and each == 0 for each in points)
    inputs = {node.op_type: [made_by.get(name) for name in node.input] for node in graph.node if node.input}
    assert inputs["Conv"] == inputs["Gemm"] == ["DequantizeLinear", "DequantizeLinear", None]
    assert inputs["Add"] == ["Conv", "DequantizeLinear"] and inputs["GlobalAveragePool"] == ["DequantizeLinear"]
    assert "Clip" not in inputs


def test_saturating_kernels_are_detected_and_avoided(tmp_path):
    layer, x = nn.Linear(64, 16, bias=False), torch.ones(16, 64)
    layer.weight.data.fill_(1)
    path = qh.export_onnx(quantized(layer, x, "portable=false"), x, tmp_path / "model.onnx")
    assert torch.allclose(Session(path)({"input": x})[0], torch.tensor(64.0))
    by_default = ort.InferenceSession(path).run(None, {"input": x.numpy()})[0]
    assert int8_kernels_saturate() == (not np.allclose(by_default, 64))


def test_a_disagreement_names_the_first_layer_that_diverges(tmp_path):
    def forward(self, x):
        return self.c(self.b(self.a(x) + (1 if torch.compiler.is_exporting() else 0)))

    model = quantized(Lambda(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8)), x := torch.randn(4, 8))
    with pytest.warns(UserWarning, match=r"beginning at b\.input_quantizer"):
        qh.export_onnx(model, x, tmp_path / "model.onnx")


def test_export_leaves_the_model_as_it_was_and_no_path_in_the_file(tmp_path):
    model = quantized(Residual(), x := images()).train()
    before = copy.deepcopy(model)
    path = qh.export_onnx(model, x, tmp_path / "model.onnx")
    assert model.training and torch.equal(model(x), before(x))
    assert b"helpers.py" not in path.read_bytes()


def test_weights_past_the_limit_of_one_file_become_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("qat_harness.targets.onnx.export._LARGEST_FILE", 10_000)
    model = quantized(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)), x := torch.randn(8, 256))
    path = qh.export_onnx(model, x, tmp_path / "model.onnx")
    assert path.stat().st_size < 256 * 256 < (tmp_path / "model.onnx.data").stat().st_size
    (found,) = Session(path)({"input": x})
    torch.testing.assert_close(found, model(x), atol=1e-4, rtol=0)
    assert kernels(path)[0].total() == 2
