import pytest

import qat_harness as qh
from qat_harness.errors import ConfigError


def test_num_bits_sets_both_roles_unless_one_is_given():
    config = qh.QuantConfig.preset("int8_per_channel", "num_bits=4", "activation.num_bits=6")
    assert (config.weight.num_bits, config.activation.num_bits) == (4, 6)
    assert qh.QuantConfig(num_bits=3).weight == qh.QuantConfig.preset("int8_per_channel", "num_bits=3").weight


def test_ordinary_spellings_are_taken():
    config = qh.QuantConfig.preset("INT8_per_channel", "weight.axis=None", "weight.calibrator=MSE", "target=Layers")
    assert (config.weight.axis, config.weight.calibrator, config.target) == (None, "mse", "layers")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        *((f"num_bits={bad}", "quant.num_bits") for bad in (-1, 0, 2.5, "true", 17, "many")),
        ("weight.axis=2", "weight.axis is 2"),
        ("activation.axis=7", "quant.activation.axis"),
        ("activation.axis=0", "depend on the batch"),
        ("weight.num_bit=4", "Did you mean 'num_bits'"),
        ("weight.calibrator=best", "'entropy'"),
        ("rules=[{enabled: false}]", "either `match` or `type`"),
        ("rules=[{match: fc, weight: {bits: 4}}]", "rules.0.weight: unknown key 'bits'"),
        ("rules=[{match", "Cannot read"),
        ("num_bits", "key=value"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        qh.QuantConfig.preset("int8_per_channel", override)


def test_an_unknown_preset_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'int8_per_channel'"):
        qh.QuantConfig.preset("int8_perchannel")


def test_tensorrt_refuses_zero_points():
    with pytest.raises(ConfigError, match="symmetric"):
        qh.QuantConfig.preset("int8_dynamic", "target=tensorrt")
