"""The library under a user's own DDP: two gloo processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = """
import sys, torch, pytorch_lightning as pl, qat_harness as qh
from torch.utils.data import DataLoader, TensorDataset
from qat_harness.training import KeepMasks, QATModule, QuantizeAfter

def make(*overrides):
    torch.manual_seed(0)
    config = qh.QuantConfig.preset("int8_per_channel", "activation.calibrator=mse", "num_bits=4", *overrides)
    return qh.quantize(qh.prune(torch.nn.Linear(16, 8)), config, x)

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.manual_seed(0)
x, labels = torch.randn(7, 16), torch.randint(8, (7,))
x[6, 0] = 40
settings = [], ["activation.smooth=0.5"]
found = {"alone": [qh.calibrate(make(*each), x.chunk(2)).input_quantizer.amax for each in settings]}
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
models = [qh.calibrate(make(*each), [x.chunk(2)[rank]]) for each in settings]
found["together"] = [model.input_quantizer.amax.clone() for model in models]
off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
sent = []
look = pl.callbacks.LambdaCallback(on_train_start=lambda t, _: sent.extend(x.dtype for x in t.model.modules_buffers))
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[KeepMasks(), look], **off)
loader = DataLoader(TensorDataset(x, labels), 3)
trainer.fit(QATModule(models[0], lr=0.05), loader, loader)
found |= {"sent": sent, "weight": models[0].weight, "logged": trainer.callback_metrics["val_loss"]}
late = qh.calibrate(make("weight.learn_amax=true", "activation.learn_amax=true"), [x]).train()
found["gains"] = []
gain = late.input_quantizer.log_gain
note = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: found["gains"].append(gain.item()))
callbacks = [KeepMasks(), QuantizeAfter(0.5, [(x.chunk(2)[rank], None)]), note]
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=callbacks, **off)
trainer.fit(QATModule(late, lr=0.05), loader, loader)
found["late"] = late.state_dict()
torch.save(found | {"exact": torch.nn.functional.cross_entropy(models[0](x), labels)}, f"{folder}/{rank}.pt")
"""


@pytest.fixture(scope="module")
def of_each_rank(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    ranks = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, rank, tmp_path], env=environment | {"LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [each.wait(180) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    return [torch.load(tmp_path / f"{rank}.pt") for rank in "01"]


def test_ranks_share_statistics_and_masks_and_count_each_sample_once(of_each_rank):
    first, second = of_each_rank
    assert first["together"] == second["together"] == first["alone"]
    assert torch.equal(first["weight"], second["weight"]) and (first["weight"] == 0).float().mean() == 0.5
    assert first["logged"] == second["logged"] == pytest.approx(first["exact"].item(), rel=1e-5)


def test_ddp_does_not_send_the_masks_at_each_step(of_each_rank):
    assert torch.float32 in of_each_rank[0]["sent"] and torch.bool not in of_each_rank[0]["sent"]


def test_learned_ranges_wait_for_a_late_start_under_plain_ddp(of_each_rank):
    first, second = of_each_rank
    assert [gain != 0 for gain in first["gains"]] == [False] * 3 + [True] * 3
    torch.testing.assert_close(first["late"], second["late"], rtol=0, atol=0)
