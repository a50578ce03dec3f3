"""Each reported number, computed again from the files and the data."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import qat_harness as qh
from qat_harness.models.small import MLP
from qat_harness.pipeline.stages import deployment
from qat_harness.targets.onnx.target import OnnxTarget
from qat_harness.targets.torch_integer import TorchInteger
from qat_harness.tasks.classification import Classification
from qat_harness.tasks.scoring import evaluate
from tests.pipeline.jobs import result, split


def share(matches):
    return pytest.approx(matches.double().mean().item())


@pytest.fixture
def other_files(monkeypatch, fashion):
    """Neither file is the simulated model: the ONNX one matches templates, and the torch one mixes up classes."""
    images, labels = fashion
    templates = torch.stack([images[labels == label].mean(0).flatten() for label in range(10)], 1)

    def write_onnx(self, subject, path):
        graph = helper.make_graph(
            [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "templates"], ["y"])],
            "templates",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(templates.numpy(), "templates")],
        )
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)

    def write_torch(self, subject, path, write=TorchInteger.write):
        model = copy.deepcopy(subject.model)
        model.fc.weight.data[:3] = model.fc.weight.data[:3].roll(1, 0)
        write(self, subject._replace(model=model), path)

    monkeypatch.setattr(OnnxTarget, "write", write_onnx)
    monkeypatch.setattr(OnnxTarget, "disagreement", lambda *_, **__: None)
    monkeypatch.setattr(TorchInteger, "write", write_torch)


def predictions(folder, images):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    outputs = {
        "simulated": qh.load(folder / "model.pt")(images),
        "onnx": torch.as_tensor(session.run(None, {"x": images.numpy()})[0]),
        "torch": qh.load(folder / "model_int.pt")(images),
    }
    return {name: output.argmax(1) for name, output in outputs.items()}


def test_every_deployed_number_is_the_files_own(other_files, quick):
    ended = quick("export=[onnx,torch]", "qat.lr=0.005")
    found, (row,) = ended.result, qh.load_results("out").to_dict("records")
    stored = found["deployed"] | {"simulated": found["stages"]["qat"]}
    for name in ("val", "test"):
        images, labels = split(found, name)
        predicted = predictions(Path("out"), images)
        for source, classes in predicted.items():
            assert stored[source][name] == share(classes == labels), (source, name)
        assert row[name] == stored["onnx"][name]
    assert len({each[name] for each in stored.values() for name in ("val", "test")}) == 6

    control = found["stages"]["control"]["test"]
    assert control != found["stages"]["float"]["test"] and row["change"] == stored["onnx"]["test"] - control
    for name, file in (("onnx", "model.onnx"), ("torch", "model_int.pt")):
        each = found["deployed"][name]
        assert each["agreement"] == share(predicted[name] == predicted["simulated"]) and "Only" in each["warning"]
        assert each["bytes"] == Path("out", file).stat().st_size
        assert each["predictions"] == len(predicted[name])
        cells = f"({name}) {each['test']:.2%} {100 * (each['test'] - control):+.2f} {each['agreement']:.2%}"
        assert cells in ended.said


def test_each_latency_is_that_of_its_own_file(quick, monkeypatch):
    monkeypatch.setattr(TorchInteger, "open_float", lambda *_, **__: "the float file")
    monkeypatch.setattr(deployment, "latencies", lambda runs, _: [4 if run == "the float file" else 1 for run in runs])
    ended = quick("export=[torch]", "train.epochs=0", "qat.epochs=0")
    found = ended.result["deployed"]["torch"]
    assert (found["latency_ms"], found["float_latency_ms"]) == (1, 4) and "4.00×" in ended.out


def test_a_latency_is_the_median_in_milliseconds_without_the_first_call(monkeypatch):
    clock, seconds = [0.0], iter([9, 0.003, 0.001, 0.5])
    monkeypatch.setattr(deployment, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert deployment.latencies([lambda _: clock.insert(0, clock[0] + next(seconds))], None) == [pytest.approx(3)]


def test_the_float_size_is_that_of_the_float_file(quick):
    found = quick("export=[torch]", "train.epochs=0", "qat.epochs=0").result
    assert found["deployed"]["torch"]["float_bytes"] == pytest.approx(4 * found["size"]["parameters"], rel=0.05)


def test_a_model_in_train_mode_is_scored_in_eval_mode():
    model, labels = nn.Dropout(0.9).train(), torch.arange(1, 9)
    assert evaluate(model, [(torch.eye(9)[labels], labels)], Classification()) == 1 and model.training


def test_max_drop_judges_the_file_on_validation(other_files, quick):
    found = quick("export=[onnx]", "qat.epochs=0", "calibration.max_drop=1").result
    assert found["max_drop"]["after"] == found["deployed"]["onnx"]["val"] != found["stages"]["ptq"]["val"]
    assert found["max_drop"]["reference"] == found["stages"]["float"]["val"]


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_stage_ends_on_its_best_validation_epoch(higher_is_better, quick, write_code, monkeypatch):
    source = f"""
        from qat_harness.tasks.classification import Classification

        class Scripted(Classification):
            metric, higher_is_better = "score", {higher_is_better}
            def summarize(self, accuracy): return accuracy if self.higher_is_better else -accuracy
    """
    write_code({"scripted.py": source})
    sign, step = 1 if higher_is_better else -1, qh.training.QATModule.training_step

    def unlearning_in_the_last_epoch(self, batch, batch_idx):
        return step(self, batch, batch_idx) * (-1 if self.current_epoch == 2 else 1)

    monkeypatch.setattr(qh.training.QATModule, "training_step", unlearning_in_the_last_epoch)
    recipe = "train.epochs=3", "train.schedule=constant", "train.optimizer=sgd", "train.momentum=0", "train.lr=0.1"
    stage = quick("task._target_=scripted.Scripted", "quant=none", *recipe).result["stages"]["float"]
    first, second, third = (sign * epoch["float/val_score"] for epoch in stage["history"])
    assert first < second > third
    assert stage["best_epoch"] == 2 and sign * stage["val"] == pytest.approx(second)


def test_the_control_trains_as_long_as_the_compressed_model_and_on_its_batches(quick, monkeypatch):
    seen, weights, step = {}, [], qh.training.QATModule.training_step

    def watched(self, batch, batch_idx):
        seen.setdefault(self.prefix, []).append((batch[1].tolist(), self.trainer.optimizers[0].param_groups[0]["lr"]))
        if self.prefix == "control/":
            weights.append(self.model.fc.weight.sum().item())
        return step(self, batch, batch_idx)

    monkeypatch.setattr(qh.training.QATModule, "training_step", watched)
    quick("dataset.train_size=160", "sparsity=asp", "sparsity.epochs=2", "qat.epochs=3")
    assert seen["control/"] == seen["sparse/"] + seen["qat/"] and len(seen["control/"]) == 2 * (2 + 3)
    assert len(set(weights)) == len(weights)  # it never goes back to the float model
    assert len({tuple(labels) for labels, _ in seen["control/"] + seen["float/"]}) == 2 * (1 + 2 + 3)


def test_the_seed_changes_the_batches_and_a_sweep_averages_over_it(quick):
    torch.save(MLP((1, 28, 28), 10, width=32).state_dict(), "w.pt")
    ended = quick("-m", "quant=none", "model.checkpoint=w.pt", "seed=0,1", out="sweep")
    first, second = (result(path.parent)["stages"]["float"] for path in Path("sweep").glob("*/result.json"))
    assert first["history"] != second["history"] and first["test"] != second["test"]
    assert re.search(rf" 1 \S+ {(first['test'] + second['test']) / 2:.2%} simulated", ended.said)
