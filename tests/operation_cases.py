"""Each operation between two convolutions: what it does to `a` and `b`, its name in `describe`, and its treatment."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import Lambda

Q, FUSED, PASS, FLOAT = "quantized", "fused", "passes scale", "float"


def _iadd(s, a, b):
    a += b
    return a


def _imul(s, a, b):
    a *= b
    return a


def _statement(s, a, b):
    a.add_(b)
    return a


def _attention(s, a, b):
    return (a @ b.transpose(2, 3) / 2).softmax(-1) @ b


CASES = {
    "add": (lambda s, a, b: a + b, "add", Q),
    "add function": (lambda s, a, b: torch.add(a, other=b), "add", Q),
    "add in place": (_iadd, "add", Q),
    "add as a statement": (_statement, "add", Q),
    "add to itself": (lambda s, a, b: a + a + b, "add", Q),
    "add then relu": (lambda s, a, b: a.add(b).relu(), "relu", FUSED),
    "add scalars": (lambda s, a, b: (1.5 + a) + 2, "add", FLOAT),
    "add constant and parameter": (lambda s, a, b: a + torch.ones(6) + s.parameter, "add", FLOAT),
    "sub": (lambda s, a, b: 1 - (a - b).sub_(0.5) - s.parameter, "sub", FLOAT),
    "mul": (lambda s, a, b: a * b, "mul", Q),
    "mul in place": (_imul, "mul", Q),
    "mul broadcast": (lambda s, a, b: a.mul(F.adaptive_avg_pool2d(b, 1).sigmoid()), "mul", Q),
    "mul scalars": (lambda s, a, b: 2 * a * -0.5 * s.parameter, "mul", FLOAT),
    "div scalars": (lambda s, a, b: a / 3 / s.parameter + 2 / (b.abs() + 1), "div", FLOAT),
    "div tensors": (lambda s, a, b: a / (b.abs() + 1), "div", FLOAT),
    "neg": (lambda s, a, b: -a + torch.neg(b), "neg", FLOAT),
    "cat": (lambda s, a, b: torch.cat([a, b.relu()], 2), "cat", Q),
    "cat keywords": (lambda s, a, b: torch.concat(tensors=(a, b), dim=3), "cat", Q),
    "stack": (lambda s, a, b: torch.stack([a, b], 2).flatten(2, 3), "stack", Q),
    "split": (lambda s, a, b: torch.split(a, [2, 4], 2)[1], "split", PASS),
    "chunk": (lambda s, a, b: torch.add(*a.chunk(2, 3)), "chunk", PASS),
    "matmul": (lambda s, a, b: a @ b, "matmul", Q),
    "bmm": (lambda s, a, b: torch.bmm(a.flatten(0, 1), b.flatten(0, 1)).view_as(a), "matmul", Q),
    "attention": (_attention, "matmul", FLOAT),
    "fused attention": (lambda s, a, b: F.scaled_dot_product_attention(a, b, b), "scaled_dot_product_attention", FLOAT),
    "shape arithmetic": (lambda s, a, b: a.reshape(a.shape[0], 4, a.size(2) // 2, -1), "reshape", PASS),
    "view and flatten": (lambda s, a, b: a.flatten(2).view(-1, 4, 4, 9), "view", PASS),
    "permute": (lambda s, a, b: a.permute(0, 1, 3, 2).contiguous(), "permute", PASS),
    "data": (lambda s, a, b: a.data + b, "data", PASS),
    "zero padding": (lambda s, a, b: s.zero_pad(F.pad(a, (1, 0))), "pad", PASS),
    "constant padding": (lambda s, a, b: F.pad(a.relu(), (1, 1), value=-1.3), "pad", FLOAT),
    "max pool": (lambda s, a, b: F.max_pool2d(s.max_pool(a), 1), "max_pool2d", PASS),
    "average pool": (lambda s, a, b: s.avg_pool(a), "avg_pool2d", Q),
    "average pool of one": (lambda s, a, b: F.avg_pool2d(a, 1), "avg_pool2d", Q),
    "adaptive pool": (lambda s, a, b: F.adaptive_avg_pool2d(a, 2), "adaptive_avg_pool2d", Q),
    "mean": (lambda s, a, b: a.mean((2, 3))[..., None, None], "mean", Q),
    "nearest upsampling": (lambda s, a, b: s.upsample(a), "interpolate", PASS),
    "bilinear upsampling": (lambda s, a, b: F.interpolate(a, scale_factor=2, mode="bilinear"), "interpolate", FLOAT),
    "dropout": (lambda s, a, b: F.dropout(s.dropout(a), 0.5, s.training), "dropout", PASS),
    "relu": (lambda s, a, b: torch.relu(a) + s.relu(b), "relu", FUSED),
    "relu6": (lambda s, a, b: F.relu6(a, inplace=True), "relu6", FUSED),
    "relu6 module": (lambda s, a, b: s.relu6(a), "hardtanh", FUSED),
    **{
        name: (lambda s, a, b, name=name: getattr(F, name)(a), name, FLOAT)
        for name in ("elu", "silu", "gelu", "hardsigmoid", "hardswish", "sigmoid")
    },
    **{
        name: (lambda s, a, b, name=name: getattr(torch, name)(a.abs() / 8 + 1), name, FLOAT)
        for name in ("sqrt", "sin", "cos", "exp", "reciprocal", "atan")
    },
    "pow": (lambda s, a, b: a**2, "pow", FLOAT),
    "atan2": (lambda s, a, b: torch.atan2(a, b.abs() + 1), "atan2", FLOAT),
    "softmax": (lambda s, a, b: a.softmax(1), "softmax", FLOAT),
    "log_softmax": (lambda s, a, b: F.log_softmax(a, 1), "log_softmax", FLOAT),
    "layer norm": (lambda s, a, b: F.layer_norm(a, (6,)), "layer_norm", FLOAT),
    "instance norm": (lambda s, a, b: F.instance_norm(a), "instance_norm", FLOAT),
    "unknown": (lambda s, a, b: torch.cumsum(a, 2), "cumsum", FLOAT),
}


def between_convs(function):
    def forward(self, x):
        return self.last(function(self, self.a(x), self.b(x)))

    return Lambda(
        forward,
        a=nn.Conv2d(3, 4, 3),
        b=nn.Conv2d(3, 4, 3),
        last=nn.Conv2d(4, 4, 1),
        parameter=nn.Parameter(torch.rand(4, 1, 1) + 1),
        **{"relu": nn.ReLU(True), "relu6": nn.ReLU6(), "dropout": nn.Dropout(), "zero_pad": nn.ZeroPad2d(1)},
        **{"max_pool": nn.MaxPool2d(2), "avg_pool": nn.AvgPool2d(3, 2, 1), "upsample": nn.Upsample(scale_factor=2)},
    )
