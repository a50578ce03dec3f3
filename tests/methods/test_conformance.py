"""What every method in the table must do. A new method adds the way to ask for it to `CASES`."""

import copy
import threading

import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.methods import METHODS
from tests.helpers import error

# The overrides, and the keywords of `calibrate`.
CASES = {
    "smoothing": (["activation.smooth=0.5"], {}),
    "ranges": (["weight.calibrator=mse"], {}),
    "awq": ([], {"awq": True}),
    "gptq": ([], {"gptq": True}),
    "blockwise": ([], {"blockwise": 60}),
    "adaround": ([], {"adaround": 60}),
    "bias_correction": ([], {"bias_correction": True}),
}
pytestmark = [pytest.mark.parametrize("name", METHODS), pytest.mark.filterwarnings("ignore:On calibration data")]


def stack(depth, name):
    layers = nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(32, 32), nn.Tanh())))
    if name == "awq":  # whose factors fold into a norm
        layers[2] = nn.Sequential(nn.LayerNorm(32), layers[2])
        layers[2][0].weight.data = torch.logspace(-1, 0.5, 32)
    return qh.prune(layers)


def calibrated(dense, x, overrides, keywords):
    config = qh.QuantConfig.preset("int8_per_channel", "num_bits=4", "weight.calibrator=max", *overrides)
    return qh.calibrate(qh.quantize(copy.deepcopy(dense), config, x), iter(x.chunk(2)), **keywords)


def test_it_brings_the_output_closer_to_float_and_disturbs_nothing_else(name):
    dense, x = stack(2, name), torch.randn(256, 32) * torch.logspace(-1, 0.5, 32) + 1
    threads = threading.active_count()
    plain, model, again = (calibrated(dense, x, *case) for case in (([], {}), CASES[name], CASES[name]))
    assert error(model(x), dense(x)) < error(plain(x), dense(x))
    assert torch.equal(model(x), again(x))
    assert not model[0].weight[dense[0].weight == 0].any()
    assert all(each.training for each in model.modules()) and threading.active_count() == threads


def test_it_runs_a_layer_no_more_often_in_a_deeper_model(name):
    def calls_of_the_first_activation(depth):
        dense, calls = stack(depth, name), []
        dense[1].register_forward_hook(lambda *_: calls.append(1))
        config = qh.QuantConfig.preset("int8_per_channel", *CASES[name][0], "num_bits=12", "weight.tune=false")
        x = torch.randn(16, 32)
        qh.calibrate(qh.quantize(dense, config, x), [x], **CASES[name][1])
        return len(calls)

    assert calls_of_the_first_activation(10) == calls_of_the_first_activation(2)
