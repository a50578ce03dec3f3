"""Steps on a GPU. `make gpu` runs these without pytest, so they use none of it."""

import copy

import pytorch_lightning as pl
import torch

import qat_harness as qh
from qat_harness.calibration.statistics import Statistics
from qat_harness.compat.pytorch_quantization.tensor_quant import fake_tensor_quant
from qat_harness.models.small import ResNet
from qat_harness.nn.calling import evaluating
from qat_harness.training import Calibrate, KeepMasks, QATModule
from tests.kernels import conformance


def quantized(preset, device="cuda"):
    torch.manual_seed(0)
    x = torch.randn(32, 1, 28, 28, device=device)
    return qh.calibrate(qh.quantize(qh.prune(ResNet((1, 28, 28), 10, 1).to(device)), preset, x), [x]), x


def trained(precision, device="cuda", epochs=3, samples=2048):
    """The last loss."""
    images, labels = qh.example_data()[0][:samples]
    batches = list(zip(images.split(64), labels.split(64), strict=True))
    model = qh.quantize(qh.prune(ResNet((1, 28, 28), 10, 1)), "int8_per_channel", images[:4])
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [Calibrate(batches), KeepMasks()]
    trainer = pl.Trainer(
        accelerator=device, devices=1, precision=precision, max_epochs=epochs, callbacks=callbacks, **off
    )
    trainer.fit(QATModule(model, lr=3e-3), torch.utils.data.DataLoader(batches, None))
    return trainer.callback_metrics["train_loss"]


def test_the_kernels_conform():
    conformance.check_all("triton", "cuda")
    rows = torch.randn(3, 30000).round(decimals=1)
    torch.testing.assert_close(Statistics.of(rows.cuda()).tensors(), Statistics.of(rows).tensors(), rtol=0, atol=0)


def test_a_step_never_waits_for_the_host_and_replays_as_a_cuda_graph():
    for preset in ("int8_per_channel", "int4_per_channel", "int8_dynamic", "fp8"):
        model, x = quantized(preset)
        with torch.cuda.stream(torch.cuda.Stream()):
            model(x).square().mean().backward()
        torch.cuda.synchronize()
        expected, graph = model(x).detach(), torch.cuda.CUDAGraph()
        model.zero_grad()
        with torch.cuda.graph(graph):
            (y := model(x)).square().mean().backward()
            fake_tensor_quant(x.abs(), 2.0, unsigned=True)
        graph.replay()
        torch.testing.assert_close(y, expected, atol=1e-3, rtol=1e-3)


def test_scores_are_those_of_the_cpu():
    model, x = quantized("int4_per_channel")
    with evaluating(model), evaluating(on_cpu := copy.deepcopy(model).cpu()):
        found, expected = model(x).cpu(), on_cpu(x.cpu())
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_training_lowers_the_loss_in_each_precision():
    for precision in ("32-true", "16-mixed", "bf16-mixed", "bf16-true"):
        assert trained(precision) < 1.5, precision
