"""Calling any model on any inputs, without disturbing it."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat_harness.numerics import paging
from qat_harness.numerics.precision import full_float32

DEVICE_KEY = "_computes_on"  # an attribute of each module of a streamed model, whose weights may be elsewhere
Forward = Callable[[nn.Module, Any], Any]
Model = TypeVar("Model")


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs are a tensor, a tuple or list of positional arguments, or a dict of keywords."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}


def device_of(model: nn.Module) -> torch.device | None:
    tensors = chain(model.parameters(), model.buffers())
    return vars(model).get(DEVICE_KEY) or next((tensor.device for tensor in tensors), None)


def call(model: nn.Module, inputs: Any, through: Callable[..., Any] | None = None) -> Any:
    """Calls the model on a copy of the inputs on its own device, so that in-place operations spare the original."""
    paging.release()
    device, given = device_of(model), split_inputs(inputs)
    copies = {id(tensor): tensor.to(device, copy=True) for tensor in tensors_in(given)}  # one given twice stays one
    args, kwargs = map_tensors(lambda tensor: copies.get(id(tensor), tensor), given)
    return (through or model)(*args, **kwargs)


def children_of(value: Any) -> list[tuple[Any, Any]]:
    """What a dict, list, tuple or dataclass holds, by key. Anything else holds nothing."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in fields(value)]
    return []


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested lists, dicts and dataclasses, in order, each with its path."""
    if isinstance(value, Tensor):
        yield name, value
    for key, item in children_of(value):
        yield from named_tensors(item, f"{name}_{key}" if name else str(key))


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """New containers of the same types, in which each of the `named_tensors` is changed, in their order."""
    if isinstance(value, Tensor):
        return change(value)
    changed = {key: map_tensors(change, item) for key, item in children_of(value)}
    if isinstance(value, tuple):
        is_named = hasattr(value, "_fields")
        return type(value)(*changed.values()) if is_named else type(value)(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return changed
    if not (changed or isinstance(value, list | dict)):
        return value
    value = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, list | MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)  # a dataclass may be frozen
    return value


def named_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, named after the parameters of `forward`."""
    parameters = inspect.signature(model.forward).parameters.values()
    known = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return {known[at] if at < len(known) else f"input_{at}": arg for at, arg in enumerate(args)} | kwargs


def named_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Tensor]]:
    return list(named_tensors(named_arguments(model, args, kwargs)))


class _CuttingGraphs(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copied(model: Model, shared: Iterable[Any] = (), pages_out: bool = False) -> Model:
    """A deep copy, but for what is `shared`. It also serves a model that has kept results of its last forward.

    Paged weights stay paged. With `pages_out`, so do those of any large model.
    """
    known = {id(each): each for each in shared}
    if isinstance(model, nn.Module):
        known |= paging.paged_copies(model, known, pages_out)
    with _CuttingGraphs():
        return copy.deepcopy(model, known)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`'s wrapper, or else the one given."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients or TF32. Each module gets its own train flag back."""
    flags = [(module, module.training) for module in model.modules()]
    try:
        with torch.inference_mode(False), torch.no_grad(), full_float32():
            model.eval()
            yield
    finally:
        for module, training in flags:
            module.training = training
