"""Written against release 0.1.0, with every name of its Python API. Do not edit it to make it pass."""

import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qat_harness as qh
from qat_harness import training
from qat_harness.compat.apex import ASP
from qat_harness.compat.pytorch_quantization import nn as quant_nn


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.eye(32))

    def forward(self, x):
        return x @ self.kernel


def network():
    stem = nn.Conv2d(1, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*stem, nn.Linear(784, 32), nn.ReLU(), Mixer(), nn.Linear(32, 10))


def accuracy(model):
    return float((model.eval()(images).argmax(1) == labels).float().mean())


torch.manual_seed(0)
images, labels = qh.example_data()[0][:512]
batches, loader = images.split(64), DataLoader(TensorDataset(images, labels), 32)
qh.register_layer(Mixer, weight="kernel", output_axis=1, input_axis=0)

model = network()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
qh.prune(model, pattern="m4n2_1d", restorable=True)
qh.keep_masks(model, optimizer)
for x, y in [*loader, *loader]:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()

config = qh.QuantConfig.preset("int8_per_channel", "activation.calibrator=mse", "rules=[{match: '7', enabled: false}]")
qh.quantize(model, config=config, example_inputs=batches[0])
qh.calibrate(model, batches=batches[:2], forward=lambda model, batch: model(batch), adaround=2, bias_correction=True)
table = qh.sensitivity(model, batches[:1], num_bits=(4, 8))
assert qh.choose_bits(table, average_bits=6) and len(qh.describe(model))

quantizer = model[4].weight_quantizer
assert isinstance(model[0], qh.nn.QuantConv2d) and isinstance(quantizer, qh.nn.TensorQuantizer)
assert (quantizer.num_bits, quantizer.axis, quantizer.pre_quant_scale) == (8, 0, None)
quantizer.amax = quantizer.amax * 1.25

callbacks = [
    training.Calibrate(loader, num_batches=2),
    training.KeepMasks(),
    training.RecomputeMasks(every=8, pattern="m4n2_1d"),
    training.LogAmax(),
    training.Freeze(after=0.5),
    training.ReestimateBatchNorm(loader, num_batches=2),
    training.Oscillation(dampening=0.001, freeze_above=0.5),
]
trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, enable_checkpointing=False)
trainer.fit(training.QATModule(model.train(), task=training.Classification(), lr=1e-3), loader)
assert issubclass(training.CausalLM, training.Task)
assert accuracy(model) > 0.7 and (model[4].weight == 0).float().mean() >= 0.5

qh.save(model, path="model.pt")
assert accuracy(qh.load("model.pt", model=network())) == accuracy(model)
assert abs(accuracy(qh.convert(model, semi_structured=False)) - accuracy(model)) < 0.02
qh.export_onnx(model, example_inputs=batches[0], path="model.onnx")
qh.restore_pruned(model)
assert sorted(qh.find_permutation(torch.randn(8, 16), effort=0.1, seed=0).tolist()) == list(range(16))
try:
    qh.QuantConfig.preset("int8_per_channel", "num_bits=99")
except qh.HarnessError:
    pass
else:
    raise AssertionError("99 bits were taken")

ported = nn.Sequential(nn.Flatten(), quant_nn.QuantLinear(784, 16))
ASP.prune_trained_model(ported, torch.optim.SGD(ported.parameters(), 0.1))
assert ported(images).shape == (512, 16)

results = qh.load_results(sys.argv[1])
assert len(qh.summarize(results)) == 1
figures = qh.plots.accuracy_by_bits(results), qh.plots.pareto(results), qh.plots.sensitivity(table)
assert all(figure.axes for figure in (*figures, qh.plots.amax(sys.argv[1]), qh.plots.histograms(sys.argv[1])))
