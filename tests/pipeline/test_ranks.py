"""Two gloo processes on loopback."""

from pathlib import Path

import pytest
import torch

import qat_harness as qh
from qat_harness.results import read_result
from tests.pipeline.jobs import SMALL, cached, finish, outcome, outcomes, start

DDP = "trainer.accelerator=cpu trainer.devices=2 dataset.batch_size=24 sparsity=asp train.epochs=2".split()


def test_a_sweep_on_two_ranks_is_the_same_started_by_us_or_by_torchrun(train, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    train("-m", *DDP, "quant.num_bits=8,4")
    results = [read_result(path) for path in sorted(Path("out").glob("*/result.json"))]
    assert [cached(each) for each in results] == [{"float", "sparse", "control"}, set()]
    for found in results:
        stage, folder = found["stages"]["sparse"], Path(found["config"]["output_dir"])
        assert stage["history"][0]["step"] == 576 // 24 // 2
        assert stage["history"][0]["sparse/val_accuracy"] == pytest.approx(stage["val"])  # of three uneven batches
        assert len(list(folder.glob("csv/*"))) == 1
        assert ((qh.load(folder / "model.pt").hidden[0].weight.view(-1, 4) != 0).sum(1) == 2).all()
    torchrun = """-m torch.distributed.run --nproc-per-node=2
        --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"""
    sweep = ["--multirun", *SMALL, *DDP, "quant.num_bits=8,4", "output_dir=launched", "cache_dir=other"]
    assert finish(start(tmp_path, *sweep, launcher=torchrun.split())).count("The report is") == 1
    assert outcomes("launched") == outcomes("out")


def test_two_ranks_take_the_steps_of_one_with_twice_the_batch(train):
    train(*DDP, "quant=none", "sparsity=none", "train.optimizer=sgd")
    train(
        *DDP,
        "quant=none",
        "sparsity=none",
        "train.optimizer=sgd",
        "trainer.devices=1",
        "dataset.batch_size=48",
        out="one",
    )
    torch.testing.assert_close(outcome("out")[1], outcome("one")[1], atol=1e-5, rtol=0)


def test_an_error_on_the_other_rank_is_reported(train):
    Path("fragile.py").write_text(
        "import torch, torch.distributed as dist\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        assert not (dist.is_initialized() and dist.get_rank()), 'only here'\n"
        "        return super().forward(x.flatten(1))\n"
    )
    own = "model._target_=fragile.Net", "+model.in_features=784", "+model.out_features=10", "sparsity=none"
    assert "Rank 1: AssertionError: only here" in train(*DDP, *own, base=SMALL[2:], fails=True).out
