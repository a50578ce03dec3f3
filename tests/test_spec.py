import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.calibration.remedies import merged, remedy
from qat_harness.errors import ConfigError
from qat_harness.files import shipped
from qat_harness.formats import FORMATS
from qat_harness.formats.base import codec_for
from qat_harness.spec import QuantSpec
from qat_harness.transform.apply import planned_quantizers
from tests.helpers import Residual, images

PRESETS = sorted(path.stem for path in (shipped("conf") / "quant").glob("*.yaml"))
STORED = Path(__file__).parent / "stored"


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


@pytest.mark.parametrize(
    "override",
    [
        "rules=[{match:fc,enabled:false},{match:*.conv2,weight:{num_bits:6,axis:null}}]",
        "rules=[{match: fc,enabled:false}, {match: '*.conv2', weight:{num_bits: 6, axis: null}}]",
        "++quant.rules=[{match:fc,enabled:False},{match:'*.conv2',weight:{num_bits:int(6.0),axis:NULL}}]",
        'rules=[{"match": "fc", "enabled": false}, {"match": "*.conv2", "weight": {"num_bits": 6, "axis": null}}]',
        "rules=[{match: fc, enabled: no}, {match: '*.conv2', weight: {num_bits: 6, axis: ~}}]",
        "rules=- {match: fc, enabled: off}\n- {match: '*.conv2', weight: {num_bits: 6, axis: }}",
    ],
)
def test_overrides_are_taken_as_on_the_command_line_and_as_yaml(override):
    rules = [{"match": "fc", "enabled": False}, {"match": "*.conv2", "weight": {"num_bits": 6, "axis": None}}]
    assert qh.QuantConfig.preset("int8_per_channel", override) == qh.QuantConfig(rules=rules)


def test_an_override_changes_only_the_keys_that_it_names():
    overrides = "weight={num_bits:3}", "weight.axis=", "activation.num_bits=${num_bits}", "first_last_bits=~"
    config = qh.QuantConfig.preset("int4_weight_only", *overrides)
    assert (config.weight.num_bits, config.weight.block_size, config.activation.num_bits) == (3, 32, 4)
    assert config.weight.axis is None and config.first_last_bits is None


def placed(setting):
    layers = OrderedDict(conv=nn.Conv1d(2, 2, 1), body=nn.Linear(4, 4), head=nn.Linear(4, 4))
    config = qh.QuantConfig.preset(*setting.split())
    assert qh.QuantConfig.parse(config.plain()) == config
    return qh.quantize(nn.Sequential(layers), config, torch.randn(3, 2, 4))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("int4_weight_only activation.smooth=0.5", "activation.smooth=0.5 has no effect.*stays float"),
        ("int4_weight_only activation.num_bits=8", "activation.num_bits=8 has no effect.*stays float"),
        ("int8_per_channel weight.enabled=false weight.tune=true", "weight.tune=true has no effect"),
        ("fp8 num_bits=4", "num_bits=4 has no effect: the format fp8_e4m3 always has num_bits=8. Set it to 8"),
        ("fp8 weight.num_bits=4", "weight.num_bits=4 has no effect"),
        ("fp8 activation.symmetric=false", "activation.symmetric=false has no effect"),
        ("fp8 activation.unsigned=true", "activation.unsigned=true has no effect"),
        ("fp8 weight.narrow_range=false", "weight.narrow_range=false has no effect"),
        ("mxfp4 num_bits=6", "num_bits=6 has no effect"),
        ("mxfp4 weight.block_size=16", "weight.block_size=16 has no effect.*blocks of 32"),
        ("nvfp4 weight.block_size=32", "blocks of 16"),
        ("int8_per_channel activation.format=mxfp8 activation.moving_average=0.1", "moving_average=0.1 has no"),
        ("int8_per_channel weight.format=mxfp8 weight.axis=1", "weight.axis=1 has no effect"),
        ("int8_per_channel weight.format=binary weight.learn_amax=true", "has no effect"),
        ("int8_per_channel weight.format=ternary weight.block_size=32", "weight.block_size=32 has no effect"),
        ("int8_dynamic activation.calibrator=entropy", "with no calibration"),
        ("int8_dynamic activation.block_size=-1 activation.axis=1", "activation.axis=1 has no effect"),
        ("int8_per_channel activation.percentile=99", "only calibrator=percentile reads it"),
        ("fp8 rules=[{match:body,weight:{num_bits:4}}]", "rule {match: body}, weight.num_bits has no effect"),
        ("mxfp4 rules=[{match:body,weight:{num_bits:8}}]", "weight.num_bits has no effect"),
        ("int8_per_channel rules=[{match:body,weight:{format:mxfp4,block_size:8}}]", "blocks of 32"),
        ("int4_weight_only rules=[{match:body,activation:{smooth:0.5}}]", "activation.smooth has no effect"),
        ("int8_per_channel rules=[{match:conv,activation:{smooth:0.5}}]", "reaches no Linear"),
        ("fp8 rules=[{match:body.input_quantizer,activation:{symmetric:false}}]", "symmetric has no effect"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(setting, message):
    with pytest.raises(ConfigError, match=message):
        placed(setting)


def test_smoothing_needs_a_linear_layer():
    with pytest.raises(ConfigError, match="no Linear layer"):
        qh.quantize(nn.Conv1d(2, 2, 1), {"activation": {"smooth": 0.5}}, torch.randn(3, 2, 4))


@pytest.mark.parametrize(
    ("setting", "labels"),
    [
        ("fp8 num_bits=4 weight.format=int", "int4 int4 int4"),
        ("fp8 num_bits=4 rules=[{match:body,weight:{format:int}}]", "fp8_e4m3 int4 fp8_e4m3"),
        ("fp8 rules=[{type:Linear,weight:{num_bits:4}},{match:body,weight:{format:int}}]", "fp8_e4m3 int4 fp8_e4m3"),
        ("mxfp4 num_bits=4 weight.block_size=32", "int8 mxfp4 int8"),
        ("mxfp4 rules=[{match:head,weight:{num_bits:6}}]", "int8 mxfp4 int6"),
        ("int2_per_channel weight.format=binary", "int8 binary int8"),
        ("int4_per_channel weight.format=ternary", "int8 ternary int8"),
        ("int4_per_channel activation.enabled=false", "int8 int4 int8"),
        ("int4_weight_only activation.calibrator=max", "int8 int4 int8"),
        ("int4_weight_only activation.smooth=0.5 rules=[{match:body,activation:{enabled:true}}]", "int8 int4 int8"),
        ("int8_per_channel num_bits=3 rules=[{match:body,weight:{format:nvfp4}}]", "int3 nvfp4 int3"),
        ("int8_per_channel activation.calibrator=mse activation.percentile=99", "int8 int8 int8"),
        ("int8_per_channel rules=[{match:body,activation:{num_bits:8,enabled:false}}]", "int8 int8 int8"),
    ],
)
def test_a_setting_that_counts_somewhere_is_taken(setting, labels):
    assert [layer.weight_quantizer.spec.label for layer in placed(setting)] == labels.split()


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_is_taken_back_as_it_is_written(preset):
    placed(preset)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("int")])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_sweep_over_widths_suits_every_integer_preset(preset, bits):
    assert placed(f"{preset} num_bits={bits}").body.weight_quantizer.spec.label == f"int{bits}"


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "none"])
def test_the_rules_of_choose_bits_suit_every_preset(preset):
    setting = f"{preset} rules=[{{match:body,weight:{{format:int,num_bits:3}}}}]"
    if qh.QuantConfig.preset(preset).target == "llama_cpp":
        with pytest.raises(ConfigError, match="only its own block types"):
            placed(setting)
        setting += " target=layers"
    assert placed(setting).body.weight_quantizer.spec.label == "int3"


@pytest.mark.parametrize(
    "setting",
    [
        *PRESETS,
        "int2_per_channel weight.format=ternary",
        "int8_per_channel num_bits=4 activation.smooth=0.5",
        "int8_per_channel rules=[{match:conv2,activation:{num_bits:4}},{type:Linear,activation:{smooth:0.5}}]",
    ],
)
def test_the_rules_of_max_drop_are_taken_until_all_is_float(setting):
    asked, rules = qh.QuantConfig.preset(*setting.split()), []
    for _ in range(4):
        config = asked.changed(rules=[*asked.plain()["rules"], *merged(rules)])
        model = qh.quantize(Residual(), config, images())
        left = planned_quantizers(model).values()
        rules += [rule for planned in left for rule in remedy(planned, dict(model.named_modules()), config.target)]
    assert not left


def test_a_stored_result_with_an_idle_setting_still_reports(tmp_path):
    from qat_harness.cli.report import report

    result = json.loads((STORED / "v1/result.json").read_text())
    result["config"]["quant"]["activation"] |= {"enabled": False, "smooth": 0.5}
    (tmp_path / "result.json").write_text(json.dumps(result))
    report([tmp_path], tmp_path / "report")
    assert f"{result['stages']['qat']['test']:.2%}" in (tmp_path / "report/report.html").read_text()


def test_a_stored_plan_with_idle_settings_still_opens(tmp_path, monkeypatch):
    x = images()
    with monkeypatch.context() as lenient:
        lenient.setattr(QuantSpec, "why_idle", lambda *_: None)
        idle = "num_bits=4", "activation.percentile=90", "rules=[{match:conv2,weight:{num_bits:3}}]"
        model = qh.calibrate(qh.quantize(Residual().eval(), qh.QuantConfig.preset("fp8", *idle), x), [x])
        qh.save(model, tmp_path / "model.pt")
    assert torch.equal(qh.load(tmp_path / "model.pt", Residual()).eval()(x), model(x))


@pytest.mark.parametrize("name", FORMATS)
def test_a_formats_row_has_the_block_size_of_its_codec(name):
    assert FORMATS[name].own_block_size == getattr(codec_for(QuantSpec(format=name).settled()), "block_size", None)
