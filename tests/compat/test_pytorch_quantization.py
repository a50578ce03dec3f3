import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import qat_harness as qh
from qat_harness.compat.apex import ASP
from qat_harness.compat.pytorch_quantization import calib, quant_modules, tensor_quant
from qat_harness.compat.pytorch_quantization import nn as quant_nn
from qat_harness.compat.pytorch_quantization.nn.modules.quant_linear import QuantLinear
from qat_harness.compat.pytorch_quantization.nn.modules.tensor_quantizer import TensorQuantizer
from qat_harness.compat.pytorch_quantization.tensor_quant import QuantDescriptor
from qat_harness.errors import ExportError
from tests.helpers import assert_parity, initializers, numpy_fake_quant


def reference(x, amax=None, bits=8, narrow=False):
    x, qmax = x.detach().numpy(), 2 ** (bits - 1) - 1
    amax = np.abs(x).max() if amax is None else np.asarray(amax, np.float32)
    return torch.tensor(numpy_fake_quant(x, amax / np.float32(qmax), -qmax - (not narrow), qmax))


def per_channel(weight, axis=0):
    others = [dim for dim in range(weight.ndim) if dim != axis]
    return reference(weight, weight.detach().abs().amax(others, keepdim=True))


@pytest.fixture(autouse=True)
def unpatched():
    yield
    quant_modules.deactivate()


def test_tensor_quant_gives_codes_and_the_reciprocal_scale():
    x = torch.tensor([-3.0, -0.26, 0.1, 0.49, 3.0], requires_grad=True)
    codes, scale = tensor_quant.tensor_quant(x, torch.tensor(0.7), 4)
    assert codes.tolist() == [-7, -3, 1, 5, 7] and scale.item() == pytest.approx(10)
    tensor_quant.fake_tensor_quant(x, torch.tensor(0.7), 4).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0]
    with pytest.raises(TypeError, match="Negative values"):
        tensor_quant.fake_tensor_quant(x, torch.tensor(1.0), 8, True)


@pytest.mark.parametrize(
    "given", [{"num_bits": 0}, {"num_bits": 2.5}, {"amax": "1"}, {"axis": 0, "learn_amax": True}, {"calib_method": "x"}]
)
def test_a_bad_descriptor_is_refused(given):
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        QuantDescriptor(**given)


def test_switches_and_the_range_of_each_input():
    quantizer, x = TensorQuantizer(QuantDescriptor(num_bits=4)), torch.randn(5, 7)
    assert quantizer.amax is None and "dynamic" in repr(quantizer) and "4bit" in repr(quantizer)
    assert torch.equal(quantizer(x), reference(x, bits=4)) and torch.equal(quantizer(x * 3), reference(x * 3, bits=4))
    quantizer.disable_quant()
    quantizer.enable_calib()
    assert torch.equal(quantizer(x), x)
    quantizer.load_calib_amax()
    quantizer.enable_quant()
    quantizer.disable_calib()
    assert torch.equal(quantizer(x * 3), reference(x * 3, x.abs().max(), 4))
    quantizer.disable()
    assert quantizer(x) is x and "disabled" in repr(quantizer)


def test_scale_amax_learn_amax_and_real_quantization():
    x = torch.randn(200)
    assert torch.equal(TensorQuantizer(QuantDescriptor(amax=2.0, scale_amax=0.5))(x), reference(x, 1.0))
    learned = TensorQuantizer(QuantDescriptor(amax=0.5, learn_amax=True))
    learned(x).sum().backward()
    assert learned.clip.clip_value_max.grad == (x > 0.5).sum()
    real = TensorQuantizer(QuantDescriptor(amax=127.0, fake_quant=False))
    assert torch.equal(real(x), x.round()) and real.scale == 1


def test_amax_and_pre_quant_scale_load_into_a_quantizer_that_had_neither():
    source, x = TensorQuantizer(QuantDescriptor(amax=1.5)), torch.randn(4, 3)
    source.pre_quant_scale = torch.tensor([0.5, 1, 2])
    (fresh := TensorQuantizer()).load_state_dict(source.state_dict())
    assert set(source.state_dict()) == {"_amax", "_pre_quant_scale"}
    assert torch.equal(fresh(x), reference(x * torch.tensor([0.5, 1, 2]), 1.5))


def test_calibrators_against_the_raw_values():
    batches, largest, histogram = torch.randn(4, 3, 5000), calib.MaxCalibrator(8, 0, False), calib.HistogramCalibrator()
    assert largest.compute_amax() is None and histogram.compute_amax("mse") is None
    for batch in batches:
        largest.collect(batch)
        histogram.collect(batch)
    assert torch.equal(largest.compute_amax(), batches.abs().amax((0, 2))[:, None])
    wanted = np.percentile(batches.abs(), 99)
    assert histogram.compute_amax("percentile", percentile=99) == pytest.approx(wanted, abs=0.01)
    assert all(2 < histogram.compute_amax(method) <= batches.abs().max() for method in ("mse", "entropy"))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_convolutions(kind, rank, tmp_path):
    layer, x = getattr(quant_nn, f"Quant{kind}{rank}d")(4, 6, 3, stride=2), torch.randn(2, 4, *[5] * rank)
    function = getattr(F, f"conv{'_transpose' * (kind != 'Conv')}{rank}d")
    assert torch.equal(layer(x), function(reference(x), per_channel(layer.weight, int(kind != "Conv")), layer.bias, 2))
    assert_parity(layer, x, tmp_path)


@pytest.mark.parametrize("name", ["MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d", "InstanceNorm2d"])
def test_layers_with_only_an_input_quantizer(name):
    layer, x = getattr(quant_nn, f"Quant{name}")(2, quant_desc_input=QuantDescriptor(3)), torch.randn(2, 2, 6, 6)
    assert torch.equal(layer(x), getattr(nn, name)(2)(reference(x, bits=3)))


def test_defaults_belong_to_one_class():
    try:
        QuantLinear.set_default_quant_desc_input(QuantDescriptor(4, calib_method="histogram"))
        assert isinstance(QuantLinear(2, 2).input_quantizer._calibrator, calib.HistogramCalibrator)
        assert quant_nn.QuantConv1d(2, 2, 1).input_quantizer.num_bits == 8
    finally:
        del QuantLinear.default_quant_desc_input


@pytest.mark.parametrize("packed", [False, True])
def test_the_lstm_is_torchs_when_disabled_and_near_it_when_not(packed):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    ours, theirs, x = quant_nn.QuantLSTM(4, 5, **options), nn.LSTM(4, 5, **options), torch.randn(3, 6, 4)
    theirs.load_state_dict(ours.state_dict())
    x = pack_padded_sequence(x, [2, 6, 4], batch_first=True, enforce_sorted=False) if packed else x

    def distance():
        (found, state), (wanted, wanted_state) = ours(x), theirs(x)
        pairs = zip((found.data, *state), (wanted.data, *wanted_state), strict=True)
        return max((a - b).abs().max() for a, b in pairs)

    assert 1e-4 < distance() < 0.05
    for module in ours.modules():
        if isinstance(module, TensorQuantizer):
            module.disable()
    assert distance() < 1e-6


def test_torch_nn_is_patched_and_exactly_restored():
    before = dict(vars(nn))
    quant_modules.initialize(["Conv1d"], [(nn, "MaxPool2d", quant_nn.QuantMaxPool2d)])
    quant_modules.initialize(["Conv1d"], [(nn, "MaxPool2d", quant_nn.QuantMaxPool2d)])
    assert type(nn.Linear(2, 2)) is QuantLinear and nn.MaxPool2d is quant_nn.QuantMaxPool2d
    assert nn.Conv1d is before["Conv1d"]
    quant_modules.deactivate()
    assert dict(vars(nn)) == before


@pytest.mark.parametrize("underscore", ["_", ""])
def test_their_state_dicts_load(underscore, tmp_path):
    weight, x = torch.randn(3, 4), torch.randn(2, 5, 4)
    state = {"0.weight": weight, f"0.{underscore}input_quantizer._amax": torch.tensor(2.0)}
    state[f"0.{underscore}weight_quantizer._amax"] = weight.abs().amax(1, keepdim=True)
    state[f"0.{underscore}input_quantizer._pre_quant_scale"] = scale = torch.rand(4) + 0.5
    (model := nn.Sequential(QuantLinear(4, 3, bias=False))).load_state_dict(state)
    assert torch.equal(model(x), F.linear(reference(x * scale, 2.0), per_channel(weight)))
    assert_parity(model, x, tmp_path)


def test_scales_along_two_axes_are_not_exported(tmp_path):
    layer = quant_nn.QuantConv2d(2, 2, 3, quant_desc_weight=QuantDescriptor(axis=(0, 1)))
    with pytest.raises(ExportError, match="one channel axis"):
        qh.export_onnx(layer, torch.randn(2, 2, 4, 4), tmp_path / "model.onnx")


def lenet():
    quant_modules.initialize()
    features = [nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.AvgPool2d(2)]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))
    quant_modules.deactivate()
    return model


def test_the_core_calibrates_describes_prunes_and_saves_such_a_model(tmp_path):
    model, x = qh.prune(lenet()), torch.randn(4, 1, 28, 28)
    qh.calibrate(model, [x])
    assert model[0].input_quantizer.amax == x.abs().max() and model[3].weight_quantizer.amax.shape == (32, 1, 1, 1)
    table = qh.describe(model)
    assert (table.status == "quantized").sum() == 9 and (table.status == "pruned").sum() == 2
    qh.save(model, tmp_path / "model.pt")
    assert torch.equal(qh.load(tmp_path / "model.pt", lenet())(x), model(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_lenet_script_in_their_style(device, fashion, tmp_path):
    model, (x, labels) = lenet().to(device), (each.to(device) for each in fashion)
    quantizers = [module for module in model.modules() if isinstance(module, quant_nn.TensorQuantizer)]
    for quantizer in quantizers:
        quantizer.disable_quant()
        quantizer.enable_calib()
    model(x)
    for quantizer in quantizers:
        assert isinstance(quantizer._calibrator, calib.MaxCalibrator)
        quantizer.load_calib_amax()
        quantizer.amax = quantizer.amax * 4  # room for an untrained model to grow
        quantizer.enable_quant()
        quantizer.disable_calib()

    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    ASP.prune_trained_model(model, optimizer)
    for _ in range(3):
        for inputs, targets in zip(x.split(64), labels.split(64), strict=True):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    assert (model(x).argmax(1) == labels).float().mean() > 0.5

    torch.save(model.state_dict(), tmp_path / "lenet.pt")
    reloaded = lenet().to(device)
    ASP.init_model_for_pruning(reloaded, verbosity=0)
    reloaded.load_state_dict(torch.load(tmp_path / "lenet.pt", weights_only=True))
    assert ASP.is_sparsity_enabled() and torch.equal(reloaded(x), model(x))
    stored = initializers(assert_parity(copy.deepcopy(reloaded).cpu(), x[:16].cpu(), tmp_path, 1e-2))
    assert np.count_nonzero(stored["7.weight.codes"].reshape(-1, 4), axis=1).max() == 2
