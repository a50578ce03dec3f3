"""The folding of `tracing/stretch.py`, in a graph from `torch.export`."""

from typing import Any

from torch.fx import Node

from qat_harness.targets.executorch import nodes
from qat_harness.targets.executorch.nodes import aten, index_of, is_placeholder, operands, operation, readers, shape_of
from qat_harness.targets.tracing.stretch import Folding, Maker

_HOMOGENEOUS = {"relu", *(f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3))}
_RESHAPES = {"reshape", "squeeze", "unsqueeze", "mean", "pad", *(f"upsample_nearest{rank}d" for rank in (1, 2, 3))}


def _keeps_channels(node: Any) -> bool:
    name = operation(node)
    if name not in _RESHAPES or shape_of(node)[:2] != shape_of(node.args[0])[:2]:
        return name in _HOMOGENEOUS
    return name != "pad" or not any(node.args[3:])


def _parameters(layer: Any) -> list[Node]:
    """The placeholders of a layer's weight and bias. A Linear is its weight's own."""
    if is_placeholder(layer, "Linear"):
        return [layer, *filter(None, operands(layer)[2:])]
    return list(filter(None, layer.args[1:3]))


def _has_own_placeholders(layer: Node) -> bool:
    weight, *bias = _parameters(layer)
    has_weight = len(shape_of(layer)) == 2 if weight is layer else is_placeholder(weight, "Weight")
    return has_weight and all(is_placeholder(each, "Bias") for each in bias)


class GraphFolding(Folding[Any]):
    def maker(self, value: Any) -> Maker:
        name = operation(value)
        if is_placeholder(value, "Shrink"):
            return Maker.SHRINK
        if (name.startswith("conv") or is_placeholder(value, "Linear")) and _has_own_placeholders(value):
            return Maker.LAYER
        if name in ("add", "mul") and not value.kwargs:
            return Maker.SUM if name == "add" else Maker.PRODUCT
        return Maker.HOMOGENEOUS if _keeps_channels(value) else Maker.OTHER

    def is_shared(self, value: Any) -> bool:
        return len(readers(value)) > 1

    def operands(self, value: Any) -> list[Any]:
        return operands(value)

    def set_operand(self, value: Any, position: int, operand: Any) -> None:
        nodes.set_operand(value, position, operand)

    def index(self, value: Any) -> int:
        is_factor = is_placeholder(value, "Shrink") or is_placeholder(value, "Stretch")
        return index_of(value if is_factor else _parameters(value)[0])

    def set_weight(self, value: Any, index: int) -> None:
        for placeholder in _parameters(value):
            nodes.set_index(placeholder, index)

    def stretches(self) -> list[Any]:
        return [node for node in self.graph.nodes if is_placeholder(node, "Stretch")]

    def rounders(self, stretch: Any) -> list[int]:
        return [index_of(user) for user in stretch.users if is_placeholder(user, "Activation")]

    def replace(self, value: Any, by: Any) -> None:
        nodes.replace(value, by)

    def is_relu6(self, value: Any) -> bool:
        return nodes.clamp_of(value) == (0, 6)

    def relax(self, stretch: Any, clamped: Any) -> None:
        nodes.set_operand(stretch, 0, nodes.call_before(clamped, aten.relu.default, clamped.args[0], like=clamped))
        if not clamped.users:
            self.graph.erase_node(clamped)

    def shape(self, value: Any) -> tuple[Any, ...]:
        return tuple(shape_of(value)) if isinstance(value, Node) else ()

    def move_before(self, stretch: Any, product: Any, position: int) -> None:
        product.update_arg(position, nodes.copy_before(product, stretch, product.args[position]))
        nodes.replace(stretch, product)
