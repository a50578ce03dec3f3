"""Finding a model's quantizers, and standing something else in their slots for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor, nn

from qat_harness.nn.quantizer import TensorQuantizer


def slots(model: nn.Module) -> dict[str, TensorQuantizer]:
    """Every slot with its quantizer. A shared quantizer appears under each of its slots."""
    return {
        f"{path}.{name}" if path else name: child
        for path, holder in model.named_modules()
        for name, child in holder._modules.items()
        if isinstance(child, TensorQuantizer)
    }


def quantizers(model: nn.Module) -> list[TensorQuantizer]:
    """Each enabled quantizer once."""
    return [module for module in model.modules() if isinstance(module, TensorQuantizer) and module.enabled]


@contextmanager
def swapped(model: nn.Module, stand_in: Callable[[str, TensorQuantizer], nn.Module]) -> Iterator[None]:
    """Puts `stand_in(slot, quantizer)` in each slot until the block ends."""
    originals = slots(model)
    try:
        for slot, quantizer in originals.items():
            model.set_submodule(slot, stand_in(slot, quantizer))
        yield
    finally:
        for slot, quantizer in originals.items():
            model.set_submodule(slot, quantizer)


class Bypass(nn.Module):
    """Stands in a quantizer's slot, and rounds nothing."""

    def __init__(self, quantizer: TensorQuantizer) -> None:
        super().__init__()
        self.prepared = quantizer.prepared

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        return self.prepared(x.relu() if relu else x)


def bypassed(model: nn.Module) -> AbstractContextManager[None]:
    """The model computes in float until the block ends."""
    return swapped(model, lambda _, quantizer: Bypass(quantizer))
