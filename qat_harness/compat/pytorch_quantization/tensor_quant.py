"""Descriptors and quantization functions. Here, as there, "scale" is `qmax / amax`: the reciprocal of the core's."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

import numpy as np
import torch
import yaml
from torch import Tensor

from qat_harness.compat.pytorch_quantization.tracing import is_recording, recorded, warn_if_exporting
from qat_harness.kernels.autograd import fake_quantize
from qat_harness.numerics.grid import SMALLEST_RANGE, Grid, codes, grid_for
from qat_harness.spec import QuantSpec


@dataclass(frozen=True, eq=False)
class QuantDescriptor:
    """`axis` counts the tensor's dimensions as it is stored."""

    num_bits: int = 8
    name: str | None = None
    _: KW_ONLY
    fake_quant: bool = True
    axis: int | tuple[int, ...] | None = None
    amax: Any = None
    learn_amax: bool = False
    scale_amax: float | None = None
    calib_method: str = "max"
    unsigned: bool = False
    narrow_range: bool = False

    def __post_init__(self) -> None:
        if type(self.num_bits) is not int:
            raise TypeError(f"num_bits must be a positive integer, not {self.num_bits!r}.")
        if not 2 <= self.num_bits <= 16:
            raise ValueError(f"num_bits must be > 0, and here from 2 to 16, not {self.num_bits}.")
        if self.learn_amax and self.axis is not None:
            raise TypeError("axis is ignored and must be None when learn_amax is true.")
        if self.calib_method not in ("max", "histogram"):
            raise ValueError(f"calib_method must be 'max' or 'histogram', not {self.calib_method!r}.")
        if self.amax is not None:
            if not isinstance(self.amax, float | list | np.ndarray):
                raise TypeError(f"amax must be float, list or ndarray, not {type(self.amax)}.")
            object.__setattr__(self, "amax", np.array(self.amax, np.float32))

    def dict(self) -> Any:
        """The arguments that make an equal descriptor."""
        given = {each.name: (getattr(self, each.name), each.default) for each in fields(self)}
        given["amax"] = None if self.amax is None else self.amax.tolist(), None
        return {
            name: value for name, (value, default) in given.items() if value != default or name in ("num_bits", "name")
        }

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.dict())

    @classmethod
    def from_yaml(cls, yaml_str: str) -> Self:
        given = yaml.safe_load(yaml_str)
        if isinstance(given.get("axis"), list):
            given["axis"] = tuple(given["axis"])
        return cls(**given)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantDescriptor) and self.dict() == other.dict()


ScaledQuantDescriptor = QuantDescriptor
QUANT_DESC_8BIT_PER_TENSOR = QuantDescriptor()
QUANT_DESC_UNSIGNED_8BIT_PER_TENSOR = QuantDescriptor(unsigned=True)
QUANT_DESC_8BIT_LINEAR_WEIGHT_PER_ROW = QuantDescriptor(axis=0)
QUANT_DESC_8BIT_CONV1D_WEIGHT_PER_CHANNEL = QuantDescriptor(axis=0)
QUANT_DESC_8BIT_CONV2D_WEIGHT_PER_CHANNEL = QuantDescriptor(axis=0)
QUANT_DESC_8BIT_CONV3D_WEIGHT_PER_CHANNEL = QuantDescriptor(axis=0)
QUANT_DESC_8BIT_CONVTRANSPOSE1D_WEIGHT_PER_CHANNEL = QuantDescriptor(axis=1)
QUANT_DESC_8BIT_CONVTRANSPOSE2D_WEIGHT_PER_CHANNEL = QuantDescriptor(axis=1)
QUANT_DESC_8BIT_CONVTRANSPOSE3D_WEIGHT_PER_CHANNEL = QuantDescriptor(axis=1)


def _bound(value: Any, inputs: Tensor) -> Tensor:
    if isinstance(value, float | int):
        return inputs.new_full((), value, dtype=torch.float32)
    bound = value if isinstance(value, Tensor) else torch.tensor(value)
    return bound.detach().to(inputs.device, torch.float32)


def _checks_values(inputs: Tensor) -> bool:
    """A graph cannot hold such a check, and a GPU would have to wait for it."""
    return inputs.is_cpu and not is_recording()


def _grid(inputs: Tensor, amax: Any, num_bits: int, unsigned: bool, narrow_range: bool) -> Grid:
    amax = _bound(amax, inputs)
    if _checks_values(inputs):
        if bool((amax < 0).any()):
            raise ValueError("Negative values in amax")
        if unsigned and bool((inputs < 0).any()):
            raise TypeError("Negative values encountered in unsigned quantization.")
    return grid_for(QuantSpec(num_bits=num_bits, unsigned=unsigned, narrow_range=narrow_range), amax)


def _on_grid(inputs: Tensor, grid: Grid) -> Tensor:
    return recorded(inputs, grid) if is_recording() else fake_quantize(inputs, grid)


def fake_tensor_quant(
    inputs: Tensor, amax: Any, num_bits: int = 8, unsigned: bool = False, narrow_range: bool = True
) -> Tensor:
    """Quantizes and dequantizes `inputs`, against which `amax` broadcasts."""
    return _on_grid(inputs, _grid(inputs, amax, num_bits, unsigned, narrow_range))


legacy_fake_tensor_quant = fake_tensor_quant


def fake_affine_tensor_quant(inputs: Tensor, min_range: Any, max_range: Any, num_bits: int = 8) -> Tensor:
    """Rounds to `2 ** num_bits` multiples of one step, which span the range. That need not include zero."""
    low, high = _bound(min_range, inputs), _bound(max_range, inputs)
    qmax = 2**num_bits - 1
    step = (high - low).clamp_min(SMALLEST_RANGE) / qmax
    return _on_grid(inputs, Grid(step, -(low / step).round(), 0, qmax))


def tensor_quant(
    inputs: Tensor, amax: Any, num_bits: int = 8, unsigned: bool = False, narrow_range: bool = True
) -> tuple[Tensor, Tensor]:
    """The codes, in the input's dtype and with its straight-through gradient, and the scale that made them."""
    grid = _grid(inputs, amax, num_bits, unsigned, narrow_range)
    scale = (1 / grid.scale).to(inputs.dtype)
    if _checks_values(inputs) and not bool(scale.isfinite().all()):
        raise ValueError(f"scale is too large for FP16 with amax={amax}")
    warn_if_exporting("fake_quant=False")
    simulated = _on_grid(inputs, grid)
    return codes(inputs.detach(), grid).to(inputs.dtype) + (simulated - simulated.detach()), scale
