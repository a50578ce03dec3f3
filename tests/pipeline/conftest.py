import sys
from dataclasses import dataclass

import pytest

from qat_harness.cli.train import main
from tests.pipeline.jobs import SMALL, result


@dataclass
class Ended:
    status: object
    out: str
    result: dict | None


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in a folder of its own, on a model and data that take a second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, out="out", base=SMALL, fails=False):
        flags = [each for each in arguments if each.startswith("-")]
        overrides = [*base, f"output_dir={out}", *(each for each in arguments if each not in flags)]
        monkeypatch.setattr(sys, "argv", ["qat-train", *flags, *overrides])
        status = None
        try:
            main()
        except SystemExit as ended:
            status = ended.code
        printed = "".join(capsys.readouterr()) + str(status or "")
        assert bool(status) == fails and "Traceback" not in printed, printed
        return Ended(status, printed, result(tmp_path / out))

    return run
