"""Reaches the functional calls (`+`, `cat`, `F.relu`) in a module's forward without changing its code.

A module that owns sites has its `forward` wrapped so that it runs in a frame. Inside, a `TorchFunctionMode` counts
the calls of each operation, and hands the planned ones to their handlers.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import assume_constant_result
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from qat_harness.errors import HarnessWarning

Function = Callable[..., Any]
Handler = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]
Handlers = dict[str, dict[int, Handler]]  # by operation, then by the number of the call

_SPELLINGS = {
    **{f"{side}{op}": op for op in ("add", "sub", "mul", "div", "pow", "matmul") for side in "ri"},
    **{f"{side}truediv": "div" for side in ("", "r", "i")},
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    **dict.fromkeys(("divide", "true_divide"), "div"),
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "clip": "clamp",
}
_TRANSPARENT_MODULES = {
    f"torch.nn.modules.{name}" for name in "activation pooling padding dropout flatten upsampling batchnorm".split()
}


@assume_constant_result  # torch.compile cannot read the name of a tensor method
def _name(func: Function) -> str:
    return getattr(func, "__name__", "")


def op_name(func: Function) -> str:
    """One name for the function, method, operator and in-place spellings of an operation."""
    name = _name(func).strip("_")
    return _SPELLINGS.get(name, name)


def is_in_place(func: Function, kwargs: dict[str, Any]) -> bool:
    name = _name(func)
    if name.endswith("__"):
        return name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "__setitem__")
    return name.endswith("_") or bool(kwargs.get("inplace"))


def operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call is given, directly or in a list."""
    items = [each for item in (*args, *kwargs.values()) for each in (item if type(item) in (list, tuple) else [item])]
    return [item for item in items if isinstance(item, Tensor)]


def is_counted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Arithmetic on indices and shapes is not counted: it often differs between eager runs and export."""
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():  # nearly always, and quick to see
        return True
    return any(tensor.is_floating_point() for tensor in operands(args, kwargs))


def is_transparent(module: nn.Module) -> bool:
    """Whether a module's calls count as its caller's: `self.relu(x)` is then the same site as `F.relu(x)`."""
    return type(module).__module__ in _TRANSPARENT_MODULES and not isinstance(module, nn.MultiheadAttention)


def needs_frame(module: nn.Module) -> bool:
    """Even with no sites of its own, since its calls would else be counted as its caller's."""
    has_forward = type(module).forward is not nn.Module.forward and not isinstance(module, torch.jit.ScriptModule)
    return has_forward and not is_transparent(module)


class _Current(threading.local):
    def __init__(self) -> None:
        self.handlers: Handlers = {}
        self.counts: dict[str, int] = {}
        self.is_open = False
        self.intercepting = False
        self.in_folded_norm = False


_current = _Current()


def _unchanged(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


class _Intercept(TorchFunctionMode):
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handlers = _current.handlers
        if not (handlers or _current.in_folded_norm):
            return func(*args, **kwargs)
        op = op_name(func)
        if op == "batch_norm" and _current.in_folded_norm:
            func = _unchanged
        if op in handlers and is_counted(args, kwargs):
            index = _current.counts.get(op, 0)
            _current.counts[op] = index + 1
            if index in handlers[op]:
                return handlers[op][index](func, args, kwargs)
        return func(*args, **kwargs)


def _unwatched(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Leaves the mode for a while, in which even a look at a tensor's shape is a Python call."""
    if torch.compiler.is_compiling() or type(_get_current_function_mode()) is not _Intercept:
        return function(*args, **kwargs)
    mode, _current.intercepting = _pop_mode(), False
    try:
        return function(*args, **kwargs)
    finally:
        _push_mode(mode)


def in_frame(handlers: Handlers, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` in a frame of its own. With no handlers, that only hides its calls from the outer frame."""
    outer = _current.handlers, _current.counts, _current.is_open, _current.intercepting
    _current.handlers, _current.counts, _current.is_open = handlers, {}, True
    try:
        if not handlers and _current.intercepting and not _current.in_folded_norm:
            return _unwatched(function, args, kwargs)
        if not handlers or _current.intercepting:
            return function(*args, **kwargs)
        _current.intercepting = True
        with _Intercept():
            return function(*args, **kwargs)
    finally:
        _current.handlers, _current.counts, _current.is_open, _current.intercepting = outer


class WrappedForward:
    """Stands as one module's `forward`, with its signature. Unlike a hook it also serves `module.forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Function | None = module.__dict__.get("forward")
        module.forward = self

    @property
    def original(self) -> Function:
        return self.replaced or functools.partial(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return (self.replaced or type(self.module).forward).__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def remove(self) -> None:
        if self.replaced is None:
            del self.module.forward
        else:
            self.module.forward = self.replaced


@dataclass
class Owner:
    """A module with quantized calls. They are passed by if other code than its forward runs its children."""

    name: str
    calls: list[str]
    has_warned: bool = False

    def warn_once(self) -> None:
        is_recomputing = torch._C._current_graph_task_id() != -1  # activation checkpointing does so in the backward
        if self.has_warned or is_recomputing:
            return
        self.has_warned = True
        owner = repr(self.name) if self.name else "the model"
        warnings.warn(
            f"A part of {owner} was called outside its forward, where {', '.join(self.calls)} cannot be reached and "
            f"stay float. To compute what is deployed, call {owner} itself.",
            HarnessWarning,
            stacklevel=3,
        )


class FramedForward(WrappedForward):
    """`within` holds the owners above the module."""

    def __init__(
        self,
        module: nn.Module,
        handlers: Handlers,
        train_handlers: Handlers | None = None,
        within: Iterable[Owner] = (),
    ) -> None:
        super().__init__(module)
        self.handlers, self.within = handlers, tuple(within)
        self.train_handlers = handlers if train_handlers is None else train_handlers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (_current.is_open or torch.compiler.is_compiling()):
            for owner in self.within:
                owner.warn_once()
        return in_frame(self.train_handlers if self.module.training else self.handlers, self.original, *args, **kwargs)


class FoldedForward(WrappedForward):
    """For a BatchNorm that has been folded: its normalisation does nothing, but still counts as its caller's site."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        intercepting = _current.intercepting
        _current.intercepting = _current.in_folded_norm = True
        try:
            with nullcontext() if intercepting else _Intercept():
                return self.original(*args, **kwargs)
        finally:
            _current.intercepting, _current.in_folded_norm = intercepting, False
