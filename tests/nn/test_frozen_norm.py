import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import qat_harness as qh
from tests.helpers import assert_parity, error, images, quantized


class Shifted(FrozenBatchNorm2d):
    def forward(self, x):
        return super().forward(x).abs()


def network(norm):
    model = nn.Sequential(
        nn.Conv2d(images().shape[1], 8, 3, bias=False), norm, nn.ReLU(), nn.Conv2d(8, 4, 1, bias=False)
    )
    for tensor in norm.buffers():
        tensor.uniform_(0.01, 1)
    return model.eval()


@pytest.mark.parametrize("make", [FrozenBatchNorm2d, lambda size: FrozenBatchNorm2d(size, 0.0), DetrFrozenBatchNorm2d])
def test_a_frozen_batch_norm_folds_and_stays_frozen(make, tmp_path):
    model, x = network(make(8)), images()
    wanted, before = model(x), model[1].running_mean.clone()
    model = quantized(model, x)
    assert error(model(x), wanted) < 0.03
    assert_parity(model, x, tmp_path)
    ops = [node.op_type for node in onnx.load(qh.export_onnx(model, x, tmp_path / "folded.onnx")).graph.node]
    assert ops.count("Conv") == 2 and not {"BatchNormalization", "Add"} & set(ops)

    found = model(x)
    qh.save(model, tmp_path / "model.pt")
    torch.testing.assert_close(qh.load(tmp_path / "model.pt", network(make(8)))(x), found)
    assert error(model.train()(x), found) < 0.01 and model[1].running_mean.equal(before)


def test_a_module_that_only_has_the_same_tensors_keeps_its_own_code():
    model, x = network(Shifted(8)), images()
    wanted = model(x)
    assert error(quantized(model, x)(x), wanted) < 0.03
