"""Networks that need nothing but torch."""

import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """Written with plain Linears, which every peer can quantize."""

    def __init__(self, width):
        super().__init__()
        self.heads, self.norm1, self.norm2 = width // 64, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def transformer(blocks, width):
    return nn.Sequential(*(Block(width) for _ in range(blocks)))


def _normed(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        narrow = *_normed(inputs, width, 1), nn.ReLU(True), *_normed(width, width, 3, stride), nn.ReLU(True)
        self.body = nn.Sequential(*narrow, *_normed(width, 4 * width, 1))
        self.skip = nn.Identity() if inputs == 4 * width else nn.Sequential(*_normed(inputs, 4 * width, 1, stride))

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x), True)


def resnet50():
    layers, inputs = [*_normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for at in range(count):
            layers.append(Bottleneck(inputs, width, 2 if at == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
