"""Each kind of layer, as a function that makes it and its inputs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import qat_harness as qh
from tests.helpers import Lambda


class SamePadding(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (1, 1, 1, 1)), self.weight, self.bias) * 2


class Standardized(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std((1, 2, 3), keepdim=True), self.bias)


class OwnMatmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class LowRank(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.down, self.up = nn.Parameter(torch.randn(2, 8) / 8), nn.Parameter(torch.randn(8, 2))

    def forward(self, x):
        return F.linear(F.linear(x, self.down), self.up) + super().forward(x)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(16, 8))

    def forward(self, x):
        return torch.einsum("bi,io->bo", x, self.kernel)


qh.register_layer(Dense, "kernel", output_axis=1, input_axis=0)


def _hugging_face():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(6, 8), torch.randn(4, 3, 8)


def _tied():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20, bias=False))
    model[1].weight = model[0].weight
    return model, torch.randint(20, (4, 5))


def _attention(**options):
    key, padding = torch.randn(4, 5, options.get("kdim", 8)), torch.arange(5).expand(4, 5) > 3
    mha = nn.MultiheadAttention(8, 2, batch_first=True, **options)
    nn.init.normal_(mha.in_proj_bias)
    return Lambda(lambda s, q, k, m: s.mha(q, k, k, key_padding_mask=m), mha=mha), (torch.randn(4, 3, 8), key, padding)


def _with_norm(conv, norm):
    nn.init.normal_(norm.weight)
    return nn.Sequential(conv, norm, nn.ReLU())


def _x(*shape):
    return torch.randn(4, *shape)


CASES = {
    "linear on sequences": lambda: (nn.Linear(8, 6), _x(3, 8)),
    "conv1d": lambda: (_with_norm(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)), _x(4, 9)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 2, stride=(1, 2, 1)), _x(2, 4, 5, 4)),
    "grouped": lambda: (nn.Conv2d(4, 6, 3, groups=2, dilation=2, padding="same"), _x(4, 6, 6)),
    "depthwise": lambda: (nn.Conv2d(4, 4, 3, groups=4), _x(4, 6, 6)),
    **{
        mode: lambda mode=mode: (nn.Conv2d(3, 4, 3, padding=1, padding_mode=mode), _x(3, 6, 6))
        for mode in ("reflect", "replicate", "circular")
    },
    "transposed1d": lambda: (nn.ConvTranspose1d(3, 5, 3, 2), _x(3, 6)),
    "transposed2d": lambda: (_with_norm(nn.ConvTranspose2d(3, 5, 3, 2, 1, 1), nn.BatchNorm2d(5)), _x(3, 4, 4)),
    "transposed3d": lambda: (nn.ConvTranspose3d(2, 3, 2), _x(2, 3, 3, 3)),
    "transposed grouped": lambda: (_with_norm(nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)), _x(4, 3, 3)),
    "tied embedding": _tied,
    "called twice": lambda: (Lambda(lambda s, x: s.conv(s.conv(x).relu()), conv=nn.Conv2d(3, 3, 1)), _x(3, 4, 4)),
    "cross attention": _attention,
    "attention with extras": lambda: _attention(kdim=6, vdim=6, add_bias_kv=True, add_zero_attn=True),
    "encoder": lambda: (nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2), _x(5, 8)),
    "transformer": lambda: (nn.Transformer(8, 2, 1, 1, 16, batch_first=True), (_x(5, 8), _x(3, 8))),
    "rnn": lambda: (nn.RNN(4, 6, 2, batch_first=True, bidirectional=True), _x(3, 4)),
    "lstm": lambda: (nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), _x(3, 4)),
    "gru": lambda: (nn.GRU(4, 6, 2, batch_first=True, bidirectional=True), _x(3, 4)),
    "lstm cell": lambda: (nn.LSTMCell(4, 6), _x(4)),
    "hugging face conv1d": _hugging_face,
    "subclass": lambda: (nn.Sequential(SamePadding(3, 4, 3)), _x(3, 5, 5)),
    "subclass that reworks its weight": lambda: (Standardized(3, 4, 3), _x(3, 5, 5)),
    "subclass with its own arithmetic": lambda: (OwnMatmul(8, 4), _x(8)),
    "subclass with more weights": lambda: (LowRank(), _x(8)),
    "parametrized": lambda: (weight_norm(nn.Conv1d(3, 4, 3)), _x(3, 8)),
    "borrowed weight": lambda: (Lambda(lambda s, x: F.linear(x, s.fc.weight, s.fc.bias), fc=nn.Linear(8, 4)), _x(8)),
    "registered": lambda: (nn.Sequential(Dense(), nn.ReLU()), _x(16)),
}
