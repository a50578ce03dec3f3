"""Makes a model emit placeholders for its quantizers and integer weights, which each kind of file then expands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat_harness.nn.frames import FoldedForward, Function
from qat_harness.nn.freezing import FrozenWeight, freeze
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation, StandIn, runners
from qat_harness.nn.slots import slots
from qat_harness.numerics.granularity import channels_first
from qat_harness.plan import join
from qat_harness.targets.signature import Signature
from qat_harness.targets.tracing.branches import Branches


class Dialect(NamedTuple):
    """How one kind of graph takes placeholders."""

    placeholder: Callable[..., Tensor]  # `(kind, inputs, shape, dtype=float32, index=..., **other integer attributes)`
    takes_only_matrices: bool  # so a Linear's input is flattened


@dataclass
class Weight:
    name: str
    quantizer: TensorQuantizer
    frozen: FrozenWeight
    output_factors: Tensor | float = 1.0  # an equalizer's, which the layer's scales take on


def _matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


class _Activation(nn.Module):
    """Stands in a quantizer's slot, and emits its placeholders."""

    quantizer: TensorQuantizer

    def __init__(self, index: int, quantizer: TensorQuantizer, dialect: Dialect) -> None:
        super().__init__()
        self.index, self.dialect = index, dialect
        self.__dict__["quantizer"] = quantizer  # not a child, or its state would be exported

    def _scaled(self, kind: str, x: Tensor) -> Tensor:
        if not self.quantizer.equalizes:
            return x
        return self.dialect.placeholder(kind, [x], x.shape, index=self.index, rank=self.quantizer.equalizer(x).ndim)

    def for_weight(self, x: Tensor) -> Tensor:
        """`x` quantized and still stretched, as the codes of a layer's weight expect it."""
        quantizer = self.quantizer
        x = quantizer.prepared(x)
        if not quantizer.enabled or quantizer.layout is not None:
            return x
        ranges: list[Tensor | None] = list(quantizer.grid(x)[:2]) if quantizer.spec.dynamic else []
        return self.dialect.placeholder("Activation", [self._scaled("Stretch", x), *ranges], x.shape, index=self.index)

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        return self._scaled("Shrink", self.for_weight(x.relu() if relu else x))


class _Tracing(StandIn):
    """Emits placeholders. They take the float weight as an input, which is dropped once they are expanded."""

    def __init__(self, original: Simulation, index: dict[str, int], has_bias: bool, dialect: Dialect) -> None:
        super().__init__(original)
        self.index, self.has_bias, self.dialect = index, has_bias, dialect

    def _input(self, slot: str) -> _Activation:
        return getattr(self.layer, slot)

    def weight(self, name: str, weight: Tensor) -> Tensor:
        if name not in self.index:
            return self.quantizer(name)(weight)
        return self.dialect.placeholder("Weight", [weight], weight.shape, index=self.index[name])

    def linear(
        self, x: Tensor, input_slot: str, name: str, weight: Tensor, bias: Tensor | None, rows: slice | None = None
    ) -> Tensor:
        if name not in self.index:
            return super().linear(x, input_slot, name, weight, bias, rows)
        outputs, inputs = channels_first(weight, self.weights[name]).shape
        torch._check(x.shape[-1] == inputs)  # or the tracer would take that size for a free one
        rows = rows or slice(0, outputs)
        operand = self._operand(x, self._input(input_slot))
        inside = self.deployed_bias(weight, bias) if name == "weight" else None
        shape = *operand.shape[:-1], rows.stop - rows.start
        index = self.index[name]
        y = self.dialect.placeholder(
            "Linear", [operand, weight, inside], shape, index=index, rows=[rows.start, rows.stop]
        )
        y = self.output(y)
        y = y if bias is None or inside is not None else y + bias[rows]
        return y if x.ndim == operand.ndim else y.reshape(*x.shape[:-1], shape[-1])

    def _operand(self, x: Tensor, activation: _Activation) -> Tensor:
        if not self.dialect.takes_only_matrices:
            return activation.for_weight(x)
        # An integer Gemm needs its quantizer right before it, but a quantizer with an axis needs the original shape.
        per_tensor = activation.quantizer.granularity.axis is None and activation.quantizer.pre_quant_scale is None
        return activation.for_weight(_matrix(x)) if per_tensor else _matrix(activation.for_weight(x))

    def conv(self, func: Function, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        x, bias = self._input("input_quantizer").for_weight(x), self.deployed_bias(weight, bias)
        return self.output(func(x, self.weight("weight", weight), bias, *args, **kwargs))

    def deployed_bias(self, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if "weight" not in self.index or not self.has_bias:
            return bias
        channels = channels_first(weight, self.weights["weight"]).shape[0]
        return self.dialect.placeholder("Bias", [weight], (channels,), index=self.index["weight"])

    def embedding(self, indices: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "weight" not in self.index:
            return super().embedding(indices, weight, *args, **kwargs)
        shape = *indices.shape, weight.shape[1]
        return self.dialect.placeholder("Embedding", [indices, weight], shape, index=self.index["weight"])


class Marked(nn.Module):
    """A model as a function from tensors to tensors, for `torch.export` to trace. It uses the model up.

    The `index` attribute of a placeholder points into `quantizers` or `weights`.
    """

    def __init__(self, model: nn.Module, signature: Signature, pin_branches: bool, dialect: Dialect) -> None:
        super().__init__()
        self.model, self.signature, self.dialect = model, signature, dialect
        self.branches = Branches(pin_branches)
        self.quantizers: list[TensorQuantizer] = []
        self.weights: list[Weight] = []
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.signature.rebuild([tensor.clone() for tensor in tensors])
        with self.branches:
            first, *rest = self.signature.outputs(self.model(*args, **kwargs)).values()
        if self.branches.departures:
            count = torch.stack(self.branches.departures).sum()
            first = self.dialect.placeholder("Guard", [first, count], first.shape, first.dtype, index=0)
        return first, *rest

    @torch.no_grad()
    def mark(self, example: list[Tensor]) -> None:
        """Freezes the weights that the example meets. From then on the model can only be traced."""
        frozen = freeze(self.model, run=lambda: self(*example))
        for layer, runner in runners(self.model).items():
            positions = {name: len(self.weights) + at for at, name in enumerate(frozen[layer])}
            self.weights += [
                Weight(join(layer, name), runner.quantizer(name), each) for name, each in frozen[layer].items()
            ]
            has_bias = any(each.bias is not None for each in frozen[layer].values())
            runner.layer.runner = _Tracing(runner, positions, has_bias, self.dialect)
            if runner.batch_norm is not None:
                FoldedForward(runner.batch_norm)
        found = slots(self.model)
        self.quantizers = list(dict.fromkeys(found.values()))
        index = {quantizer: number for number, quantizer in enumerate(self.quantizers)}
        for slot, quantizer in found.items():
            self.model.set_submodule(slot, _Activation(index[quantizer], quantizer, self.dialect))
