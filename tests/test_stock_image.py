"""The core, and what `make gpu` imports, need no package that torch, Triton and Lightning do not bring."""

import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

JOB = """
import sys

sys.path.append(sys.argv[1])
import benchmarks.gpu
import qat_harness as qh
from tests.gpu import test_steps

for preset in benchmarks.gpu.PRESETS:
    test_steps.quantized(preset, "cpu")
test_steps.trained("32-true", "cpu", epochs=1, samples=128)
"""


def with_dependencies(names):
    """Those that are installed."""
    found, seen, waiting = {}, set(), list(map(Requirement, names))
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        with suppress(PackageNotFoundError):
            package = found[canonicalize_name(wanted.name)] = distribution(wanted.name)
            for each in map(Requirement, package.requires or ()):
                if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                    waiting.append(each)
    return found


def test_the_core_trains_with_no_other_package(tmp_path):
    needed = with_dependencies(["torch", "triton", "pytorch-lightning"])
    assert needed.keys().isdisjoint({"pydantic", "omegaconf", "pillow"})
    for package in needed.values():
        for top in {file.parts[0] for file in package.files} - {"..", *os.listdir(tmp_path)}:
            (tmp_path / top).symlink_to(package.locate_file(top))
    ended = subprocess.run(
        [sys.executable, "-S", "-c", JOB, tmp_path], cwd=Path(__file__).parents[1], capture_output=True
    )
    assert ended.returncode == 0, ended.stderr.decode()[-3000:]
