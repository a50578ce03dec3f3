"""Speed and file size of a converted MLP of four 2048-wide layers at batch 64, against float32."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import medians
from torch import nn

import qat_harness as qh

VARIANTS = {
    "int8": ({}, "num_bits=8"),
    "int8, 2:4": ({"pattern": "m4n2_1d"}, "num_bits=8"),
    "int4": ({}, "num_bits=4"),
    "int8, 90% of 1×4 blocks empty": ({"pattern": "block1x4", "fraction": 0.9}, "num_bits=8"),
}


def file_size(model: nn.Module) -> int:
    with tempfile.TemporaryDirectory() as folder:
        qh.save(model, Path(folder, "model.pt"))
        return Path(folder, "model.pt").stat().st_size


def semi_structured(dense: nn.Module) -> None:
    half, x = qh.prune(copy.deepcopy(dense)).half().cuda(), torch.randn(8192, 2048).half().cuda()
    models = {"dense": half, "sparse": qh.convert(half, semi_structured=True)}
    times = medians({name: lambda model=model: (model(x), torch.cuda.synchronize()) for name, model in models.items()})
    print(f"2:4 float16 at batch 8192 on {torch.cuda.get_device_name()}: {times['dense'] / times['sparse']:.2f}×")


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    dense, x = (
        nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(2048, 2048), nn.ReLU()))),
        torch.randn(64, 2048),
    )
    models = {"float32": dense}
    for name, (pruning, setting) in VARIANTS.items():
        model = qh.prune(copy.deepcopy(dense), **pruning) if pruning else copy.deepcopy(dense)
        qh.quantize(model, qh.QuantConfig.preset("int8_per_channel", setting), x)
        models[name] = qh.convert(qh.calibrate(model, [x]))
    times = medians({name: partial(model, x) for name, model in models.items()})
    print(f"float32: {times['float32']:.1f} ms on {torch.get_num_threads()} threads")
    for name in VARIANTS:
        speed, size = times["float32"] / times[name], file_size(models[name]) / file_size(dense)
        kernels = set(qh.describe(models[name]).kernel.dropna())
        print(f"{name:<32}{speed:.2f}× as fast, {size:.1%} of the size, on {kernels}")
    if torch.cuda.is_available():
        semi_structured(dense)


if __name__ == "__main__":
    main()
