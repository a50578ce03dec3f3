"""Settings of torch and Lightning that are usual on a GPU."""

import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

import qat_harness as qh
from qat_harness.pipeline.ranks.gpus import claim
from qat_harness.tasks.scoring import evaluate
from qat_harness.training import Calibrate, Classification, KeepMasks, QATModule
from tests.helpers import Residual, images, quantized
from tests.training.trainers import loader, trainer


def test_scoring_turns_tf32_off_and_training_keeps_it():
    model, seen = quantized(Residual(), images()).train(), set()
    flags = torch.backends.cudnn, torch.backends.cuda.matmul
    model.fc.register_forward_hook(lambda layer, *_: seen.add((layer.training, *(each.allow_tf32 for each in flags))))
    torch.set_float32_matmul_precision("high")
    try:
        trainer().fit(QATModule(model), loader(), loader())
        evaluate(model, loader(), Classification())
        assert seen == {(True, True, True), (False, False, False)} and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_calibrate_serves_true_bfloat16():
    model = qh.quantize(Residual(), "int8_per_channel", images())
    trainer(Calibrate(loader()), precision="bf16-true").fit(QATModule(model), loader(), loader())
    assert model.fc.weight.dtype == torch.bfloat16 and model.fc.input_quantizer.amax.dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}])
def test_weight_averaging_keeps_the_masks_and_the_bound_on_pairs(options, tmp_path):
    model = qh.quantize(qh.prune(Residual()), "int8_per_channel", images())
    callbacks = pl.callbacks.WeightAveraging(**options), Calibrate(loader()), KeepMasks()
    trainer(*callbacks, max_epochs=3).fit(QATModule(model, lr=1e-2), loader())
    assert (model.conv1.weight == 0).float().mean() == 0.5 and model.conv1.weight_quantizer.paired
    qh.save(model, tmp_path / "model.pt")


def test_jobs_spread_over_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    held = [claim.__wrapped__(3) for _ in range(4)]
    assert [index for index, _ in held] == [0, 1, 2, 0]
    held[2][1].release()
    code = "from qat_harness.pipeline.ranks.gpus import claim; print(claim(3)[0])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2\n"
