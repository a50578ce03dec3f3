import random
import resource
import signal
import time
from pathlib import Path

import pytest

from tests.pipeline.jobs import SMALL, finish, outcome, start

STATEFUL = """model=resnet8 +model.options.width=8 dataset.train_size=256 dataset.test_size=64 dataset.augment=true
    export=[] logger=csv train.epochs=4 sparsity=asp sparsity.epochs=4 sparsity.recompute_every=3
    quant=int4_per_channel qat.epochs=4 qat.freeze_oscillating=0.01 qat.freeze_after=0.7""".split()


def wait_for(job, folder, pattern):
    while not list(folder.glob(pattern)):
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.005)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("*.*") if path.suffix in (".pt", ".json", ".yaml")}


def test_a_run_stopped_in_every_stage_ends_as_an_unbroken_one(train, tmp_path):
    moments = random.Random(0)
    for stage, number in (
        ("float", signal.SIGINT),
        ("sparse", signal.SIGKILL),
        ("qat", signal.SIGKILL),
        ("control", signal.SIGTERM),
    ):
        job = start(tmp_path, *STATEFUL, "output_dir=out", "cache_dir=cache")
        wait_for(job, tmp_path / "cache", f"{stage}_unfinished-*")
        time.sleep(moments.uniform(0, 0.1))
        job.send_signal(number)
        printed = finish(job, -number if number == signal.SIGKILL else 128 + number)
        if number != signal.SIGKILL:
            assert "Traceback" not in printed and printed.splitlines()[-1].startswith("Stopped. To resume")
    train("cache_dir=cache", base=STATEFUL)
    assert "Restoring states" in Path("out/run.log").read_text() and not list(Path("cache").glob("*unfinished*"))
    train("cache_dir=null", base=STATEFUL, out="unbroken")
    assert outcome("out") == outcome("unbroken")


def test_a_full_disk_spares_the_earlier_result_and_the_cache(train):
    train()
    before, limit = (files("out"), files("outputs/cache")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limit[1]))  # writes fail part of the way, as on a full disk
    try:
        messages = train(fails=True).out, train("seed=1", out="other", fails=True).out
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert "model.pt" in messages[0] and "outputs/cache/float-" in messages[1]
    assert (files("out"), files("outputs/cache")) == before


def test_a_folder_that_cannot_be_made_is_named(train):
    Path("taken").write_text("mine")
    assert "taken" in train(out="taken/run", fails=True).out and Path("taken").read_text() == "mine"


def test_wandb_failing_to_start_spares_the_earlier_result(train):
    train()
    before = files("out")
    assert "W&B did not start" in train("logger=wandb", "logger.project=no/slashes", fails=True).out
    assert files("out") == before


def test_a_diverging_loss_fails_the_run_naming_the_stage_and_step(train):
    found = train(
        "qat.lr=1e30", "qat.optimizer=sgd", "quant.activation.enabled=false", "quant.weight.dynamic=true", fails=True
    ).result
    assert found["status"] == "failed" and "in the qat stage, at step 2" in found["error"]


@pytest.mark.parametrize("held", ["run", "model"])
def test_a_folder_that_holds_something_else_is_left_alone(held, train):
    if held == "run":
        train("seed=1")
    else:
        Path("out").mkdir()
        Path("out/model.pt").write_text("mine")
    before = files("out")
    assert "Choose another output_dir" in train(base=SMALL, fails=True).out and files("out") == before
