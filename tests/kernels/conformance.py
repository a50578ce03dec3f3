"""What every kernel must do: against NumPy for integers, and against each format's own codec."""

import itertools

import numpy as np
import torch

from qat_harness.formats.base import codec_for
from qat_harness.kernels import KERNELS
from qat_harness.kernels.cast import Cast
from qat_harness.kernels.reference import differentiable
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.numerics.grid import Grid
from qat_harness.plan import Layout
from qat_harness.spec import QuantSpec

INTEGERS = list(itertools.product([0, 1, 6], [1, 3], [None, -3.0]))  # the ReLU, the scales, and the zero point


def check_integers(name, relu, rows, zero_point, device="cpu"):
    """False if the kernel does not serve the case."""
    x = torch.cat([torch.randn(3, 2600) * 4, torch.arange(-9, 9).expand(3, -1) + 0.25], 1)  # the last are ties
    scale = torch.tensor([[0.5], [0.3], [1.1]])[:rows]
    zeros = None if zero_point is None else torch.full_like(scale, zero_point, device=device)
    cast, kernel = Cast.of(Grid(scale.to(device, copy=True).requires_grad_(), zeros, -8, 7)), KERNELS[name]
    grad, rectified_grad = torch.randn_like(x), torch.randn_like(x)
    rectified = torch.empty_like(x, device=device) if relu else None
    if not kernel.serves(x.to(device), cast, relu):
        return False
    with torch.no_grad():
        y, saved = kernel.forward(x.to(device), cast, relu, for_backward=True, rectified=rectified)
        for _ in range(2):  # as with retain_graph
            by_x, by_scale = kernel.backward(grad.to(device), saved, rectified_grad.to(device) if relu else None)
        assert torch.equal(kernel.forward(x.to(device), cast, relu)[0], y)

    low, high = {0: (-np.inf, np.inf), 1: (0, np.inf), 6: (0, 6)}[relu]
    activated, active = x.numpy().clip(low, high), (low < x.numpy()) & (x.numpy() < high)
    step, zero = scale.numpy(), zero_point or 0
    codes = np.rint(activated / step).clip(-8 - zero, 7 - zero)
    inside = (activated / step >= -8 - zero) & (activated / step <= 7 - zero)
    assert np.array_equal(y.cpu(), codes * step)
    expected = grad.numpy() * (inside & active)
    if relu:
        assert np.array_equal(rectified.cpu(), activated)
        expected += rectified_grad.numpy() * active
    assert np.array_equal(by_x.cpu(), expected)
    by_element = grad.numpy() * (codes - activated / step * inside)
    np.testing.assert_allclose(by_scale.cpu().flatten(), by_element.reshape(rows, -1).sum(1), atol=2e-3)
    return True


MATRIX, IMAGES, TOKENS = (6, 96), (3, 4, 5, 5), (2, 3, 1100)
LEARNED = {"learn_amax": True, "calibrator": "max"}
# The spec, the tensor's shape, and whether it is a weight's.
FORMATS = {
    "per tensor": ({"num_bits": 4}, IMAGES, False),
    "zero point": ({"num_bits": 4, "symmetric": False} | LEARNED, IMAGES, False),
    "per channel": ({"axis": 0} | LEARNED, IMAGES, True),
    "per channel, zero point": ({"axis": 0, "num_bits": 3, "symmetric": False} | LEARNED, IMAGES, True),
    "paired": ({"axis": 0}, IMAGES, True),
    "paired learned": ({"axis": 0} | LEARNED, IMAGES, True),
    "paired whole": (LEARNED, MATRIX, True),
    "paired odd": ({"axis": 0}, (4, 3, 3, 3), True),
    "along channels": ({"axis": 1, "num_bits": 3} | LEARNED, IMAGES, False),
    "blocks": ({"num_bits": 4, "block_size": 32, "axis": 0}, MATRIX, True),
    "odd blocks": ({"num_bits": 3, "block_size": 24, "axis": 0, "symmetric": False} | LEARNED, MATRIX, True),
    "per token": ({"dynamic": True, "block_size": -1}, TOKENS, False),
    "per token, zero point": ({"dynamic": True, "block_size": -1, "symmetric": False}, TOKENS, False),
    "fp8": ({"format": "fp8_e4m3"}, TOKENS, False),
    "fp8 by channel": ({"format": "fp8_e5m2", "axis": 0}, MATRIX, True),
    **{name: ({"format": name}, MATRIX, True) for name in ("mxfp8", "mxfp4", "mxfp4_even", "nvfp4", "q8_0", "iq4_nl")},
    "q4_0": ({"format": "q4_0"} | LEARNED, MATRIX, True),
}
DTYPES = torch.float32, torch.bfloat16, torch.float16


def case(name, dtype, channels_last=False):
    """A quantizer on the CPU that clips some of its tensor, which has ties and a group of zeros."""
    keys, shape, is_weight = FORMATS[name]
    x = torch.randn(shape) * 2
    x = torch.where(torch.rand(shape) < 0.5, x, (x * 8).round() / 8).to(dtype)
    x[1, :32] = 0
    x = x.contiguous(memory_format=torch.channels_last) if channels_last and x.ndim == 4 else x
    spec = QuantSpec(**keys).settled().filled(calibrator="max", symmetric=True)
    amin, amax = codec_for(spec, is_weight).extremes(x)
    options = {"layout": Layout() if is_weight else None, "paired": name.startswith("paired")}
    quantizer = TensorQuantizer(spec, shape=tuple(amax.shape), **options).eval()
    if quantizer.static:
        quantizer.set_range((amin * 1.5).round() / 2, (amax * 1.5).round() / 2)
    if quantizer.log_gain is not None:
        quantizer.log_gain.data.normal_(0, 0.1)
    return quantizer, x


def by_the_codec(quantizer, x):
    """In torch's own operations alone."""
    codec, grid = quantizer.codec, quantizer.grid(x.detach())
    spread = codec.spread(grid, x.detach())
    y = differentiable(x, spread, relu=False) if quantizer.spec.uniform else codec.fake_quantize(x, grid)
    with torch.no_grad():
        return y, codec.decode(codec.encode(x.float(), spread), spread).to(x.dtype)


def check_format(kernel, name, dtype, channels_last=False, device="cpu"):
    """False if another kernel is chosen for the case."""
    quantizer, x = case(name, dtype, channels_last)
    grad, learned = torch.randn_like(x), [each for each in [quantizer.log_gain] if each is not None]
    sloped, expected = by_the_codec(quantizer, x.requires_grad_())
    wanted = torch.autograd.grad(sloped, [x, *learned], grad)

    x = x.detach().to(device).requires_grad_()
    y = quantizer.to(device)(x)
    if getattr(y.grad_fn, "kernel", None) is not KERNELS[kernel]:
        return False
    assert y.dtype == dtype and torch.equal(y.cpu(), expected), name
    found = torch.autograd.grad(y, [x, *learned], grad.to(device))
    assert torch.equal(found[0].cpu(), wanted[0]), name
    for own, other in zip(found[1:], wanted[1:], strict=True):
        torch.testing.assert_close(own.cpu(), other, rtol=0, atol=0.02 * float(other.abs().max()), msg=name)
    return True


def check_factors(kernel, dtype, channels_last, relu, device="cpu"):
    """An equalizing quantizer against NumPy. False if another kernel is chosen."""
    quantizer = TensorQuantizer(QuantSpec(num_bits=4, symmetric=False), equalizer_shape=(5, 1, 1))
    quantizer.set_equalizer(factors := torch.rand(5, 1, 1) * 3 + 0.5)
    quantizer.set_range(torch.tensor(-1.0), torch.tensor(2.75))  # steps of 0.25, four of them below zero
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, grad = torch.randn(7, 5, 19, 23).to(dtype, memory_format=layout), torch.randn(7, 5, 19, 23).to(dtype)
    y = quantizer.to(device)(given := x.to(device, copy=True).requires_grad_(), relu)
    if getattr(y.grad_fn, "kernel", None) is not KERNELS[kernel]:
        return False
    steps = (x.relu() if relu else x).float().numpy() * factors.numpy() * 4
    assert torch.equal(y.cpu(), torch.from_numpy(np.rint(steps).clip(-4, 11) / 4 / factors.numpy()).to(dtype))
    passes = torch.from_numpy((steps > 0 if relu else steps >= -4) & (steps <= 11))
    assert torch.equal(torch.autograd.grad(y, given, grad.to(device))[0].cpu(), grad * passes)
    return True


def check_signs(kernel, name, is_parameter, create_graph=False, device="cpu"):
    """A mirrored weight against the codec on the negated one. A Parameter's slope is computed again from it."""
    quantizer, x = case(name, torch.float32, channels_last=True)
    x, signs = torch.nn.Parameter(x), torch.tensor([-2.0, 0.0, -0.1])
    flips, grad = torch.where(signs < 0, -1, 1).view(3, 1, 1, 1), torch.randn_like(x)
    sloped, expected = by_the_codec(quantizer, x * flips)
    wanted = torch.autograd.grad(sloped * flips, [x, quantizer.log_gain], grad)

    x = torch.nn.Parameter(x.detach().to(device))
    y = quantizer.to(device).mirrored(x if is_parameter else x.clone(), signs.to(device))
    assert y.grad_fn.kernel is KERNELS[kernel] and torch.equal(y.cpu(), expected * flips)
    found = torch.autograd.grad(y, [x, quantizer.log_gain], grad.to(device), create_graph=create_graph)
    torch.testing.assert_close([each.cpu() for each in found], list(wanted), rtol=1e-4, atol=1e-4)


SIGNED = list(
    itertools.product(["per channel", "per channel, zero point", "paired learned"], [False, True], [False, True])
)


def check_all(kernel, device="cpu"):
    """For a kernel that serves every case."""
    torch.manual_seed(0)
    for each in INTEGERS:
        assert check_integers(kernel, *each, device), each
    for each in SIGNED:
        check_signs(kernel, *each, device)
    for each in zip(DTYPES, [False, True, True], [True, False, True], strict=True):
        assert check_factors(kernel, *each, device), each
    for name, dtype, channels_last in itertools.product(FORMATS, DTYPES, [False, True]):
        if not channels_last or len(FORMATS[name][1]) == 4:
            assert check_format(kernel, name, dtype, channels_last, device), name
