"""The manual's commands run, with small stand-ins for their models and data."""

import re
import shlex

import pytest
import transformers
import yaml

from tests import drawn, language
from tests.pictures import write_pictures
from tests.pipeline.jobs import ROOT

# These need other processes or a reader's own code, and have tests of their own.
ELSEWHERE = "_target_", "hydra/", "trainer.devices"


def commands():
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))])
    lines = re.findall(r"^python train\.py (.*)", pages.replace("\\\n", " "), re.M)
    found = {" ".join(shlex.split(line, comments=True)) for line in lines}
    return sorted(each for each in found if not any(word in each for word in ELSEWHERE))


def stand_ins(keys, folder):
    match keys.get("dataset"):
        case "text":
            (folder / "text.txt").write_text(language.TEXT)
            return {"model.name": language.saved(folder / "model"), "dataset.sequence_length": 16}
        case "text_table":
            root = drawn.write_sentences(folder / "rows", train=16, val=8, test=8)
            return {"model.name": drawn.small_bert(folder / "model"), "dataset.root": root}
        case "coco":
            for part in (drawn.small_detr(), transformers.DetrImageProcessor()):
                part.save_pretrained(folder / "model")
            root = drawn.write_coco(folder / "boxes", train=4, val=2, test=2)
            return {"model.name": folder / "model", "dataset.root": root, "dataset.image_size": 64}
        case "segmentation_folder":
            return {
                "dataset.root": drawn.write_masks(folder / "masks", train=4, val=2, test=2),
                "dataset.image_size": 32,
            }
        case "image_folder":
            for seed, name in enumerate(["photos", "images/tench", "images/goldfish"]):
                write_pictures(folder / name, 8, seed)
            return {"model.name": "resnet18.a1_in1k", "dataset.image_size": 32}
    return {"model": "mlp", "dataset": "fashion_small", "dataset.root": "null"}


@pytest.mark.parametrize("command", commands())
def test_a_command_runs(command, quick, tmp_path):
    flags = [each for each in command.split() if each.startswith("-")]
    keys = dict(each.split("=", 1) for each in command.split() if each not in flags)
    if "experiment" in keys:
        study = yaml.safe_load((ROOT / "experiments" / f"{keys['experiment']}.yaml").read_text())
        keys = study["hydra"]["sweeper"]["params"] | keys
    keys = {key: value if str(value).startswith("[") else str(value).split(",")[-1] for key, value in keys.items()}
    keys |= {"dataset.train_size": 12, "dataset.test_size": 4, "logger": "csv", "calibration.batches": 1}
    keys = {"export": "[]"} | keys | stand_ins(keys, tmp_path)
    keys.pop("output_dir", None)
    quick(*flags, base=[f"{key}={value}" for key, value in keys.items()])
    assert list((tmp_path / "out").rglob("model.pt"))
