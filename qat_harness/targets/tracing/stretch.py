"""Folds an equalizer's factors into the weights, so that the integer operators around it still meet.

The trace puts a `Stretch` before each equalized quantizer and a `Shrink` after it. Each `Stretch` moves towards the
input, until it cancels against a `Shrink` or disappears into a layer's scales. What is left becomes a multiplication.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.targets.tracing.placeholders import Weight

Value = TypeVar("Value")


class Maker(Enum):
    """What the operation that makes a value does with positive factors on its channels."""

    SHRINK = auto()
    LAYER = auto()  # its weight and bias are placeholders of its own
    SUM = auto()
    PRODUCT = auto()
    HOMOGENEOUS = auto()  # f(x · factors) = f(x) · factors
    OTHER = auto()


def factors_of(quantizer: TensorQuantizer) -> Tensor:
    assert quantizer.factors is not None
    return quantizer.factors.flatten()


def _clamp_by_six(quantizers: Iterable[TensorQuantizer]) -> bool:
    """A ReLU6 is not homogeneous. But factors are at least 1, so a range that ends by 6 clamps all that it would."""
    grids = [quantizer.grid() for quantizer in quantizers]
    zero_points = [0 if grid.zero_point is None else grid.zero_point for grid in grids]
    return all((6 / grid.scale).round() + zero >= grid.qmax for grid, zero in zip(grids, zero_points, strict=True))


class Folding(ABC, Generic[Value]):
    """Decides what moves where. A subclass reads and edits its kind of graph."""

    factors: Tensor  # of the `Stretch` that is on its way

    def __init__(self, graph: Any, quantizers: list[TensorQuantizer], weights: list[Weight]) -> None:
        self.graph, self.quantizers, self.weights = graph, quantizers, weights

    @abstractmethod
    def stretches(self) -> list[Value]: ...

    @abstractmethod
    def rounders(self, stretch: Value) -> list[int]:
        """The indices of the quantizers that read it."""

    @abstractmethod
    def shape(self, value: Value) -> tuple[Any, ...]:
        """Empty if it is not known."""

    @abstractmethod
    def is_relu6(self, value: Value) -> bool: ...

    @abstractmethod
    def maker(self, value: Value) -> Maker: ...

    @abstractmethod
    def is_shared(self, value: Value) -> bool:
        """Whether more than one operation reads its elements, or the model returns it."""

    @abstractmethod
    def operands(self, value: Value) -> list[Value]:
        """Those of its maker."""

    @abstractmethod
    def set_operand(self, value: Value, position: int, operand: Value) -> None: ...

    @abstractmethod
    def index(self, value: Value) -> int:
        """That of a `Stretch`'s or a `Shrink`'s quantizer, or of a layer's weight."""

    @abstractmethod
    def set_weight(self, value: Value, index: int) -> None: ...

    @abstractmethod
    def replace(self, value: Value, by: Value) -> None:
        """For all its readers, and removes its maker."""

    @abstractmethod
    def relax(self, stretch: Value, clamped: Value) -> None:
        """Lets it read a ReLU in place of that ReLU6."""

    @abstractmethod
    def move_before(self, stretch: Value, product: Value, position: int) -> None:
        """From the product's result to that operand."""

    def fold(self) -> None:
        """Adds to `weights` those whose output scales take on factors."""
        for stretch in self._merged_stretches():
            self.factors, source = self._factors_of(stretch), self.operands(stretch)[0]
            if self.is_relu6(source) and _clamp_by_six(self.quantizers[at] for at in self.rounders(stretch)):
                self.relax(stretch, source)
                source = self.operands(stretch)[0]
            if self.can_absorb(source):
                self.replace(stretch, self.absorb(source))
            elif (position := self._gate_of(source)) is not None:
                self.move_before(stretch, source, position)

    def _factors_of(self, value: Value) -> Tensor:
        return factors_of(self.quantizers[self.index(value)])

    def _merged_stretches(self) -> list[Value]:
        """One for each tensor and set of factors."""
        kept: dict[Any, Value] = {}
        for stretch in self.stretches():
            first = kept.setdefault((self.operands(stretch)[0], self._factors_of(stretch).numpy().tobytes()), stretch)
            if first is not stretch:
                self.replace(stretch, first)
        return list(kept.values())

    def _gate_of(self, value: Value) -> int | None:
        """The position of a product's operand with one value for each channel, which is cheaper to stretch."""
        if self.maker(value) is not Maker.PRODUCT or self.is_shared(value) or len(whole := self.shape(value)) < 2:
            return None
        wanted = (whole[1], *[1] * (len(whole) - 2))
        return next((at for at, each in enumerate(self.operands(value)) if self.shape(each)[1:] == wanted), None)

    def _cancels(self, value: Value) -> bool:
        return self.maker(value) is Maker.SHRINK and torch.equal(self._factors_of(value), self.factors)

    def can_absorb(self, value: Value) -> bool:
        if self._cancels(value):
            return True
        maker = self.maker(value)
        if maker in (Maker.OTHER, Maker.SHRINK) or self.is_shared(value):
            return False
        if maker is Maker.LAYER:
            spec = self.weights[self.index(value)].quantizer.spec
            return spec.axis == 0 and spec.block_size is None
        operands = self.operands(value)
        if maker is Maker.SUM:
            return all(map(self.can_absorb, operands))
        if maker is Maker.PRODUCT:
            return len(set(map(id, operands))) == len(operands) and any(map(self.can_absorb, operands))
        return self.can_absorb(operands[0])

    def absorb(self, value: Value) -> Value:
        """A value that holds `value · factors`. A layer's codes stay as they are, those of its bias too."""
        maker, operands = self.maker(value), self.operands(value)
        if maker is Maker.SHRINK:
            return operands[0]
        if maker is Maker.LAYER:
            self.weights.append(replace(self.weights[self.index(value)], output_factors=self.factors))
            self.set_weight(value, len(self.weights) - 1)
            return value
        positions = [0]
        if maker in (Maker.SUM, Maker.PRODUCT):
            positions = [at for at, each in enumerate(operands) if self.can_absorb(each)]
        absorbed: dict[int, Value] = {}  # `x + x` is stretched once
        for at in positions[:1] if maker is Maker.PRODUCT else positions:
            if id(operands[at]) not in absorbed:
                absorbed[id(operands[at])] = self.absorb(operands[at])
            self.set_operand(value, at, absorbed[id(operands[at])])
        return value
