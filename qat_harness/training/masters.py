"""Weights that train are held in memory and in float32, since most steps are too small for bfloat16 to show."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qat_harness.numerics.paging import is_paged, release


def _floats(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: each for name, each in named if each.dtype == torch.bfloat16 or is_paged(each)}


def make_masters(model: nn.Module) -> None:
    for each in _floats(model).values():
        each.data = each.data.to(torch.promote_types(each.dtype, torch.float32), copy=True)
        release()


@contextmanager
def with_masters(model: nn.Module) -> Iterator[None]:
    types = {name: each.dtype for name, each in _floats(model).items()}
    make_masters(model)
    yield
    for name, each in (*model.named_parameters(), *model.named_buffers()):
        if name in types:
            each.data = each.data.to(types[name])
