"""What must hold of a model before it is saved, converted or exported."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qat_harness.errors import ConfigError, ExportError
from qat_harness.nn.folding import is_foldable
from qat_harness.nn.simulation import runners
from qat_harness.nn.slots import quantizers, refuse_if_disabled
from qat_harness.numerics.paging import release
from qat_harness.plan import join
from qat_harness.sparsity.masks import mask_plans, regrown
from qat_harness.spec import require_zero
from qat_harness.transform.fit import fitting


def storable(model: nn.Module) -> nn.Module:
    """The model without `torch.compile`'s wrapper, if it is still what its Plan and its masks say."""
    model = fitting(model)
    layers = runners(model)
    for plan in mask_plans(model):
        runner = layers.get(plan.layer)
        if runner is not None and plan.skipped is None and plan.weight in runner.weights:
            require_zero(runner.quantizer(plan.weight).spec)
        if count := regrown(model.get_submodule(plan.layer), plan.weight):
            raise ConfigError(
                f"{count} pruned values of {join(plan.layer, plan.weight)} are no longer zero. "
                "Call qh.keep_masks(model, optimizer) before training, or qh.prune again now."
            )
    return model


def _extremes(tensor: Tensor) -> Tensor:
    """They show any NaN or Inf, and take no memory."""
    if tensor.numel() == 0 or not tensor.is_floating_point():
        return tensor
    found = torch.stack(tensor.detach().aminmax())
    release(tensor)
    return found


def _bad_tensors(model: nn.Module) -> Iterator[str]:
    """A Parameter may hold Inf on purpose, as a table of forbidden transitions does, unless it is quantized."""
    must_be_finite: dict[str, Tensor | None] = {}
    for name, runner in runners(model).items():
        must_be_finite |= {join(name, each): runner.layer._parameters.get(each) for each in (*runner.weights, "bias")}
    for name, module in model.named_modules():
        if is_foldable(module):
            must_be_finite |= dict(module.named_buffers(name, recurse=False))
    yield from (name for name, parameter in model.named_parameters() if _extremes(parameter).isnan().any())
    yield from (
        name for name, each in must_be_finite.items() if each is not None and not _extremes(each).isfinite().all()
    )
    for quantizer in quantizers(model):
        if quantizer.amax is not None and not quantizer.amax.isfinite().all():
            yield f"The range of {quantizer.name}"
        elif quantizer.amax is not None and not all(each.isfinite().all() for each in quantizer.buffers()):
            yield f"The state of {quantizer.name}"


def deployable(model: nn.Module) -> nn.Module:
    """The `storable` model, if its numbers are finite and its quantizers are at work."""
    refuse_if_disabled(model)
    if (name := next(_bad_tensors(model), None)) is not None:
        raise ExportError(f"{name} holds NaN or Inf. If training diverged, go back to an earlier checkpoint.")
    return storable(model)
