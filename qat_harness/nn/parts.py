"""A model's repeated parts, such as a transformer's layers: the units in which it is moved, sharded or recomputed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from qat_harness.nn.frames import WrappedForward


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    def is_composite(child: nn.Module) -> bool:
        is_callable = type(child).forward is not nn.Module.forward
        return is_callable and any(each.ndim > 1 for inner in child.children() for each in inner.parameters())

    listed = filter(is_composite, module.children()) if isinstance(module, nn.ModuleList | nn.Sequential) else ()
    kinds = Counter(type(child) for child in listed if not hasattr(child, "input_quantizer"))
    for child in module.children():
        yield from [child] if kinds[type(child)] > 1 else _repeated(child)


def repeated_parts(model: nn.Module) -> list[nn.Module]:
    """The outermost ones, but for those that share a weight with the rest of the model."""
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))

    def stands_alone(part: nn.Module) -> bool:
        own = Counter(each for name, each in part.named_parameters(remove_duplicate=False) if "log_gain" not in name)
        return all(uses[each] == count for each, count in own.items())

    return list(filter(stands_alone, _repeated(model)))


class _Recomputed(WrappedForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.module.training:
            return self.original(*args, **kwargs)
        return checkpoint(lambda *given: self.original(*given, **kwargs), *args, use_reentrant=False)


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Activation checkpointing: the backward pass runs each repeated part again."""
    with ExitStack() as undoing:
        for part in repeated_parts(model):
            undoing.callback(_Recomputed(part).remove)
        yield
