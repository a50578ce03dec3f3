"""W4A4 and W2A2 accuracy beside Brevitas and ModelOpt: one checkpoint, the same batches, the same three learning rates.

Every tool has per-channel weights, quantizes layer inputs, keeps the first and last layer at 8 bits, and trains in the
same loop with no distillation. One learning rate serves weights and ranges. It is chosen on validation with the first
draw of batches, and then used on the other draws.
"""

import argparse
import copy
import warnings
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn

import qat_harness as qh
from qat_harness.data.base import Sampling
from qat_harness.data.idx import FASHION_FORMAT, read_mnist
from qat_harness.data.in_memory import image_data

ENDS = ("conv1", "fc")


def ours(model, bits, batches):
    return qh.calibrate(
        qh.quantize(model, qh.QuantConfig.preset(f"int{bits}_per_channel", "target=layers"), batches[0]), batches
    )


def modelopt(model, bits, batches):
    """Inputs after a ReLU are unsigned, and the ranges come from its MSE search, not from its default max."""
    import modelopt.torch.quantization as mtq

    rules = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": bits, "axis": 0}},
        {"quantizer_name": "*input_quantizer", "cfg": {"num_bits": bits, "axis": None, "unsigned": True}},
        *({"quantizer_name": f"{end}.weight_quantizer", "cfg": {"num_bits": 8, "axis": 0}} for end in ENDS),
        *(
            {"quantizer_name": f"{end}.input_quantizer", "cfg": {"num_bits": 8, "unsigned": end == "fc"}}
            for end in ENDS
        ),
        *({"quantizer_name": name, "enable": False} for name in ("*bn*", "*shortcut.1*", "pool*")),
    ]
    algorithm = {"method": "mse", "start_multiplier": 0.05, "stop_multiplier": 1.0, "step_size": 0.025}
    return mtq.quantize(model.eval(), {"quant_cfg": rules, "algorithm": algorithm}, lambda m: [m(x) for x in batches])


def brevitas(model, bits, batches):
    """Weight scales start from MSE, activation scales from a percentile, and both are then learned."""
    import brevitas.nn as qnn
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloatMSE, Uint8ActPerTensorFloat

    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            width = 8 if name in ENDS else bits
            options = {
                "bias": layer.bias is not None,
                "weight_quant": Int8WeightPerChannelFloatMSE,
                "weight_bit_width": width,
                "weight_narrow_range": False,
                "weight_scaling_impl_type": "parameter_from_stats",
                "input_quant": Int8ActPerTensorFloat if name == "conv1" else Uint8ActPerTensorFloat,
                "input_bit_width": width,
                "input_high_percentile_q": {2: 99.0, 4: 99.9, 8: 99.999}[width],
            }
            if isinstance(layer, nn.Linear):
                twin = qnn.QuantLinear(layer.in_features, layer.out_features, **options)
            else:
                sizes = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding
                twin = qnn.QuantConv2d(*sizes, **options)
            twin.weight, twin.bias = layer.weight, layer.bias
            model.set_submodule(name, twin)
    with torch.no_grad(), calibration_mode(model.eval()):
        for x in batches:
            model(x)
    return model


TOOLS = {"ours": ours, "ModelOpt": modelopt, "Brevitas": brevitas}


@torch.no_grad()
def accuracy(model, batches):
    return 100 * torch.cat([model.eval()(x).argmax(1) == labels for x, labels in batches]).float().mean().item()


def trained(tool, dense, bits, batches, lr):
    model = TOOLS[tool](copy.deepcopy(dense), bits, [x for x, _ in batches[:8]])
    optimizer = torch.optim.Adam(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for x, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x), labels).backward()
        optimizer.step()
        schedule.step()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the model.pt of a float resnet8 run on fashion_mnist")
    parser.add_argument("root", type=Path, help="the folder of the Fashion-MNIST files")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 2])
    parser.add_argument("--lrs", type=float, nargs="+", default=[5e-4, 2e-3, 8e-3])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    data = image_data(*read_mnist("fashion_mnist", given.root), 10, Sampling(128), FASHION_FORMAT, flip=True)
    dense = qh.load(given.checkpoint)
    first, *others = (list(islice(data.train, given.steps)) for _ in range(given.draws))
    print(f"float: test {accuracy(dense, data.test):.2f}")
    for bits in given.bits:
        for tool in given.tools:
            models = {lr: trained(tool, dense, bits, first, lr) for lr in given.lrs}
            scores = {lr: round(accuracy(model, data.val), 2) for lr, model in models.items()}
            lr = max(scores, key=scores.get)
            chosen = [models[lr], *(trained(tool, dense, bits, batches, lr) for batches in others)]
            tests = [round(accuracy(model, data.test), 2) for model in chosen]
            print(f"W{bits}A{bits} {tool}: test {fmean(tests):.2f} {tests}; validation by rate {scores}", flush=True)


if __name__ == "__main__":
    main()
