import tempfile

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.helpers import Lambda, assert_parity, assert_trains, images, quantized


def conv(inputs=8, size=3, **options):
    return nn.Conv2d(inputs, 8, size, padding=size // 2, **options)


BLOCKS = {
    "conv": conv,
    "conv_norm": lambda: nn.Sequential(conv(bias=False), nn.BatchNorm2d(8)),
    "depthwise": lambda: conv(groups=8),
    "up": lambda: nn.ConvTranspose2d(8, 8, 2, 2),
    "residual": lambda: Lambda(lambda self, x: x + self.branch(x), branch=conv()),
    "gate": lambda: Lambda(lambda self, x: x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid(), gate=conv(size=1)),
    "cat": lambda: Lambda(lambda self, x: self.mix(torch.cat([x, self.side(x)], 1)), side=conv(), mix=conv(16, 1)),
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "max": lambda: nn.MaxPool2d(2, ceil_mode=True),
    "norm": lambda: nn.GroupNorm(2, 8),
}


@settings(max_examples=12, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(list(BLOCKS)), min_size=2, max_size=5),
    st.sampled_from(["onnxruntime", "tensorrt", "layers"]),
    st.sampled_from(["num_bits=8", "weight.num_bits=5", "weight.axis=null"]),
)
def test_any_stack_of_blocks_trains_and_exports_with_parity(names, target, setting):
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    model = quantized(
        nn.Sequential(conv(3), *(BLOCKS[name]() for name in names), *head), x := images(), f"target={target}", setting
    )
    assert_trains(model, x)
    with tempfile.TemporaryDirectory() as folder:
        assert_parity(model, x, folder)
