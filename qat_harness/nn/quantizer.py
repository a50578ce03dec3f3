"""The stateful quantizer: a spec plus the range that calibration or training found."""

import warnings
from typing import NoReturn, TypeGuard

import torch
from torch import Tensor, nn

from qat_harness.errors import CalibrationError, ConfigError, HarnessWarning
from qat_harness.formats.base import Codec, codec_for
from qat_harness.formats.integer import PairedInteger
from qat_harness.kernels.autograd import rectify_and_quantize
from qat_harness.kernels.cast import Cast
from qat_harness.nn.memo import Memo, can_remember
from qat_harness.nn.range_state import Facts, RangeState
from qat_harness.numerics import pieces
from qat_harness.numerics.granularity import Granularity, as_stored, channels_first
from qat_harness.numerics.grid import Grid, grid_for, learned_gain, straight_through, with_exact_ties
from qat_harness.numerics.native import is_untraced
from qat_harness.numerics.recording import needs_plain_gradients
from qat_harness.plan import Layout
from qat_harness.spec import QuantSpec

UNNAMED = "This quantizer"  # the name of one that no Plan made


def _warn_in_onnx_export() -> None:
    if (torch.jit.is_tracing() or torch.compiler.is_compiling()) and torch.onnx.is_in_onnx_export():
        warnings.warn(
            "torch.onnx.export writes this model's quantizers as float arithmetic, with no Q/DQ nodes. "
            "Use qh.export_onnx(model, example_inputs, path).",
            HarnessWarning,
            stacklevel=2,
        )


class TensorQuantizer(RangeState):
    """Fake-quantizes a tensor as `spec` says. A static one refuses to run until it has a range.

    `layout` makes it a weight's quantizer, whose `axis` means output (0) or input (1) channels. A `paired` weight
    keeps its codes within the bound that makes them portable. With an `equalizer_shape`, calibration may set factors
    by which each channel is stretched before it is rounded, and shrunk again after.

    >>> quantizer = qh.nn.TensorQuantizer(QuantSpec(num_bits=3))
    >>> quantizer.amax = 1.5
    >>> quantizer(torch.tensor([0.4, -0.9, 7.0]))
    tensor([ 0.5000, -1.0000,  1.5000])
    """

    switched_off = False  # for a while, by `qh.disabled`
    restores_ties = False  # in eval mode, where float arithmetic blurs those that an integer kernel meets exactly

    def __init__(
        self,
        spec: QuantSpec | None = None,
        *,
        name: str = UNNAMED,
        shape: tuple[int, ...] = (),
        layout: Layout | None = None,
        channel_axis: int = -1,
        paired: bool = False,
        equalizer_shape: tuple[int, ...] | None = None,
    ) -> None:
        spec = (spec or QuantSpec()).settled().filled(calibrator="max", symmetric=True)
        super().__init__(spec, name, shape, paired, equalizer_shape)
        self.layout, self.channel_axis = layout, channel_axis
        self._codec = codec_for(spec, layout is not None, channel_axis)
        self._paired_codec = PairedInteger(spec, layout is not None, channel_axis) if paired else None
        self._outputs = Memo[bool]()  # those that are on its grid already
        self._prerounded = Memo[Tensor]()  # by a ReLU's float result: the output for it, made in the same pass

    def _read_buffers(self) -> None:
        super()._read_buffers()
        self._outputs.clear()
        self._prerounded.clear()

    @property
    def codec(self) -> Codec:
        return self._paired_codec if self._paired_codec is not None and self.paired else self._codec

    @property
    def granularity(self) -> Granularity:
        return self.codec.granularity

    @property
    def enabled(self) -> bool:
        return self.spec.enabled

    @property
    def takes_range(self) -> bool:
        """Whether calibration gives it one."""
        return self.static

    @property
    def num_bits(self) -> int:
        return self.spec.num_bits

    @property
    def axis(self) -> int | None:
        return self.spec.axis

    @property
    def amax(self) -> Tensor | None:
        """The top of the range: a scalar, or one value for each channel or block. None if there is none yet.

        For an activation with signed codes it is the larger magnitude of the two ends, with a zero point too.
        """
        if not self.calibrated:
            return None
        amin, amax = self._amin, self._amax
        if self.spec.power_of_two:  # its grid reaches past the range that it was given
            scale, zero_point, qmin, qmax = grid_for(self.spec, amax, amin)
            amin = None if zero_point is None else scale * (qmin - zero_point)
            amax = scale * (qmax if zero_point is None else qmax - zero_point)
        if amin is not None and self.layout is None and not self.spec.unsigned:
            amax = torch.maximum(amax, -amin)
        return amax if self.log_gain is None else amax * learned_gain(self.spec, self.learned().detach())

    @amax.setter
    def amax(self, value: Tensor | float) -> None:
        amax = torch.as_tensor(value, dtype=torch.float32)
        if amax.numel() == self._amax.numel():
            amax = amax.reshape(self._amax.shape)
        elif amax.numel() == 1:
            amax = amax.reshape(()).expand(self._amax.shape)
        self.set_range(torch.zeros_like(amax) if self.spec.unsigned else -amax, amax)

    def prepared(self, x: Tensor) -> Tensor:
        """`x` after what is done to it in float, before it is rounded."""
        scale = self.pre_quant_scale
        return x if scale is None else x * scale.to(x.device, x.dtype)

    def equalizer(self, x: Tensor) -> Tensor:
        """The factors, to broadcast against `x`, which a global pool may have flattened to `(samples, channels)`."""
        assert self._equalizer is not None
        is_flattened = self.layout is None and x.ndim == 2 and x.shape[1] == len(self._equalizer)
        return self._equalizer.flatten() if is_flattened else self._equalizer

    def equalized(self, x: Tensor) -> Tensor:
        """`x` with its channels stretched, as the range sees it."""
        return x * self.equalizer(x) if self.equalizes else x

    def unequalized(self, x: Tensor) -> Tensor:
        """Undoes `equalized`."""
        return x / self.equalizer(x) if self.equalizes else x

    def arranged(self, x: Tensor) -> Tensor:
        """`x` in the order that `granularity` describes."""
        return x if self.layout is None else channels_first(x, self.layout, self.spec.axis == 1)

    def restored(self, x: Tensor) -> Tensor:
        """Undoes `arranged`."""
        return x if self.layout is None else as_stored(x, self.layout, self.spec.axis == 1)

    def grid(self, x: Tensor | None = None) -> Grid:
        """Its grid, with scales shaped as `amax`. A dynamic quantizer needs the `arranged` tensor."""
        return self.as_stored(self._exact_grid(x))

    def as_stored(self, grid: Grid) -> Grid:
        """With its scales rounded to the type in which the runtime keeps them."""
        if self.spec.scale_type is None:
            return grid
        stored = grid.scale.detach().to(getattr(torch, self.spec.scale_type))
        return grid._replace(scale=straight_through(grid.scale, stored))

    def _exact_grid(self, x: Tensor | None) -> Grid:
        if self.spec.dynamic:
            assert x is not None
            return self.codec.fit(x)
        if not self.calibrated:
            raise CalibrationError(
                f"{self.name} has no amax. Call qh.calibrate(model, batches) first, with batches that reach it."
            )
        gain = None if self.log_gain is None else learned_gain(self.spec, self.learned())
        return self.codec.grid(self._amin, self._amax, gain)

    @torch.no_grad()
    def _follow(self, x: Tensor) -> None:
        extremes = self.codec.extremes if self.spec.moving_average is None else self.granularity.extremes
        self.move_range(*extremes(x))

    def rectify(self, x: Tensor, relu: int, in_place: bool) -> Tensor | None:
        """ReLU (`relu` 1) or ReLU6 (6) of `x`, in float. `forward` will find its own work on that result done.

        It returns None, and does nothing, where that would be no faster.
        """
        if not (can_remember() and torch.is_grad_enabled() and x.requires_grad) or self.switched_off:
            return None
        facts = self.facts
        if not (self._is_fixed(facts) and self.spec.uniform and self.spec.static_per_tensor):
            return None
        cast = self._cast() or Cast.of(self.grid())
        if facts.equalizes:
            cast = cast._replace(factors=self.equalizer(x))
        if self.pre_quant_scale is not None or (both := rectify_and_quantize(x, cast, relu, in_place)) is None:
            return None
        rectified, y = both
        self._prerounded.set(rectified, y)
        self._outputs.set(y, True)
        return rectified

    def _known_output(self, x: Tensor) -> Tensor | None:
        y = self._prerounded.get(x) if torch.is_grad_enabled() else None
        if y is not None and self._outputs.get(y):
            return y
        return x if self._outputs.get(x) else None

    def _is_fixed(self, facts: Facts) -> bool:
        """Whether it has a range, which this call leaves as it is."""
        return facts.calibrated and not (self.training and (facts.follows or self.spec.moving_average is not None))

    def _cast(self) -> Cast | None:
        buffers = self._buffers  # which are quicker to reach than as attributes
        return self.codec.cast(buffers["_amin"], buffers["_amax"], self._parameters["log_gain"])  # type: ignore[arg-type]

    def _in_one_kernel(self, x: Tensor, relu: bool, spends: bool = False, **more: Tensor) -> Tensor | None:
        """For a quantizer that has a range, or needs none. `more` are fields of a `Cast`."""
        if (self.restores_ties and not self.training) or not is_untraced(x) or (cast := self._cast()) is None:
            return None
        return self.codec.in_one_kernel(x, cast._replace(**more) if more else cast, relu, spends)  # type: ignore[arg-type]

    def _by_the_codec(self, x: Tensor, relu: bool) -> Tensor:
        _warn_in_onnx_export()
        grid = self.grid(x)
        if self.restores_ties and not self.training:
            x = with_exact_ties(x, grid.scale)
        is_large_weight = self.layout is not None and x.numel() > pieces.ELEMENTS and self.axis != 1 and x.is_cpu
        trains = torch.is_grad_enabled() and (x.requires_grad or grid.scale.requires_grad)
        if not is_large_weight or trains or needs_plain_gradients() or torch.compiler.is_compiling():
            return self.codec.fake_quantize(x, grid, relu)
        y = torch.empty_like(x)
        with torch.no_grad():
            for rows in pieces.row_slices(x):
                y[rows] = self.codec.fake_quantize(x[rows], pieces.grid_of_rows(grid, rows))
        return y

    def _in_steps(self, x: Tensor, relu: bool, spends: bool, facts: Facts) -> Tensor:
        arranged = self.arranged(self.equalized(x) if facts.equalizes else x)
        if relu and self.spec.dynamic:  # its range is that of the ReLU's result
            arranged, relu = arranged.relu(), False
        if facts.calibrated and not self._is_fixed(facts):
            self._follow(arranged.relu() if relu else arranged)
        y = self._in_one_kernel(arranged, relu, spends) if facts.calibrated or self.spec.dynamic else None
        y = self.restored(self._by_the_codec(arranged, relu) if y is None else y)
        return self.unequalized(y).to(x.dtype) if facts.equalizes else y

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        """Quantizes `x`, or `relu(x)`. Its own unchanged output passes untouched, so a shared edge is done once."""
        return self._quantized(x, relu, spends=False)

    def _quantized(self, x: Tensor, relu: bool, spends: bool) -> Tensor:
        x = self.prepared(x)
        if not self.enabled or self.switched_off or x.numel() == 0:
            return x.relu() if relu else x
        facts = self.facts  # first, as a range that has changed makes it forget its outputs
        remembers = self.layout is None and can_remember()
        if remembers and not relu and (known := self._known_output(x)) is not None:
            return known
        y = None
        if facts.equalizes and self.layout is None and self._is_fixed(facts):
            y = self._in_one_kernel(x, relu, spends, factors=self.equalizer(x))
        if y is None:
            y = self._in_steps(x, relu, spends, facts)
        if remembers:
            self._outputs.set(y, True)
        return y

    def mirrored(self, weight: Tensor, signs: Tensor) -> Tensor | None:
        """As if the output channels were negated where `signs` is negative, and back. None if no kernel does that."""
        facts = self.facts
        if not self._is_fixed(facts) or facts.equalizes or self.pre_quant_scale is not None:
            return None
        y = None if self.spec.block_size else self._in_one_kernel(self.arranged(weight), False, signs=signs.detach())
        return None if y is None else self.restored(y)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ConfigError(
            "nn.DataParallel's replicas of a quantized model would compute with the original's tensors. "
            "Use DistributedDataParallel."
        )

    def extra_repr(self) -> str:
        if not self.enabled:
            return "disabled"
        amax = self.amax
        if amax is None:
            state = "dynamic" if self.spec.dynamic else "uncalibrated"
        else:
            state = f"amax={amax.item():.4g}" if amax.numel() == 1 else f"amax={amax.min():.4g}..{amax.max():.4g}"
        shared = f"axis={self.axis}" if self.spec.block_size is None else f"block_size={self.spec.block_size}"
        described = f"{self.spec.label}, {shared}, {state}"
        if self.spec.power_of_two:
            described += ", power of two"
        return f"{described}, equalized" if self.equalizes else described


def can_be_bypassed(quantizer: nn.Module) -> TypeGuard[TensorQuantizer]:
    """Whether a call of it would run `TensorQuantizer.forward` and nothing else, such as a hook."""
    if not can_remember() or torch.jit.is_tracing() or type(quantizer).forward is not TensorQuantizer.forward:
        return False
    own = quantizer._forward_hooks or quantizer._forward_pre_hooks or quantizer._backward_hooks
    return not (own or nn.modules.module._global_forward_hooks or "forward" in quantizer.__dict__)


def spent_on(quantizer: nn.Module, x: Tensor, relu: bool = False) -> Tensor:
    """`quantizer(x)`, for a tensor that nothing else will read. Rounding it where it lies spares an allocation."""
    if can_be_bypassed(quantizer):
        return quantizer._quantized(x, relu, spends=True)
    return quantizer(x, relu=True) if relu else quantizer(x)
