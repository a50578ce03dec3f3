"""Number formats. A row says, without torch, what a config needs to know, and names the `Codec` that does the sums."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Format:
    codec: str  # `module:Class` in this folder
    implies: Mapping[str, Any] = field(default_factory=dict)  # the keys of a `QuantSpec` that it decides for itself
    largest: int | None = None  # the code that amax maps to, if the codes are not the integers of `num_bits`
    uniform: bool = False  # a code is the nearest integer, at any `num_bits`
    weights_only: bool = False
    own_block_size: int | None = None  # of the blocks that its codec makes, whatever the spec says
    row_multiple: int | None = None  # of llama.cpp's block types: what a weight's inputs must be a multiple of
    fallback: str | None = None  # the type for other rows. With none, they stay float
    has_zero: bool = True  # among its values, as a pruned weight needs


_SIGNED = {"symmetric": True, "unsigned": False, "narrow_range": True}
_OWN_SCALES = _SIGNED | {"dynamic": True, "learn_amax": False, "moving_average": None, "block_size": None}
_OWN_BLOCKS = {"axis": None, "block_size": None}
_SIGNS = _OWN_SCALES | {"num_bits": 2}  # for binary too: a pruned weight is a third value


def _ggml(codec: str, num_bits: int, largest: int, row_multiple: int = 32, **facts: Any) -> Format:
    implies = {"num_bits": num_bits, "block_size": 32, "axis": 0, "power_of_two": False, "scale_type": None}
    implies |= {"symmetric": False, "unsigned": False, "narrow_range": False}
    return Format(f"ggml:{codec}", implies, largest, weights_only=True, row_multiple=row_multiple, **facts)


FORMATS = {
    "int": Format("integer:Integer", uniform=True),
    "binary": Format("signs:Binary", _SIGNS, weights_only=True),
    "ternary": Format("signs:Ternary", _SIGNS, weights_only=True),
    "fp8_e4m3": Format("floats:Fp8E4M3", _SIGNED | {"num_bits": 8}, largest=448),
    "fp8_e5m2": Format("floats:Fp8E5M2", _SIGNED | {"num_bits": 8}, largest=57344),
    "mxfp8": Format("block_floats:MxFp8", _OWN_SCALES | _OWN_BLOCKS | {"num_bits": 8}, largest=448, own_block_size=32),
    "mxfp4": Format("block_floats:MxFp4", _OWN_SCALES | _OWN_BLOCKS | {"num_bits": 4}, largest=6, own_block_size=32),
    # As mxfp4, but a block's largest element is rounded before it gives the scale, so that it clips less.
    "mxfp4_even": Format(
        "block_floats:MxFp4Even", _OWN_SCALES | _OWN_BLOCKS | {"num_bits": 4}, largest=6, own_block_size=32
    ),
    # Its amax is the largest element under the largest block scale.
    "nvfp4": Format("block_floats:NvFp4", _SIGNED | _OWN_BLOCKS | {"num_bits": 4}, largest=6 * 448, own_block_size=16),
    "q8_0": _ggml("Q8", 8, largest=127),
    "q5_0": _ggml("Q5", 5, largest=16),
    "q4_0": _ggml("Q4", 4, largest=8),
    "iq4_nl": _ggml("Iq4Nl", 4, largest=127, has_zero=False),
    "q4_k": _ggml("Q4K", 4, largest=15, row_multiple=256, fallback="q5_0", has_zero=False),
}
