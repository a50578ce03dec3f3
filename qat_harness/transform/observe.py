"""Runs the float model once and records its calls. Nothing is traced, so any Python in `forward` is fine."""

import sys
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qat_harness.errors import ConfigError, HarnessError
from qat_harness.families import Family
from qat_harness.nn.calling import call, device_of, evaluating, tensors_in
from qat_harness.nn.frames import Function, WrappedForward, is_counted, is_in_place, is_transparent, op_name, operands
from qat_harness.nn.frozen_norm import as_batch_norm
from qat_harness.nn.handlers import LAYER_CALLS, take
from qat_harness.nn.registry import kind_of
from qat_harness.transform.graph import Graph, Node, Value
from qat_harness.transform.operations import KEEP_SIGN, NEVER_NEGATIVE, classify

_SHAPE_ONLY = {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full", "rand", "randn")} | {
    f"new_{fill}" for fill in ("zeros", "ones", "empty", "full", "tensor")
}

# These hand values to Python, or give a shape that depends on them.
_TO_PYTHON = set("bool int float index item tolist numpy array equal allclose is_nonzero contains".split())
_DATA_SHAPED = set("nonzero argwhere masked_select unique unique_consecutive nms pack_padded_sequence".split())


def _reveals_values(op: str, given: list[Tensor], made: list[Tensor]) -> bool:
    selects = op == "getitem" and any(index.dtype == torch.bool for index in given[1:])
    return op in _DATA_SHAPED or selects or (op == "where" and len(given) == 1) or (op in _TO_PYTHON and not made)


@dataclass
class _Frame:
    owner: str
    calls: Counter[Hashable] = field(default_factory=Counter)


class _ObservedForward(WrappedForward):
    def __init__(self, module: nn.Module, name: str, recorder: "_Recorder") -> None:
        super().__init__(module)
        self.name, self.recorder = name, recorder
        self.owns_frame = not name or not is_transparent(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        with torch._C.DisableTorchFunction():
            first = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()][:1]
            recorder.graph.entered.setdefault(self.name, []).extend(map(recorder.value_of, first))
        outer = recorder.frame, recorder.module
        recorder.frame, recorder.module = _Frame(self.name) if self.owns_frame else recorder.frame, self.name
        try:
            return self.original(*args, **kwargs)
        finally:
            recorder.frame, recorder.module = outer


def _call_path() -> tuple[Hashable, bool]:
    """The source positions from the current call up to its owner's forward, and whether it is checkpointed there."""
    positions, checkpointed = [], False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _ObservedForward.__call__.__code__ and frame.f_locals["self"].owns_frame:
            break
        checkpointed |= frame.f_code.co_filename == torch.utils.checkpoint.__file__
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "qat_harness.transform.")):
            positions.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(positions), checkpointed


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.graph, self.frame, self.module = Graph(), _Frame(""), ""
        self.modules = dict(model.named_modules())
        self.functions = {name: kind.functions for name, each in self.modules.items() if (kind := kind_of(each))}
        self.by_weight = {id(self.modules[name]._parameters.get("weight")): name for name in self.functions}
        self.state = set(map(id, (*model.parameters(), *model.buffers())))
        self.values = WeakIdKeyDictionary()  # tensor: (its Value, its version then)
        self.overwritten = WeakIdKeyDictionary()  # the argument of an in-place ReLU: that Node

    def value_of(self, tensor: Tensor) -> Value:
        if tensor in self.overwritten:
            self.overwritten[tensor].aliased = True
        known, version = self.values.get(tensor, (None, None))
        if known is not None and version == _version(tensor):
            return known
        value = Value(tuple(tensor.shape), tensor.is_floating_point())
        if known is not None:  # changed through another view of its memory
            value.variable, value.depth, known.changed_elsewhere = True, known.depth, True
        elif id(tensor) in self.state:
            value.tensor, value.parameters = tensor, frozenset([id(tensor)])
        self.values[tensor] = value, _version(tensor)
        return value

    def _layer_of(self, op: str, args: Any, kwargs: Any) -> tuple[str | None, bool]:
        """The layer that a call computes, and whether its weight was reworked on the way."""
        owner = self.frame.owner
        own = op in self.functions.get(owner, ())
        if op not in LAYER_CALLS or not op.startswith(("conv", "linear", "embedding", "addmm")):
            return owner if own else None, False
        weight = args[-1] if op == "addmm" else take(("input", "weight"), args, kwargs)[0][1]
        if own:
            layer: Any = self.modules[owner]
            with torch._C.DisableTorchFunction():
                stored = layer.weight
            if weight is stored or (weight.shape == stored.shape and torch.equal(weight, stored)):
                # The same values from another tensor: a parametrization, or code whose effect may show only later.
                return owner, weight is not stored and "weight" in layer._parameters
            if id(stored) in self.value_of(weight).parameters and weight.shape == stored.shape:
                return owner, True
        lender = self.by_weight.get(id(weight))
        return lender if lender is not None and op in self.functions[lender] else None, False

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = op_name(func)
        if op == "get":  # a property, such as `.data`
            op = getattr(getattr(func, "__self__", None), "__name__", op)
        given, frame = operands(args, kwargs), self.frame
        inputs, index = [self.value_of(tensor) for tensor in given], frame.calls[op]
        frame.calls[op] += is_counted(args, kwargs)
        layer, derived = self._layer_of(op, args, kwargs)
        result = func(*args, **kwargs)
        in_place = is_in_place(func, kwargs)
        made = given[:1] if op == "setitem" else tensors_in(result)
        if _reveals_values(op, given, made) and any(value.variable or value.parameters for value in inputs):
            self.graph.depends_on_values = True
        if not made or not given or op in _SHAPE_ONLY:
            return result

        family = classify(op, args, kwargs, sum(value.variable for value in inputs))
        if family is Family.MOVE and made[0].dtype != given[0].dtype:
            family = Family.ISLAND
        if family is Family.MOVE:
            inputs = inputs[:1] + [value for value in inputs[1:] if not value.floating]  # others lend only a shape
        positions, checkpointed = _call_path()
        frame.calls[op, positions] += 1
        place = positions, frame.calls[op, positions]
        node = Node(frame.owner, op, index, self.module, place, family, inputs, layer=layer, derived_weight=derived)
        node.reachable = not checkpointed
        if len(given) == 1 and args and args[0] is given[0]:
            rest = args[1:]
            node.replay = lambda x: func(x, *rest, **kwargs)
        self.graph.nodes.append(node)
        if family is Family.MOVE and made[0] is given[0] and not in_place:
            return result  # nothing happened, as with dropout in eval mode
        if family is Family.RELU and in_place:
            result = result.view_as(result)  # another object, to see which of the two the model goes on with
            self.overwritten[given[0]] = node
        self._connect(node, made)
        if isinstance(result, Tensor) and node.outputs:
            self.values[result] = node.outputs[0], _version(result)
        return result

    def _connect(self, node: Node, made: list[Tensor]) -> None:
        variable = any(value.variable for value in node.inputs)
        signs = [value.never_negative for value in node.inputs if value.floating]
        never_negative = node.op in NEVER_NEGATIVE or node.family is Family.RELU
        never_negative |= node.family in KEEP_SIGN and bool(signs) and all(signs)
        depth = max(value.depth for value in node.inputs) + (node.layer is not None)
        parameters = frozenset() if variable else frozenset().union(*(value.parameters for value in node.inputs))
        for value in dict.fromkeys(node.inputs):
            value.consumers.append(node)
        for tensor in made:
            value = Value(tuple(tensor.shape), tensor.is_floating_point(), variable, never_negative, depth)
            value.producer, value.order, value.parameters = node, len(self.graph.nodes), parameters
            node.outputs.append(value)
            self.values[tensor] = value, _version(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _record(model: nn.Module, inputs: Any) -> Graph:
    recorder = _Recorder(model)

    def run(*args: Any, **kwargs: Any) -> None:
        for tensor in tensors_in((args, kwargs)):
            recorder.value_of(tensor).variable = True
        with recorder:
            output = model(*args, **kwargs)
        for tensor in tensors_in(output):
            recorder.value_of(tensor).is_output = True

    wrappers: list[WrappedForward] = list(filter(None, map(as_batch_norm, model.modules())))
    wrappers += [
        _ObservedForward(module, name, recorder)
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    ]
    try:
        call(model, inputs, run)
    finally:
        for wrapper in reversed(wrappers):
            wrapper.remove()
    return recorder.graph


def _record_training(model: nn.Module, inputs: Any) -> Graph | None:
    """The pass in train mode, or None if that needs other inputs, such as a detector's targets."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    for module in model.modules():
        module.training = not isinstance(module, nn.modules.batchnorm._NormBase)  # these refuse a batch of one
    try:
        return _record(model, inputs)
    except Exception:
        return None
    finally:
        for buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.copy_(saved)


def _align(graph: Graph, training: Graph) -> None:
    """Notes where train mode numbers the calls differently, or checkpoints them."""
    by_place = {(node.owner, node.op, node.place): node for node in training.nodes}
    known = {(node.owner, node.op, node.place) for node in graph.nodes}
    unclaimed = {node.site: node for key, node in by_place.items() if key not in known}
    for node in graph.nodes:
        twin = by_place.get((node.owner, node.op, node.place)) or unclaimed.get(node.site)
        if twin is not None:
            node.reachable &= twin.reachable
            node.aliased |= twin.aliased
        if node.owner in training.entered and (twin is None or twin.index != node.index):
            graph.train_index[node.site] = None if twin is None else twin.index
    graph.train_only = set(training.entered) - set(graph.entered)


def observe(model: nn.Module, inputs: Any, in_training_too: bool = True) -> Graph:
    """Leaves the model, its train flags and the random state as they were."""
    device = device_of(model)
    with evaluating(model), torch.random.fork_rng([device] if device and device.type == "cuda" else []):
        try:
            graph = _record(model, inputs)
        except HarnessError:
            raise
        except Exception as error:
            raise ConfigError(f"The model fails on the example inputs: {type(error).__name__}: {error}") from error
        if in_training_too and (training := _record_training(model, inputs)) is not None:
            _align(graph, training)
    return graph
