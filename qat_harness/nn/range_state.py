"""What a quantizer has learned of its tensor. All of it is in buffers, so whatever copies those copies the range."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qat_harness.errors import CalibrationError
from qat_harness.nn.memo import Memo
from qat_harness.numerics.recording import is_transforming
from qat_harness.spec import QuantSpec


class Facts(NamedTuple):
    """What the buffers say, kept on the host so that a forward need not wait for the device."""

    calibrated: bool = False
    equalizes: bool = False
    paired: bool = False
    follows: bool = False


class RangeState(nn.Module):
    """The stored part of a `TensorQuantizer`. A range that is NaN has not been set."""

    _amax: Tensor
    _amin: Tensor | None
    _equalizer: Tensor | None
    _paired: Tensor | None
    _follows: Tensor | None  # 1 where the range grows with the tensor in training
    log_gain: nn.Parameter | None
    main_slot: str | None = None  # if it stands in several, the one whose state-dict entries are not copies

    def __init__(
        self, spec: QuantSpec, name: str, shape: tuple[int, ...], paired: bool, equalizer_shape: tuple[int, ...] | None
    ) -> None:
        super().__init__()
        self.spec, self.name = spec, name
        self._facts = Facts(paired=paired)
        self._facts_hold = Memo[bool]()  # by `_amax`, which every copy of the state writes to

        unset = torch.full(shape, torch.nan, dtype=torch.float32)
        factors = None if equalizer_shape is None else torch.ones(equalizer_shape, dtype=torch.float32)
        self.register_buffer("_paired", torch.tensor(1, dtype=torch.uint8) if paired else None)
        self.register_buffer("_equalizer", factors)
        self.register_buffer("_amax", unset, persistent=self.static)
        self.register_buffer("_amin", unset.clone() if self.static and not spec.symmetric else None)
        self.register_buffer("_follows", torch.zeros_like(unset) if self.static else None)
        self.register_buffer("_pre_quant_scale", None)
        # The range is multiplied by exp(log_gain): it stays positive, and one learning rate suits every layer.
        learned = self.static and spec.learn_amax
        self.register_parameter(
            "log_gain", nn.Parameter(torch.zeros_like(torch.atleast_1d(unset))) if learned else None
        )

    def learned(self) -> Tensor:
        """`log_gain`, shaped as the range. That Parameter is never a scalar, which FSDP cannot shard."""
        assert self.log_gain is not None
        return self.log_gain if self._amax.ndim else self.log_gain.view(())

    @property
    def static(self) -> bool:
        return self.spec.enabled and not self.spec.dynamic

    def switch(self, enabled: bool) -> None:
        """For good, unlike `qh.disabled`. It keeps its range, which is stored only while it is on."""
        self.spec = self.spec.changed(enabled=enabled)
        if self.static and self._follows is None:
            self._follows = torch.zeros_like(self._amax)
        for name in ("_amax", "_amin", "_follows"):
            self.register_buffer(name, self._buffers[name], persistent=self.static)
        self._read_buffers()

    def _read_buffers(self) -> None:
        if self._amax.is_meta or is_transforming():
            return
        self._facts = Facts(
            calibrated=not bool(self._amax.isnan().any()),
            equalizes=self._equalizer is not None and bool((self._equalizer != 1).any()),
            paired=self._paired is not None and bool(self._paired),
            follows=self._follows is not None and bool(self._follows.any()),
        )
        if self._facts.calibrated or not self.static:  # else look again each time: a write to `.data` leaves no trace
            self._keep_facts()

    def _keep_facts(self) -> None:
        if not (torch.compiler.is_compiling() or self._amax.is_inference()):
            self._facts_hold.set(self._amax, True)

    @property
    def facts(self) -> Facts:
        if not (torch.compiler.is_compiling() or self._facts_hold.get(self._buffers["_amax"])):  # type: ignore[arg-type]
            self._read_buffers()
        return self._facts

    @property
    def calibrated(self) -> bool:
        return self.facts.calibrated

    @property
    def moves(self) -> bool:
        """Whether training changes its buffers."""
        return self.spec.moving_average is not None or self.facts.follows

    @property
    def equalizes(self) -> bool:
        return self.facts.equalizes

    @property
    def paired(self) -> bool:
        return self.facts.paired

    @property
    def pre_quant_scale(self) -> Tensor | None:
        """Multiplies the input before it is rounded, as SmoothQuant needs."""
        return self._buffers.get("_pre_quant_scale")

    @pre_quant_scale.setter
    def pre_quant_scale(self, value: Any) -> None:
        if value is None:
            raise ValueError("pre_quant_scale cannot be set to None.")
        with torch.inference_mode(False):
            self.register_buffer("_pre_quant_scale", torch.as_tensor(value).detach().to(torch.float32, copy=True))

    def set_range(self, amin: Tensor, amax: Tensor) -> None:
        if not bool((amax.isfinite() & amin.isfinite() & (amax >= 0)).all()):
            raise CalibrationError(f"{self.name}: amax must be finite and not negative.")
        with torch.inference_mode(False), torch.no_grad():
            self._resize(amax.shape)
            self._amax.copy_(amax)
            if self._amin is not None:
                self._amin.copy_(amin)
            for state in (self.log_gain, self._follows):
                if state is not None:
                    state.zero_()
        self._read_buffers()

    def stored_range(self) -> tuple[Tensor, Tensor]:
        """A copy of `(amin, amax)` as `set_range` was given them, without what has been learned since."""
        return -self._amax if self._amin is None else self._amin.clone(), self._amax.clone()

    @property
    def can_follow(self) -> bool:
        return self._buffers.get("_follows") is not None

    def let_follow(self, channels: Tensor) -> None:
        """Until it is set again, the range grows with the tensor in training wherever `channels` is true."""
        assert self._follows is not None
        with torch.inference_mode(False):
            self._follows.copy_(channels)
        self._read_buffers()

    def move_range(self, low: Tensor, high: Tensor) -> None:
        """Takes in a training batch's extremes, unless it overflowed."""
        is_finite = (low.isfinite() & high.isfinite()).all()
        ends = [(self._amax, torch.maximum(high, -low) if self._amin is None else high, torch.maximum)]
        if self._amin is not None:
            ends.append((self._amin, low, torch.minimum))
        for end, seen, wider in ends:
            moved = end if self.spec.moving_average is None else end.lerp(seen, self.spec.moving_average)
            if self._facts.follows:
                moved = torch.where(self.get_buffer("_follows") != 0, wider(moved, seen), moved)
            end.copy_(torch.where(is_finite, moved, end))
        self._keep_facts()

    @property
    def factors(self) -> Tensor | None:
        """What its equalizer stretches each channel by, if it has one. They are all 1 unless it `equalizes`."""
        return self._buffers.get("_equalizer")

    def set_equalizer(self, factors: Tensor) -> None:
        """`factors` must broadcast to the `equalizer_shape`. Set the range after this."""
        assert self._equalizer is not None
        with torch.inference_mode(False), torch.no_grad():
            self._equalizer.copy_(factors)
        self._read_buffers()

    def _resize(self, shape: torch.Size) -> None:
        for state in (self._amax, self._amin, self._follows, self.log_gain):
            wanted = shape if shape or state is not self.log_gain else (1,)
            if state is not None and state.shape != wanted:
                state.data = state.new_zeros(wanted)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Formats such as safetensors refuse one tensor under several keys."""
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        is_repeat = self.main_slot is not None and not prefix.endswith(f"{self.main_slot}.")
        for key, tensor in own.items():
            destination[key] = tensor.clone() if is_repeat and not keep_vars else tensor

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "_pre_quant_scale" in state_dict:
            self.pre_quant_scale = state_dict[prefix + "_pre_quant_scale"].to(self._amax.device)
        elif self.pre_quant_scale is not None and bool((self.pre_quant_scale == 1).all()):  # neither has been smoothed
            state_dict[prefix + "_pre_quant_scale"] = self.pre_quant_scale
        if (gain := state_dict.get(prefix + "log_gain")) is not None and gain.ndim == 0:
            state_dict[prefix + "log_gain"] = gain[None]
        if (stored := state_dict.get(prefix + "_amax")) is not None:
            if self._amax.ndim == 0 and self.spec.axis is not None:
                self._resize(stored.shape)  # its channels were unknown when it was made
            elif stored.numel() == self._amax.numel():  # NVIDIA's tools keep it broadcastable
                state_dict[prefix + "_amax"] = stored.reshape(self._amax.shape)
            self._complete(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._read_buffers()

    def _complete(self, state_dict: dict[str, Any], prefix: str) -> None:
        """A state that has only amax keeps its meaning: a fixed symmetric range, with no equalizer and no bound."""
        if self._amin is not None and prefix + "_amin" not in state_dict:
            qmin, qmax = self.spec.code_range
            state_dict[prefix + "_amin"] = state_dict[prefix + "_amax"] * (qmin / qmax)
        for name, neutral in (("_equalizer", 1), ("_paired", 0), ("_follows", 0)):
            if (own := self._buffers[name]) is not None:
                state_dict.setdefault(prefix + name, torch.full_like(own, neutral))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ranges follow the model's device, but stay float32 under `half()` and the like."""

        def keep_float32(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(keep_float32, recurse)
