"""`make gpu`: the tests in `tests/gpu`, and the time of a training step, as tables to paste."""

import copy
import statistics
import sys
import time
import traceback
import warnings

import torch
from torch import nn

import qat_harness as qh
from benchmarks.networks import resnet50, transformer
from benchmarks.timing import ratio, rounds
from qat_harness.kernels import in_use
from tests.gpu import test_steps

MODELS = {"ResNet-50": (resnet50, (128, 3, 224, 224)), "GPT-2's layers": (lambda: transformer(12, 768), (8, 1024, 768))}
PRESETS = "int8_per_channel", "int4_per_channel", "fp8", "int4_weight_only"


def run_tests():
    failed = False
    print("| test | result | seconds |\n|---|---|---|")
    for name, test in ((name, each) for name, each in vars(test_steps).items() if name.startswith("test_")):
        start, outcome = time.perf_counter(), "passed"
        try:
            test()
        except Exception:
            failed, outcome = True, "**failed**"
            traceback.print_exc()
        print(f"| {name[5:].replace('_', ' ')} | {outcome} | {time.perf_counter() - start:.0f} |", flush=True)
    return failed


def stepper(model: nn.Module, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return step


def time_steps():
    print(f"\n| step under bf16 | float | {' | '.join(PRESETS)} |\n|---|---|{'---|' * len(PRESETS)}")
    for name, (build, shape) in MODELS.items():
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        dense, x = build().to("cuda", memory_format=layout), torch.randn(shape).to("cuda", memory_format=layout)
        models = {each: qh.calibrate(qh.quantize(copy.deepcopy(dense), each, x[:4]), [x[:4]]) for each in PRESETS}
        times = rounds({key: stepper(model, x) for key, model in ({"float": dense} | models).items()}, 15)
        cells = " | ".join(ratio(times[each], times["float"]) for each in PRESETS)
        print(f"| {name} | {statistics.median(times['float']):.0f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("Error: torch finds no CUDA GPU here.")
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, kernels: {in_use(torch.device('cuda'))}\n")
    has_failed = run_tests()
    time_steps()
    sys.exit(has_failed)
