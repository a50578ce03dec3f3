"""From a Hugging Face decoder to a file that its runtime has scored."""

import json

import pytest
import torch
import transformers

import qat_harness as qh
from qat_harness.targets.llama_cpp.runtime import Session
from tests import language
from tests.pipeline.jobs import split
from tests.targets.test_gguf import gpt2, needs_llama_cpp

BASE = """model=huggingface model.name=./decoder dataset=text dataset.root=text.txt dataset.sequence_length=32
    dataset.train_size=40 dataset.test_size=8 dataset.batch_size=4 calibration.batches=4 train.epochs=0 qat.epochs=0
    logger=csv""".split()


@pytest.fixture(autouse=True)
def files(tmp_path):
    language.saved(tmp_path / "decoder")
    (tmp_path / "text.txt").write_text(language.TEXT)


@needs_llama_cpp
def test_a_chat_model_is_trained_and_scored_in_llama_cpp(quick, tmp_path):
    turns = [[("user", f"mat {n}?"), ("assistant", f"The {n} cats")] for n in range(40)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    methods = "calibration.awq=true calibration.gptq=true calibration.blockwise=4 qat.epochs=1 qat.distill=1".split()
    ended = quick("quant=q4_0", "dataset.root=chats.jsonl", *methods, base=BASE)

    ids, labels = split(ended.result, "test")
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "decoder")(ids).logits[labels >= 0]
    served = Session(tmp_path / "out/model.gguf")(ids)[0][labels >= 0]
    deployed = ended.result["deployed"]["gguf"]
    assert deployed["kl"] == pytest.approx(language.divergence(served, exact), rel=0.02)
    assert deployed["same_top"] == pytest.approx(float((served.argmax(1) == exact.argmax(1)).float().mean()))
    assert deployed["test"] == pytest.approx(
        float(torch.nn.CrossEntropyLoss()(served, labels[labels >= 0]).exp()), 0.01
    )
    assert deployed["kl"] == pytest.approx(ended.result["stages"]["qat"]["kl"], rel=0.3)
    assert "KL" in ended.said


def test_with_no_llama_cpp_the_file_is_marked_as_not_run(quick, tmp_path, monkeypatch):
    monkeypatch.setattr("qat_harness.targets.llama_cpp.runtime.find_library", lambda: None)
    ended = quick("quant=q8_0", base=BASE)
    assert (tmp_path / "out/model.gguf").exists() and "not run" in ended.said
    assert "llama-cli" in ended.result["deployed"]["gguf"]["not_run"]
    assert qh.load_results(tmp_path / "out")["source"].tolist() == ["simulated"]


def test_another_architecture_is_refused_before_training(quick, tmp_path):
    gpt2().save_pretrained(tmp_path / "decoder")
    ended = quick("quant=q4_0", "train.epochs=1", base=BASE, fails=True)
    assert "its architecture is gpt2" in ended.said and not list(tmp_path.glob("outputs/cache/*/*.pt"))


def test_a_pruned_model_is_scored_as_transformers_loads_it(quick, tmp_path):
    overrides = "quant=int4_weight_only export=compressed_tensors sparsity=asp sparsity.epochs=0 calibration.gptq=true"
    found = quick(*overrides.split(), base=BASE).result
    ids, labels = split(found, "test")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/model_compressed")
    loss = torch.nn.functional.cross_entropy(loaded(ids).logits.flatten(0, 1), labels.flatten())
    assert found["deployed"]["compressed_tensors"]["test"] == pytest.approx(float(loss.detach().exp()), rel=1e-3)
    assert found["deployed"]["compressed_tensors"]["test"] == pytest.approx(found["stages"]["ptq"]["test"], rel=1e-3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out/model_compressed").chat_template
