"""pytorch-quantization's `TensorQuantizer`: its switches and stored form, over the core's quantizer."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.compat.pytorch_quantization.calib import HistogramCalibrator, MaxCalibrator
from qat_harness.compat.pytorch_quantization.calib.max import Axis, kept_axes, reduce_amax
from qat_harness.compat.pytorch_quantization.nn.modules.clip import Clip
from qat_harness.compat.pytorch_quantization.tensor_quant import QuantDescriptor, fake_tensor_quant, tensor_quant
from qat_harness.errors import ExportError, HarnessWarning
from qat_harness.formats.integer import Integer
from qat_harness.nn import quantizer as core
from qat_harness.numerics.granularity import Granularity
from qat_harness.numerics.grid import Grid, grid_for
from qat_harness.plan import Layout
from qat_harness.spec import QuantSpec

__all__ = ["TensorQuantizer"]

_BUFFERS = ("_amax", "_pre_quant_scale")  # each exists only once it has a value


def _setting(name: str) -> Any:
    """A public name for a private attribute; scripts assign to both."""
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class TensorQuantizer(core.TensorQuantizer):
    """With no amax it uses each input's own range. Its `amax` is shaped to broadcast, and `axis` is a stored axis."""

    equalizes = paired = False
    moves = True  # scripts may calibrate at any time
    # The adapter's layers compute with their own tensors, so their replicas do too.
    _replicate_for_data_parallel = nn.Module._replicate_for_data_parallel  # type: ignore[assignment]
    use_fb_fake_quant = False  # scripts set this before exporting; Q/DQ nodes are written either way
    num_bits, axis, unsigned, narrow_range, fake_quant = map(
        _setting, ("_num_bits", "_axis", "_unsigned", "_narrow_range", "_fake_quant")
    )

    def __init__(
        self,
        quant_desc: QuantDescriptor | None = None,
        disabled: bool = False,
        if_quant: bool = True,
        if_clip: bool = False,
        if_calib: bool = False,
    ) -> None:
        nn.Module.__init__(self)  # the core's state has another form, so what the core reads is derived below
        desc = quant_desc or QuantDescriptor()
        self.name, self.layout, self.channel_axis, self.log_gain = core.UNNAMED, None, -1, None
        self._rank: int | None = None  # of the weight, if it quantizes a layer's
        self._axis: Axis = desc.axis
        self._num_bits, self._unsigned, self._narrow_range = desc.num_bits, desc.unsigned, desc.narrow_range
        self._fake_quant, self._scale_amax, self._learn_amax = desc.fake_quant, desc.scale_amax, desc.learn_amax
        self._disabled, self._if_quant, self._if_calib, self._if_clip = disabled, if_quant, if_calib, False
        self.scale: Tensor | None = None  # of the last call, unless it is fake
        calibrator = HistogramCalibrator if desc.calib_method == "histogram" else MaxCalibrator
        self._calibrator: Any = calibrator(desc.num_bits, desc.axis, desc.unsigned)
        if desc.amax is not None:
            self.amax = desc.amax
        if desc.learn_amax:
            start = 1.0 if desc.amax is None else float(desc.amax)
            self.clip = Clip(-start, start, learn_min=True, learn_max=True)
        if desc.learn_amax or if_clip:
            self.enable_clip()

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts assign to the buffers directly, before those exist too."""
        if name not in _BUFFERS:
            super().__setattr__(name, value)
            return
        self._buffers.pop(name, None)
        if value is not None:
            self._store(name, value)

    def bind(self, weight: Tensor, layout: Layout) -> None:
        """Makes it the quantizer of this weight, so that the core can store that as integers."""
        self.layout, self._rank = layout.changed(groups=1), weight.ndim

    def enable(self) -> None:
        self._disabled = False

    def disable(self) -> None:
        self._disabled = True

    def enable_quant(self) -> None:
        self._if_quant = True

    def disable_quant(self) -> None:
        self._if_quant = False

    def enable_calib(self) -> None:
        if self._calibrator is None:
            raise ValueError("Calibrator was not created, cannot enable calibration.")
        self._if_calib = True

    def disable_calib(self) -> None:
        self._if_calib = False

    def enable_clip(self) -> None:
        if not self._learn_amax:
            raise ValueError("learn_amax is False. Cannot enable clip.")
        self._if_clip = True
        self.clip.requires_grad_(True)

    def disable_clip(self) -> None:
        self._if_clip = False
        self.clip.requires_grad_(False)

    def _store(self, name: str, value: Any, reshape: bool = False) -> None:
        """Sets a buffer that may not exist yet."""
        if value is None:
            raise ValueError(f"Setting {name[1:]} to None is meaningless.")
        old = self._buffers.get(name)
        with torch.inference_mode(False):
            new = torch.as_tensor(value).detach().to(None if old is None else old.device, torch.float32, copy=True)
        if old is not None and old.shape != new.shape and not reshape:
            raise RuntimeError(f"Changing shape when setting {name[1:]} is not allowed.")
        self.register_buffer(name, new)

    @property
    def amax(self) -> Tensor | None:
        return self._buffers.get("_amax")

    @amax.setter
    def amax(self, value: Any) -> None:
        self._store("_amax", value)

    @property
    def is_enabled(self) -> bool:
        return not self._disabled

    @property
    def maxbound(self) -> int:
        return self.spec.code_range[1]

    @property
    def step_size(self) -> Tensor | None:
        return None if self.amax is None else self.amax / self.maxbound

    def load_calib_amax(self, *args: Any, strict: bool = True, **kwargs: Any) -> None:
        """The arguments are the calibrator's, such as `"percentile", percentile=99.9`."""
        if (amax := self._calibrator.compute_amax(*args, **kwargs)) is not None:
            self._store("_amax", amax, reshape=True)
        elif strict:
            raise RuntimeError(
                "Calibrator returned None: it has seen no tensor. Pass strict=False to go on without amax."
            )
        else:
            warnings.warn(
                "A calibrator has seen no tensor, so its quantizer is left as it was.", HarnessWarning, stacklevel=2
            )

    def init_learn_amax(self) -> None:
        if not self._learn_amax or self.amax is None:
            raise RuntimeError("init_learn_amax needs learn_amax=True and an amax.")
        self.clip.clip_value_min.data.copy_(-self.amax.max())
        self.clip.clip_value_max.data.copy_(self.amax.max())

    def _fixed_amax(self) -> Tensor | None:
        if self._learn_amax:
            return torch.maximum(-self.clip.clip_value_min, self.clip.clip_value_max).detach()
        return None if self.amax is None else self.amax * (self._scale_amax or 1)

    def _amax_for(self, inputs: Tensor) -> Tensor:
        if (amax := self._fixed_amax()) is None:
            return reduce_amax(inputs, self._axis) * (self._scale_amax or 1)
        axes = kept_axes(self._axis, inputs.ndim)
        return Granularity(axes[0]).spread(amax, inputs) if amax.ndim == 1 and len(axes) == 1 else amax

    def prepared(self, x: Tensor) -> Tensor:
        x = super().prepared(x)
        return self.clip(x) if self._if_clip and not self._disabled else x

    def forward(self, inputs: Tensor) -> Tensor:  # type: ignore[override]
        if self.switched_off:
            return super().prepared(inputs)
        if self._if_calib and not self._disabled:
            self._calibrator.collect(super().prepared(inputs))
        inputs = self.prepared(inputs)
        if self._disabled or not self._if_quant:
            return inputs
        arguments = inputs, self._amax_for(inputs), self._num_bits, self._unsigned
        if self._fake_quant:
            return fake_tensor_quant(*arguments, self._narrow_range)
        outputs, self.scale = tensor_quant(*arguments)
        return outputs

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in _BUFFERS:
            if prefix + name in state_dict:
                self._store(name, state_dict[prefix + name], reshape=True)
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        if self._disabled:
            return "disabled"
        amax = "dynamic" if self.amax is None else f"{self.amax.max():.4f}"
        if self.amax is not None and self.amax.numel() > 1:
            amax = f"[{self.amax.min():.4f}, {amax}]({self.amax.numel()})"
        words = {
            "unsigned": self._unsigned,
            f"{self._num_bits}bit": True,
            "narrow": self._narrow_range,
            "fake": self._fake_quant,
            "per-tensor" if self._axis is None else f"axis={self._axis}": True,
            f"amax={amax}": True,
            f"*{self._scale_amax}": self._scale_amax,
            "pre_quant_scale": self.pre_quant_scale is not None,
            "learned": self._learn_amax,
            f"calibrator={type(self._calibrator).__name__}": self._calibrator is not None,
            "quant": self._if_quant,
            "calib": self._if_calib,
        }
        return " ".join(word for word, shown in words.items() if shown)

    # What the core's describe, calibrate and export read.

    def _single_axis(self) -> int | None:
        """The axis that the scales run along, as the core counts it."""
        amax, axes = self._fixed_amax(), self._axis
        axes = [] if axes is None else [axes] if isinstance(axes, int) else list(axes)
        if amax is not None and (amax.ndim != 1 or not axes):
            axes = [at - amax.ndim for at, size in enumerate(amax.shape) if size > 1]
        if not axes or (amax is not None and amax.numel() == 1):
            return None
        if self.layout is None or self._rank is None:
            return axes[0]
        return 0 if axes[0] % self._rank == self.layout.output_axis else 1

    @property
    def spec(self) -> QuantSpec:  # type: ignore[override]
        return QuantSpec(
            enabled=not self._disabled and self._if_quant,
            num_bits=self._num_bits,
            axis=self._single_axis(),
            symmetric=True,
            unsigned=self._unsigned,
            narrow_range=self._narrow_range,
            dynamic=not self.calibrated,
            calibrator="entropy" if isinstance(self._calibrator, HistogramCalibrator) else "max",
        )

    @property
    def codec(self) -> Integer:  # type: ignore[override]
        return Integer(self.spec, self.layout is not None)

    @property
    def calibrated(self) -> bool:  # type: ignore[override]
        return self._learn_amax or self.amax is not None

    @property
    def takes_range(self) -> bool:
        return self.enabled

    def set_range(self, amin: Tensor, amax: Tensor) -> None:
        if self._axis is None:
            amax = amax.max()
        elif self._rank is not None:
            axis = kept_axes(self._axis, self._rank)[0]
            amax = amax.reshape([-1 if at == axis else 1 for at in range(self._rank)])
        self._store("_amax", amax, reshape=True)
        if self._learn_amax:
            self.init_learn_amax()

    def grid(self, x: Tensor | None = None) -> Grid:
        amax, axes = self._fixed_amax(), self._axis
        if self._rank is not None:
            stored = (
                kept_axes(axes, self._rank)
                if amax is None or amax.ndim < 2
                else [at for at, n in enumerate(amax.shape) if n > 1]
            )
            beyond = len(stored) > 1 or any(at > 1 for at in stored)
        else:
            beyond = isinstance(axes, tuple | list) and len(axes) > 1
        if beyond or not self._fake_quant:
            raise ExportError(
                f"{self.name}: only fake quantization, per tensor or along one channel axis, can be exported."
            )
        if amax is None:
            assert x is not None
            amax = self.granularity.rows(x.detach()).abs().amax(-1).float() * (self._scale_amax or 1)
        return grid_for(self.spec, amax.reshape(()) if self.granularity.axis is None else amax.reshape(-1))
