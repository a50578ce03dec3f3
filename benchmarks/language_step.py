"""The time of a language model's training step (forward, backward, AdamW) as a multiple of float, beside torchao."""

import argparse
import copy
import statistics
from functools import partial

import torch
import transformers
from timing import ratio, rounds
from torchao.quantization import quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

import qat_harness as qh


def ours(preset, model, ids):
    return qh.calibrate(qh.quantize(model, qh.QuantConfig.preset(preset, "weight.calibrator=max"), ids), [ids])


def torchao(model, _):
    quantize_(
        model.model.layers, QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=32), step="prepare")
    )
    return model


def step(model, optimizer, ids):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4], help="of 256 tokens each")
    given = parser.parse_args()
    dense = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32, use_cache=False).train()
    ids = torch.randint(dense.config.vocab_size, (max(given.batch_sizes), 256))
    variants = {"q4_0": partial(ours, "q4_0"), "torchao": torchao}
    models = {"float": dense} | {name: make(copy.deepcopy(dense), ids[:1, :16]) for name, make in variants.items()}
    optimizers = {name: torch.optim.AdamW(model.parameters(), 1e-6, fused=True) for name, model in models.items()}
    for batch in (ids[:size] for size in given.batch_sizes):
        times = rounds({name: partial(step, models[name], optimizers[name], batch) for name in models}, given.repeats)
        cells = ", ".join(f"{name} {ratio(times[name], times['float'])}" for name in variants)
        print(f"{batch.numel()} tokens, {statistics.median(times['float']):.0f} ms in float: {cells}", flush=True)
