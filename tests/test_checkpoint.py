import os
from pathlib import Path

import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.errors import CheckpointError
from qat_harness.plan import VERSION
from qat_harness.tasks.base import first_output
from tests.helpers import Residual, images, quantized

STORED = Path(__file__).parent / "stored"


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state"]["conv1.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (flip_a_weight, "damaged"),
        (lambda path: path.unlink(), "no file"),
        (lambda path: torch.save(Residual().state_dict(), path), r"not written by qh\.save"),
        (lambda path: torch.save(torch.load(path) | {"version": VERSION + 1}, path), "newer"),
        (lambda path: torch.save(torch.load(path) | {"x": Payload(path.with_name("ran"))}, path), "more than tensors"),
        (lambda path: qh.save(quantized(Residual(32), images()), path), "another model"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_leaves_the_model_alone(spoil, message, tmp_path):
    qh.save(quantized(Residual(), images()), path := tmp_path / "model.pt")
    spoil(path)
    with pytest.raises(CheckpointError, match=message) as raised:
        qh.load(path, fresh := Residual())
    assert str(path) in str(raised.value) and type(fresh.fc) is nn.Linear and not (tmp_path / "ran").exists()


def test_a_model_of_the_users_own_is_asked_for(tmp_path):
    qh.save(quantized(Residual(), images()), tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"qh\.load\(path, model\)"):
        qh.load(tmp_path / "model.pt")


@pytest.mark.parametrize("name", ["model.pt", "model_int.pt"])
@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_a_stored_model_gives_its_stored_logits(version, name):
    probe = torch.load(STORED / version / "probe.pt")
    logits = first_output(qh.load(STORED / version / name)(probe["x"]))
    torch.testing.assert_close(logits, probe[name], atol=0.02, rtol=0)


def test_a_stored_version_1_result_opens_and_reports(tmp_path):
    from qat_harness.cli.report import report

    (row,) = qh.load_results(STORED / "v1").to_dict("records")
    assert (row["status"], row["quant.num_bits"]) == ("ok", 4) and row["test"] == row["stages.qat.test"] > 0.5
    report([STORED / "v1"], tmp_path)
    assert f"{row['test']:.2%}" in (tmp_path / "report.html").read_text()
