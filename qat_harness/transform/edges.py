"""Gathers the demands for quantized activations, and finds which of them one quantizer can serve."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from qat_harness.errors import ConfigError
from qat_harness.plan import QuantizerPlan
from qat_harness.spec import QuantSpec, Target
from qat_harness.transform.graph import Value


@dataclass
class _Demand:
    spec: QuantSpec
    channel_axis: int
    values: list[Value] = field(default_factory=list)


class Edges:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.demands: dict[str, _Demand] = {}
        self.produced: set[Value] = set()  # quantized where they are made, so their scale passes through moves

    def demand(self, slot: str, spec: QuantSpec, values: Iterable[Value], channel_axis: int = -1) -> None:
        self.demands.setdefault(slot, _Demand(spec, channel_axis)).values.extend(values)

    def _groups(self) -> list[list[str]]:
        """Slots that are joined, directly or through others, by asking the same of the same tensor."""
        leader = {slot: slot for slot in self.demands}

        def find(slot: str) -> str:
            while leader[slot] != slot:
                leader[slot] = leader[leader[slot]]
                slot = leader[slot]
            return slot

        first: dict[Hashable, str] = {}
        for slot, demand in self.demands.items():
            for value in demand.values if demand.spec.enabled and demand.spec.smooth is None else ():
                if demand.spec.static_per_tensor:
                    key: Hashable = (value.source if value.source in self.produced else value, demand.spec)
                else:
                    key = (value, demand.spec, demand.channel_axis)
                leader[find(slot)] = find(first.setdefault(key, slot))
        groups = defaultdict(list)
        for slot in self.demands:
            groups[find(slot)].append(slot)
        return sorted(groups.values(), key=lambda slots: min(map(self._order, slots)))

    def _order(self, slot: str) -> float:
        return min((value.order for value in self.demands[slot].values), default=math.inf)

    def quantizers(self) -> list[QuantizerPlan]:
        plans = []
        for slots in self._groups():
            demand = self.demands[slots[0]]
            spec, values = demand.spec, [value for slot in slots for value in self.demands[slot].values]
            if spec.unsigned is None:
                never_negative = bool(values) and all(value.never_negative for value in values)
                spec = spec.changed(unsigned=self.target != "tensorrt" and (never_negative or not spec.symmetric))
            shape = _amax_shape(slots[0], spec, values)
            plans.append(QuantizerPlan(slots=tuple(slots), spec=spec, shape=shape, channel_axis=demand.channel_axis))
        return plans


def _amax_shape(slot: str, spec: QuantSpec, values: list[Value]) -> tuple[int, ...]:
    if spec.axis is None or not spec.enabled or not values:
        return ()
    for value in values:
        if not -len(value.shape) <= spec.axis < len(value.shape):
            raise ConfigError(f"activation.axis={spec.axis} is out of range for {slot}, whose input is {value.shape}.")
    sizes = {value.shape[spec.axis] for value in values}
    if len(sizes) > 1 and not spec.dynamic:
        raise ConfigError(f"{slot} sees {sorted(sizes)} channels along axis {spec.axis}; give it axis: null by a rule.")
    return () if spec.dynamic else (sizes.pop(),)
