"""Lays codes and scales out as ggml's blocks. Nothing is rounded here."""

from collections.abc import Callable

import torch
from torch import Tensor

from qat_harness.formats.ggml import LEVELS, shares_of
from qat_harness.nn.freezing import FrozenWeight


def _halves(scales: Tensor) -> Tensor:
    """`(..., 1)` numbers as `(..., 2)` bytes."""
    return scales.half().contiguous().view(torch.uint8)


def _nibbles(codes: Tensor) -> Tensor:
    """The first half of each run in the low bits of its bytes, and the second half in the high ones."""
    low, high = (codes.to(torch.uint8) & 15).chunk(2, -1)
    return low | high << 4


def _blocks(weight: FrozenWeight) -> tuple[Tensor, Tensor]:
    return _halves(weight.grid.scale[..., None]), weight.codes.unflatten(1, (-1, 32))


def _q8_0(weight: FrozenWeight) -> list[Tensor]:
    scales, codes = _blocks(weight)
    return [scales, codes.to(torch.int8).view(torch.uint8)]


def _q4_0(weight: FrozenWeight) -> list[Tensor]:
    scales, codes = _blocks(weight)
    return [scales, _nibbles(codes + 8)]


def _q5_0(weight: FrozenWeight) -> list[Tensor]:
    scales, codes = _blocks(weight)
    fifth_bits = (codes >= 0).unflatten(-1, (4, 8)) * 2 ** torch.arange(8, device=codes.device)
    return [scales, fifth_bits.sum(-1).to(torch.uint8), _nibbles(codes + 16)]


def _iq4_nl(weight: FrozenWeight) -> list[Tensor]:
    scales, codes = _blocks(weight)
    return [scales, _nibbles(torch.bucketize(codes.contiguous(), codes.new_tensor(LEVELS)))]


def _q4_k(weight: FrozenWeight) -> list[Tensor]:
    """The first four 6-bit shares of each kind have a byte each, whose top bits belong to the last four."""
    assert weight.grid.zero_point is not None
    units, shares = zip(shares_of(weight.grid.scale, 1), shares_of(weight.grid.zero_point, 0), strict=True)
    firsts, lasts = zip(*(each.to(torch.uint8).chunk(2, -1) for each in shares), strict=True)
    whole_bytes = [first | last >> 4 << 6 for first, last in zip(firsts, lasts, strict=True)]
    codes = _nibbles(weight.codes.unflatten(1, (-1, 4, 64))).flatten(-2)
    return [*map(_halves, units), *whole_bytes, _nibbles(torch.cat(lasts, -1)), codes]


_LAYOUTS: dict[str, Callable[[FrozenWeight], list[Tensor]]] = {
    "q8_0": _q8_0,
    "q5_0": _q5_0,
    "q4_0": _q4_0,
    "iq4_nl": _iq4_nl,
    "q4_k": _q4_k,
}


def packed(weight: FrozenWeight, format: str) -> Tensor:
    """`(rows, bytes of each)`."""
    return torch.cat(_LAYOUTS[format](weight), -1).flatten(1)
