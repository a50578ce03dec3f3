import copy

import pytest
import torch
from torch import nn

import qat_harness as qh
from tests.helpers import Residual, error, images
from tests.uneven import UNEVEN, pictures

THREE_BITS = "weight.num_bits=3", "weight.calibrator=max"


def calibrated(model, x, *overrides, **options):
    model = qh.quantize(copy.deepcopy(model), qh.QuantConfig.preset("int8_per_channel", "target=layers", *overrides), x)
    return qh.calibrate(model, x.chunk(2), **options).eval()


def test_learned_rounding_beats_nearest_on_new_images_and_keeps_the_masks(fashion):
    x, held_out = fashion[0].flatten(1).chunk(2)
    dense = qh.prune(nn.Sequential(nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 8)))
    nearest, learned = (calibrated(dense, x, *THREE_BITS, adaround=steps) for steps in (0, 500))
    assert error(learned(held_out), dense(held_out)) < 0.7 * error(nearest(held_out), dense(held_out))
    for at in (0, 2):
        assert not learned[at].weight[dense[at].weight == 0].any()
        assert (
            (learned[at].weight - dense[at].weight).abs() <= learned[at].weight_quantizer.amax[:, None] / 2.99
        ).all()


@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm2d(8)])
def test_bias_correction_removes_the_mean_error(norm):
    x, dense = images(64) + 1, nn.Sequential(nn.Conv2d(3, 8, 3), norm).eval()
    before, after = (
        (calibrated(dense, x, "weight.num_bits=2", bias_correction=on)(x) - dense(x)).mean((0, 2, 3)).abs().max()
        for on in (False, True)
    )
    assert after < 1e-5 < 0.05 < before


def test_both_together_help_a_residual_network():
    x, dense = images(64), Residual().eval()
    plain, refined = (calibrated(dense, x, *THREE_BITS, adaround=100 * on, bias_correction=on) for on in (False, True))
    assert error(refined(x), dense(x)) < 0.5 * error(plain(x), dense(x))


def test_both_help_on_top_of_the_default_ranges_and_through_an_equalizer():
    dense, x = UNEVEN["silu"](), pictures(64)
    plain, refined = (calibrated(dense, x, "weight.num_bits=5", adaround=100 * on, bias_correction=on) for on in (0, 1))
    assert qh.describe(refined).equalized.any() and error(refined(x), dense(x)) < error(plain(x), dense(x))


def test_smoothing_tames_an_outlier_channel_and_leaves_the_weights():
    x, dense = torch.randn(256, 32), qh.prune(nn.Linear(32, 16))
    x[:, 3] *= 200
    dense.weight.data[:, 3] /= 200
    plain, smoothed = calibrated(dense, x), calibrated(dense, x, "activation.smooth=0.5")
    assert error(smoothed(x), dense(x)) < 0.1 * error(plain(x), dense(x))
    assert torch.equal(smoothed.weight, dense.weight)
    assert error(qh.convert(smoothed)(x), smoothed(x)) < 1e-4


@pytest.mark.parametrize("preset", ["q4_0", "int8_per_tensor", "nvfp4"])
def test_gptq_gives_the_same_codes_a_few_rows_at_a_time(preset, monkeypatch):
    def rounded():
        layer = qh.calibrate(qh.quantize(copy.deepcopy(dense), config, x), x.chunk(2), gptq=True)
        return layer.weight_quantizer(layer.weight)

    dense, x, config = nn.Linear(64, 24), torch.randn(256, 64), qh.QuantConfig.preset(preset, "first_last_bits=null")
    whole = rounded()
    monkeypatch.setattr("qat_harness.methods.gptq._ELEMENTS_AT_ONCE", 5 * 64)
    assert (rounded() == whole).float().mean() > 0.99
