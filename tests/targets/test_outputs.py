"""Choosing which of a model's outputs its file has."""

import onnx
import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.errors import ConfigError, HarnessWarning
from tests import drawn
from tests.helpers import quantized, session


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.classes, self.boxes = nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.trunk(x).relu()
        return {"hidden": hidden, "classes": self.classes(hidden), "boxes": self.boxes(hidden)}


def test_the_file_has_the_chosen_outputs_in_their_order_and_no_layer_for_another(tmp_path):
    model = quantized(Headed(), x := torch.randn(16, 8))
    path = qh.export_onnx(model, x, tmp_path / "model.onnx", outputs=["boxes", "hidden"])
    assert [each.name for each in onnx.load(path).graph.output] == ["boxes", "hidden"]
    assert not any("classes.weight" in each.name for each in onnx.load(path).graph.initializer)
    for found, name in zip(session(path).run(None, {"x": x.numpy()}), ("boxes", "hidden"), strict=True):
        torch.testing.assert_close(torch.from_numpy(found), model(x)[name], atol=0.01, rtol=0)


def test_an_unknown_output_is_refused_with_those_there_are(tmp_path):
    model = quantized(Headed(), x := torch.randn(16, 8))
    with pytest.raises(ConfigError, match="boxes"):
        qh.export_onnx(model, x, tmp_path / "model.onnx", outputs=["box"])


@pytest.mark.parametrize("kind", ["FCOS", "SSD"])
def test_a_whole_torchvision_detector_is_exported_up_to_its_head(tmp_path, kind):
    model, images = drawn.small_detector(kind=kind).eval(), list(torch.rand(2, 3, 64, 64))
    model = qh.calibrate(qh.quantize(model, "int8_per_channel", (images,)), [(images,)])
    raw = []
    model.head.register_forward_hook(lambda _, __, outputs: raw.append(outputs))
    assert set(model(images)[0]) == {"boxes", "labels", "scores"}
    with pytest.warns(HarnessWarning, match="cls_logits.*NMS"):
        path = qh.export_onnx(model, (images,), tmp_path / "model.onnx")
    (found,) = session(path).run(["bbox_regression"], {"images": torch.stack(images).numpy()})
    torch.testing.assert_close(torch.from_numpy(found), raw[0]["bbox_regression"], atol=0.02, rtol=0)
