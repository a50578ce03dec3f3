"""FSDP on two gloo processes, beside one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import qat_harness as qh
from qat_harness.training import fitting, resuming
from tests.language import decoder
from tests.pipeline.jobs import ROOT, outcome
from tests.pipeline.test_language import BASE, files  # noqa: F401
from tests.pipeline.test_large import as_if_large

RUN = """quant=int8_per_channel quant.weight.learn_amax=true quant.activation.learn_amax=true quant.num_bits=12
    export=[] sparsity=asp sparsity.epochs=0 qat.epochs=2 qat.distill=0.5 qat.optimizer=sgd qat.lr=1e-2
    dataset.train_size=36 trainer.gradient_clip_val=0.5 trainer.checkpoint_activations=true calibration.batches=99"""
FSDP = "trainer.accelerator=cpu trainer.devices=2 trainer.strategy=fsdp dataset.batch_size=2"


def losses(ended):
    return [each["qat/train_loss"] for each in ended.result["stages"]["qat"]["history"]]


def test_two_ranks_each_hold_half_train_as_one_process_and_resume(quick, monkeypatch):
    held, watch, save = [], fitting._Watch.on_train_epoch_end, resuming.SaveEachEpoch.on_train_epoch_end

    def measure(self, trainer, module):
        state = [each["momentum_buffer"] for each in trainer.optimizers[0].state.values()]
        for tensors in (list(module.parameters()), state):
            held.append(sum(fitting.local(each).numel() for each in tensors) / sum(each.numel() for each in tensors))
        watch(self, trainer, module)

    def save_and_die(*arguments):
        save(*arguments)
        raise OSError("killed")

    one = quick(*RUN.split(), base=BASE, out="one")
    monkeypatch.setattr(fitting._Watch, "on_train_epoch_end", measure)
    two = quick(*RUN.split(), *FSDP.split(), base=BASE)
    assert losses(two) == pytest.approx(losses(one), rel=2e-3) and all(0.5 <= each < 0.52 for each in held)

    again = *RUN.split(), *FSDP.split(), "cache_dir=other"
    with monkeypatch.context() as patched:
        patched.setattr(resuming.SaveEachEpoch, "on_train_epoch_end", save_and_die)
        quick(*again, base=BASE, out="resumed", fails=True)
    (unfinished,) = Path("other").glob("qat_unfinished*")
    assert qh.load(unfinished, decoder()).model.layers[0].mlp.up_proj.weight.shape == (128, 64)
    held.clear()
    quick(*again, base=BASE, out="resumed")
    assert outcome("resumed") == outcome("out") and len(held) == 2 * (1 + 2)  # one epoch of QAT, and the control's two


def test_lora_on_paged_bfloat16_weights_trains_as_in_one_process(quick, monkeypatch):
    as_if_large(monkeypatch)
    run = "quant=q4_0 export=[] model.dtype=bfloat16 qat.epochs=1 qat.lora_rank=4 qat.lr=1e-3 dataset.train_size=36"
    one, two = quick(*run.split(), base=BASE, out="one"), quick(*run.split(), *FSDP.split(), base=BASE)
    assert losses(two) == pytest.approx(losses(one), rel=0.02)
    assert two.result["stages"]["qat"]["test"] < 0.8 * two.result["stages"]["ptq"]["test"]


OWN_LOOP = """
import copy, sys, torch, qat_harness as qh
from torch.distributed.fsdp import fully_shard
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.manual_seed(0)
x, build = torch.randn(8, 16), lambda: torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
alone = qh.calibrate(qh.quantize(qh.prune(build()), "int4_per_channel", x), [x])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model = fully_shard(copy.deepcopy(alone), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
for each, batch in ((alone, x), (model, x.chunk(2)[rank])):
    qh.keep_masks(each, optimizer := torch.optim.SGD(each.parameters(), 0.1))
    for _ in range(3):
        each(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
qh.save(model, f"{folder}/model.pt")
if rank == 0:
    torch.testing.assert_close(qh.load(f"{folder}/model.pt", build()).state_dict(), alone.state_dict())
    assert alone[1].input_quantizer.log_gain != 0
torch.distributed.destroy_process_group()
"""


def test_fully_shard_serves_a_users_own_loop(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    ranks = [subprocess.Popen([sys.executable, "-c", OWN_LOOP, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [each.wait(120) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
