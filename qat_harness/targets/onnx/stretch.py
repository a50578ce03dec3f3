"""The folding of `tracing/stretch.py`, in an ONNX graph."""

from typing import Any

import onnx_ir as ir

from qat_harness.targets.onnx.nodes import constant_of, index_of, is_placeholder, relu_limit
from qat_harness.targets.tracing.stretch import Folding, Maker

# With positive factors, f(x · factors) = f(x) · factors.
_HOMOGENEOUS = {"Relu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity"}
_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Resize", "Pad", "ReduceMean"}


def _keeps_channels(node: Any) -> bool:
    if node.op_type in _HOMOGENEOUS:
        return True
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.op_type not in _RESHAPES or before is None or after is None or before[:2] != after[:2]:
        return False
    if node.op_type == "ReduceMean":
        axes = constant_of(node.inputs[1]) if len(node.inputs) > 1 else None
        return axes is not None and all(axis % len(before) >= 2 for axis in axes.flat)
    if node.op_type == "Pad" and len(node.inputs) > 2 and node.inputs[2] is not None:
        fill = constant_of(node.inputs[2])
        return fill is not None and not fill.any()
    return True


def _parameters(conv: Any) -> list[Any]:
    """The nodes that make its weight and its bias."""
    return [value.producer() for value in conv.inputs[1:] if value is not None]


def _has_own_placeholders(conv: Any) -> bool:
    weight, *bias = parameters = _parameters(conv)
    if not is_placeholder(weight, "Weight") or not all(is_placeholder(each, "Bias") for each in bias):
        return False
    return all(len(node.outputs[0].uses()) == 1 for node in parameters)


class GraphFolding(Folding[Any]):
    def maker(self, value: Any) -> Maker:
        node = value.producer()
        if is_placeholder(node, "Shrink"):
            return Maker.SHRINK
        if node is None or node.domain or not node.inputs:
            return Maker.OTHER
        if node.op_type == "Conv" and _has_own_placeholders(node):
            return Maker.LAYER
        if node.op_type in ("Add", "Mul"):
            return Maker.SUM if node.op_type == "Add" else Maker.PRODUCT
        return Maker.HOMOGENEOUS if _keeps_channels(node) else Maker.OTHER

    def is_shared(self, value: Any) -> bool:
        readers = [user for user in value.consumers() if user.op_type != "Shape"]
        return len(readers) > 1 or value.is_graph_output()

    def operands(self, value: Any) -> list[Any]:
        return list(value.producer().inputs)

    def set_operand(self, value: Any, position: int, operand: Any) -> None:
        value.producer().replace_input_with(position, operand)

    def index(self, value: Any) -> int:
        node = value.producer()
        return index_of(_parameters(node)[0] if node.op_type == "Conv" else node)

    def set_weight(self, value: Any, index: int) -> None:
        for node in _parameters(value.producer()):
            node.attributes["index"] = ir.AttrInt64("index", index)

    def stretches(self) -> list[Any]:
        return [node.outputs[0] for node in self.graph if is_placeholder(node, "Stretch")]

    def rounders(self, stretch: Any) -> list[int]:
        return [index_of(user) for user in stretch.consumers() if is_placeholder(user, "Activation")]

    def replace(self, value: Any, by: Any) -> None:
        value.replace_all_uses_with(by)
        self.graph.remove(value.producer(), safe=True)

    def is_relu6(self, value: Any) -> bool:
        return value.producer() is not None and relu_limit(value.producer()) == 6

    def relax(self, stretch: Any, clamped: Any) -> None:
        relu = ir.node("Relu", clamped.producer().inputs[:1])
        relu.outputs[0].type, relu.outputs[0].shape = clamped.type, clamped.shape
        self.graph.insert_before(clamped.producer(), relu)
        self.set_operand(stretch, 0, relu.outputs[0])
        if not clamped.uses() and not clamped.is_graph_output():
            self.graph.remove(clamped.producer(), safe=True)

    def shape(self, value: Any) -> tuple[Any, ...]:
        return tuple(value.shape or ())

    def move_before(self, stretch: Any, product: Any, position: int) -> None:
        gate = self.operands(product)[position]
        stretch.replace_all_uses_with(product)
        self.set_operand(stretch, 0, gate)
        stretch.shape = gate.shape
        self.set_operand(product, position, stretch)
