"""What every format in the table must do."""

import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.formats import FORMATS
from qat_harness.nn.freezing import freeze
from tests.helpers import error, quantized

pytestmark = pytest.mark.parametrize("name", FORMATS)


def inputs_for(name):
    """With a short last block, if the format allows one."""
    return 2 * (FORMATS[name].row_multiple or 24)


def layer_in(name, **options):
    layer = nn.Linear(inputs_for(name), 8)
    layer = qh.prune(layer) if FORMATS[name].has_zero else layer
    overrides = [f"weight.{key}={value}" for key, value in options.items() if not FORMATS[name].row_multiple]
    return quantized(layer, torch.randn(4, layer.in_features), f"weight.format={name}", "target=layers", *overrides)


def encoded(layer):
    codec, weight = layer.weight_quantizer.codec, layer.weight.detach()
    grid = codec.spread(layer.weight_quantizer.grid(weight), weight)
    return codec.encode(weight, grid), grid


@pytest.mark.parametrize("axis", [0, "null"])
def test_fake_quantization_is_the_decoded_codes_that_freeze_gives(name, axis):
    layer = layer_in(name, axis=axis)
    codes, grid = encoded(layer)
    assert torch.equal(layer.weight_quantizer(layer.weight), layer.weight_quantizer.codec.decode(codes, grid))
    assert torch.equal(freeze(layer)[""]["weight"].codes, codes)


def test_the_codes_fit_their_bits_and_keep_pruned_zeros(name):
    layer = layer_in(name)
    codes, _ = encoded(layer)
    quantizer, kept = layer.weight_quantizer, layer.weight != 0
    qmin, qmax = quantizer.spec.code_range
    assert codes.shape == layer.weight.shape and codes.dtype == torch.float32
    assert qmin <= codes.min() and codes.max() <= qmax and not codes[~kept].any()
    assert 2 <= len(codes[kept].unique()) <= 2**quantizer.codec.code_bits
    assert torch.equal(codes, codes.round()) or not quantizer.spec.integer
    assert 32 <= quantizer.codec.scale_bits(layer.weight.to("meta")) < 8 * layer.weight.numel()


def test_more_bits_leave_less_error(name):
    layer = layer_in(name)
    limit = {1: 0.6, 2: 0.45, 4: 0.15}.get(layer.weight_quantizer.codec.code_bits, 0.08)
    assert 0 < error(layer.weight_quantizer(layer.weight), layer.weight) < limit


def test_the_gradient_passes_straight_through(name):
    layer = layer_in(name)
    if FORMATS[name].row_multiple:  # its default range clips
        layer.weight_quantizer.set_range(*layer.weight_quantizer.codec.extremes(layer.weight))
    layer.weight_quantizer(layer.weight).sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones_like(layer.weight))


def test_its_implied_keys_hold_and_it_reloads(name, tmp_path):
    layer, x = layer_in(name), torch.randn(4, inputs_for(name))
    assert FORMATS[name].implies.items() <= layer.weight_quantizer.spec.plain().items()
    qh.save(layer, tmp_path / "model.pt")
    assert torch.equal(qh.load(tmp_path / "model.pt", nn.Linear(inputs_for(name), 8))(x), layer(x))
