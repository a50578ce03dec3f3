import copy
import functools
import re
import subprocess
import sys
from pathlib import Path

import hydra
import pytest

from qat_harness.errors import ConfigError
from qat_harness.pipeline.config.composition import register, resolved
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.results import flatten
from tests.pipeline.jobs import ROOT


def compose(*overrides):
    register()
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        return resolved(hydra.compose("config", list(overrides)))


DEFAULT = compose()
KEYS = [key for key in flatten(DEFAULT) if not key.endswith("_target_")]
FREE_TEXT = {"output_dir", "cache_dir", "model.name", "model.checkpoint", "dataset.root"}
FREE_TEXT |= {"logger.project", "logger.entity", "logger.group"}


def refusal(key, value):
    config, (*parents, last) = copy.deepcopy(DEFAULT), key.split(".")
    functools.reduce(dict.get, parents, config)[last] = value
    with pytest.raises(ConfigError) as raised:
        RunConfig.parse(config)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_every_key_refuses_a_wrong_type_a_value_out_of_range_and_a_misspelling():
    for key in KEYS:
        last = key.rpartition(".")[2]
        for value in [{"a": [1]}] + [-77, "nonsense", float("nan")] * (key not in {*FREE_TEXT, "deploy.outputs"}):
            assert last in refusal(key, value), (key, value)
        assert re.search(f"unknown key '{last}x'.*'{last}'", refusal(f"{key}x", 1)), key


def test_every_key_is_in_the_manual():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in KEYS if not re.search(rf"[`.]{key.rpartition('.')[2]}`", manual)] == []


def test_ordinary_spellings_are_taken():
    typed = """qat.lr=1e-3 quant.weight.axis=None quant.activation.calibrator=MSE
        train.optimizer=SGD export=ONNX trainer.precision=32"""
    config = RunConfig.parse(compose(*typed.split()))
    assert (config.qat.lr, config.quant.weight.axis, config.quant.activation.calibrator) == (0.001, None, "mse")
    assert (config.train.optimizer, config.export, config.trainer.precision) == ("sgd", ("onnx",), "32-true")


def test_every_shipped_option_and_experiment_composes():
    options = [f"{path.parent.name}={path.stem}" for path in (ROOT / "conf").glob("*/*.yaml")]
    for option in options + [f"experiment={path.stem}" for path in (ROOT / "experiments").glob("*.yaml")]:
        assert RunConfig.parse(compose(option, "model.name=any", "dataset.root=here")).model.name == "any"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("quant.num_bit=4", "num_bits"),
        ("quant=INT8_per_channel", "int8_per_channel"),
        ("sparsity=None", "none"),
        ("quant.num_bits=8,4", "multirun"),
        ("quant.rules=[{match:hiden,enabled:false}]", "Did you mean 'hidden'"),
        ("model.name=resnet9", "resnet8"),
        ("trainer.num_nodes=2", "torchrun"),
        ("seed=${sed}", "sed"),
    ],
)
def test_a_mistake_gets_one_message_before_any_training(mistake, message, train):
    ended = train(mistake, fails=True)
    assert message in ended.out and not Path("outputs/cache").exists()


@pytest.mark.parametrize("argument", ["--help", "quant.num_bits=0"])
def test_help_and_mistakes_need_neither_torch_nor_lightning(argument, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", argument]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "num_bits" in ended.stdout + ended.stderr and re.search(r"\| +hydra$", ended.stderr, re.M)
    assert not re.search(r"\| +(torch|pytorch_lightning)$", ended.stderr, re.M)
