"""How many operators a training step dispatches beyond the float one's."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qat_harness as qh
from qat_harness.nn.slots import quantizers
from tests.helpers import quantized
from tests.training.trainers import trainer


class Counting(TorchDispatchMode):
    """Views are left out, as they compute nothing. A wait for a value would show as `_local_scalar_dense`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.name()] += not func.is_view
        return func(*args, **(kwargs or {}))


def dispatched(model, x):
    model.train()(x).sum().backward()
    model.zero_grad()
    with Counting() as forward:
        y = model(x).square().sum()
    with Counting() as backward:
        y.backward()
    return forward.counts, backward.counts


def convolutional(norm=nn.Identity):
    convs = [nn.Conv2d(inputs, 8, 3, bias=False) for inputs in (3, 8, 8)]
    return nn.Sequential(*(each for conv in convs for each in (conv, norm(8), nn.ReLU()))), (2, 3, 12, 12)


def dense():
    return nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(64, 64, bias=False), nn.Tanh()))), (2, 5, 64)


@pytest.mark.parametrize(
    ("build", "preset"),
    [
        (lambda: convolutional(nn.BatchNorm2d), "int8_per_channel"),  # int8_per_tensor would simulate its folding
        (lambda: convolutional(nn.BatchNorm2d), "int4_per_channel"),
        *((convolutional, each) for each in ("int8_per_tensor", "int4_per_channel")),
        *(
            (dense, each)
            for each in ("int8_per_channel", "int4_weight_only", "q4_0", "iq4_nl", "fp8", "mxfp4", "nvfp4")
        ),
    ],
)
def test_each_quantizer_takes_one_operator_forward_and_one_backward(build, preset):
    plain, shape = build()
    model = quantized(copy.deepcopy(plain), x := torch.randn(shape).requires_grad_(), preset=preset)
    for own, theirs in zip(dispatched(model, x), dispatched(plain, x), strict=True):
        assert 0 < (own - theirs).total() <= len(quantizers(model)), own - theirs


@pytest.mark.parametrize("preset", ["int8_per_channel", "int4_per_channel"])
def test_accumulated_batches_and_validation_quantize_a_weight_once(preset, monkeypatch):
    def trained():
        model, calls = copy.deepcopy(start), []
        model[2].weight_quantizer.register_forward_hook(lambda *_: calls.append(1))
        fitting = trainer(max_epochs=1, accumulate_grad_batches=4, num_sanity_val_steps=0)
        fitting.fit(qh.training.QATModule(model.train()), loader, loader)
        return len(calls), model.state_dict()

    x = torch.randn(32, 64)
    start = quantized(dense()[0], x, preset=preset)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.randint(64, (32,))), 4)
    count, state = trained()
    monkeypatch.setattr(qh.training.QATModule, "_has_whole_weights", lambda _: False)
    each_time, expected = trained()
    assert (count, each_time) == (2 + 1, 8 + 8)
    torch.testing.assert_close(state, expected, rtol=0, atol=0, equal_nan=True)
