"""peft's LoRA adapters around quantized layers. The quantizer sees `W + BA`, so that merging changes no code."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from qat_harness.errors import ConfigError, HarnessWarning
from qat_harness.nn.frames import WrappedForward, in_frame
from qat_harness.numerics import paging
from qat_harness.plan import MASK


def is_lora(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.tuners.lora.")


def _wrappers(model: nn.Module) -> dict[str, Any]:
    """peft's LoRA layers, and the holders of its `modules_to_save`."""
    return {
        name: each
        for name, each in model.named_modules()
        if (is_lora(each) and "base_layer" in each._modules) or "modules_to_save" in each._modules
    }


def _active(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    names = [name for name in wrapper.active_adapters if name in wrapper.r]
    if any(name in wrapper.lora_variant or wrapper.lora_bias[name] for name in names):
        raise ConfigError("Only plain LoRA merges into a quantized weight. Leave use_dora, lora_bias and the like off.")
    return names


class _MaskedDelta:
    """Stands as a wrapper's `get_delta_weight`, so that peft's own merge keeps pruned weights at zero too."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __call__(self, name: str) -> Tensor:
        delta = type(self.wrapper).get_delta_weight(self.wrapper, name)
        mask = self.wrapper.base_layer._buffers.get(MASK.format("weight"))
        return delta if mask is None else delta * mask


def _with_deltas(wrapper: Any, weight: Tensor, sign: int = 1) -> Tensor:
    """In the arithmetic of peft's merge."""
    with torch.autocast(weight.device.type, enabled=False):
        for name in _active(wrapper):
            weight = weight.add(_MaskedDelta(wrapper)(name), alpha=sign).to(weight.dtype)
    return weight


class _Adapted(WrappedForward):
    """The backward pass makes the weight again, or autograd would hold a second copy of each."""

    def _run(self, x: Tensor) -> Tensor:
        layer: Any = self.module.base_layer
        weight = _with_deltas(self.module, layer.weight)
        if paging.is_paged(layer.weight):
            paging.release(layer.weight)
            paging.return_free_memory()  # which the activations that are kept would cut into useless pieces
        return functional_call(layer, {"weight": weight}, x)

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        wrapper: Any = self.module
        if not (names := _active(wrapper)):
            return self.original(x, *args, **kwargs)
        if wrapper.training and any(getattr(wrapper.lora_dropout[name], "p", 0) for name in names):
            warnings.warn("lora_dropout has no effect: the quantizer sees W + BA.", HarnessWarning, stacklevel=1)
        if not torch.is_grad_enabled():
            return in_frame({}, self._run, x)
        return in_frame({}, checkpoint, self._run, x, use_reentrant=False, preserve_rng_state=False)


def _adapt(wrapper: nn.Module, name: str, layer: nn.Module | None) -> None:
    """torch calls it whenever a module is given a child, which is the only sign of peft wrapping a quantized layer."""
    if name != "base_layer" or layer is None or not is_lora(wrapper) or "get_delta_weight" in vars(wrapper):
        return
    if vars(layer).keys() & {"runner", "forward", "_mask_plans"}:
        _Adapted(wrapper)
        vars(wrapper)["get_delta_weight"] = _MaskedDelta(wrapper)


nn.modules.module.register_module_module_registration_hook(_adapt)


@contextmanager
def _merged_layer(wrapper: Any) -> Iterator[nn.Module]:
    if not is_lora(wrapper):
        kept = [wrapper.modules_to_save[name] for name in wrapper.active_adapters if name in wrapper.modules_to_save]
        yield wrapper.original_module if wrapper.disable_adapters or not kept else kept[0]
        return
    layer, own = wrapper.base_layer, wrapper.base_layer.weight
    with torch.no_grad():
        whole = _with_deltas(wrapper, own)
    if not torch.equal(whole, own):
        layer.weight = nn.Parameter(whole, own.requires_grad)
    del whole
    version = layer.weight._version
    try:
        yield layer
    finally:
        if layer.weight is not own and layer.weight._version != version:
            with torch.no_grad():
                own.copy_(_with_deltas(wrapper, layer.weight, -1))
        layer.weight = own
        _adapt(wrapper, "base_layer", layer)


@contextmanager
def merged(model: Any) -> Iterator[Any]:
    """The model as peft's `merge_and_unload` would leave it, until the block ends. Changes to it are kept."""
    if not isinstance(model, nn.Module) or not (wrappers := _wrappers(model)):
        yield model
        return
    with ExitStack() as undoing:
        for name, wrapper in wrappers.items():
            model.set_submodule(name, undoing.enter_context(_merged_layer(wrapper)))
            undoing.callback(model.set_submodule, name, wrapper)
        yield getattr(model, "get_base_model", lambda: model)()


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """For good, and in place."""
    for name, wrapper in _wrappers(model).items():
        wrapper.base_layer.weight.copy_(_with_deltas(wrapper, wrapper.base_layer.weight))
        model.set_submodule(name, wrapper.base_layer)
