"""The time and peak memory of a training step (forward, backward, SGD) as multiples of float, beside the peers."""

import argparse
import copy
import statistics
import warnings
from contextlib import redirect_stdout
from functools import partial
from itertools import accumulate

import torch
import torchvision
from networks import resnet50, transformer
from timing import ratio, rounds
from torch.optim.swa_utils import update_bn

import qat_harness as qh
from qat_harness.models.small import ResNet

MODELS = {
    "resnet20": (partial(ResNet, (1, 28, 28), 10, 3), (128, 1, 28, 28)),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, (32, 3, 96, 96)),
    "regnet": (torchvision.models.regnet_x_400mf, (32, 3, 96, 96)),
    "transformer": (partial(transformer, 4, 384), (8, 64, 384)),
    "resnet50": (resnet50, (128, 3, 224, 224)),
    "gpt2": (partial(transformer, 12, 768), (8, 1024, 768)),
}


def ours(preset, target, model, x):
    return qh.calibrate(qh.quantize(model, qh.QuantConfig.preset(preset, f"target={target}"), x), [x])


def modelopt(model, x):
    import modelopt.torch.quantization as mtq

    with redirect_stdout(None):
        return mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda quantized: quantized(x))


def torchao_pt2e(model, x):
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer)


def torch_ao_fx(model, x):
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    return prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (x,))


def brevitas(model, x):
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.graph.quantize import layerwise_quantize

    model = layerwise_quantize(model).to(x.device)
    with torch.no_grad(), calibration_mode(model):  # or it would still be collecting statistics while it is timed
        model(x)
    return model


VARIANTS = {
    "float": lambda model, x: model,
    "ours, layers": partial(ours, "int8_per_channel", "layers"),
    "ours, layers, 2:4": lambda model, x: ours("int8_per_channel", "layers", qh.prune(model), x),
    "ours, onnxruntime": partial(ours, "int8_per_channel", "onnxruntime"),
    "ours, W4A4 learned": partial(ours, "int4_per_channel", "layers"),
    "ModelOpt": modelopt,
    "torchao PT2E": torchao_pt2e,
    "torch.ao FX": torch_ao_fx,
    "Brevitas": brevitas,
}


class Step:
    def __init__(self, model, x, masked, bf16):
        self.model, self.x, self.bf16 = model, x, bf16
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9, foreach=True)
        if masked:
            qh.keep_masks(model, self.optimizer)

    def __call__(self):
        with torch.autocast(self.x.device.type, torch.bfloat16, self.bf16):
            loss = self.model(self.x).float().square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.x.is_cuda:
            torch.cuda.synchronize()

    def peak_bytes(self):
        """Parameters, buffers and momentum, plus the most that torch's allocator holds beyond them during a step."""
        held = sum(each.nbytes for each in (*self.model.parameters(), *self.model.parameters(), *self.model.buffers()))
        if self.x.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self()
            return held + torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self()
        events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        return held + max(accumulate(size for _, size in events))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="on cuda: resnet50 and gpt2, under bf16")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--repeats", type=int, default=31)
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    on_gpu = torch.device(given.device).type == "cuda"
    print(torch.cuda.get_device_name(given.device) if on_gpu else f"CPU, {torch.get_num_threads()} threads")
    for name in given.models or (list(MODELS)[4:] if on_gpu else list(MODELS)[:4]):
        torch.manual_seed(0)
        (make, shape), steps = MODELS[name], {}
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        dense = make().to(given.device, memory_format=layout)
        x = torch.randn(shape).to(given.device, memory_format=layout)
        update_bn([x], dense)  # as in a trained model. With fresh statistics, activations vanish in eval mode
        for variant, prepare in list(VARIANTS.items())[: 5 if given.no_peers else None]:
            steps[variant] = Step(prepare(copy.deepcopy(dense), x), x, "2:4" in variant, on_gpu)
        times, memory = rounds(steps, given.repeats), {variant: step.peak_bytes() for variant, step in steps.items()}
        print(f"{name} {shape}: {statistics.median(times['float']):.0f} ms and {memory['float'] >> 20} MiB in float")
        for variant in list(steps)[1:]:
            share = memory[variant] / memory["float"]
            print(f"  {variant:<20}{ratio(times[variant], times['float'])}, memory {share:.2f}×")
        print(f"  masks over no masks {ratio(times['ours, layers, 2:4'], times['ours, layers'])}", flush=True)


if __name__ == "__main__":
    main()
