"""Small networks with the trait that breaks per-tensor int8 on real ones: channels of very different sizes."""

import torch
from torch import nn

from tests.helpers import Lambda

PLAIN = "activation.calibrator=max", "activation.symmetric=true", "weight.calibrator=max"
WIDTH = 16
SIZES = torch.logspace(-2.4, 0, WIDTH)


def pictures(count, seed=0):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))


def _stem(largest):
    norm = nn.BatchNorm2d(WIDTH)
    norm.weight.data = SIZES * largest
    return nn.Conv2d(3, WIDTH, 3, padding=1), norm


def _depthwise(largest, outputs=WIDTH):
    """It makes the small channels matter as much as the large ones."""
    conv = nn.Conv2d(WIDTH, outputs, 3, padding=1, groups=WIDTH, bias=False)
    conv.weight.data /= (SIZES * largest).repeat_interleave(outputs // WIDTH)[:, None, None, None]
    return conv


def _head(width=WIDTH):
    return nn.ReLU(), nn.Conv2d(width, 8, 1, bias=False), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(128, 10, bias=False)


def _plain(activation, largest, *between, outputs=WIDTH):
    return nn.Sequential(*_stem(largest), activation, *between, _depthwise(largest, outputs), *_head(outputs)).eval()


def _residual():
    add = Lambda(
        lambda s, x: (s.one(x) + s.other(x)).relu(), one=nn.Sequential(*_stem(9)), other=nn.Sequential(*_stem(9))
    )
    return nn.Sequential(add, nn.MaxPool2d(3, 1, 1), _depthwise(9), *_head()).eval()


def _gated(activation):
    gate = Lambda(lambda s, x: x * s.fc(x.mean((2, 3), keepdim=True)).sigmoid(), fc=nn.Conv2d(WIDTH, WIDTH, 1))
    gate.fc.weight.data *= 0.1
    return _plain(activation, 20, gate)


UNEVEN = {
    "relu": lambda: _plain(nn.ReLU(True), 20),
    "relu6": lambda: _plain(nn.ReLU6(), 4),
    "silu": lambda: _plain(nn.SiLU(), 20),
    "hardswish": lambda: _plain(nn.Hardswish(True), 20),
    "two outputs for each channel": lambda: _plain(nn.ReLU(), 20, outputs=2 * WIDTH),
    "residual": _residual,
    "squeeze and excite": lambda: _gated(nn.SiLU()),
    "integer gate": lambda: _gated(nn.ReLU()),
}
