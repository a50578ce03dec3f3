"""Peak resident memory of a run on a Llama-shaped model with random bfloat16 weights, and how its time grows.

Memory is that of the run's process, above what it holds once its imports are done, over the size of the weights.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# TinyLlama's shape, with SmolLM2's vocabulary.
BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 21, "num_attention_heads": 32}
NARROW = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
RUN = """model=huggingface model.dtype=bfloat16 dataset=text dataset.sequence_length=64 dataset.batch_size=1
    dataset.train_size=4 dataset.test_size=1 calibration.batches=3 train.epochs=0 qat.epochs=0
    quant=q4_0 logger=csv""".split()
MODES = {
    "PTQ": [],
    "GPTQ": ["calibration.gptq=true"],
    "LoRA": ["qat.epochs=1", "qat.lora_rank=16", "qat.distill=1"],
}


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def run_here(overrides):
    import gguf  # noqa: F401
    import peft  # noqa: F401
    from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

    import qat_harness.pipeline.run  # noqa: F401
    from qat_harness.cli.train import main

    imports, sys.argv = resident(), ["qat-train", *overrides]
    main()
    print(json.dumps(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - imports))


def llama(**sizes):
    import transformers

    config = transformers.LlamaConfig(vocab_size=49152, num_key_value_heads=4, use_cache=False, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")


def save_here(folder):
    import transformers

    llama(**BILLION).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)


def memory(modes, folder):
    if not (model := folder / "model").exists():
        subprocess.run([sys.executable, __file__, "--save", model], check=True)
    words = random.Random(0).choices("the cat sat on a mat while it rained and nobody knew why".split(), k=2000)
    (text := folder / "text.txt").write_text(" ".join(words))
    weights = sum(each.stat().st_size for each in model.glob("*.safetensors"))
    for mode in modes:
        with tempfile.TemporaryDirectory(dir=folder) as run:
            places = f"model.name={model}", f"dataset.root={text}", f"output_dir={run}/run", f"cache_dir={run}/cache"
            command, start = [sys.executable, __file__, "--run", *RUN, *MODES[mode], *places], time.perf_counter()
            peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
        seconds = time.perf_counter() - start
        print(
            f"{mode}: {peak / weights:.2f} times the {weights / 1e9:.2f} GB of weights, in {seconds:.0f} s", flush=True
        )


def growth():
    import torch

    import qat_harness as qh

    def seconds(layers, batches):
        ids = torch.randint(49152, (batches, 1, 128))
        model, start = llama(num_hidden_layers=layers, **NARROW), time.process_time()
        qh.calibrate(qh.quantize(model, "q4_0", ids[0]), list(ids), gptq=True)
        return time.process_time() - start

    _, base = seconds(1, 1), seconds(4, 8)  # the first warms up
    print(f"GPTQ's time with ten times the text: {seconds(4, 80) / base:.1f} times")
    print(f"GPTQ's time with ten times the blocks: {seconds(40, 8) / base:.1f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="*", choices=[*MODES, "growth"], default=[*MODES, "growth"])
    parser.add_argument("--folder", type=Path, default=Path("outputs/memory"), help="needs 25 GB")
    parser.add_argument("--run", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--save", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run or given.save:
        sys.exit(run_here(given.run) if given.run else save_here(given.save))
    if measured := [mode for mode in given.modes if mode in MODES]:
        memory(measured, given.folder.resolve())
    if "growth" in given.modes:
        growth()
