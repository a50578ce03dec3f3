"""Expands the placeholders of a traced graph into QuantizeLinear and DequantizeLinear, with integer weights."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from qat_harness.arithmetic import fits_integer_operator
from qat_harness.nn.folding import has_output_scales
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.numerics.granularity import channels_first
from qat_harness.numerics.grid import Grid
from qat_harness.spec import QuantSpec
from qat_harness.targets.onnx.editor import Editor
from qat_harness.targets.onnx.nodes import constant_of, dequantizer_of, index_of, is_placeholder
from qat_harness.targets.onnx.opsets import FIRST_WITH_BLOCKS
from qat_harness.targets.onnx.stretch import GraphFolding
from qat_harness.targets.onnx.trace import DOMAIN, Traced
from qat_harness.targets.tracing.placeholders import Weight

QUANTIZER_KEY = "quantizer"  # metadata on each activation's DequantizeLinear: its quantizer's name

_SIGNED_TYPES = {4: ml_dtypes.int4, 8: np.int8, 16: np.int16}
_UNSIGNED_TYPES = {4: ml_dtypes.uint4, 8: np.uint8, 16: np.uint16}


def _code_type(quantizer: TensorQuantizer, unsigned: bool, narrowest: int) -> type:
    if (float_type := quantizer.codec.float_type) is not None:
        return getattr(ml_dtypes, float_type)
    types = _UNSIGNED_TYPES if unsigned else _SIGNED_TYPES
    return next(dtype for width, dtype in types.items() if width >= max(quantizer.num_bits, narrowest))


def zero_points(grid: Grid) -> Tensor:
    return torch.zeros_like(grid.scale) if grid.zero_point is None else grid.zero_point


def _fusable(spec: QuantSpec, x: ir.Value | None) -> bool:
    """Whether a runtime can make one integer operator of a layer with this weight and this input."""
    return fits_integer_operator(spec) and dequantizer_of(x) is not None


class Lowering(Editor):
    """Writes the graph as the ONNX standard reads it. A subclass overrides the hooks for what one runtime needs."""

    takes_only_matrices = True  # a Linear is a Gemm on its flattened input, and not a MatMul

    def __init__(self, traced: Traced) -> None:
        super().__init__(traced.model.graph)
        self.model, self.quantizers, self.weights = traced
        self.weighted: set[ir.Node] = set()  # the nodes that compute a quantized layer
        self.quantized: dict[tuple[ir.Value, int], ir.Value] = {}

    # The hooks.

    def code_offset(self, spec: QuantSpec) -> int:
        """What is added to an activation's codes, and to its zero point."""
        return 0

    def clamped(self, x: ir.Value, quantizer: TensorQuantizer) -> tuple[ir.Value, tuple[int, int]]:
        """The tensor to quantize for `x`, and the least and greatest code that it may get."""
        return x, quantizer.spec.code_range

    def before_quantize(self, x: ir.Value, spec: QuantSpec, scale: ir.Value) -> ir.Value:
        return x

    def after_dequantize(self, y: ir.Value, spec: QuantSpec) -> ir.Value:
        return y

    def narrowest_weight(self, spec: QuantSpec) -> int:
        """The bits of the narrowest type in which such codes may be stored."""
        return 4 if self.graph.opset_imports[""] >= FIRST_WITH_BLOCKS else 8

    def reused_codes(self, stored: ir.Value, rows: int) -> ir.Value:
        """Int8 codes that another node reads too."""
        return stored

    def unfused_weight(self, weight: ir.Value) -> ir.Value:
        """A dequantized weight whose layer was simulated in float."""
        return weight

    def float_bias(self, weight: Weight, bias: Tensor) -> ir.Value:
        return self.constant(f"{weight.name}.bias", bias, np.float32)

    def product(self, x: ir.Value, matrix: ir.Value, bias: ir.Value | None) -> ir.Value:
        """`x @ matrix.T + bias`."""
        gemm = self.node("Gemm", x, matrix, *([] if bias is None else [bias]), transB=1)
        self.weighted.add(gemm)
        return gemm.outputs[0]

    def finish(self) -> None:
        """Runs once every placeholder is expanded."""

    # A method for each kind of placeholder.

    def activation(self, index: int, x: ir.Value, scale: Any = None, zero_point: ir.Value | None = None) -> ir.Value:
        """The trace gives a dynamic quantizer's `scale` and `zero_point`."""
        if (x, index) in self.quantized:
            return self.quantized[x, index]
        quantizer = self.quantizers[index]
        spec, name, axis = quantizer.spec, quantizer.name, quantizer.granularity.axis
        offset = self.code_offset(spec)
        dtype = _code_type(quantizer, unsigned=bool(spec.unsigned or offset), narrowest=8)
        if spec.dynamic:
            zero_point = self.cast(self._dynamic_zero_point(scale, zero_point, offset), dtype)
        else:
            grid = quantizer.grid()
            scale = self.constant(f"{name}.scale", grid.scale, np.float32)
            zero_point = self.constant(f"{name}.zero_point", zero_points(grid) + offset, dtype)
        along: dict[str, Any] = {} if axis is None else {"axis": axis}
        if spec.block_size is not None:
            assert x.shape is not None and axis is not None
            along["block_size"] = x.shape[axis] if spec.block_size == -1 else spec.block_size

        source, (low, high) = self.clamped(x, quantizer)
        stored = self.op("QuantizeLinear", self.before_quantize(source, spec, scale), scale, zero_point, **along)
        if spec.integer:
            stored = self._clipped(stored, low + offset, high + offset, dtype)
        dequantize = self.node("DequantizeLinear", stored, scale, zero_point, **along)
        dequantize.metadata_props[QUANTIZER_KEY] = name
        y = self.after_dequantize(dequantize.outputs[0], spec)
        self.quantized[x, index] = self.quantized[y, index] = y
        return y

    def _dynamic_zero_point(self, scale: ir.Value, zero_point: ir.Value | None, offset: int) -> ir.Value:
        if zero_point is None:
            zero_point = self.op("Expand", self.constant("zero", 0, np.float32), self.op("Shape", scale))
        return self.op("Add", zero_point, self.constant("offset", offset, np.float32)) if offset else zero_point

    def _clipped(self, stored: ir.Value, low: int, high: int, dtype: Any) -> ir.Value:
        if (low, high) == (np.iinfo(dtype).min, np.iinfo(dtype).max):
            return stored
        if np.dtype(dtype).itemsize == 2:  # runtimes have no 16-bit Clip
            return self.cast(self._clipped(self.cast(stored, np.int32), low, high, np.int32), dtype)
        return self.op("Clip", stored, self.constant("qmin", low, dtype), self.constant("qmax", high, dtype))

    def _times(self, x: ir.Value, name: str, factors: Tensor) -> ir.Value:
        shape = [-1] + [1] * (self.at.attributes["rank"].as_int() - 1)
        return self.op("Mul", x, self.constant(name, factors.reshape(shape), np.float32))

    def stretch(self, index: int, x: ir.Value) -> ir.Value:
        quantizer = self.quantizers[index]
        assert quantizer.factors is not None
        return self._times(x, f"{quantizer.name}.stretch", quantizer.factors)

    def shrink(self, index: int, x: ir.Value) -> ir.Value:
        quantizer = self.quantizers[index]
        assert quantizer.factors is not None
        return self._times(x, f"{quantizer.name}.shrink", 1 / quantizer.factors)

    def _codes(self, weight: Weight, codes: Tensor, widen: bool) -> tuple[ir.Value, type]:
        """The stored codes and their type. Integer kernels need them widened, which a runtime does once, on loading."""
        spec = weight.quantizer.spec
        dtype = _code_type(weight.quantizer, bool(spec.unsigned), self.narrowest_weight(spec))
        wide = _code_type(weight.quantizer, bool(spec.unsigned), narrowest=8)
        stored = self.constant(f"{weight.name}.codes", codes.to(torch.int32) if spec.integer else codes, dtype)
        is_reused = bool(stored.uses())
        if widen and dtype is not wide:
            stored, dtype = self.cast(stored, wide), wide
        if is_reused and dtype is np.int8:
            stored = self.reused_codes(stored, len(codes))
        return stored, dtype

    def _dequantize(self, weight: Weight, codes: Tensor, grid: Grid, axis: int, fusable: bool) -> ir.Value:
        spec, name = weight.quantizer.spec, weight.name
        stored, dtype = self._codes(weight, codes, widen=fusable)
        along = {"axis": axis} if grid.scale.ndim else {}
        if spec.block_size is not None:
            along["block_size"] = codes.shape[axis] if spec.block_size == -1 else spec.block_size
        inputs = [stored, self.constant(f"{name}.scale", grid.scale, np.float32)]
        if grid.zero_point is not None or fusable or dtype is np.int8:  # integer kernels need the zeros spelled out
            inputs.append(self.constant(f"{name}.zero_point", zero_points(grid).to(torch.int32), dtype, shared=False))
        y = self.op("DequantizeLinear", *inputs, **along)
        return y if fusable else self.unfused_weight(y)

    def weight(self, index: int, _float: ir.Value) -> ir.Value:
        weight, users = self.weights[index], self.at.outputs[0].consumers()
        quantizer, codes, grid = weight.quantizer, weight.frozen.codes, weight.frozen.grid
        spec, layout = quantizer.spec, quantizer.layout
        assert layout is not None
        self.weighted.update(users)
        grid = grid._replace(scale=grid.scale * weight.output_factors)
        if grid.scale.ndim and layout.groups > 1 and (layout.output_axis == 0) == (spec.axis == 1):
            # Such channels do not lie along one stored axis, so the groups are put back after dequantizing.
            y = self._dequantize(weight, codes, grid, int(spec.block_size is not None), fusable=False)
            y = self.op("Reshape", y, self.constant("shape", [layout.groups, -1, *codes.shape[1:]], np.int64))
            y = self.op("Transpose", y, perm=[0, 2, 1, *range(3, codes.ndim + 1)])
            return self.op("Reshape", y, self.constant("shape", quantizer.restored(codes).shape, np.int64))
        if spec.block_size is not None:
            zero_point = None if grid.zero_point is None else quantizer.restored(grid.zero_point)
            grid = grid._replace(scale=quantizer.restored(grid.scale), zero_point=zero_point)
        axis = layout.input_axis if spec.axis == 1 or spec.block_size is not None else layout.output_axis
        fusable = all(user.op_type == "Conv" and _fusable(spec, user.inputs[0]) for user in users)
        return self._dequantize(weight, quantizer.restored(codes), grid, axis, fusable)

    def linear(self, index: int, x: ir.Value, _float: ir.Value, bias: ir.Value | None = None) -> ir.Value:
        weight, rows = self.weights[index], slice(*self.at.attributes["rows"].as_ints())
        quantizer, grid, spec = weight.quantizer, weight.frozen.grid, weight.quantizer.spec
        assert quantizer.layout is not None
        codes = channels_first(quantizer.restored(weight.frozen.codes), quantizer.layout)[rows]
        if has_output_scales(spec):
            zero_point = None if grid.zero_point is None else grid.zero_point[rows]
            grid = grid._replace(scale=grid.scale[rows], zero_point=zero_point)
        axis = int(spec.axis == 1 or spec.block_size is not None)
        matrix = self._dequantize(weight, codes, grid, axis, _fusable(spec, x))
        return self.product(x, matrix, bias)

    def embedding(self, index: int, indices: ir.Value, table: ir.Value) -> ir.Value:
        weight = self.weights[index]
        spec, grid = weight.quantizer.spec, weight.frozen.grid
        if spec.axis == 1 or spec.block_size is not None or not spec.integer:
            return self.op("Gather", self.weight(index, table), indices)

        def of_rows(name: str, each: Tensor) -> ir.Value:
            stored = self.constant(f"{weight.name}.{name}", each[:, None] if each.ndim else each, np.float32)
            return self.op("Gather", stored, indices) if each.ndim else stored

        # Only the rows that are looked up are dequantized.
        stored, _ = self._codes(weight, weight.frozen.codes, widen=True)
        y = self.cast(self.op("Gather", stored, indices), np.float32)
        if grid.zero_point is not None:
            y = self.op("Sub", y, of_rows("zero_point", grid.zero_point))
        return self.op("Mul", y, of_rows("scale", grid.scale))

    def bias(self, index: int, _float: ir.Value) -> ir.Value:
        weight = self.weights[index]
        bias, step = weight.frozen.bias, weight.frozen.bias_step
        assert bias is not None
        if step is None:
            return self.float_bias(weight, bias * weight.output_factors)
        stored = self.constant(f"{weight.name}.bias", (bias / step).round().to(torch.int32), np.int32)
        scale = self.constant(f"{weight.name}.bias_scale", step * weight.output_factors, np.float32)
        return self.op("DequantizeLinear", stored, scale, **({"axis": 0} if step.ndim else {}))

    def guard(self, _: int, output: ir.Value, departures: ir.Value) -> ir.Value:
        """Passes `output` on, or fails with an index out of range in a node whose name says why."""
        stacked = self.op("Unsqueeze", output, self.constant("first_axis", [0], np.int64))
        checked = self.node("Gather", stacked, departures)
        checked.name = "this_input_takes_a_branch_that_was_not_exported"
        return checked.outputs[0]

    def pool_means(self) -> None:
        """For a `finish`: runtimes have an integer GlobalAveragePool, but no integer ReduceMean."""
        for mean in [node for node in self.graph if node.op_type == "ReduceMean"]:
            x = mean.inputs[0]
            axes = constant_of(mean.inputs[1]) if len(mean.inputs) > 1 else None
            if x is None or x.shape is None or axes is None or dequantizer_of(x) is None:
                continue
            rank = len(x.shape)
            if rank >= 3 and sorted(axis % rank for axis in axes.flat) == list(range(2, rank)):
                self.at = mean
                y = self.op("GlobalAveragePool", x)
                keeps_rank = mean.attributes.get_int("keepdims", 1)
                self.replace(mean, y if keeps_rank else self.op("Squeeze", y, mean.inputs[1]))

    def _unshare_weights(self) -> None:
        """A layer that is called twice gets a DequantizeLinear for each call."""
        for node in [node for node in self.graph if is_placeholder(node, "Weight") or is_placeholder(node, "Bias")]:
            self.at = node
            for user, position in list(node.outputs[0].uses())[1:]:
                again = self.node(node.op_type, *node.inputs, **node.attributes)
                again.domain = DOMAIN
                user.replace_input_with(position, again.outputs[0])

    def run(self) -> None:
        graph = self.graph
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, which would hold the user's paths and outweigh a small model
        self._unshare_weights()
        GraphFolding(graph, self.quantizers, self.weights).fold()
        # Activations come first: how a weight is stored depends on the input that it meets.
        for kind in ("Stretch", "Shrink", "Activation", "Weight", "Linear", "Embedding", "Bias", "Guard"):
            expand = getattr(self, kind.lower())
            for node in [node for node in graph if is_placeholder(node, kind)]:
                self.at = node
                self.replace(node, expand(index_of(node), *node.inputs))
        self.finish()
        graph.opset_imports.pop(DOMAIN, None)
        graph.sort()
        RemoveUnusedNodesPass()(self.model)
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
            value.metadata_props.clear()
