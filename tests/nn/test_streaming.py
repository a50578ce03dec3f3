"""A model that computes on one device while its weights wait on another.

To torch, `cpu:1` is another device than `cpu`, and a move there makes a copy. Its tensors still say `cpu`.
"""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

import qat_harness as qh
from qat_harness.nn import streaming
from qat_harness.nn.calling import tensors_in
from qat_harness.nn.parts import repeated_parts
from qat_harness.numerics import paging
from tests.language import decoder, tokens

pytestmark = pytest.mark.filterwarnings("ignore:On calibration data", "ignore:The file")
CASES = [("q4_0", {"awq": True, "gptq": True, "blockwise": 2}), ("int8_per_channel", {"adaround": 2})]


class TwoDevices(TorchDispatchMode):
    """Fails as torch would with a GPU, where a waiting weight meets another tensor in anything but a copy."""

    def __init__(self, waiting):
        super().__init__()
        self.on_host = WeakIdKeyDictionary({each.untyped_storage(): True for each in waiting})

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        places = {each.untyped_storage() in self.on_host for each in tensors_in((args, kwargs)) if each.ndim}
        if func is not torch.ops.aten.copy_.default and "device" not in (kwargs or {}):
            assert len(places) < 2 or func is torch.ops.aten.div_.Tensor, func
            if places == {True}:
                self.on_host.update({each.untyped_storage(): True for each in tensors_in(result)})
        return result


def calibrated(model, x, preset, methods):
    return qh.calibrate(qh.quantize(model, preset, x), x.split(2), **methods)


@pytest.mark.parametrize(("preset", "methods"), CASES)
def test_calibration_fetches_each_weight_that_it_uses_and_keeps_its_changes(preset, methods, monkeypatch):
    monkeypatch.setattr(paging, "SMALLEST", 1024)
    x, whole = tokens(), decoder(outliers=10)
    model = streaming.stream(copy.deepcopy(whole), torch.device("cpu", 1))
    waiting = {each: each.data_ptr() for part in repeated_parts(model) for each in paging.weights(part)}
    with TwoDevices(waiting):
        calibrated(model, x, preset, methods)
    assert len(waiting) == 14 and all(each.data_ptr() == home for each, home in waiting.items())
    assert torch.equal(model(x).logits, calibrated(whole, x, preset, methods)(x).logits)


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "methods"), CASES)
def test_a_gpu_holds_one_part_at_a_time(preset, methods, tmp_path):
    x, model = tokens(), decoder(hidden_size=512, intermediate_size=512, num_hidden_layers=32)
    torch.cuda.reset_peak_memory_stats()
    calibrated(streaming.stream(model, torch.device("cuda", 0)), x, preset, methods)
    assert torch.cuda.max_memory_allocated() < paging.weight_bytes(model)
    assert not model.model.layers[0].mlp.up_proj.weight.is_cuda
