"""A pruned and quantized model under Hugging Face's Trainer."""

import pytest
import torch
import transformers

import qat_harness as qh
from tests.language import decoder, tokens

pytestmark = pytest.mark.filterwarnings("ignore:On calibration data", "ignore:The file")


@pytest.mark.parametrize("preset", ["int8_per_channel", "int4_per_channel"])
def test_it_trains_saves_resumes_and_keeps_the_masks(preset, tmp_path):
    def trained(folder, resume=None):
        torch.manual_seed(0)
        x, model = tokens(8), qh.prune(decoder())
        qh.calibrate(qh.quantize(model, preset, x), [x])
        sizes = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
        arguments = transformers.TrainingArguments(str(folder), use_cpu=True, report_to=[], **sizes)
        before = model(x).logits
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": each, "labels": each} for each in x]).train(
            resume
        )
        assert not torch.equal(model.eval()(x).logits, before)
        return x, model

    x, model = trained(tmp_path / "whole")
    _, resumed = trained(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2"))
    opened = qh.load(tmp_path / "whole/checkpoint-4")
    assert torch.equal(resumed(x).logits, model(x).logits) and torch.equal(opened(x).logits, model(x).logits)
    assert (opened.model.layers[0].mlp.up_proj.weight.view(-1, 4).count_nonzero(1) == 2).all()
    qh.save(opened, tmp_path / "model.pt")
