"""For a model that is larger than its GPU: each repeated part's weights are there only while that part is in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qat_harness.nn.calling import DEVICE_KEY
from qat_harness.nn.frames import WrappedForward
from qat_harness.nn.parts import repeated_parts
from qat_harness.numerics import paging


@dataclass
class _Visit:
    home: Tensor
    version: int
    users: int = 0  # passes wait inside a part, each in its own thread


_VISITS = WeakIdKeyDictionary()  # by weight


def _arrive(weight: nn.Parameter, device: torch.device) -> None:
    if weight not in _VISITS:
        _VISITS[weight] = _Visit(weight.data, weight._version)
        weight.data = weight.data.to(device)
    _VISITS[weight].users += 1


def _leave(weight: nn.Parameter) -> None:
    visit = _VISITS[weight]
    visit.users -= 1
    if not visit.users:
        if weight._version != visit.version:
            visit.home.copy_(weight.data)
        weight.data = _VISITS.pop(weight).home
        paging.release(weight)


@contextmanager
def resident(module: nn.Module) -> Iterator[None]:
    """For work on a module's weights outside its forward. Changes go back with them."""
    arrived = []
    try:
        if (device := vars(module).get(DEVICE_KEY)) is not None:
            with torch._C.DisableTorchFunction():  # these are no calls of the model's
                for weight in (each for each in paging.weights(module) if each in _VISITS or each.device != device):
                    _arrive(weight, device)
                    arrived.append(weight)
        yield
    finally:
        with torch._C.DisableTorchFunction():
            for weight in arrived:
                _leave(weight)


class _Streamed(WrappedForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with resident(self.module):
            return self.original(*args, **kwargs)


def stream(model: nn.Module, device: torch.device) -> nn.Module:
    """Moves all else to the device for good."""
    parts = repeated_parts(model)
    homes = {weight: weight.data for part in parts for weight in paging.weights(part)}
    for weight in homes:
        weight.data = weight.new_empty(0)
    model.to(device)
    for weight, home in homes.items():
        weight.data = home
    for module in model.modules():
        vars(module)[DEVICE_KEY] = device
    for part in parts:
        _Streamed(part)
    return model


def unstreamed(model: nn.Module) -> nn.Module:
    """After this it goes wherever it is moved, whole."""
    for module in model.modules():
        vars(module).pop(DEVICE_KEY, None)
    return model


def placed(model: nn.Module, device: torch.device) -> nn.Module:
    """On the device, where that leaves room for a float twin and for work. Else it is streamed."""
    if DEVICE_KEY in vars(model):
        return model
    if device.type != "cuda" or 3 * paging.weight_bytes(model) <= torch.cuda.mem_get_info(device)[1]:
        return model.to(device)
    return stream(model, torch.device("cuda", torch.cuda.current_device()))
