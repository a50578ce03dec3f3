"""What runs at a site: a weighted layer's torch function, or an operation between quantizers."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from qat_harness.nn.attention import attention_call
from qat_harness.nn.frames import Function, WrappedForward, in_frame, is_in_place, op_name, operands
from qat_harness.nn.quantizer import TensorQuantizer, spent_on
from qat_harness.nn.simulation import QuantizedLayer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_MAKE_NEW_TENSORS = "batch_norm", "add"  # and keep no result for their gradients


def take(names: tuple[str, ...], args: Args, kwargs: Kwargs) -> tuple[list[Any], Args, Kwargs]:
    """A call's leading arguments, however they were passed (None if not), and the rest."""
    rest = dict(kwargs)
    leading = [args[index] if index < len(args) else rest.pop(name, None) for index, name in enumerate(names)]
    return leading, args[len(names) :], rest


def _linear_call(layer: QuantizedLayer, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    (x, weight, bias), _, _ = take(("input", "weight", "bias"), args, kwargs)
    return layer.runner.linear(x, "input_quantizer", "weight", weight, bias)


def _addmm_call(layer: QuantizedLayer, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    bias, x, weight = args
    return layer.runner.linear(x, "input_quantizer", "weight", weight, bias)


def _conv_call(layer: QuantizedLayer, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    (x, weight, bias), args, kwargs = take(("input", "weight", "bias"), args, kwargs)
    return layer.runner.conv(func, x, weight, bias, *args, **kwargs)


def _embedding_call(layer: QuantizedLayer, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    (indices, weight), args, kwargs = take(("input", "weight"), args, kwargs)
    return layer.runner.embedding(indices, weight, *args, **kwargs)


def _recurrent_call(layer: Any, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The arguments are `(input, state, weights, ...)`, or `(data, batch_sizes, state, weights, ...)` when packed."""
    at = 2 if isinstance(args[3], bool) else 3
    weights = [
        layer.runner.weight(name, tensor) if name in layer.runner.weights else tensor
        for name, tensor in zip(layer._flat_weights_names, args[at], strict=True)
    ]
    return func(layer.input_quantizer(args[0]), *args[1:at], weights, *args[at + 1 :], **kwargs)


LAYER_CALLS: dict[str, Callable[[Any, Function, Args, Kwargs], Any]] = {
    "linear": _linear_call,
    "addmm": _addmm_call,
    "embedding": _embedding_call,
    "multi_head_attention_forward": attention_call,
    **{f"{conv}{rank}d": _conv_call for conv in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent_call),
}


class LayerCall:
    """Computes a layer whose own code, or whose parent's, calls its torch function."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return LAYER_CALLS[op_name(func)](self.layer, func, args, kwargs)


def _replaced(item: Any, tensors: Iterator[Tensor]) -> Any:
    if type(item) in (list, tuple):
        return type(item)(next(tensors) if isinstance(each, Tensor) else each for each in item)
    return next(tensors) if isinstance(item, Tensor) else item


def relu_kind(func: Function, args: Args, kwargs: Kwargs) -> int:
    """1 for a ReLU, 6 for a ReLU6, and 0 for any other call."""
    op = op_name(func)
    if op == "hardtanh":
        (_, *bounds), _, _ = take(("input", "min_val", "max_val"), args, kwargs)
        return 6 if bounds == [0, 6] else 0
    return 6 if op == "relu6" else int(op == "relu")


class ReluCall:
    """The one way from a ReLU to the quantizer in `holder`'s `slot`, which does the ReLU in its own pass if it can.

    The site's result is quantized if it `has_output`. If not, a layer quantizes it later, and this changes no value.
    """

    def __init__(self, holder: nn.Module, slot: str, has_output: bool, needs_float: bool) -> None:
        self.holder, self.slot = holder, slot
        self.has_output, self.needs_float = has_output, needs_float

    def __call__(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        quantizer, x = getattr(self.holder, self.slot), operands(args, kwargs)[0]
        if not self.needs_float:
            return spent_on(quantizer, x, relu=True) if is_in_place(func, kwargs) else quantizer(x, relu=True)
        y = None
        if type(quantizer).forward is TensorQuantizer.forward and (relu := relu_kind(func, args, kwargs)):
            y = quantizer.rectify(x, relu, is_in_place(func, kwargs))
        if y is None:
            y = func(*args, **kwargs)
        return quantizer(y) if self.has_output else y


class OperationCall:
    """Quantizes an operation's operands and result, with the quantizers that `holder` has under the given names."""

    def __init__(self, holder: nn.Module, inputs: tuple[str | None, ...], output: str | None) -> None:
        self.holder, self.inputs, self.output = holder, inputs, output

    def __call__(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        given = operands(args, kwargs) if self.inputs else []
        if given and len(given) == len(self.inputs):  # another branch of the forward may make another call here
            quantized = [
                getattr(self.holder, slot)(x) if slot and x.is_floating_point() else x
                for slot, x in zip(self.inputs, given, strict=True)
            ]
            if is_in_place(func, kwargs) and quantized[0] is not given[0]:
                quantized[0] = given[0].copy_(quantized[0])
            tensors = iter(quantized)
            args = tuple(_replaced(item, tensors) for item in args)
            kwargs = {key: _replaced(item, tensors) for key, item in kwargs.items()}
        y = func(*args, **kwargs)
        if self.output is None:
            return y
        quantizer = getattr(self.holder, self.output)
        is_new = op_name(func) in _MAKE_NEW_TENSORS and not is_in_place(func, kwargs)
        return spent_on(quantizer, y) if is_new else quantizer(y)


class QuantizedForward(WrappedForward):
    """Runs a module's own forward on its quantized first input, with its quantized weights in place of its own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs, weights = in_frame({}, self._quantize, args, kwargs)
        # A converted layer keeps stand-ins for its weights among its buffers.
        parameters: Any = self.module._buffers if weights.keys() & self.module._buffers else self.module._parameters
        originals = {name: parameters[name] for name in weights}
        parameters.update(weights)
        try:
            return self.original(*args, **kwargs)
        finally:
            parameters.update(originals)

    def _quantize(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, Kwargs]:
        layer: Any = self.module
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()), None)
        if first is not None:
            quantized = layer.input_quantizer(first)
            args = tuple(quantized if item is first else item for item in args)
            kwargs = {key: quantized if item is first else item for key, item in kwargs.items()}
        weights = layer.runner.weights if hasattr(layer, "runner") else {}
        return args, kwargs, {name: layer.runner.weight(name, getattr(layer, name)) for name in weights}
