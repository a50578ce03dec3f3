"""Which layer hurts: each layer's weights, its inputs, and each other edge, quantized alone in the float model."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor, nn

from qat_harness.errors import CalibrationError, ConfigError
from qat_harness.methods.ranges.method import weight_range
from qat_harness.nn.adapters import merged
from qat_harness.nn.calling import Forward, call, evaluating, tensors_in
from qat_harness.nn.frames import in_frame
from qat_harness.nn.quantizer import TensorQuantizer
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import Bypass, bypassed, refuse_if_disabled, swapped
from qat_harness.plan import QuantizerPlan, join
from qat_harness.transform import defaults
from qat_harness.transform.apply import plan_of, planned_quantizers
from qat_harness.transform.fit import fitting

_INPUT_SLOTS = ("input_quantizer", "key_quantizer", "value_quantizer")
_COLUMNS = ("layer", "kind", "num_bits", "elements", "tied_to", "sqnr_db", "output_change")
_Trial = tuple[dict[str, Any], dict[str, TensorQuantizer]]  # a row's description, and the slots that are filled for it


class _Energy:
    """Sums of squares: of a signal, and of the error made in it."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, exact: Tensor, found: Tensor) -> None:
        kept = exact.isfinite()  # masked logits are infinite
        self.signal += float(exact.float().where(kept, 0).square().sum())
        self.noise += float((found.float() - exact.float()).where(kept, 0).square().sum())

    @property
    def ratio(self) -> float:
        return self.noise / max(self.signal, 1e-30)

    @property
    def decibels(self) -> float:
        if self.ratio:
            return -10 * math.log10(self.ratio)
        return math.inf if self.signal else math.nan


def _worst_change(exact: Iterable[list[Tensor]], found: Iterable[list[Tensor]]) -> float:
    """Over batches. An output whose shape depends on the values, as a list of detections does, cannot be compared."""
    energies: dict[int, _Energy] = defaultdict(_Energy)
    for wanted, own in zip(exact, found, strict=True):
        for index, pair in enumerate(zip(wanted, own, strict=False)):
            if pair[0].shape == pair[1].shape and (index == 0 or pair[0].is_floating_point()):
                energies[index].add(*pair)
    return math.sqrt(max((each.ratio for each in energies.values()), default=math.nan))


def _stand_in(filled: dict[str, TensorQuantizer], energy: _Energy, slot: str, own: TensorQuantizer) -> nn.Module:
    if slot not in filled:
        return Bypass(own)

    def measure(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any], y: Tensor) -> None:
        in_frame({}, lambda: energy.add(Bypass(own)(*args, **kwargs), y))

    measured = copy.deepcopy(filled[slot]).eval()  # a shared quantizer must be active in this slot only
    measured.register_forward_hook(measure, with_kwargs=True)
    return measured


def _with_bits(runner: Simulation, name: str, num_bits: int, planned: QuantizerPlan | None) -> TensorQuantizer:
    """A calibrated copy of a weight's quantizer, with the calibrator that it would get at that width."""
    own = runner.quantizer(name)
    unset = dict.fromkeys(planned.chosen if planned else ())
    spec = defaults.for_weight(own.spec.changed(format="int", num_bits=num_bits, **unset))
    factors = own.factors if own.equalizes else None
    shape = None if factors is None else tuple(factors.shape)
    other = TensorQuantizer(spec, name=own.name, layout=own.layout, equalizer_shape=shape)
    if factors is not None:
        other.set_equalizer(factors)
    weight = getattr(runner.layer, name).detach()
    if own.pre_quant_scale is not None:
        other.pre_quant_scale = own.pre_quant_scale
    if other.to(weight.device).static:
        other.set_range(*weight_range(other, runner.arranged(name, weight)))
    return other


def _edge_trials(model: nn.Module) -> list[_Trial]:
    """For the quantizers that a target adds: on a convolution's output, and around an operation."""
    filled: dict[str, dict[str, TensorQuantizer]] = defaultdict(dict)
    plans = planned_quantizers(model) if plan_of(model) else {}
    for quantizer, planned in plans.items():
        for slot, user in zip(planned.slots, planned.needed_by, strict=False):  # version 1 did not store the users
            if planned.layout is None and slot.rpartition(".")[2] not in _INPUT_SLOTS:
                filled[user][slot] = quantizer
    layers = runners(model)
    return [({"layer": user, "kind": "output" if user in layers else "operation"}, filled[user]) for user in filled]


def _layer_trials(model: nn.Module, num_bits: Sequence[int]) -> list[_Trial]:
    trials: list[_Trial] = []
    plans = planned_quantizers(model)
    first_user: dict[int, str] = {}  # by the id of a weight
    for layer, runner in runners(model).items():
        if own := {name: runner.quantizer(name) for name in runner.weights if runner.quantizer(name).enabled}:
            tied = first_user.setdefault(id(runner.layer._parameters.get(next(iter(own)), runner)), layer)
            elements = sum(getattr(runner.layer, name).numel() for name in own)
            row = {"layer": layer, "kind": "weight", "elements": elements, "tied_to": None if tied == layer else tied}
            widths = [{name: _with_bits(runner, name, bits, plans.get(own[name])) for name in own} for bits in num_bits]
            for by_name in widths or [own]:
                trials.append((row, {join(layer, runner.slots[name]): each for name, each in by_name.items()}))
        inputs = {join(layer, slot): getattr(runner.layer, slot, None) for slot in _INPUT_SLOTS}
        if filled := {slot: quantizer for slot, quantizer in inputs.items() if quantizer and quantizer.enabled}:
            trials.append(({"layer": layer, "kind": "activation"}, filled))
    return trials


def sensitivity(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None = None, *, num_bits: Sequence[int] = ()
) -> pd.DataFrame:
    """Two rows for each layer of a calibrated model: only its `weight` quantized, and only its `activation`.

    Where the target quantizes more, a convolution has a third row for its `output`, and each quantized `operation` has
    one under the name that a rule can match.

    `sqnr_db` is the signal-to-noise ratio of the quantized tensor. `output_change` is the error in the model's output,
    as a share of its norm; of several outputs, the worst. With `num_bits`, each weight gets a row for each of those
    widths, as `choose_bits` needs. It runs the batches once for each row.

    >>> x = torch.randn(8, 16)
    >>> model = qh.calibrate(qh.quantize(nn.Sequential(nn.Linear(16, 4)), "int8_per_channel", x), [x])
    >>> qh.sensitivity(model, [x])[["layer", "kind"]].values.tolist()
    [['0', 'weight'], ['0', 'activation']]
    """
    with merged(model) as plain:
        return _table(fitting(plain), batches, forward, num_bits)


def _table(model: nn.Module, batches: Iterable[Any], forward: Forward | None, num_bits: Sequence[int]) -> pd.DataFrame:
    refuse_if_disabled(model)
    if not runners(model):
        raise ConfigError("The model has no quantized layer. Call qh.quantize and qh.calibrate first.")
    if isinstance(batches, Tensor) or not (batches := list(batches)):
        raise CalibrationError("`batches` must hold at least one batch, as [x] does.")

    def outputs() -> Iterable[list[Tensor]]:
        return (tensors_in((forward or call)(model, batch)) for batch in batches)

    trials, rows = _layer_trials(model, num_bits) + _edge_trials(model), []
    with evaluating(model):
        with bypassed(model):
            exact = list(outputs())
        for row, filled in trials:
            local = _Energy()
            with swapped(model, partial(_stand_in, filled, local)):
                change = _worst_change(exact, outputs())
            bits = next(iter(filled.values())).num_bits
            rows.append(row | {"num_bits": bits, "sqnr_db": local.decibels, "output_change": change})
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"elements": "Int64"})
