"""The one driver of calibration, for `qh.calibrate` and for the pipeline."""

import pkgutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.calibration import ranks
from qat_harness.calibration.blocks import blocks
from qat_harness.calibration.collecting import SlotStatistics, collect, needs_histograms
from qat_harness.calibration.fidelity import Fidelity
from qat_harness.calibration.remedies import warning_if_far
from qat_harness.calibration.sample import Sample
from qat_harness.errors import CalibrationError, ConfigError, HarnessWarning
from qat_harness.methods import METHODS, MethodKeys
from qat_harness.methods.base import Method
from qat_harness.nn.adapters import merged
from qat_harness.nn.calling import Forward, copied, device_of, evaluating, map_tensors
from qat_harness.nn.simulation import runners
from qat_harness.nn.slots import quantizers, refuse_if_disabled
from qat_harness.nn.streaming import resident
from qat_harness.numerics.paging import make_writable
from qat_harness.transform.fit import fitting

Gather = Callable[[], SlotStatistics]
_RANGES = ("_amax", "_amin", "_follows")  # which the float model never reads


def chosen_methods(model: nn.Module, keys: Mapping[str, Any]) -> dict[str, Method]:
    """Those that the keys ask for. One that could do nothing for this model's quantized layers is refused."""
    values, chosen = MethodKeys.parse(keys).plain(), {}
    layers = runners(model).values()
    for name, row in METHODS.items():
        method_type = pkgutil.resolve_name(f"{__package__}.{row.method}")
        if not (setting := method_type.setting_for(model, values.get(name, True))):
            continue
        if layers and not any(map(method_type.serves, layers)):
            raise ConfigError(f"{name} would have no effect: it needs {method_type.needs}, and the model has none.")
        chosen[name] = method_type(setting)
    return chosen


class Calibration:
    """Call `observe`, then `fit`. `keys` are those of the methods' table."""

    statistics: SlotStatistics

    def __init__(
        self, model: nn.Module, batches: Iterable[Any], forward: Forward | None, keys: Mapping[str, Any]
    ) -> None:
        refuse_if_disabled(model)
        if (device := device_of(model)) is not None and device.type == "mps":
            raise CalibrationError("MPS has no float64, which calibration needs. Move the model to the CPU.")
        self.model, self.forward = model, forward
        self.methods = chosen_methods(model, keys)
        over_ranks = ranks.in_group()
        if any(method.rereads_batches for method in self.methods.values()):
            batches = list(batches)
            if over_ranks:  # such methods change the model, which must come out the same on every rank
                batches = [batch for own in ranks.gathered(map_tensors(Tensor.cpu, batches)) for batch in own]
                over_ranks = False
        self.batches = batches
        self.sample = Sample(forward, over_ranks)

    @property
    def preparations(self) -> dict[str, Any]:
        """The settings of the methods that the statistics depend on."""
        return {name: method.setting for name, method in self.methods.items() if method.uses("prepare")}

    @torch.no_grad()
    def observe(self, cache: Callable[[Gather], SlotStatistics] | None = None) -> None:
        """Gathers the statistics in one pass. A `cache` may have them already, and gets some that serve any recipe."""
        if self.preparations:
            make_writable(self.model)
        for method in self.methods.values():
            method.prepare(self)

        def gather() -> SlotStatistics:
            histograms = cache is not None or needs_histograms(self.model)
            found = collect(self.model, self.sample.kept_from(self.batches), self.forward, histograms)
            return ranks.summed({slot: each.cpu() for slot, each in found.items()}) if self.sample.over_ranks else found

        self.statistics = gather() if cache is None else cache(gather)

    def fit(self) -> None:
        """Lets each method work on the model, and then on its blocks."""
        self.sample.complete(self.model, self.batches)
        for method in self.methods.values():
            if method.rereads_batches and (method.uses("on_model") or method.uses("on_block")):
                _ = self.reference
                make_writable(self.model)
            with torch.no_grad():
                method.on_model(self)
            if method.uses("on_block"):
                walk = blocks(self.model, self.reference, list(self.batches), self.forward)
                with evaluating(self.model), closing(walk):
                    for block in walk:
                        with resident(block.runner.layer):
                            method.on_block(block)

    @cached_property
    def reference(self) -> nn.Module:
        """A copy of the model from before the first method that changes what the float model computes."""
        ranges = [buffer for each in quantizers(self.model) for name, buffer in each.named_buffers() if name in _RANGES]
        return copied(self.model, ranges, pages_out=True)

    def fidelity(self) -> Fidelity:
        return Fidelity(self.model, self.sample, vars(self).get("reference"))

    def warning(self) -> str | None:
        """What to tell the user, if the fitted model is far from the float one."""
        try:
            return warning_if_far(self.fidelity())
        except CalibrationError:  # rounding sent the sample down a branch with no ranges, which has been named already
            return None


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None = None,
    *,
    awq: bool = False,
    gptq: bool = False,
    blockwise: int = 0,
    adaround: int = 0,
    bias_correction: bool = False,
    **other_methods: Any,
) -> Any:
    """Sets every static quantizer's range, each with its own calibrator, and returns the model.

    Each batch is a tensor, a tuple of arguments or a dict of keywords. For any other shape pass
    `forward(model, batch)`. BatchNorm statistics and train flags stay as they are.

    The first 16 samples are kept and run a few more times, to settle the keys that the config left unset, and to
    compare the result with the float model. If that is far off, a `HarnessWarning` says where, and what to try.

    The methods run in the order of their keywords, and change Parameters. `awq` stretches the weights that meet large
    inputs. `gptq` makes each layer's rounding errors cancel. `blockwise` trains each repeated part of the model, and
    `adaround` each layer's rounding, for so many steps. `bias_correction` changes the bias, or the mean of the
    BatchNorm that folds into the layer. These and `activation.smooth` hold the batches in memory.

    In a `torch.distributed` group every rank must call it. Each gets the ranges of all ranks' batches together.

    >>> images = torch.randn(32, 3, 8, 8)
    >>> model = qh.quantize(nn.Conv2d(3, 8, 3), "int8_per_channel", images[:2])
    >>> qh.calibrate(model, images.split(16)).weight_quantizer.amax.shape
    torch.Size([8])
    """
    if isinstance(batches, Tensor):
        raise CalibrationError("`batches` is one tensor. Pass an iterable of batches, such as [x] or x.split(64).")
    keys: dict[str, Any] = {"awq": awq, "gptq": gptq, "blockwise": blockwise, "adaround": adaround}
    keys |= {"bias_correction": bool(bias_correction)} | other_methods
    with merged(model) as plain:
        calibration = Calibration(fitting(plain), batches, forward, keys)
        calibration.observe()
        calibration.fit()
        if (warning := calibration.warning()) is not None:
            warnings.warn(warning, HarnessWarning, stacklevel=2)
    return model
