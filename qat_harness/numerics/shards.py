"""Tensors that FSDP has spread over the ranks. Whatever joins one must be called on every rank."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def joined(tensor: Any) -> Any:
    """The whole of a sharded tensor, on the CPU. Anything else stays as it is."""
    return tensor.detach().full_tensor().cpu() if is_sharded(tensor) else tensor


def spread_like(whole: Tensor, like: Any) -> Tensor:
    """For a tensor of which every rank has the whole."""
    if not is_sharded(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


@contextmanager
def unsharded(model: nn.Module) -> Iterator[bool]:
    """The model holds whole copies of its Parameters until the block ends. Yields whether any was sharded."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):  # the root stays whole after a forward
            getattr(module, "reshard")()  # noqa: B009
    places = [
        (module, name, each)
        for module in model.modules()
        for name, each in module._parameters.items()
        if is_sharded(each)
    ]
    wholes = {id(each): nn.Parameter(joined(each).to(each.device)) for *_, each in places if each is not None}
    try:
        for module, name, each in places:
            module._parameters[name] = wholes[id(each)]
        yield bool(places)
    finally:
        for module, name, each in places:
            module._parameters[name] = each
