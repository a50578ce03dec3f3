"""Decides, for each layer, whether it is quantized, how its quantizers reach it, and which BatchNorm folds into it."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from qat_harness.arithmetic import is_integer_operator, may_saturate
from qat_harness.errors import ConfigError, HarnessWarning, first_few
from qat_harness.formats import FORMATS
from qat_harness.nn.folding import BatchNorm, is_foldable
from qat_harness.nn.frozen_norm import frozen_eps
from qat_harness.nn.registry import Kind, kind_of, subclass_for
from qat_harness.numerics.granularity import channels_first
from qat_harness.plan import Layout, Note, join
from qat_harness.spec import QuantSpec
from qat_harness.targets.base import TargetRules
from qat_harness.transform.graph import Graph, Node
from qat_harness.transform.rules import Choice

OFF = QuantSpec(enabled=False)
_INTEGER_FUNCTIONS = {"conv1d", "conv2d", "conv3d", "linear", "addmm"}


@dataclass
class Layer:
    name: str
    module: nn.Module
    kind: Kind
    weights: dict[str, Layout]
    weight: QuantSpec
    activation: QuantSpec
    method: Literal["subclass", "intercept", "wrap"]
    calls: list[Node] = field(default_factory=list)
    batch_norm: str | None = None
    integer_bias: bool = False
    integer_output: bool = False
    chose_smoothing: bool = False

    @property
    def function(self) -> str | None:
        """The torch function that computes it, unless its own code does."""
        return None if self.method == "wrap" else self.kind.functions[0]

    @property
    def is_integer_operator(self) -> bool:
        return is_integer_operator(self.weight, self.activation)

    @property
    def may_saturate(self) -> bool:
        adds_pairs = self.function in (*_INTEGER_FUNCTIONS, "multi_head_attention_forward") and not self.is_depthwise
        return adds_pairs and may_saturate(self.weight, self.activation)

    @property
    def is_depthwise(self) -> bool:
        """Whether it is a convolution with one output for each channel."""
        module: Any = self.module
        return 1 < getattr(module, "groups", 1) == getattr(module, "in_channels", 0) == module.out_channels


def _float_reason(name: str, module: nn.Module, calls: list[Node], graph: Graph, used: set[int]) -> str | None:
    if name in graph.train_only:
        return "runs only in train mode, so it is never deployed"
    if any(not node.reachable and node.owner != name for node in calls):
        return "its parent computes it inside a checkpointed function"
    in_attention = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    if name not in graph.entered and not calls and not in_attention and id(module._parameters.get("weight")) in used:
        return "never called: its weight is used directly"
    return None


def _folded_norm(layer: Layer, modules: dict[str, nn.Module], choices: dict[str, Choice], graph: Graph) -> str | None:
    """The BatchNorm that follows every call of a convolution, and follows nothing else."""
    after = [node.outputs[0].only_consumer for node in layer.calls if node.op.startswith("conv")]
    names = {node.module if node is not None and node.op == "batch_norm" else None for node in after}
    name = names.pop() if len(names) == 1 else None
    if name is None or not layer.weight.enabled or len(graph.entered[name]) != len(after):
        return None
    norm = modules[name]
    if isinstance(norm, BatchNorm):
        return name if is_foldable(norm) and not choices[name].enabled else None
    return None if frozen_eps(norm) is None else name


def _require_runnable(layers: dict[str, Layer], target: TargetRules) -> None:
    objections = {name: why for name, layer in layers.items() if (why := target.layer_objection(layer))}
    if not objections:
        return
    first, *others = objections
    message = f"{target.title} cannot run {repr(first) if first else 'the model'} with {objections[first]}"
    if others:
        message += f" It also refuses {len(others)} more layer(s), beginning with {', '.join(map(repr, others[:3]))}."
    raise ConfigError(message)


def _fitting_rows(spec: QuantSpec, module: nn.Module, weights: dict[str, Layout]) -> QuantSpec:
    """`spec`, or what llama.cpp falls back to where a row is no whole number of its blocks."""
    row = FORMATS[spec.format]
    if row.row_multiple is None or not spec.enabled:
        return spec
    lengths = (channels_first(getattr(module, name).to("meta"), layout).shape[1] for name, layout in weights.items())
    if not any(length % row.row_multiple for length in lengths):
        return spec
    return OFF if row.fallback is None else _fitting_rows(spec.changed(format=row.fallback).settled(), module, weights)


def _warn_of_fallbacks(fallbacks: dict[tuple[str, str], list[str]]) -> None:
    for (asked, given), names in fallbacks.items():
        warnings.warn(
            f"{asked} needs rows of a multiple of {FORMATS[asked].row_multiple} values. As in llama.cpp, "
            f"{len(names)} layer(s) fall back to {given}: {first_few(names)}.",
            HarnessWarning,
            stacklevel=6,
        )


def choose_layers(
    model: nn.Module, target: TargetRules, choices: dict[str, Choice], graph: Graph
) -> tuple[dict[str, Layer], list[Note]]:
    """The layers to quantize, and a note on each weighted layer that stays float."""
    modules = dict(model.named_modules())
    calls: dict[str | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        calls[node.layer].append(node)
    used = {each for node in graph.nodes if node.layer is None for value in node.inputs for each in value.parameters}
    layers, notes = {}, []
    fallbacks: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, module in modules.items():
        kind, choice = kind_of(module), choices[name]
        if kind is None or (kind.optional and not choice.enabled):
            continue
        weight, activation = (choice.weight, choice.activation) if choice.enabled else (OFF, OFF)
        activation = OFF if isinstance(module, nn.Embedding) else activation
        reason = _float_reason(name, module, calls[name], graph, used)
        # Attention reads out_proj's weight directly, unless we spell it out.
        projects = isinstance(module, nn.MultiheadAttention) and choices[join(name, "out_proj")].enabled
        if not (weight.enabled or activation.enabled or projects):
            reason = "quantization is off for this layer"
        own_arithmetic = not kind.functions or (name in graph.entered and not calls[name])
        weights = kind.weights(module)
        if reason is None and (fitting := _fitting_rows(weight, module, weights)) is not weight:
            fallbacks[weight.format, fitting.format if fitting.enabled else "float"].append(name)
            if not (fitting.enabled or activation.enabled):
                reason = f"its rows are no whole number of {weight.format}'s blocks"
            weight = fitting
        if own_arithmetic and not all(each in module._parameters for each in weights):
            reason = "its forward computes with weights that are not its own Parameters"
        if reason is not None:
            notes.append(Note(name=name, kind="layer", op=type(module).__name__, treatment="float", reason=reason))
            continue
        if any(node.derived_weight for node in calls[name]):  # only its forward knows the tensor to be quantized
            weight = weight.changed(dynamic=True, learn_amax=False, moving_average=None, tune=False)
        if activation.smooth is not None and (own_arithmetic or kind.functions[0] not in ("linear", "addmm")):
            activation = activation.changed(smooth=None)
        method: Literal["subclass", "intercept", "wrap"] = "wrap"
        if not own_arithmetic:
            method = "subclass" if subclass_for(module) else "intercept"
        layer = Layer(name, module, kind, weights, weight, activation, method, calls[name])
        layer.batch_norm = _folded_norm(layer, modules, choices, graph)
        layer.integer_bias = layer.is_integer_operator and layer.function in target.integer_layers
        layer.integer_output = layer.is_integer_operator and layer.function in target.integer_outputs
        layers[name] = layer
    _require_runnable(layers, target)
    _warn_of_fallbacks(fallbacks)
    return layers, notes
