"""Runs in bfloat16, with LoRA, and with the weights paged as those of a large model are."""

import shutil

import pytest
import torch

import qat_harness as qh
from qat_harness.numerics import paging, pieces
from qat_harness.tasks.scoring import evaluate
from qat_harness.training import CausalLM
from tests.pipeline.jobs import outcome, split
from tests.pipeline.test_language import BASE, files  # noqa: F401

LORA = "qat.epochs=1 qat.lora_rank=4 qat.distill=1 qat.lr=1e-3"


def as_if_large(monkeypatch):
    monkeypatch.setattr(paging, "LARGE", 2**16)
    monkeypatch.setattr(paging, "SMALLEST", 2**12)
    monkeypatch.setattr(pieces, "ELEMENTS", 2**10)


@pytest.mark.parametrize(
    "overrides",
    [
        f"quant=q4_0 model.dtype=bfloat16 calibration.awq=true calibration.gptq=true {LORA}",
        "quant=int8_per_channel export=[] sparsity=asp qat.epochs=1 calibration.blockwise=2",
    ],
)
def test_paged_weights_give_the_same_run(overrides, quick, monkeypatch, tmp_path):
    quick(*overrides.split(), "cache_dir=null", base=BASE, out="plain")
    as_if_large(monkeypatch)
    assert "This run may take" in quick(*overrides.split(), base=BASE, out="paged").said
    quick(*overrides.split(), base=BASE, out="cached")
    assert outcome("plain") == outcome("paged") == outcome("cached")
    for path in (tmp_path / "plain").glob("*.gguf"):
        assert path.read_bytes() == (tmp_path / "paged" / path.name).read_bytes()


def test_lora_trains_only_low_rank_changes_and_ships_its_best_score(quick, tmp_path):
    common = "quant=q4_0", "sparsity=asp", "sparsity.epochs=0", "export=[]"
    quick(*common, base=BASE, out="start")
    found = quick(*common, *LORA.split(), "qat.distill=0", "trainer.checkpoint_activations=true", base=BASE).result
    start, end = (qh.load(tmp_path / name / "model.pt") for name in ("start", "out"))
    changed = {key for key, value in end.state_dict().items() if not value.equal(start.state_dict()[key])}
    assert len(changed) == 14 and all(key.endswith("_proj.weight") for key in changed)
    qat = found["stages"]["qat"]
    assert qat["val"] == pytest.approx(qat["history"][0]["qat/val_perplexity"], 1e-5)
    assert evaluate(end, [split(found, "test")], CausalLM()) < 0.8 * found["stages"]["ptq"]["test"]
    assert found["stages"]["control"]["test"] < found["stages"]["float"]["test"]


def test_an_image_model_stays_in_bfloat16_and_trains_at_a_rate_too_small_for_it(quick, tmp_path):
    found = quick("model.dtype=bfloat16", "train.lr=1e-4", "export=onnx").result
    model = qh.load(tmp_path / "out/model.pt")
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert {each.dtype for name, each in model.named_buffers() if "amax" in name} == {torch.float32}
    wide = quick("train.lr=1e-4", "quant=none", out="wide").result["stages"]["float"]["history"][0]
    assert found["stages"]["float"]["history"][0] == pytest.approx(wide, rel=0.02)
    assert found["deployed"]["onnx"]["agreement"] > 0.9


def test_a_run_that_cannot_fit_on_the_disk_is_refused_at_once(quick, monkeypatch):
    as_if_large(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(".")._replace(free=1000))
    ended = quick("quant=q4_0", base=BASE, fails=True)
    assert "set cache_dir to another disk" in ended.said and not ended.result["stages"]
