"""A language model's KL divergence from float, beside llama-quantize, AutoRound and torchao, and by method.

Every tool gets the same calibration text. Files are scored by llama-perplexity, and the rest on the same tokens.
"""

import argparse
import copy
import json
import re
import subprocess
import time
from functools import cached_property, partial
from pathlib import Path

import gguf
import language_peers
import numpy as np
import torch
import transformers

import qat_harness as qh

BATCHES, LENGTH = 64, 256  # of calibration
WINDOW, WINDOWS = 512, {"test": 24, "other": 8}  # the second half of each is scored
STEPS = 48


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


class Bench:
    """Rows and files are kept in `folder`, and not made again."""

    def __init__(self, name, texts, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
        self.tokenizer, self.texts, self.folder = transformers.AutoTokenizer.from_pretrained(name), texts, folder
        windows = self.windows("valid", LENGTH)
        windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
        self.batches, self.validation = windows[:BATCHES].split(1), windows[-4:]

    def windows(self, text, length):
        ids = torch.tensor(self.tokenizer(self.texts[text].read_text(encoding="utf-8"), verbose=False)["input_ids"])
        return ids.unfold(0, length, length)

    def kept(self, name, make):
        if not (path := self.folder / name).exists():
            make(partial_path := path.with_stem("unfinished-" + path.stem))
            partial_path.rename(path)
        return path

    def row(self, name):
        path = self.kept(f"{name}.json", lambda path: path.write_text(json.dumps(ROWS[name](self, name))))
        return json.loads(path.read_text())

    @torch.no_grad()
    def states(self, model, windows):
        return torch.cat([model.model(each).last_hidden_state for each in windows.split(1)])

    @torch.no_grad()
    def compared(self, model, windows, float_states):
        half, found = windows.shape[1] // 2, []
        for ids, float_state in zip(windows, float_states, strict=True):
            own = model(ids[None], logits_to_keep=half).logits[0, :-1].log_softmax(-1)
            exact = self.model.lm_head(float_state[half:-1]).log_softmax(-1)
            loss = torch.nn.functional.nll_loss(own, ids[half + 1 :])
            found.append([loss, (exact.exp() * (exact - own)).sum(-1).mean()])
        loss, kl = torch.tensor(found).mean(0)
        return {"simulated perplexity": float(loss.exp()), "simulated KL": float(kl)}

    def validate(self, model):
        return self.compared(model, self.validation, self.states(self.model, self.validation))["simulated KL"]

    def simulated(self, model):
        windows = self.windows("test", WINDOW)[: WINDOWS["test"]]
        path = self.kept("float_states.pt", lambda path: torch.save(self.states(self.model, windows), path))
        return self.compared(model.eval(), windows, torch.load(path, weights_only=True))

    @cached_property
    def float_file(self):
        return self.kept("float.gguf", partial(self.export, self.model))

    def export(self, model, path):
        return qh.export(model, self.batches[0][:, :32], path, "gguf", tokenizer=self.tokenizer)

    def served(self, path):
        def score(text, file, record, *flags):
            sizes = "-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS[text], "-t", torch.get_num_threads()
            return llama(
                "perplexity", "-m", file, "-f", self.texts[text], *sizes, "--kl-divergence-base", record, *flags
            )

        def figures(text):
            record = self.kept(f"{text}.logits", partial(score, text, self.float_file))
            said = score(text, path, record, "--kl-divergence")
            labels = r"Mean PPL\(Q\) ", "Mean +KLD", "Same top p"
            return [float(re.search(label + r" *: +([\d.]+)", said)[1]) for label in labels]

        found = dict(zip(("perplexity", "KL", "same top"), figures("test"), strict=True))
        return found | {"KL on other text": figures("other")[1], "MB": path.stat().st_size / 1e6}

    def timed(self, change):
        model, start = copy.deepcopy(self.model), time.process_time()
        return change(model), {"seconds": time.process_time() - start}


def unequal_tensors(model, path):
    """How many of the model's quantized weights have no tensor with the same rows, bit for bit, in the file."""

    def rows(weight):
        return frozenset(row.tobytes() for row in np.asarray(weight, np.float32))

    stored = {hash(rows(gguf.dequantize(t.data, t.tensor_type))) for t in gguf.GGUFReader(path).tensors}
    layers = [each for each in model.modules() if hasattr(each, "weight_quantizer")]
    return sum(hash(rows(each.weight_quantizer(each.weight).detach())) not in stored for each in layers)


def ours(setting, is_served=False, **methods):
    def row(bench, name):
        def change(model):
            qh.quantize(model, qh.QuantConfig.preset(*setting.split()), bench.batches[0])
            return qh.calibrate(model, bench.batches, **methods)

        model, found = bench.timed(change)
        if is_served:
            path = bench.export(model, bench.folder / f"{name}.gguf")
            found |= bench.served(path) | {"unequal tensors": unequal_tensors(model, path)}
        return found | bench.simulated(model)

    return row


def llama_quantize(kind, weighs):
    def importance(bench, path):
        (text := path.with_suffix(".txt")).write_text(bench.tokenizer.decode(torch.cat(bench.batches).flatten()))
        sizes = "-c", LENGTH, "-t", torch.get_num_threads()
        llama("imatrix", "-m", bench.float_file, "-f", text, "-o", path, "--no-ppl", *sizes)

    def row(bench, name):
        matrix = ["--imatrix", bench.kept("imatrix.gguf", partial(importance, bench))] if weighs else []
        llama(
            "quantize", *matrix, bench.float_file, path := bench.folder / f"{name}.gguf", kind, torch.get_num_threads()
        )
        return bench.served(path)

    return row


def peer(tool, bits, beside):
    def row(bench, name):
        setting, change = tool(bench, bits, bench.row(beside)["seconds"])
        model, found = bench.timed(change)
        return found | bench.simulated(model) | {"setting": setting}

    return row


ROWS = {
    "float": lambda bench, _: bench.simulated(bench.model),
    "q4_0": ours("q4_0", True, awq=True, gptq=True, blockwise=STEPS),
    "iq4_nl": ours("iq4_nl", True, awq=True, gptq=True),
    "llama-quantize-Q4_0": llama_quantize("Q4_0", False),
    "llama-quantize-Q4_0-imatrix": llama_quantize("Q4_0", True),
    "llama-quantize-IQ4_NL-imatrix": llama_quantize("IQ4_NL", True),
    "int3-gptq": ours("int4_weight_only num_bits=3 weight.narrow_range=false", gptq=True),
    "autoround-4": peer(language_peers.auto_round, 4, "q4_0-gptq"),
    "autoround-3": peer(language_peers.auto_round, 3, "int3-gptq"),
    "torchao-4": peer(language_peers.torchao_qat, 4, "q4_0-gptq"),
    "torchao-3": peer(language_peers.torchao_qat, 3, "int3-gptq"),
    "int8_per_channel": ours("int8_per_channel"),
    "int8_dynamic": ours("int8_dynamic"),
    "q4_0-nearest": ours("q4_0"),
    "q4_0-awq": ours("q4_0", awq=True),
    "q4_0-gptq": ours("q4_0", gptq=True),
    "q4_0-blockwise": ours("q4_0", blockwise=STEPS),
    "q4_0-awq-gptq": ours("q4_0", awq=True, gptq=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for text, meaning in (("valid", "to calibrate on"), ("test", "to score"), ("other", "of another kind, to score")):
        parser.add_argument(text, type=Path, help=f"a text file {meaning}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--folder", type=Path, default=Path("outputs/language"), help="keeps finished rows")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(given.model, {text: getattr(given, text) for text in ("valid", "test", "other")}, given.folder)
    for name in given.rows:
        cells = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in bench.row(name).items()
        )
        print(f"{name}: {', '.join(cells)}", flush=True)
