"""Expands the placeholders of a traced graph into the `quantized_decomposed` operators that XNNPACK fuses."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.numerics.granularity import channels_first
from qat_harness.targets.executorch import nodes
from qat_harness.targets.executorch.fusing import has_codes, is_integer
from qat_harness.targets.executorch.nodes import aten, index_of, is_placeholder, operands, operation
from qat_harness.targets.executorch.patterns import merge_activations, tidy
from qat_harness.targets.executorch.stretch import GraphFolding
from qat_harness.targets.tracing.placeholders import Marked, Weight
from qat_harness.targets.tracing.stretch import factors_of

decomposed = torch.ops.quantized_decomposed
_QUANTIZE, _DEQUANTIZE = decomposed.quantize_per_tensor.default, decomposed.dequantize_per_tensor.default
_INT8, _INT4 = (-128, 127, torch.int8), (-8, 7, torch.int8)


class _Rounding(nn.Module):
    """A quantizer that XNNPACK has no kernel for, as float arithmetic."""

    def __init__(self, quantizer: TensorQuantizer) -> None:
        super().__init__()
        self.quantizer = quantizer

    def forward(self, x: Tensor) -> Tensor:
        return self.quantizer.codec.fake_quantize(x, self.quantizer.grid(x))


def _dequantized(weight: Weight) -> Tensor:
    """In the order in which it is stored."""
    codec, codes = weight.quantizer.codec, weight.frozen.codes
    grid = weight.frozen.grid._replace(scale=weight.frozen.grid.scale * weight.output_factors)
    spread = grid._replace(scale=grid.scale.reshape(-1, *[1] * (codes.ndim - 1)))  # a bias may have widened one scale
    grid = spread if codec.granularity.axis is None else codec.spread(grid, codes)
    return weight.quantizer.restored(codec.decode(codes, grid))


class Lowering:
    """`floats` gets the names of the weights that have no integer kernel, and are stored as their codes' values."""

    def __init__(self, module: GraphModule, marked: Marked) -> None:
        self.module, self.graph = module, module.graph
        self.quantizers, self.weights = marked.quantizers, marked.weights
        self.floats: list[str] = []
        self.at: Node  # new nodes go before this one
        self._made = 0
        self._rounded_by_kernel: set[tuple[Node, Node]] = set()  # a dynamic activation, and a layer that reads it

    def _call(self, target: Any, *args: Any) -> Node:
        return nodes.call_before(self.at, target, *args)

    def _name(self) -> str:
        self._made += 1
        return f"quantized_{self._made}"

    def _constant(self, tensor: Tensor) -> Node:
        self.module.register_buffer(name := self._name(), tensor.clone(memory_format=torch.contiguous_format))
        with self.graph.inserting_before(self.at):
            return self.graph.get_attr(name)

    # Weights.

    def _integer_weight(self, weight: Weight, codes: Tensor, scale: Tensor, axis: int, may_pack: bool) -> Node:
        spec, stored = weight.quantizer.spec, self._constant(codes.to(torch.int8))
        if scale.ndim == 0:
            return self._call(_DEQUANTIZE, stored, float(scale), 0, *_INT8)
        grid = self._constant(scale), self._constant(torch.zeros_like(scale, dtype=torch.int64))
        if spec.block_size is not None:
            dequantize = decomposed.dequantize_per_channel_group.default
            return self._call(dequantize, stored, *grid, *_INT4, spec.block_size, torch.float32)
        is_packed = may_pack and spec.num_bits <= 4 and codes.shape[1] % 2 == 0
        code_type = _INT4 if is_packed else _INT8
        return self._call(decomposed.dequantize_per_channel.default, stored, *grid, axis, *code_type)

    def _layer_weight(self, layer: Node, weight: Weight, rows: slice | None = None) -> Node:
        """A convolution's weight as it is stored, or these `rows` of a Linear's."""
        quantizer, layout = weight.quantizer, weight.quantizer.layout
        assert layout is not None

        def as_needed(stored: Tensor) -> Tensor:
            return stored if rows is None else channels_first(stored, layout)[rows]

        if not is_integer(layer, weight, self.quantizers):
            self.floats.append(weight.name)
            return self._constant(as_needed(_dequantized(weight)))
        x, scale = operands(layer)[0], weight.frozen.grid.scale * weight.output_factors
        is_dynamic = not has_codes(x, self.quantizers)
        if is_dynamic:
            self._rounded_by_kernel.add((x, layer))
        codes = as_needed(quantizer.restored(weight.frozen.codes))
        if rows is None:
            return self._integer_weight(weight, codes, scale, layout.output_axis, may_pack=False)
        return self._integer_weight(weight, codes, scale[rows] if scale.ndim else scale, 0, may_pack=is_dynamic)

    def weight(self, node: Node) -> None:
        weight = self.weights[index_of(node)]
        for user in list(node.users):
            self.at = user
            if operation(user).startswith("conv"):
                user.replace_input_with(node, self._layer_weight(user, weight))
            else:
                self.floats.append(weight.name)
                user.replace_input_with(node, self._constant(_dequantized(weight)))

    def linear(self, node: Node) -> None:
        x, _, bias = operands(node)
        weight = self._layer_weight(node, self.weights[index_of(node)], nodes.rows_of(node))
        layer = nodes.call_before(node, aten.linear.default, x, weight, bias, like=node)
        if (x, node) in self._rounded_by_kernel:
            self._rounded_by_kernel.add((x, layer))
        nodes.replace(node, layer)

    def bias(self, node: Node) -> None:
        """ExecuTorch rounds it to int32 by itself, and finds it on those steps already."""
        weight = self.weights[index_of(node)]
        bias, step = weight.frozen.bias, weight.frozen.bias_step
        assert bias is not None
        rounded = bias if step is None else (bias / step).round() * step
        nodes.replace(node, self._constant(rounded * weight.output_factors))

    def embedding(self, node: Node) -> None:
        """Only the rows that are looked up are dequantized."""
        weight, indices = self.weights[index_of(node)], operands(node)[0]
        spec, codes, grid = weight.quantizer.spec, weight.frozen.codes, weight.frozen.grid

        def looked_up(table: Tensor) -> Node:
            return self._call(aten.embedding.default, self._constant(table), indices)

        if spec.axis == 1 or spec.unsigned or not spec.symmetric or codes.shape[1] % (spec.block_size or 1):
            self.floats.append(weight.name)
            return nodes.replace(node, looked_up(_dequantized(weight)))
        scales = grid.scale.expand(len(codes))[:, None] if spec.block_size is None else grid.scale
        rows = self._call(aten.to.dtype, looked_up(codes.to(torch.int8)), torch.float32)
        blocks = self._call(aten.unflatten.int, rows, -1, [scales.shape[1], -1])
        scaled = self._call(aten.mul.Tensor, blocks, self._call(aten.unsqueeze.default, looked_up(scales), -1))
        return nodes.replace(node, self._call(aten.flatten.using_ints, scaled, -2))

    # Activations.

    def _static_codes(self, x: Any, quantizer: TensorQuantizer) -> tuple[Node, tuple[Any, ...]]:
        """Its int8 codes, and the arguments of their grid. A narrower range and a ReLU become one clamp before."""
        grid = quantizer.grid()
        scale, zero_point = float(grid.scale), 0 if grid.zero_point is None else int(grid.zero_point)
        low, high = grid.qmin, grid.qmax
        if (bounds := nodes.clamp_of(x)) is not None:
            x, low = x.args[0], zero_point
            high = int((bounds[1] / grid.scale).round().add(zero_point).clamp_max(high))
        shift = 128 if quantizer.spec.unsigned else 0
        arguments = scale, zero_point - shift, *_INT8
        if high - shift < 127 or low - shift > -128:
            is_relu = low == zero_point and high - shift == 127
            ends = () if is_relu else ((low - zero_point) * scale, (high - zero_point) * scale)
            x = self._call(aten.relu.default if is_relu else aten.hardtanh.default, x, *ends)
        return self._call(_QUANTIZE, x, *arguments), arguments

    def _rounded_in_kernel(self, x: Node) -> Node:
        """The pattern that stands for XNNPACK's own dynamic range, of each token or each image."""
        chosen = self._call(decomposed.choose_qparams.tensor, x, *_INT8[:2], 2**-23, torch.int8)
        grid = self._call(operator.getitem, chosen, 0), self._call(operator.getitem, chosen, 1)
        codes = self._call(decomposed.quantize_per_tensor.tensor, x, *grid, *_INT8)
        return self._call(decomposed.dequantize_per_tensor.tensor, codes, *grid, *_INT8)

    def activation(self, node: Node) -> None:
        """The partitioner wants a dequantizing node for each reader."""
        quantizer, x = self.quantizers[index_of(node)], operands(node)[0]
        if has_codes(node, self.quantizers):
            codes, arguments = self._static_codes(x, quantizer)
            for user in list(node.users):
                user.replace_input_with(node, self._call(_DEQUANTIZE, codes, *arguments))
            return self.graph.erase_node(node)
        for user in [user for user in node.users if (node, user) in self._rounded_by_kernel]:
            user.replace_input_with(node, self._rounded_in_kernel(x))
        self.module.add_module(name := self._name(), _Rounding(quantizer))
        with self.graph.inserting_before(node):
            return nodes.replace(node, self.graph.call_module(name, (x,)))

    def _times(self, node: Node, factors: Tensor) -> None:
        """The factors get the rank of the tensor, so that XNNPACK can keep both channels-last."""
        shape = [-1] + [1] * (nodes.rank_of_factors(node) - 1)
        shape = [1] * (len(nodes.shape_of(node)) - len(shape)) + shape
        stored = self._constant(factors.reshape(shape))
        nodes.replace(node, nodes.call_before(node, aten.mul.Tensor, operands(node)[0], stored, like=node))

    def stretch(self, node: Node) -> None:
        self._times(node, factors_of(self.quantizers[index_of(node)]))

    def shrink(self, node: Node) -> None:
        self._times(node, 1 / factors_of(self.quantizers[index_of(node)]))

    def guard(self, node: Node) -> None:
        """Passes the output on, or fails with an index out of range."""
        output, departures = operands(node)
        stacked, index = (
            self._call(aten.unsqueeze.default, output, 0),
            self._call(aten.reshape.default, departures, [1]),
        )
        nodes.replace(node, self._call(aten.squeeze.dim, self._call(aten.index_select.default, stacked, 0, index), 0))

    def run(self) -> None:
        tidy(self.graph)
        GraphFolding(self.graph, self.quantizers, self.weights).fold()
        self.graph.eliminate_dead_code()
        merge_activations(self.graph)
        # Activations come after the layers: how a weight is stored depends on the quantizers around it.
        for kind in ("Stretch", "Shrink", "Weight", "Linear", "Bias", "Embedding", "Activation", "Guard"):
            for node in [node for node in self.graph.nodes if is_placeholder(node, kind)]:
                self.at = node
                getattr(self, kind.lower())(node)
        self.graph.eliminate_dead_code()
        self.module.delete_all_unused_submodules()
        self.module.recompile()
