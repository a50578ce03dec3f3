"""What unset keys become, and that a key which is set is obeyed."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat_harness as qh
from qat_harness.analysis.choices import chosen_rules
from tests.helpers import Lambda, Residual, assert_parity, assert_trains, error, images, quantized, runtime_ops
from tests.uneven import PLAIN, UNEVEN, pictures


def calibrated(dense, *overrides):
    model = qh.quantize(copy.deepcopy(dense), qh.QuantConfig.preset("int8_per_channel", *overrides), pictures(2))
    return qh.calibrate(model, pictures(64, seed=1).split(16)).eval()


@pytest.mark.filterwarnings("ignore:On calibration data")
@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_channels_keep_their_precision_on_new_inputs_and_every_conv_stays_integer(name, tmp_path):
    dense, x = UNEVEN[name](), pictures(16, seed=2)
    model = calibrated(dense)
    assert qh.describe(model).equalized.any()
    assert error(model(x), dense(x)) < min(0.1, error(calibrated(dense, *PLAIN)(x), dense(x)) / 3)
    assert_trains(model, x)
    ops = runtime_ops(assert_parity(model, x, tmp_path, tolerance=0.01))
    assert ops["QLinearConv"] == sum(isinstance(each, nn.Conv2d) for each in dense.modules())
    assert not ops["Conv"] + ops["FusedConv"]
    assert error(qh.convert(model)(x), model(x)) < 0.01
    for each in (model, qh.convert(model)):
        qh.save(each, tmp_path / "model.pt")
        assert torch.equal(qh.load(tmp_path / "model.pt", copy.deepcopy(dense))(x), each(x))


@pytest.mark.parametrize("name", ["relu", "relu6", "residual"])
def test_between_integer_operators_the_factors_cost_no_operator(name, tmp_path):
    ops = runtime_ops(qh.export_onnx(calibrated(UNEVEN[name]()), pictures(2), tmp_path / "model.onnx"))
    assert not ops["Mul"] + ops["DequantizeLinear"]


@pytest.mark.parametrize("target", ["layers", "tensorrt"])
def test_other_targets_equalize_too(target, tmp_path):
    dense, x = UNEVEN["silu"](), pictures(16, seed=2)
    model = calibrated(dense, f"target={target}")
    assert qh.describe(model).equalized.any() and error(model(x), dense(x)) < 0.1
    assert_parity(model, x, tmp_path, tolerance=0.01)


@pytest.mark.filterwarnings("ignore:On calibration data")
def test_a_calibrator_that_is_set_sees_the_tensor_as_it_is():
    dense, seen = UNEVEN["silu"](), []
    model = calibrated(dense, "activation.calibrator=max", "weight.calibrator=max", "portable=false")
    dense[3].register_forward_pre_hook(lambda _, args: seen.append(args[0].max()))
    dense(pictures(64, seed=1))
    assert float(model[3].input_quantizer.amax) == pytest.approx(float(seen[0].detach()), rel=1e-5)
    assert torch.equal(model[3].weight_quantizer.amax, dense[3].weight.abs().amax((1, 2, 3)))
    assert not qh.describe(model).equalized.any()
    assert not qh.describe(calibrated(dense, "activation.equalize=false")).equalized.any()
    assert qh.describe(calibrated(dense, "activation.calibrator=max", "activation.equalize=true")).equalized.any()
    assert qh.describe(calibrated(dense, "activation.symmetric=true")).symmetric.dropna().all()


@pytest.mark.parametrize(
    ("activation", "flat"),
    [
        (F.hardswish, (-3, None)),
        (F.hardsigmoid, (-3, 3)),
        (lambda x: F.relu6(x + 3) / 6, (-3, 3)),
        (F.silu, (-7.8, None)),
        (F.leaky_relu, (None, None)),
        (lambda x: 1 / (x.abs() + 1e-6), (None, None)),
    ],
)
def test_a_range_stops_where_the_next_activation_is_flat(activation, flat):
    model = Lambda(lambda s, x: s.last(activation(s.first(x))), first=nn.Conv2d(3, 4, 1), last=nn.Conv2d(4, 4, 1))
    quantizer = quantized(model, images() * 40, "activation.equalize=false").first.output_quantizer
    for end, bound in zip((quantizer._amin, quantizer._amax), flat, strict=True):
        assert abs(end) > 20 if bound is None else end == pytest.approx(bound, abs=0.5)


@pytest.mark.parametrize("top", np.linspace(60, 110, 11))
def test_values_in_a_flat_region_stay_in_it_however_the_zero_point_rounds(top):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.Hardswish(), nn.Conv2d(1, 1, 1))
    nn.init.ones_(model[0].weight)
    quantizer = quantized(model, torch.linspace(-top, top, 64).view(4, 1, 4, 4))[0].output_quantizer
    assert quantizer(torch.full((1, 1, 1, 1), -50.0)) <= -3


@pytest.mark.filterwarnings("ignore:On calibration data")
def test_few_bits_get_a_calibrator_that_suits_them(fashion):
    x = fashion[0][:256]
    dense = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    nn.init.normal_(dense[1].weight, std=0.05)
    by_default = quantized(copy.deepcopy(dense), x, "num_bits=3")
    by_max = quantized(copy.deepcopy(dense), x, "num_bits=3", "weight.calibrator=max", "activation.calibrator=max")
    assert set(qh.describe(by_default).calibrator.dropna()) == {"mse"}
    assert set(qh.describe(by_max).calibrator.dropna()) == {"max"}
    assert error(by_default(x), dense(x)) < 0.8 * error(by_max(x), dense(x))


@pytest.mark.filterwarnings("ignore:On calibration data")
def test_tuning_lowers_the_error_on_new_inputs_and_changes_no_weight():
    dense, (x, new) = nn.Sequential(nn.Linear(64, 256)), torch.randn(2, 64, 64) * 0.3 + 1
    settings = "weight.num_bits=4", "activation.enabled=false"
    tuned, untuned = (quantized(copy.deepcopy(dense), x, *settings, *more) for more in ([], ["weight.tune=false"]))
    assert error(tuned(new), dense(new)) < 0.6 * error(untuned(new), dense(new))
    assert torch.equal(tuned[0].weight, dense[0].weight)


@pytest.mark.parametrize("name", ["silu", "residual", "squeeze and excite"])
def test_the_chosen_rules_reproduce_the_model(name):
    dense = UNEVEN[name]()
    model, x = calibrated(dense), pictures(8, seed=2)
    again = calibrated(dense, f"rules={json.dumps(chosen_rules(model))}")
    assert torch.equal(again(x), model(x))
    assert "calibrator=tails" in "".join(qh.describe(model).chosen.dropna())
    assert not "".join(qh.describe(again).chosen.dropna())


def test_a_state_dict_with_only_amax_keeps_its_symmetric_meaning():
    dense, x = Residual().eval(), images()
    old = quantized(copy.deepcopy(dense), x, *PLAIN, "portable=false")
    assert not [key for key in old.state_dict() if key.endswith(("_amin", "_equalizer", "_paired"))]
    new = qh.quantize(dense, "int8_per_channel", x)
    new.load_state_dict(old.state_dict())
    assert error(new(x), old(x)) < 1e-4


def test_setting_amax_gives_a_signed_tensor_both_signs():
    layer = quantized(nn.Linear(4, 4), torch.randn(8, 4))
    layer.input_quantizer.amax = 2.0
    assert np.allclose(layer.input_quantizer(torch.tensor([-9.0, 0.0, 9.0])), [-2, 0, 2], atol=0.02)


def test_the_fused_silu_has_a_body_for_other_runtimes(tmp_path):
    from onnx.reference import ReferenceEvaluator

    model = quantized(nn.Sequential(nn.Conv2d(3, 16, 1), nn.SiLU(), nn.Conv2d(16, 4, 1)), x := images())
    path = assert_parity(model, x, tmp_path)
    assert runtime_ops(path)["QuickGelu"] == 1
    (found,) = ReferenceEvaluator(onnx.load(path)).run(None, {"input": x.numpy()})
    assert error(torch.from_numpy(found), model(x)) < 5e-3


def test_a_model_that_has_no_gradients_is_equalized_all_the_same():
    dense, x = UNEVEN["silu"](), pictures(16, seed=2)
    model = calibrated(Lambda(lambda s, x: s.net(x).detach(), net=dense))
    assert error(model(x), dense(x)) < 0.1
