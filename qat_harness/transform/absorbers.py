"""Finds where a factor on each input channel of some layers can be folded: in the norm or the layer before them."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qat_harness.families import Family
from qat_harness.plan import Absorber
from qat_harness.transform.graph import Graph, Node, Value
from qat_harness.transform.layers import Layer

_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")
_NORMS = ("layer_norm", "rms_norm", "batch_norm", "group_norm")
_ATTENTION = "scaled_dot_product_attention"
_MOST_CHANNELS = 2**24  # that float32 can number


def _gains(node: Node) -> tuple[list[Tensor], int] | None:
    """The Parameters that multiply each channel of its result by way of their first axis, and that channel axis."""
    own = [value.tensor for value in node.inputs if isinstance(value.tensor, nn.Parameter)]
    others = [value for value in node.inputs[1:] if value.tensor is None]
    if not own or len(node.outputs) != 1:
        return None
    if node.op == "mul":
        return (list(own), -1) if own[0].ndim == 1 and len(own) == 1 and len(own[0]) > 1 else None
    if others or node.op not in (*_WEIGHTED, *_NORMS) or (node.op in _NORMS and own[0].ndim != 1):
        return None
    return list(own), -1 if node.op in ("linear", "layer_norm", "rms_norm") else 1


def _numbered(shape: tuple[int, ...], axis: int) -> Tensor:
    """Each element holds its channel's number, from 1."""
    numbers = torch.arange(1.0, shape[axis] + 1)
    return numbers.view(-1, *[1] * (len(shape) - axis % len(shape) - 1)).expand(shape).contiguous()


def _passed_on(node: Node, value: Value, numbers: Tensor) -> Tensor | None:
    """The numbers in its result, if a positive factor on a channel of `value` comes out as the same factor."""
    if len(node.outputs) != 1 or node.inputs.count(value) != 1:
        return None
    shape, place = node.outputs[0].shape, node.inputs.index(value)
    if node.op in ("relu", "leaky_relu", "mul", "to", "type_as") and (place == 0 or node.op == "mul"):
        return numbers.expand(shape)
    if (node.op, place) in ((_ATTENTION, 2), ("matmul", 1)) and numbers.ndim == len(shape) == 4:
        row = numbers[:, :, :1]  # the values are mixed along their tokens, and one head may serve several
        return row.repeat_interleave(shape[1] // row.shape[1], 1).expand(shape) if (numbers == row).all() else None
    if node.family is Family.MOVE and node.replay is not None:
        moved = node.replay(numbers.contiguous())
        return moved if isinstance(moved, Tensor) else None
    return None


def _read_channels(node: Node, numbers: Tensor) -> Tensor | None:
    """For each of a layer's input channels, the one that it comes from. Padding has the number 0."""
    rows = numbers.movedim(-1 if node.op == "linear" else 1, 0).flatten(1)
    found = rows.amax(1, keepdim=True)
    return found[:, 0].long() - 1 if ((rows == found) | (rows == 0)).all() else None


def _readers(value: Value, numbers: Tensor, layers: dict[str, Layer]) -> Iterator[tuple[str, Tensor] | None]:
    """Each layer that the channels reach, with None for anything else that would notice their factors."""
    if value.is_output or value.changed_elsewhere:
        yield None
    for node in value.consumers:
        layer = None if node.layer is None else layers.get(node.layer)
        if layer is not None and node.op in _WEIGHTED and node.inputs[0] is value and len(layer.calls) == 1:
            is_plain = not node.derived_weight and "weight" in layer.module._parameters
            channels = _read_channels(node, numbers) if is_plain and numbers.ndim > 1 else None
            yield None if channels is None else (layer.name, channels)
        elif (passed := _passed_on(node, value, numbers)) is not None:
            yield from _readers(node.outputs[0], passed, layers)
        else:
            yield None


def _pattern(channels: Tensor, count: int) -> tuple[int, int] | None:
    """`(run, repeats)`, if the channels come in runs that are each repeated, as grouped attention's heads do."""
    repeats = len(channels) // count
    steps_back = (channels.diff() != 1).nonzero()
    run = int(steps_back[0]) + 1 if len(steps_back) else count
    if count % run:
        return None
    regular = torch.arange(count).view(-1, run).repeat_interleave(repeats, 0).flatten()
    return (run, repeats) if torch.equal(regular, channels) else None


def _absorber(node: Node, layers: dict[str, Layer], names: dict[Tensor, str]) -> Absorber | None:
    if (gains := _gains(node)) is None or not all(each in names for each in gains[0]):
        return None
    (tensors, axis), result = gains, node.outputs[0]
    count = len(tensors[0])
    if len(result.shape) < 2 or result.shape[axis] != count or count > _MOST_CHANNELS:
        return None
    readers: dict[str, Tensor] = {}
    for found in _readers(result, _numbered(result.shape, axis), layers):
        if found is None:
            return None
        readers[found[0]] = found[1]
    patterns = {_pattern(channels, count) for channels in readers.values()}
    if len(patterns) != 1 or (pattern := patterns.pop()) is None:
        return None
    parameters = tuple(names[each] for each in tensors)
    return Absorber(parameters=parameters, readers=tuple(readers), run=pattern[0], repeats=pattern[1])


def absorbers(model: nn.Module, graph: Graph, layers: dict[str, Layer]) -> list[Absorber]:
    """In the order in which they run. No layer reads from two, and none has a Parameter that is used twice."""
    uses = Counter(id(value.tensor) for node in graph.nodes for value in node.inputs if value.tensor is not None)
    owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    names: dict[Tensor, str] = {
        each: name for name, each in model.named_parameters() if uses[id(each)] == owners[id(each)] == 1
    }
    found, taken = [], set[str]()
    for node in graph.nodes:
        try:
            absorber = _absorber(node, layers, names)
        except RuntimeError:  # a move that cannot be replayed on another tensor
            continue
        if absorber is not None and taken.isdisjoint(absorber.readers):
            found.append(absorber)
            taken.update(absorber.readers)
    return found
