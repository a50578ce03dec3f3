"""Each task from its files to a scored export, with the score checked by the model's own library."""

import csv
import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms.functional import to_tensor

import qat_harness as qh
from qat_harness.cli.report import report
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.tasks.scoring import evaluate
from tests import drawn
from tests.helpers import session
from tests.pipeline.jobs import finish, result, start

BASE = ["logger=csv", "dataset.num_workers=0", "calibration.batches=4"]
DETECTOR = [*BASE, "+model._target_=tests.drawn.small_detector", "dataset=coco", "dataset.batch_size=8"]


def coco_map(root, detect):
    truth, found = COCO(root / "annotations" / "instances_test.json"), []
    for number, entry in truth.imgs.items():
        with torch.no_grad():
            boxes = detect(Image.open(root / "test" / entry["file_name"]))
        for (left, top, right, bottom), label, score in zip(
            *(boxes[key].tolist() for key in ("boxes", "labels", "scores")), strict=True
        ):
            box = [left, top, right - left, bottom - top]
            found.append({"image_id": number, "category_id": label, "bbox": box, "score": score})
    scoring = COCOeval(truth, truth.loadRes(found), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


def assert_deployed(found, name="onnx", gap=0.02):
    deployed = found["deployed"][name]
    assert deployed["test"] == pytest.approx(found["stages"]["qat"]["test"], abs=gap)
    assert deployed["agreement"] > 0.95


def test_a_torchvision_detector_learns_and_ships_its_raw_outputs(train, tmp_path):
    root = drawn.write_coco(tmp_path / "boxes", ((64, 64), (80, 64)), train=64, val=8, test=16)
    ended = train(f"dataset.root={root}", "train.epochs=12", "train.lr=5e-3", "qat.distill=0.5", base=DETECTOR)
    found = ended.result
    assert found["metric"] == "mAP" and found["stages"]["float"]["test"] > 0.3
    assert_deployed(found)
    names = ["cls_logits", "bbox_regression", "bbox_ctrness"]
    assert [each["name"] for each in found["deployed"]["onnx"]["outputs"]] == names
    assert all(name in ended.said for name in names) and "NMS stay outside" in ended.said
    graph = onnx.load(tmp_path / "out" / "model.onnx").graph
    assert [each.name for each in graph.output] == names
    assert "BatchNormalization" not in {node.op_type for node in graph.node}
    assert Image.open(tmp_path / "out" / "plots" / "differences.png").width > 500


@pytest.mark.parametrize("kind", ["FCOS", "RetinaNet", "SSD"])
def test_a_torchvision_detectors_loss_and_map_are_its_own(tmp_path, kind):
    root = drawn.write_coco(tmp_path, ((64, 64), (80, 64)), train=8, val=2, test=8)
    model = {"_target_": "tests.drawn.small_detector", "kind": kind}
    dataset = {"name": "coco", "root": str(root), "batch_size": 8, "num_workers": 0}
    bench = Workbench.prepare(
        RunConfig.parse({"model": model, "dataset": dataset, "trainer": {"channels_last": False}})
    )
    heads, whole = bench.model().train(), drawn.small_detector(kind=kind)
    optimizer = torch.optim.Adam(heads.parameters(), 1e-3)
    for _ in range(2 if kind == "RetinaNet" else 20):
        optimizer.zero_grad()
        bench.task.training_loss(heads, *bench.task.split(next(iter(bench.data.train))))[0].backward()
        optimizer.step()
    whole.load_state_dict(heads.state_dict())

    images, targets = next(iter(bench.data.test))
    own_loss = sum(whole.train()(list(images), targets).values())
    no_crowds = [each | {"iscrowd": torch.zeros_like(each["labels"])} for each in targets]
    torch.testing.assert_close(bench.task.training_loss(heads, images, no_crowds)[0], own_loss)
    wanted = coco_map(root, lambda image: whole.eval()([to_tensor(image)])[0])
    assert evaluate(heads, bench.data.test, bench.task) == pytest.approx(wanted, rel=1e-4) and wanted > 0


def test_a_hugging_face_detector_keeps_its_head_and_scores_as_in_pycocotools(quick, tmp_path):
    root = drawn.write_coco(tmp_path / "boxes", ((64, 64), (80, 64)), train=16, val=4, test=16)
    model, folder = drawn.small_detr(["unused", *drawn.COLOURS]).eval(), tmp_path / "detr"
    model.bbox_predictor.layers[-1].bias.data -= 0.3  # about the size of the drawn boxes
    model.class_labels_classifier.bias.data[0] = -5
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    for part in (model, processor):
        part.save_pretrained(folder)

    def detect(image):
        outputs = model(**processor(image, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, 0, [image.size[::-1]])[0]

    arguments = "model=huggingface", f"model.name={folder}", "dataset=coco", f"dataset.root={root}"
    found = quick(*arguments, "train.epochs=0", "qat.distill=0.5", base=BASE).result
    assert found["stages"]["float"]["test"] == pytest.approx(wanted := coco_map(root, detect), rel=1e-4) and wanted > 0
    assert_deployed(found)
    file = session(tmp_path / "out" / "model.onnx")
    assert [each.name for each in file.get_outputs()] == ["logits", "pred_boxes"]
    inputs = processor(Image.new("RGB", (50, 70), "red"), return_tensors="pt")
    boxes = file.run(["pred_boxes"], {name: each.numpy() for name, each in inputs.items()})[0]
    np.testing.assert_allclose(boxes, qh.load(tmp_path / "out" / "model.pt")(**inputs).pred_boxes.detach(), atol=0.01)


def test_two_ranks_log_the_map_of_the_whole_split(tmp_path, monkeypatch):
    root = drawn.write_coco(tmp_path / "boxes", train=32, val=9, test=4)
    monkeypatch.setenv("PYTHONPATH", str(drawn.__file__.removesuffix("tests/drawn.py")))
    arguments = f"dataset.root={root}", "train.epochs=8", "trainer.devices=2", "quant=none", "export=[]"
    finish(start(tmp_path, *DETECTOR, *arguments, "dataset.batch_size=4", "output_dir=out"))
    stage = result(tmp_path / "out")["stages"]["float"]
    assert stage["history"][stage["best_epoch"] - 1]["float/val_mAP"] == pytest.approx(stage["val"], abs=1e-5)
    assert stage["val"] > 0.01


def test_a_segmenter_learns_and_its_file_has_the_reported_miou(train, tmp_path):
    root, folder = drawn.write_masks(tmp_path / "masks", train=48, val=8, test=8), tmp_path / "segformer"
    arguments = "model=huggingface", f"model.name={drawn.small_segformer(folder)}", "dataset=segmentation_folder"
    extras = (
        "train.epochs=6",
        "train.lr=1e-2",
        "qat.distill=0.5",
        "sensitivity.enabled=true",
        "calibration.max_drop=0.1",
    )
    ended = train(*arguments, f"dataset.root={root}", *extras, base=BASE)
    assert ended.result["metric"] == "mIoU" and "mIoU" in ended.said and ended.result["sensitivity"]
    assert_deployed(ended.result)

    file, processor = session(tmp_path / "out" / "model.onnx"), transformers.AutoImageProcessor.from_pretrained(folder)
    confusion = np.zeros((3, 3))
    for path in (root / "test" / "images").iterdir():
        mask = np.array(Image.open(root / "test" / "masks" / path.name))
        logits = file.run(None, dict(processor(Image.open(path), return_tensors="np")))[0]
        outputs = transformers.modeling_outputs.SemanticSegmenterOutput(logits=torch.from_numpy(logits))
        predicted = processor.post_process_semantic_segmentation(outputs, [mask.shape])[0].numpy()
        np.add.at(confusion, (mask[mask != 255], predicted[mask != 255]), 1)
    wanted = np.mean(confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal()))
    assert ended.result["deployed"]["onnx"]["test"] == pytest.approx(wanted, abs=1e-4) and wanted > 0.7

    report([tmp_path / "out"], tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "mIoU" in page and "differ most" in page


@pytest.mark.parametrize(
    ("source", "name", "dataset"),
    [
        ("torchvision", "lraspp_mobilenet_v3_large", "segmentation_folder"),
        ("timm", "resnet10t", "segmentation_folder"),
        ("torchvision", "ssdlite320_mobilenet_v3_large", "coco"),
    ],
)
def test_a_librarys_dense_model_is_saved_so_that_it_opens_alone(tmp_path, source, name, dataset):
    (drawn.write_coco if dataset == "coco" else drawn.write_masks)(tmp_path, train=4, val=2, test=2)
    data = {"name": dataset, "root": str(tmp_path), "batch_size": 2, "num_workers": 0}
    data |= {} if dataset == "coco" else {"image_size": 32}
    bench = Workbench.prepare(RunConfig.parse({"model": {"source": source, "name": name}, "dataset": data}))
    model = bench.model().train()
    assert bench.task.training_loss(model, *bench.task.split(next(iter(bench.data.train))))[0].isfinite()
    qh.save(qh.calibrate(qh.quantize(model.eval(), "int8_per_channel", bench.example), [bench.example]), tmp_path / "m")
    torch.testing.assert_close(dict(qh.load(tmp_path / "m")(bench.example)), dict(model(bench.example)))


def test_text_keeps_the_head_that_names_its_labels_and_its_file_takes_any_length(quick, tmp_path):
    root = drawn.write_sentences(tmp_path / "text", train=160, val=16, test=32)
    folder = drawn.small_bert(tmp_path / "bert", labels=("good", "neutral", "bad"))
    arguments = "model=huggingface", f"model.name={folder}", "dataset=text_table", f"dataset.root={root}"
    found = quick(*arguments, "train.epochs=4", "train.lr=5e-3", "qat.distill=0.5", base=BASE[:1]).result
    assert found["classes"] == ["good", "neutral", "bad"]
    assert_deployed(found)

    file, tokenizer = session(tmp_path / "out" / "model.onnx"), transformers.AutoTokenizer.from_pretrained(folder)
    with (root / "test.csv").open() as table:
        rows = list(csv.DictReader(table))
    chosen = [file.run(None, dict(tokenizer(row["sentence"], return_tensors="np")))[0].argmax() for row in rows]
    right = np.mean([found["classes"][at] == row["label"] for at, row in zip(chosen, rows, strict=True)])
    assert found["deployed"]["onnx"]["test"] == right > 0.9


def test_a_label_that_the_model_does_not_know_is_named_with_its_row(quick, tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"text": "a film", "label": label}) for label in ["good", "bad", "god", *["bad"] * 20])
    )
    arguments = "model=huggingface", f"model.name={drawn.small_bert(tmp_path / 'bert')}", "dataset=text_table"
    said = quick(*arguments, "dataset.root=rows.jsonl", "train.epochs=0", base=BASE[:1], fails=True).said
    assert "rows.jsonl" in said and "3 has the label 'god'" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["deploy.outputs=[cls_logits]"], "needs bbox_regression and bbox_ctrness too"),
        (["model._target_=tests.helpers.Residual"], "but not a Residual"),
        (["~model._target_"], "use model=torchvision or model=huggingface"),
    ],
)
def test_what_cannot_be_scored_as_detection_is_refused(quick, tmp_path, arguments, message):
    root = drawn.write_coco(tmp_path / "boxes", train=4, val=2, test=2)
    assert message in quick(f"dataset.root={root}", *arguments, base=DETECTOR, fails=True).said
