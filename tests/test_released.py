"""What was written against a release still works. `stored/released` holds a program, the calls, and the config keys."""

import inspect
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qat_harness as qh
from tests.pipeline import jobs

STORED = Path(__file__).parent / "stored"
RELEASED = STORED / "released"
CALLS = json.loads((RELEASED / "calls.json").read_text())


def test_a_program_runs(tmp_path):
    command = [sys.executable, RELEASED / "program.py", STORED / "v1"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_the_same_arguments(name):
    signature, call = inspect.signature(pkgutil.resolve_name(f"qat_harness{name}")), CALLS[name]
    assert list(signature.parameters)[: len(call["in order"])] == call["in order"]
    signature.bind(*call["in order"], **dict.fromkeys(call["by name"]))
    signature.bind(**dict.fromkeys(call["required"]))


def test_a_command_line_with_every_key_gives_the_same_run(tmp_path):
    before = json.loads((RELEASED / "run.json").read_text())
    jobs.finish(jobs.start(tmp_path, *before["overrides"]))
    found = jobs.result(tmp_path / "out")
    assert found["stages"].keys() == before["test"].keys() and found["deployed"]["onnx"]["agreement"] >= 0.99
    assert {name: each["test"] for name, each in found["stages"].items()} == pytest.approx(before["test"], abs=0.03)


def test_a_saved_state_dict_opens():
    probe = torch.load(RELEASED / "probe.pt")
    fresh = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    torch.testing.assert_close(qh.load(RELEASED / "state_dict.pt", fresh)(probe["x"]), probe["y"])
