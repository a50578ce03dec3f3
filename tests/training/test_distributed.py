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
from qat_harness.training import KeepMasks, QATModule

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
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[KeepMasks()], **off)
loader = DataLoader(TensorDataset(x, labels), 3)
trainer.fit(QATModule(models[0], lr=0.05), loader, loader)
found |= {"weight": models[0].weight, "logged": trainer.callback_metrics["val_loss"]}
torch.save(found | {"exact": torch.nn.functional.cross_entropy(models[0](x), labels)}, f"{folder}/{rank}.pt")
"""


def test_ranks_share_statistics_and_masks_and_count_each_sample_once(tmp_path):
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
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert first["together"] == second["together"] == first["alone"]
    assert torch.equal(first["weight"], second["weight"]) and (first["weight"] == 0).float().mean() == 0.5
    assert first["logged"] == second["logged"] == pytest.approx(first["exact"].item(), rel=1e-5)
