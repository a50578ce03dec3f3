"""A user's LightningModule drives the stages with its own steps, optimizers and logged metric."""

import numpy as np
import pytest
import torch
from torchmetrics.functional import f1_score

import qat_harness as qh
from tests.helpers import session
from tests.pipeline import own_modules
from tests.pipeline.jobs import ROOT, finish, result, split, start

BASE = "dataset.train_size=640 dataset.test_size=200 train.epochs=2 logger=csv".split()


def module(name):
    return f"+model._target_=tests.pipeline.own_modules.{name}"


def file_output(path, inputs):
    file = session(path)
    return file.run(None, {file.get_inputs()[0].name: inputs.numpy()})[0]


def test_its_own_loss_trains_and_its_logged_metric_scores_the_file(quick, tmp_path):
    extras = "sparsity=asp", "qat.distill=0.3", "qat.start_after=0.5", "sensitivity.enabled=true"
    ended = quick(module("Classifier"), *extras, base=BASE)
    found = ended.result
    inputs, labels = split(found, "test")
    logits = torch.from_numpy(file_output(tmp_path / "out" / "model.onnx", inputs))
    wanted = float(f1_score(logits, (labels + 1) % 10, "multiclass", num_classes=10, average="macro"))
    assert found["metric"] == "f1" and found["deployed"]["onnx"]["test"] == pytest.approx(wanted) and wanted > 0.5
    assert len(found["stages"]["qat"]["history"]) == 1 and "its own optimizers" in ended.said
    loaded = qh.load(tmp_path / "out" / "model.pt", own_modules.Classifier())
    assert (loaded(inputs).argmax(1) == logits.argmax(1)).all()


def test_its_optimizer_is_the_one_that_steps(quick):
    found = quick(module("Classifier"), "+model.lr=0", "export=[]", "+task.monitor=val_loss", base=BASE).result
    losses = [epoch["float/val_loss"] for epoch in found["stages"]["float"]["history"]]
    assert losses[0] == losses[1] > 2 and not found["higher_is_better"]


def test_the_network_that_validation_calls_is_what_is_quantized_and_exported(quick, tmp_path):
    data = "+dataset._target_=tests.pipeline.own_modules.Noisy"
    found = quick(module("Denoiser"), data, "quant=int4_per_channel", "export=[onnx]", base=["logger=csv"]).result
    batches = list(own_modules.Noisy().test_dataloader())
    noisy, clean = (torch.cat([batch[key] for batch in batches]) for key in ("noisy", "clean"))
    wanted = np.square(file_output(tmp_path / "out" / "model.onnx", noisy) - clean.numpy()).mean()
    assert found["metric"] == "mse" and found["deployed"]["onnx"]["test"] == pytest.approx(wanted, rel=1e-4)
    assert wanted < 0.1 * clean.var() and not any("critic" in str(row) for row in found["amax"])


def test_without_a_validation_step_it_trains_itself_and_the_task_scores_it(quick):
    found = quick(module("OnlyTrains"), "export=[]", base=BASE).result
    assert found["metric"] == "accuracy" and found["stages"]["qat"]["test"] < 0.15  # it learns the wrong class


def test_it_trains_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    finish(start(tmp_path, module("Classifier"), *BASE, "trainer.devices=2", "export=[]", "output_dir=out"))
    stage = result(tmp_path / "out")["stages"]["qat"]
    assert stage["test"] > 0.4 and stage["history"][0]["qat/val_f1"] > 0.4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([module("Silent")], "logs nothing"),
        ([module("TwoNetworks")], "calls self.net and self.critic"),
        ([module("Classifier"), "+task.monitor=val_f2"], "logs no 'val_f2'. Did you mean 'val_f1'"),
        ([module("Denoiser")], "Denoiser fails in validation"),
        (["+task.monitor=val_f1"], "are for a model._target_ that is a LightningModule"),
    ],
)
def test_a_module_that_cannot_drive_the_run_is_told_why(quick, arguments, message):
    assert message in quick(*arguments, base=BASE, fails=True).said
