"""AutoRound and torchao's QAT, on blocks of 32 weights, each within a given time."""

import copy
import itertools
import time

import torch

BLOCK = 32
RATES = 1e-5, 3e-5, 1e-4


def _auto_round(model, tokenizer, batches, bits, steps):
    from auto_round import AutoRound

    sizes = {"nsamples": len(batches), "seqlen": batches[0].shape[1], "batch_size": 1, "iters": steps}
    machine = {"device_map": "cpu", "amp": False, "enable_torch_compile": False, "low_cpu_mem_usage": False}
    tool = AutoRound(model, tokenizer, bits=bits, group_size=BLOCK, sym=True, dataset=list(batches), **sizes, **machine)
    return tool.quantize()[0].float()


def auto_round(bench, bits, seconds):
    """Its steps are as many as fit the time, going by two short runs on the first two layers."""

    def taken(steps):
        short = copy.deepcopy(bench.model)
        short.model.layers, short.config.num_hidden_layers = short.model.layers[:2], 2
        start = time.process_time()
        _auto_round(short, bench.tokenizer, bench.batches[:4], bits, steps)
        return (time.process_time() - start) * len(bench.model.model.layers) / 2

    _, few, more = taken(1), taken(4), taken(24)  # the first warms up
    steps = round(seconds / ((more - few) / 20))
    return f"{steps} steps", lambda model: _auto_round(model, bench.tokenizer, bench.batches, bits, steps)


def distil(model, teacher, batches, rate, seconds):
    """End to end, with a rate that falls to zero as the time runs out."""
    optimizer, start = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True), time.process_time()
    for batch in itertools.cycle(batches):
        if (left := 1 - (time.process_time() - start) / seconds) <= 0:
            return model
        optimizer.param_groups[0]["lr"] = rate * left
        with torch.no_grad():
            wanted = teacher(batch).logits[0].softmax(-1)
        torch.nn.functional.cross_entropy(model(batch).logits[0], wanted).backward()
        optimizer.step()
        optimizer.zero_grad()


def torchao_qat(bench, bits, seconds):
    """It distils from the float model. Its rate is the one that validates best after an eighth of the time."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    def trained(model, rate, seconds):
        weights = IntxFakeQuantizeConfig(getattr(torch, f"int{bits}"), group_size=BLOCK)
        quantize_(model.model.layers, QATConfig(weight_config=weights, step="prepare"))
        return distil(model, bench.model, bench.batches, rate, seconds)

    rate = min(RATES, key=lambda each: bench.validate(trained(copy.deepcopy(bench.model), each, seconds / 8)))
    return f"rate {rate:g}", lambda model: trained(model, rate, seconds)
