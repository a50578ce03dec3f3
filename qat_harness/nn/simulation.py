"""How a weighted layer computes under fake quantization. Other runners stand in for this one to watch or deploy it."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat_harness.errors import ConfigError
from qat_harness.kernels.autograd import spending_gradient
from qat_harness.nn import folding
from qat_harness.nn.folding import (
    SMALLEST_GAIN,
    BatchNorm,
    absorbs_gain,
    changes_codes,
    folded_bias,
    gain_of,
    is_foldable,
    per_output,
    simulated_gain,
    uses_batch_statistics,
)
from qat_harness.nn.frames import Function
from qat_harness.nn.memo import can_remember
from qat_harness.nn.quantizer import TensorQuantizer, can_be_bypassed, spent_on
from qat_harness.nn.reuse import Kept
from qat_harness.numerics import paging
from qat_harness.numerics.granularity import as_stored, channels_first
from qat_harness.plan import Layout


class QuantizedLayer(nn.Module):
    """For type checkers: what any layer with weights has once it is quantized."""

    runner: "Simulation"
    input_quantizer: TensorQuantizer
    weight_quantizer: TensorQuantizer
    weight: Tensor
    bias: Tensor | None


def slot_names(weights: dict[str, Layout]) -> dict[str, str]:
    """The attribute that holds each weight's quantizer. The first is always `weight_quantizer`."""
    return {name: f"{name}_quantizer" if index else "weight_quantizer" for index, name in enumerate(weights)}


def scaled_outputs(weight: Tensor, layout: Layout, factors: Tensor) -> Tensor:
    """A stored weight with each output channel multiplied by its factor."""
    return as_stored(channels_first(weight, layout) * per_output(factors, weight), layout)


def _is_active(quantizer: nn.Module) -> bool:
    return isinstance(quantizer, TensorQuantizer) and quantizer.enabled and not quantizer.switched_off


class NormPlace(NamedTuple):
    """Where a folded BatchNorm stands. Another may take its place, as under `convert_sync_batchnorm`."""

    parent: nn.Module
    name: str  # within the model

    def find(self) -> BatchNorm:
        norm = self.parent._modules.get(self.name.rpartition(".")[2])
        if not is_foldable(norm):
            raise ConfigError(
                f"The BatchNorm {self.name!r}, which folds into a quantized layer, was removed or replaced after "
                "qh.quantize. Change the float model first, and then quantize it. Exports fold BatchNorm themselves."
            )
        return norm


class Simulation:
    """Stands as `layer.runner`. The BatchNorm stays a live module, so the layer alone still computes what it did."""

    def __init__(
        self, layer: nn.Module, weights: dict[str, Layout], batch_norm: NormPlace | None, integer_bias: bool
    ) -> None:
        self.layer = cast(QuantizedLayer, layer)
        self.weights, self.norm_place, self.integer_bias = weights, batch_norm, integer_bias
        self.slots = slot_names(weights)
        self.reused: dict[str, tuple[Tensor, Tensor]] | None = None  # each weight and its quantized form
        self.kept: dict[str, Kept] | None = None  # the same with gradients, until the optimizer's next step
        self.bias_shift: Tensor | None = None  # by how much bias correction has lowered each output

    @property
    def batch_norm(self) -> BatchNorm | None:
        return None if self.norm_place is None else self.norm_place.find()

    def quantizer(self, name: str) -> TensorQuantizer:
        return getattr(self.layer, self.slots[name])

    def to_quantize(self, name: str, weight: Tensor) -> Tensor:
        """The tensor that the weight's quantizer is given."""
        gain = simulated_gain(self.batch_norm, self.quantizer(name).spec)
        return weight if gain is None else scaled_outputs(weight, self.weights[name], gain)

    def arranged(self, name: str, weight: Tensor) -> Tensor:
        """The tensor that is rounded, in its quantizer's order."""
        quantizer = self.quantizer(name)
        return quantizer.arranged(quantizer.equalized(quantizer.prepared(self.to_quantize(name, weight))))

    def stored(self, name: str, arranged: Tensor) -> Tensor:
        """Undoes `arranged`."""
        quantizer = self.quantizer(name)
        weight = quantizer.unequalized(quantizer.restored(arranged))
        if quantizer.pre_quant_scale is not None:
            weight = weight / quantizer.pre_quant_scale
        gain = simulated_gain(self.batch_norm, quantizer.spec)
        return weight if gain is None else scaled_outputs(weight, self.weights[name], 1 / gain)

    def weight(self, name: str, weight: Tensor) -> Tensor:
        if self.reused is None:
            return self.quantized_weight(name, weight) if self.kept is None else self._kept_weight(name, weight)
        if name not in self.reused or self.reused[name][0] is not weight:
            self.reused[name] = weight, self.quantized_weight(name, weight)
        return self.reused[name][1]

    def _read_once(self, name: str, weight: Tensor) -> Tensor:
        """`weight`, for one operation that makes a new tensor of its gradient."""
        quantized = self.weight(name, weight)
        is_new = quantized.requires_grad and self.reused is None and quantized is not weight
        return spending_gradient(quantized) if is_new and can_be_bypassed(self.quantizer(name)) else quantized

    def _kept_weight(self, name: str, weight: Tensor) -> Tensor:
        quantizer = self.quantizer(name)
        is_steady = _is_active(quantizer) and (self.batch_norm is None or not changes_codes(quantizer.spec))
        is_plain = isinstance(weight, nn.Parameter) and torch.is_grad_enabled() and can_remember()
        if self.kept is None or not (is_steady and is_plain) or quantizer.spec.moving_average:
            return self.quantized_weight(name, weight)
        if name not in self.kept or self.kept[name].weight is not weight:
            self.kept[name] = Kept(quantizer, weight)
        return self.kept[name].use()

    def quantized_weight(self, name: str, weight: Tensor) -> Tensor:
        quantizer = self.quantizer(name)
        norm = self.batch_norm if _is_active(quantizer) else None
        if norm is None or not changes_codes(quantizer.spec):
            quantized = quantizer(weight)
            paging.release(weight)
            return quantized
        only_mirrors = norm.weight is not None and absorbs_gain(quantizer.spec) and can_be_bypassed(quantizer)
        if only_mirrors and (mirrored := quantizer.mirrored(weight, norm.weight)) is not None:
            return mirrored
        layout, gain = self.weights[name], simulated_gain(norm, quantizer.spec)
        assert gain is not None
        return scaled_outputs(quantizer(scaled_outputs(weight, layout, gain)), layout, 1 / gain).to(weight.dtype)

    def linear(
        self, x: Tensor, input_slot: str, name: str, weight: Tensor, bias: Tensor | None, rows: slice | None = None
    ) -> Tensor:
        """`rows` picks output channels of the weight and the bias."""
        x, bias = getattr(self.layer, input_slot)(x), self.deployed_bias(weight, bias)
        weight = channels_first(self._read_once(name, weight), self.weights[name])
        if rows is not None:
            weight, bias = weight[rows], None if bias is None else bias[rows]
        if bias is not None and self.rounds_before_bias:
            return self.output(F.linear(x, weight)) + bias
        return self.output(F.linear(x, weight, bias))

    def conv(self, func: Function, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        x, bias = self.layer.input_quantizer(x), self.deployed_bias(weight, bias)
        return self.output(func(x, self._read_once("weight", weight), bias, *args, **kwargs))

    def embedding(self, indices: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return F.embedding(indices, self._read_once("weight", weight), *args, **kwargs)

    @property
    def rounds_before_bias(self) -> bool:
        """Whether its kernel gives codes but has no bias, as attention's input projection does in XNNPACK."""
        return not self.integer_bias and "output_quantizer" in self.layer._modules

    def output(self, y: Tensor) -> Tensor:
        quantizer = self.layer._modules.get("output_quantizer")
        return y if quantizer is None else spent_on(quantizer, y)

    def deployed_bias(self, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The bias, moved by as much as the deployed kernel's rounding to int32 will move it."""
        norm = self.batch_norm
        has_fixed_bias = bias is not None if norm is None else not uses_batch_statistics(norm)
        if not (self.integer_bias and has_fixed_bias):
            return bias
        quantizer = self.layer.weight_quantizer
        if not (_is_active(quantizer) and _is_active(self.layer.input_quantizer)):
            return bias
        if not self.layer.input_quantizer.calibrated:  # so it was given no rows, as an idle expert is
            return bias
        with torch.no_grad():
            deployed, input_scale = folded_bias(norm, bias), self.layer.input_quantizer.grid().scale
            assert deployed is not None
            arranged = self.arranged("weight", weight) if quantizer.spec.dynamic else None
            weight_scale = folding.folded_scale(norm, quantizer.spec, quantizer.grid(arranged).scale)
            step = input_scale * folding.fitting_scale(deployed, input_scale, quantizer.spec, weight_scale)
            moved = (deployed / step).round() * step - deployed
            if norm is not None:
                gain = gain_of(norm)
                moved = torch.where(gain.abs() > SMALLEST_GAIN, moved / gain, 0)
        return moved.to(weight.dtype) if bias is None else bias + moved.to(bias.dtype)


class StandIn(Simulation):
    """The base of a runner that takes a simulation's place, and computes as that does unless it says otherwise."""

    def __init__(self, original: Simulation) -> None:
        super().__init__(original.layer, original.weights, original.norm_place, original.integer_bias)


@contextmanager
def standing_in(stand_ins: Iterable[StandIn]) -> Iterator[None]:
    """Each is its layer's runner until the block ends."""
    originals = {each: each.layer.runner for each in stand_ins}
    try:
        for each in originals:
            each.layer.runner = each
        yield
    finally:
        for each, original in originals.items():
            each.layer.runner = original


def runners(model: nn.Module) -> dict[str, Simulation]:
    """The runner of each quantized layer that has weights."""
    found = ((name, module.__dict__.get("runner")) for name, module in model.named_modules())
    return {name: runner for name, runner in found if isinstance(runner, Simulation)}


@contextmanager
def _holding_weights(model: nn.Module, store: Literal["reused", "kept"]) -> Iterator[None]:
    found = () if paging.is_large(model) else runners(model).values()  # it would double a large one
    try:
        for runner in found:
            setattr(runner, store, {})
        yield
    finally:
        for runner in found:
            setattr(runner, store, None)


def reusing_weights(model: nn.Module) -> AbstractContextManager[None]:
    """For a pass in which no weight or range changes. Only the caller can know that: `.data` writes leave no trace."""
    return _holding_weights(model, "reused")


def keeping_weights(model: nn.Module) -> AbstractContextManager[None]:
    """As `reusing_weights`, for the training batches of one optimizer step."""
    return _holding_weights(model, "kept")
