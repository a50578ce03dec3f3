"""Chooses the keys that a config leaves unset, for one quantizer. A key that is set is never changed."""

from typing import Any

from qat_harness.families import Family
from qat_harness.spec import AUTO, FOLDED, QuantSpec
from qat_harness.targets.base import TargetRules
from qat_harness.transform.graph import Value
from qat_harness.transform.operations import LOPSIDED

_KEEP_SHAPE = (Family.AVERAGE, Family.MUL, Family.CONCAT)  # of the distribution

_WEIGHT_KEYS, _ACTIVATION_KEYS = ("calibrator", "tune"), ("calibrator", "symmetric", "unsigned", "equalize")


def unset_keys(spec: QuantSpec, is_weight: bool) -> tuple[str, ...]:
    keys = _WEIGHT_KEYS if is_weight else _ACTIVATION_KEYS
    return tuple(key for key in keys if spec.enabled and not spec.is_ggml and getattr(spec, key) is None)


def _has_few_levels(spec: QuantSpec) -> bool:
    """Below 8 bits, a range that reaches the largest value leaves too few codes for all the others."""
    return spec.uniform and not spec.dynamic and spec.num_bits < 8


def for_weight(spec: QuantSpec, block_scale_type: str | None = None) -> QuantSpec:
    """Tuning is part of the default way to calibrate, so a calibrator that is set has the last word."""
    if spec.is_ggml:  # its calibrator stays unset: `max`, as in llama-quantize, until GPTQ can weigh each error
        return spec.filled(tune=False)
    chooses_a_power = spec.power_of_two and spec.uniform and not spec.dynamic
    return spec.filled(
        calibrator="mse" if _has_few_levels(spec) or chooses_a_power else "max",
        tune=spec.calibrator is None and spec.static_per_output and not spec.power_of_two,
        unsigned=False,
        scale_type=None if spec.block_size is None else block_scale_type,
    )


def _activation_calibrator(spec: QuantSpec, is_output: bool) -> str:
    if _has_few_levels(spec):
        return "mse"
    # What the model returns is not clipped: a rare peak may be its very answer. Balanced factors count on no clipping.
    if spec.static_per_tensor and spec.num_bits == 8 and not is_output and spec.smooth not in (AUTO, FOLDED):
        return "tails"
    return "max"


def _never_negative(values: list[Value]) -> bool:
    return bool(values) and all(value.never_negative for value in values)


def _is_lopsided(value: Value) -> bool:
    """Whether it is an activation's result, perhaps moved, pooled or gated since."""
    node = value.source.producer
    if node is None or node.layer is not None:
        return False
    return node.op in LOPSIDED or (node.family in _KEEP_SHAPE and any(map(_is_lopsided, node.inputs)))


def _gets_zero_point(spec: QuantSpec, target: TargetRules, values: list[Value]) -> bool:
    """It doubles the precision of a lopsided tensor, such as a SiLU's result."""
    describes_signed_codes = spec.unsigned is not None or spec.narrow_range
    clips_magnitudes = spec.calibrator not in (None, "tails")
    pays = target.zero_points == "all" or (target.zero_points == "lopsided" and any(map(_is_lopsided, values)))
    if not pays or _never_negative(values) or describes_signed_codes or clips_magnitudes:
        return False
    return spec.uniform and not spec.dynamic and not spec.learn_amax


def for_activation(
    spec: QuantSpec, target: TargetRules, values: list[Value], is_output: bool, is_last: bool
) -> QuantSpec:
    """Zero points and equalizing are part of the default way to calibrate, so a calibrator that is set has neither."""
    can_equalize = spec.frozen_per_tensor and not spec.power_of_two
    chosen: dict[str, Any] = {
        "calibrator": _activation_calibrator(spec, is_output),
        "symmetric": not _gets_zero_point(spec, target, values),
        "unsigned": not target.signed_only and (_never_negative(values) or spec.symmetric is False),
        "equalize": spec.calibrator is None and can_equalize and (is_last or not is_output),
    }
    return spec.filled(**chosen)
