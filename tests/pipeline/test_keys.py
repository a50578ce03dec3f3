"""Every key of the schema reaches the cache keys of the stages that read it. Nothing here trains."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from qat_harness.pipeline.caching.fingerprint import code_digest
from qat_harness.pipeline.caching.origin import fingerprint
from qat_harness.pipeline.config.schema import RunConfig, Training
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.pipeline.stages.runner import VERSIONS, Stage, Stages
from qat_harness.pipeline.watching.progress import Bars
from qat_harness.results import flatten, identity
from qat_harness.settings import Settings

MLP = {"source": "builtin", "name": "mlp", "options": {"width": 8}}
PLAIN = {"model": MLP, "dataset": {"name": "fashion_small", "train_size": 64, "test_size": 16}}
CONFIG = RunConfig.parse(PLAIN)

CHANGE_NO_RESULT = {"output_dir", "cache_dir", "trainer.progress_bar", "dataset.num_workers"}
CHANGE_NO_RESULT |= {f"logger.{key}" for key in ("name", "mode", "project", "entity", "group", "tags")}
CHOOSE_WHAT_RUNS = {"sensitivity.enabled", "sensitivity.average_bits"}
KEYED_BY_THEIR_EFFECT = {"model.checkpoint", "trainer.accelerator", "trainer.channels_last"}
READERS = {
    **{section: set(VERSIONS) for section in ("seed", "model", "dataset", "task")},
    "train": {"float"},
    "sparsity": {"sparse"},
    "qat": {"qat"},
    "trainer": {"float", "sparse", "qat", "control"},
    "quant": {"ptq", "max_drop", "sensitivity"},
    "calibration": {"ptq", "max_drop"},
    "calibration.batches": {"statistics", "ptq", "max_drop", "sensitivity", "qat"},
    "calibration.max_drop": {"max_drop"},
    "sensitivity": {"sensitivity"},
    "export": {"max_drop"},
    "deploy": {"max_drop", "trial_export", "float_export"},
}


def each_key_changed(settings, prefix=""):
    """Each leaf's name, with settings that differ in it alone. They are not validated, so any value will do."""
    for name, field in type(settings).model_fields.items():
        key, value = prefix + (field.key), getattr(settings, name)
        if isinstance(value, Settings):
            for leaf, changed in each_key_changed(value, f"{key}."):
                yield leaf, settings.model_copy(update={name: changed})
        else:
            yield key, settings.model_copy(update={name: "another value"})


def stages_of(config, cache=None):
    bars = Bars(None, shown=False)
    return Stages(SimpleNamespace(bench=SimpleNamespace(config=config, context={})), cache, None, bars)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_each_key_changes_the_keys_of_exactly_the_stages_that_read_it():
    changes = dict(each_key_changed(CONFIG))
    assert set(flatten(RunConfig.defaults())) <= set(changes)
    assert set(changes) >= CHANGE_NO_RESULT | CHOOSE_WHAT_RUNS | KEYED_BY_THEIR_EFFECT
    for key, config in changes.items():
        missed = {name for name in VERSIONS if stages_of(config).key(name, {}) != stages_of(CONFIG).key(name, {})}
        if key in CHANGE_NO_RESULT | CHOOSE_WHAT_RUNS | KEYED_BY_THEIR_EFFECT:
            assert missed == set(), key
        else:
            assert missed == READERS.get(key, READERS.get(key.partition(".")[0])), key
        assert (identity(config.plain()) == identity(CONFIG.plain())) == (key in CHANGE_NO_RESULT), key


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_the_control_is_keyed_by_each_key_of_the_recipe_that_it_repeats():
    asked = defaultdict(set)

    def get(name, key, _):
        asked[name].add(json.dumps(key))
        return {"id": "", "seconds": 0, "history": []}, True

    recipes = [Training(), *(recipe for _, recipe in each_key_changed(Training()))]
    for recipe in recipes:
        repeated = SimpleNamespace(epochs=1, recipe=lambda recipe=recipe: recipe)
        stages_of(CONFIG, SimpleNamespace(get=get)).control(Stage({"id": ""}, True), {"qat": repeated})
    assert len(asked["control"]) == len(recipes)


def test_a_checkpoint_counts_by_its_contents_and_the_memory_format_counts(tmp_path):
    def keys(**changes):
        bench = Workbench.prepare(RunConfig.parse(PLAIN | changes))
        return json.dumps(Stages(SimpleNamespace(bench=bench), None, None, None).key("float", {})), fingerprint(bench)

    found = [keys(), keys(trainer={"channels_last": False})]
    state = Workbench.prepare(CONFIG).start.state_dict()
    for factor in (2, 3):
        torch.save({key: factor * value for key, value in state.items()}, tmp_path / "w.pt")
        found.append(keys(model=MLP | {"checkpoint": str(tmp_path / "w.pt")}))
    assert [len(set(each)) for each in zip(*found, strict=True)] == [4, 4]


def digest_of_net():
    from own.net import Net

    return code_digest([Net])


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("from settings import WIDTH", "settings.py"),
        ("from settings import *", "settings.py"),
        ("import settings as s", "settings.py"),
        ("from .sizes import WIDTH", "own/sizes.py"),
        ("from . import WIDTH", "own/__init__.py"),
        ("from own.deep.sizes import WIDTH", "own/deep/sizes.py"),
        ("from forwarded import WIDTH", "settings.py"),
        ("def later():\n    from own.deep import sizes", "own/deep/sizes.py"),
        ("import importlib\nwidth = importlib.import_module('settings').WIDTH", "settings.py"),
    ],
)
def test_a_constant_that_the_code_imports_counts_and_another_file_does_not(line, file, write_code):
    constants = dict.fromkeys(("settings.py", "own/__init__.py", "own/sizes.py", "own/deep/sizes.py"), "WIDTH = 1")
    write_code(constants | {"forwarded.py": "from settings import WIDTH", "own/net.py": f"{line}\nclass Net: ..."})
    before = digest_of_net()
    write_code({"own/unrelated.py": "WIDTH = 2"})
    __import__("own.unrelated")
    assert digest_of_net() == before
    write_code({file: "WIDTH = 2"})
    assert digest_of_net() != before


def test_a_constant_from_the_environment_counts(write_code, monkeypatch):
    found = set()
    for gain in "12":
        monkeypatch.setenv("GAIN", gain)
        write_code({"own/net.py": "import os\nGAIN = float(os.environ['GAIN'])\nclass Net: ..."})
        found.add(digest_of_net())
    assert len(found) == 2


def test_an_edit_is_not_credited_to_the_code_that_is_already_running(write_code, tmp_path):
    write_code({"own/net.py": "class Net: ..."})
    before = digest_of_net()
    (tmp_path / "own/net.py").write_text("class Net: edited = True")
    assert digest_of_net() == before
