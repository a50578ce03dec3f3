"""What to quantize and how: one tensor's `QuantSpec`, per-layer `Rule`s and the whole `QuantConfig`."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal, Self

import yaml

from qat_harness.errors import ConfigError, suggestion
from qat_harness.files import shipped
from qat_harness.formats import FORMATS
from qat_harness.settings import Settings
from qat_harness.targets import placing_targets, rules_of
from qat_harness.values import Limits, Text, one_of

NumBits = Annotated[int, Limits(ge=2, le=16)]
Calibrator = Literal["max", "percentile", "mse", "entropy", "tails"]
FormatName = Annotated[str, one_of(FORMATS.keys)]
TargetName = Annotated[str, one_of(placing_targets)]
AUTO: Final = "auto"  # as `smooth`: the factors with the least rounding noise
FOLDED: Final = "folded"  # what a Plan makes of that, where the norm or the layer before can take them on


class QuantSpec(Settings):
    """How one tensor is quantized. A key that is None is chosen when the quantizers are placed."""

    enabled: bool = True
    format: FormatName = "int"
    num_bits: NumBits = 8
    axis: Annotated[int, Limits(ge=-5, le=4)] | None = None
    calibrator: Calibrator | None = None
    percentile: Annotated[float, Limits(gt=0, le=100)] = 99.99
    symmetric: bool | None = None
    unsigned: bool | None = None  # None: unsigned wherever the tensor cannot be negative
    narrow_range: bool = False
    power_of_two: bool = False  # every scale is one, also once BatchNorm is folded
    dynamic: bool = False
    block_size: int | None = None  # -1: one block spans all input channels
    learn_amax: bool = False
    moving_average: Annotated[float, Limits(gt=0, le=1)] | None = None  # each training batch's share in the range
    scale_type: Literal["float32", "bfloat16"] | None = None  # in which the runtime stores the scales
    # SmoothQuant's alpha, for the inputs of Linear layers.
    smooth: Annotated[float, Limits(ge=0, le=1)] | Literal["auto", "folded"] | None = None
    equalize: bool | None = None  # stretches an activation's small channels, where that gains precision
    tune: bool | None = None  # fits a weight's range to its layer's inputs, if its rounding moves the output

    @classmethod
    def _as_typed(cls, data: dict[str, Any]) -> dict[str, Any]:
        """A learned range starts from the MSE optimum."""
        if data.get("calibrator") is None and data.get("learn_amax") is True:
            return data | {"calibrator": "mse"}
        return data

    def _check(self) -> None:
        if self.dynamic + self.learn_amax + (self.moving_average is not None) > 1:
            raise ValueError("a range can be only one of dynamic, learned (learn_amax) and a moving_average")
        if self.is_ggml and self.calibrator not in (None, "max", "mse"):
            raise ValueError(f"{self.format} takes the max or mse calibrator")
        if not (self.integer or self.is_ggml) and (self.learn_amax or self.calibrator in ("mse", "entropy", "tails")):
            raise ValueError(f"{self.format} takes the max or percentile calibrator, and no learn_amax")
        if self.equalize and not self.frozen_per_tensor:
            raise ValueError("equalize needs integers under one frozen range: not dynamic, learned or along an axis")
        if self.power_of_two and self.own_blocks:
            raise ValueError(f"{self.format} makes its blocks' scales by its own rule, so power_of_two must be false")
        if self.power_of_two and self.equalize:
            raise ValueError("equalize stretches each channel by any factor, so it cannot go with power_of_two")
        if self.tune and not self.static_per_output:
            raise ValueError("tune needs a static integer range for each output channel: axis 0, and no block_size")
        if self.block_size is not None and self.block_size < 1 and self.block_size != -1:
            raise ValueError(f"block_size is {self.block_size}; it must be positive, -1 for whole rows, or null")

    def overridden(self, changes: Mapping[str, Any], under: str = "") -> Self:
        """As a rule leaves it."""
        return self.parse(self.plain() | dict(changes), under) if changes else self

    def filled(self, **defaults: Any) -> Self:
        """With these values for those of the keys that are not set."""
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})

    def settled(self) -> Self:
        """With the keys that its format decides."""
        return self.model_copy(update=FORMATS[self.format].implies)

    def widened(self, num_bits: int | None) -> Self:
        """With at least so many bits, for the first and the last layer."""
        if num_bits is None or self.settled().num_bits >= num_bits:
            return self
        if self.is_ggml:
            return self.changed(format="q8_0")
        return self.changed(format="int", num_bits=num_bits, block_size=self.block_size if self.dynamic else None)

    def why_idle(self, key: str) -> str | None:
        """Which other key keeps this one's value from having any effect, if one does."""
        value, row, settled = getattr(self, key), FORMATS[self.format], self.settled()
        if value is None or (key == "block_size" and value == row.own_block_size):
            return None
        if not self.enabled:
            # The other keys come with presets, and with sweeps over them, so they may stay on a tensor that is off.
            asks_for_more = key in ("num_bits", "smooth", "equalize", "tune", "power_of_two") and value is not False
            return "`enabled` is false beside it, so the tensor stays float" if asks_for_more else None
        if key == "block_size" and row.own_block_size:
            return f"the format {self.format} always has blocks of {row.own_block_size}"
        if getattr(settled, key) != value:
            return f"the format {self.format} always has {key}={json.dumps(getattr(settled, key))}"
        if key in ("calibrator", "percentile") and settled.dynamic and value != "max":
            cause = "dynamic=true" if self.dynamic else f"the format {self.format}"
            return f"{cause} takes the range from each tensor, with no calibration"
        # Beside another calibrator it is let be, so that a sweep over calibrators can set it once.
        if key == "percentile" and self.calibrator is None:
            return "only calibrator=percentile reads it, and no calibrator is set"
        if key == "axis" and value != 0 and self.block_size is not None:
            return "block_size already says which elements share a scale"
        if key == "narrow_range" and value and self.unsigned:
            return "unsigned=true uses every code"
        return None

    @property
    def integer(self) -> bool:
        """Whether its codes are whole numbers."""
        return FORMATS[self.format].largest is None

    @property
    def is_ggml(self) -> bool:
        """Whether it is one of llama.cpp's block types."""
        return FORMATS[self.format].row_multiple is not None

    @property
    def own_blocks(self) -> bool:
        """Whether its format gives each block a scale from the block's own values."""
        return FORMATS[self.format].own_block_size is not None

    @property
    def multiplies(self) -> bool:
        """Whether smoothing multiplies its tensor at run time."""
        return self.smooth not in (None, FOLDED)

    @property
    def uniform(self) -> bool:
        """Whether its codes are simply the nearest integers."""
        return FORMATS[self.format].uniform

    @property
    def code_range(self) -> tuple[int, int]:
        if (largest := FORMATS[self.format].largest) is not None:
            return -largest, largest
        if self.unsigned:
            return 0, 2**self.num_bits - 1
        qmax = 2 ** (self.num_bits - 1) - 1
        return -qmax if self.narrow_range else -qmax - 1, qmax

    @property
    def label(self) -> str:
        if not self.uniform:
            return self.format
        return f"uint{self.num_bits}" if self.unsigned else f"int{self.num_bits}"

    @property
    def static_per_tensor(self) -> bool:
        """Whether one fixed scale serves integer codes, as integer convolution kernels need of their input."""
        return self.enabled and self.integer and not self.dynamic and self.axis is None and self.block_size is None

    @property
    def static_per_output(self) -> bool:
        return self.uniform and not self.dynamic and self.axis == 0 and self.block_size is None

    @property
    def frozen_per_tensor(self) -> bool:
        """Whether it has one integer range, which training leaves as calibration set it."""
        whole = self.axis is None and self.block_size is None
        return self.integer and whole and not (self.dynamic or self.learn_amax or self.moving_average)


class Rule(Settings):
    """Settings for the layers that `match` (a name, a parent's name or a glob) or `type` selects.

    A `match` that fits no module may name operations, or quantizers, as `describe` prints them.
    """

    match: Text | None = None
    type: str | None = None
    enabled: bool | None = None
    weight: dict[str, Any] = {}
    activation: dict[str, Any] = {}

    def _check(self) -> None:
        if (self.match is None) == (self.type is None):
            raise ValueError("a rule needs either `match` or `type`, as in {match: head, enabled: false}")

    def __str__(self) -> str:
        return f"{{match: {self.match}}}" if self.type is None else f"{{type: {self.type}}}"


_ROLE_DEFAULTS: dict[str, dict[str, Any]] = {
    "weight": {"axis": 0, "narrow_range": True, "symmetric": True},
    "activation": {},
}


def _idle(key: str, value: Any, reason: str | None, unset: Any) -> ConfigError:
    return ConfigError(
        f"{key}={json.dumps(value)} has no effect: {reason}. Set it to {json.dumps(unset)}, or change the other key."
    )


def require_zero(pruned: QuantSpec) -> None:
    if pruned.enabled and not FORMATS[pruned.format].has_zero:
        raise ConfigError(f"{pruned.format} has no value for zero, so its weights cannot be pruned. Use q4_0.")


def check_roles(weight: QuantSpec, activation: QuantSpec, target: str, where: str = "") -> None:
    """Refuses specs that are valid for some tensor but not in these roles. `where` opens a target's objection."""
    if weight.axis not in (None, 0, 1):
        raise ConfigError(
            f"weight.axis is {weight.axis}; use null (per tensor), 0 (per output channel) or 1 (per input channel)"
        )
    if weight.block_size is not None and weight.axis == 1:
        raise ConfigError("weight.block_size splits each output channel's inputs, so it cannot go with weight.axis=1")
    if FORMATS[activation.format].weights_only:
        raise ConfigError(f"activation.format is {activation.format}, which is a scheme for weights only")
    if weight.smooth is not None:
        raise ConfigError("weight.smooth: set activation.smooth, which scales the weight to match")
    if activation.smooth == FOLDED:
        raise ConfigError(f"activation.smooth: set {AUTO}, which is folded wherever it can be")
    if activation.tune:
        raise ConfigError("activation.tune: only weights are tuned. The tails calibrator does the like for activations")
    if activation.scale_type is not None:
        raise ConfigError("activation.scale_type: only a weight's scales are stored in another type than float32")
    if weight.equalize:
        raise ConfigError("weight.equalize: set activation.equalize, which scales the weight to match")
    if activation.enabled and not activation.dynamic and (activation.axis == 0 or activation.block_size is not None):
        raise ConfigError(
            "activation.axis=0 and activation.block_size depend on the batch: set activation.dynamic=true"
        )
    roles = {"weight": weight, "activation": activation}
    objections = [rules_of(target).objection(role, spec) for role, spec in roles.items() if spec.enabled]
    if any(objections):
        raise ConfigError(where + " ".join(filter(None, objections)))


class QuantConfig(Settings):
    """Everything under `quant.`. Most callers start from `QuantConfig.preset`."""

    enabled: bool = True
    num_bits: NumBits = 8
    first_last_bits: NumBits | None = None  # the first and the last layer get at least so many integer bits
    target: TargetName = "onnxruntime"
    portable: bool = True  # bounds int8 weights so that no x86 kernel can saturate
    weight: QuantSpec = QuantSpec()
    activation: QuantSpec = QuantSpec()
    rules: tuple[Rule, ...] = ()

    @classmethod
    def _as_typed(cls, data: dict[str, Any]) -> dict[str, Any]:
        filled = dict(data)
        for role, defaults in _ROLE_DEFAULTS.items():
            if isinstance(given := data.get(role, {}), Mapping):
                filled[role] = defaults | dict(given)
                if given.get("num_bits") is None:
                    filled[role]["num_bits"] = data.get("num_bits", 8)
        return filled

    def _check(self) -> None:
        check_roles(self.weight, self.activation, self.target)
        if self.enabled and (objection := rules_of(self.target).objection_to_both(self.weight, self.activation)):
            raise ConfigError(objection)
        roles = {"weight": self.weight, "activation": self.activation}
        uses = {role: [spec, spec.widened(self.first_last_bits)] for role, spec in roles.items()}
        ends = f"first_last_bits={self.first_last_bits} widens the first and the last layer, so lower or unset it: "
        check_roles(uses["weight"][1], uses["activation"][1], self.target, ends)
        for index, rule in enumerate(self.rules):
            weight = self.weight.overridden(rule.weight, f"rules.{index}.weight")
            activation = self.activation.overridden(rule.activation, f"rules.{index}.activation")
            check_roles(weight, activation, self.target, f"Under the rule {rule}: ")
            uses["weight"].append(weight)
            uses["activation"].append(activation)
        self._check_common_bits([*uses["weight"], *uses["activation"]])
        for role, specs in uses.items():
            self._check_effect(role, specs)
        if any(spec.power_of_two for spec in uses["weight"]) and any(spec.equalize for spec in uses["activation"]):
            raise ValueError(
                "activation.equalize moves factors into the weights' scales: weight.power_of_two bars that"
            )

    def _check_common_bits(self, uses: list[QuantSpec]) -> None:
        unset = QuantSpec().num_bits
        reasons = [spec.why_idle("num_bits") for spec in uses if spec.enabled and spec.num_bits == self.num_bits]
        if self.num_bits != unset and reasons and all(reasons):
            raise _idle("num_bits", self.num_bits, reasons[0], unset)

    def _check_effect(self, role: str, uses: list[QuantSpec]) -> None:
        """Refuses a key that no layer would heed. `uses` has the role's spec as it is, at the ends and under each rule.

        A composed config holds every key, so only one that differs from its default counts as asked for.
        """
        unset = QuantSpec().plain() | _ROLE_DEFAULTS[role] | {"num_bits": self.num_bits}
        for key, value in getattr(self, role):
            reasons = (spec.why_idle(key) for spec in uses if getattr(spec, key) == value)
            if value != unset[key] and all(reasons):
                raise _idle(f"{role}.{key}", value, uses[0].why_idle(key), unset[key])

    @property
    def quantizes(self) -> bool:
        """Whether any layer can end up quantized."""
        return self.enabled or bool(self.rules)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every key with its default, each role's `num_bits` left to follow the common one."""
        data = cls().plain()
        for role in _ROLE_DEFAULTS:
            data[role] |= {"num_bits": None}
        return data

    @classmethod
    def preset(cls, name: str, *overrides: str) -> Self:
        """A shipped preset, with overrides written as under `quant.` on the command line.

        >>> config = qh.QuantConfig.preset("int8_per_channel", "weight.num_bits=4", "weight.axis=null")
        >>> config.weight.label, config.weight.axis, config.activation.label
        ('int4', None, 'int8')
        """
        presets = {path.stem: path for path in sorted((shipped("conf") / "quant").glob("*.yaml"))}
        if name.lower() not in presets:
            raise ConfigError(f"There is no preset {name!r}.{suggestion(name, presets)} Presets: {', '.join(presets)}.")
        stored, data = yaml.safe_load(presets[name.lower()].read_bytes()), cls.defaults()
        for key, value in stored.get("quant", stored).items():  # some also hold a recipe for `qat`
            data[key] = data[key] | value if key in _ROLE_DEFAULTS else value
        if overrides:
            from qat_harness.overrides import overridden  # the core does not otherwise load Hydra

            data = overridden(data, overrides, "quant")
        return cls.parse(data, "quant")
