"""The C kernels against torch's own operations."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat_harness as qh
from qat_harness.kernels import fused
from qat_harness.kernels.autograd import fake_quantize, rectify_and_quantize
from qat_harness.kernels.cast import Cast
from qat_harness.models.small import ResNet
from qat_harness.nn.slots import quantizers
from qat_harness.numerics.grid import Grid
from tests.helpers import Lambda, Residual, images, quantized

pytestmark = pytest.mark.skipif(fused.library() is None, reason="no C compiler with OpenMP")


@pytest.mark.parametrize("columns", [1, 15, 16, 17, 511, 513, 8191, 8192, 8193, 40000])
@pytest.mark.parametrize("transposed", [False, True])
def test_masks_fit_rows_of_any_length_and_gradients_of_any_layout(columns, transposed):
    x, scale = torch.randn(3, columns, requires_grad=True), torch.tensor([[0.125], [0.25], [0.5]])
    grad = torch.randn(columns, 3).T if transposed else torch.randn(3, columns)
    fake_quantize(x, Grid(scale, None, -4, 3)).backward(grad)
    assert torch.equal(x.grad, grad * ((x >= -4 * scale) & (x <= 3 * scale)))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
@pytest.mark.parametrize(("relu", "function", "step"), [(1, F.relu, 0.2), (6, F.relu6, 0.2), (6, F.relu6, 0.7)])
def test_rectifying_and_quantizing_at_once_equals_one_after_the_other(
    relu, function, step, used, in_place, create_graph
):
    x = torch.cat([torch.randn(9000) * 4, torch.tensor([0.0, 6.0])]).requires_grad_()
    scale, weights = torch.tensor(step, requires_grad=True), torch.randn(2, 9002)
    steps = (function(x) / scale).clamp(0, 15)
    expected = function(x), (steps + (steps.round() - steps).detach()) * scale
    given = x.clone()
    found = rectify_and_quantize(given, Cast.of(Grid(scale, None, 0, 15)), relu, in_place)
    assert torch.equal(found[0], expected[0]) and torch.allclose(found[1], expected[1])
    assert torch.equal(given, expected[0] if in_place else x)
    losses = (sum(outputs[index] @ weights[index] for index in used) + 0 * scale for outputs in (found, expected))
    gradients = (torch.autograd.grad(loss, (x, scale), create_graph=create_graph) for loss in losses)
    for mine, theirs in zip(*gradients, strict=True):
        assert torch.allclose(mine, theirs, rtol=1e-3, atol=1e-5)


def mobile():
    convs = [nn.Conv2d(3, 3, 3, padding=1) for _ in range(3)]
    return nn.Sequential(convs[0], nn.ReLU6(inplace=True), convs[1], nn.ReLU(), nn.Dropout(), convs[2])


def overwriting():
    def forward(self, x):
        y = F.relu(self.first(x))
        return self.second(y.add_(1) if self.training else y)

    return Lambda(forward, first=nn.Conv2d(3, 3, 1).requires_grad_(False), second=nn.Conv2d(3, 3, 1))


@pytest.mark.parametrize("make", [Residual, mobile])
@pytest.mark.parametrize("target", ["layers", "onnxruntime"])
@pytest.mark.parametrize("preset", ["int8_per_channel", "int4_per_channel"])
def test_a_training_step_is_the_same_without_a_compiler(make, target, preset, monkeypatch):
    def step(model):
        torch.manual_seed(1)
        y = model.train()(images() * 3)
        y.square().sum().backward()
        return y, [each.grad for each in model.parameters()]

    plain = make()
    for norm in (each for each in plain.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.weight.data[::2] *= -1
    model = quantized(plain, images(), f"target={target}", preset=preset)
    found = step(copy.deepcopy(model))
    monkeypatch.setattr(fused, "library", lambda: None)
    expected = step(model)
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("preset", ["int8_per_channel", "int4_per_channel"])
def test_a_hook_on_a_quantizer_sees_tensors_and_gradients_that_nothing_overwrites(preset):
    def keep(tensor):
        seen.append((tensor, tensor.clone()))

    def watch(_, args, y):
        seen.append((args[0], before.pop()))
        if y.requires_grad:
            y.register_hook(keep)

    model, seen, before = quantized(ResNet((3, 8, 8), 4), images(), preset=preset).train(), [], []
    unwatched = copy.deepcopy(model)
    for each in model.parameters():
        each.data *= 1.5  # so that weights are clipped
    unwatched.load_state_dict(model.state_dict())
    for quantizer in quantizers(model):
        quantizer.register_forward_pre_hook(lambda _, args: before.append(args[0].clone()))
        quantizer.register_forward_hook(watch)
    x = images() * 3
    for each in (model, unwatched):
        each(x).square().sum().backward()
    assert len(seen) > len(quantizers(model)) and all(torch.equal(*pair) for pair in seen)
    gradients = ([each.grad for each in one.parameters()] for one in (model, unwatched))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_a_learned_range_keeps_two_bytes_for_an_activation_and_none_for_a_weight():
    def kept(*settings):
        model, sizes = quantized(nn.Linear(256, 128), x, *settings, preset="int8_per_channel"), {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.update({t.data_ptr(): t.nbytes}) or t, lambda t: t
        ):
            y = model(x)
        return y, sum(size for address, size in sizes.items() if address != model.weight.data_ptr())

    x = torch.randn(64, 256, requires_grad=True)
    (_, fixed), (_, learned) = kept(), kept("weight.learn_amax=true", "activation.learn_amax=true")
    assert learned - fixed == 2 * x.numel() + 16 * (128 + 1)  # and four floats for each scale


def test_a_relu_before_a_layer_keeps_nothing_for_backward_and_nothing_after_conversion():
    model = quantized(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.randn(4, 8), "target=layers")
    seen = []
    model[1].register_forward_hook(lambda _, args, y: seen.append((torch.equal(y, args[0].relu()), weakref.ref(y))))
    output = model.train()(torch.randn(4, 8))
    assert output.requires_grad and seen[0][0] and seen[0][1]() is None
    assert not any("forward" in vars(module) for module in qh.convert(model).modules())


def test_a_result_changed_after_its_relu_is_quantized_anew():
    model = quantized(overwriting(), images(), "target=layers").train()
    x = images().requires_grad_()
    assert torch.equal(model(x), model(x.detach()))
