"""Int8 PTQ of pretrained image models with no overrides, beside `quantize_static` and NNCF, in ONNX Runtime.

Every tool gets the same three draws of calibration images. Each peer's setting is the one that validates best on the
first draw. The figures are those of the files, in default sessions, on the test photographs.
"""

import argparse
import copy
import json
import logging
import statistics
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime as ort
import photographs
import timm
import torch
from onnx_peers import candidates
from timing import ratio, rounds

import qat_harness as qh

MODELS = [
    "resnet18.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "deit_tiny_patch16_224.fb_in1k",
]
TOOLS = ["ours", "quantize_static", "NNCF"]


def opened(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(path, options)
    return lambda images: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: images.numpy()})[0])


def logits(path, images):
    run = opened(path)
    return torch.cat([run(batch) for batch in images.split(4)])


def ours(model, images, path):
    batches = images.split(16)
    quantized = qh.quantize(copy.deepcopy(model), "int8_per_channel", batches[0])
    qh.export_onnx(qh.calibrate(quantized, batches), images[:2], path)


class Comparison:
    """One model's files, and their scores, which are kept in `folder` and not made again."""

    def __init__(self, name, images, folder):
        self.model, self.folder = timm.create_model(name, pretrained=True).eval(), folder
        self.data = photographs.read(images, self.model)
        self.float_file = folder / "float.onnx"
        if not self.float_file.exists():  # at opset 20, since ONNX Runtime cannot load NNCF's files at 21
            folder.mkdir(parents=True, exist_ok=True)
            example, free_batch = (self.data.draws[0][:2],), ({0: torch.export.Dim.AUTO},)
            options = {"dynamic_shapes": free_batch, "opset_version": 20, "external_data": False, "verbose": False}
            torch.onnx.export(self.model, example, self.float_file, **options)

    def scores(self, path, split):
        record = path.with_suffix(f".{split}.json")
        if not record.exists():
            images, labels = getattr(self.data, split)
            float_logits = self.folder / f"float.{split}.pt"
            if not float_logits.exists():
                torch.save(logits(self.float_file, images), float_logits)
            found, exact = logits(path, images), torch.load(float_logits, weights_only=True)
            divergence = (exact.softmax(1) * (exact.log_softmax(1) - found.log_softmax(1))).sum(1)
            each = {
                "accuracy": 100.0 * (found.argmax(1) == labels),
                "agreement": 100.0 * (found.argmax(1) == exact.argmax(1)),
                "divergence": divergence,
            }
            record.write_text(json.dumps({key: float(value.mean()) for key, value in each.items()}))
        return json.loads(record.read_text())

    def file(self, name, write, draw):
        path = self.folder / f"{name}_{draw}.onnx"
        if not path.exists():
            write(self.data.draws[draw], path)
        return path

    def best_setting(self, tool):
        """Its name, and what writes its file."""
        if tool == "ours":
            return "default", partial(ours, self.model)
        is_transformer = any(isinstance(each, torch.nn.LayerNorm) for each in self.model.modules())
        writers = {name: partial(write, self.float_file) for name, write in candidates(is_transformer)[tool].items()}

        def merit(name):
            found = self.scores(self.file(f"{tool}_{name}", writers[name], 0), "validation")
            return found["accuracy"], -found["divergence"]

        best = max(writers, key=merit)
        return best, writers[best]

    def rows(self, tools, batch_size):
        settings, files = {"float": ""}, {"float": [self.float_file]}
        for tool in tools:
            settings[tool], write = self.best_setting(tool)
            files[tool] = [self.file(f"{tool}_{settings[tool]}", write, draw) for draw in range(photographs.DRAWS)]
        scored = {tool: [self.scores(path, "test") for path in paths] for tool, paths in files.items()}
        image = self.data.test.images[:batch_size]
        runs = {tool: partial(opened(paths[0]), image) for tool, paths in files.items()}
        times = rounds(runs, max(41 // batch_size, 11))
        for tool, draws in scored.items():
            mean = {key: statistics.mean(each[key] for each in draws) for key in draws[0]}
            accuracies = [each["accuracy"] for each in draws]
            yield [
                f"{tool} {settings[tool]}".strip(),
                f"{mean['accuracy']:.1f} ({min(accuracies):.1f}–{max(accuracies):.1f})",
                f"{mean['agreement']:.1f}",
                f"{mean['divergence']:.3f}",
                ratio(times["float"], times[tool]),
                ratio(times[tool], times["ours"]) if "ours" in times else "",
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="ImageNet photographs, named or filed by their WordNet ids")
    parser.add_argument("--models", nargs="+", default=MODELS, help="timm's names")
    parser.add_argument("--tools", nargs="+", default=TOOLS, choices=TOOLS)
    parser.add_argument("--keep", type=Path, help="a folder for the files and scores; those already there are used")
    parser.add_argument("--batch-size", type=int, default=1, help="at which the files are timed")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    lines = ["| model | tool | top-1 | agreement | KL | speed over float | ours over it |", "|---" * 7 + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.models:
            comparison = Comparison(name, given.images, (given.keep or Path(scratch)) / name)
            lines += [f"| {name} | {' | '.join(row)} |" for row in comparison.rows(given.tools, given.batch_size)]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
