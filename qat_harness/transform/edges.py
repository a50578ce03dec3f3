"""Gathers the demands for quantized activations, and finds which of them one quantizer can serve."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from qat_harness.errors import ConfigError
from qat_harness.plan import QuantizerPlan, display_name
from qat_harness.spec import QuantSpec
from qat_harness.targets.base import TargetRules
from qat_harness.transform import defaults
from qat_harness.transform.graph import Value
from qat_harness.transform.partition import Partition
from qat_harness.transform.rules import Rules
from qat_harness.transform.saturation import flat_beyond


@dataclass
class _Demand:
    spec: QuantSpec
    user: str
    channel_axis: int
    values: list[Value] = field(default_factory=list)


@dataclass(frozen=True)
class Edge:
    """An activation's quantizer, with the tensors that it saw in the example."""

    plan: QuantizerPlan
    values: list[Value]


class Edges:
    def __init__(self, target: TargetRules, before_layers: set[Value], may_equalize: bool) -> None:
        self.target, self.before_layers, self.may_equalize = target, before_layers, may_equalize
        self.demands: dict[str, _Demand] = {}
        self.produced: set[Value] = set()  # quantized where they are made, so their scale passes through moves

    def demand(self, slot: str, user: str, spec: QuantSpec, values: Iterable[Value], channel_axis: int = -1) -> None:
        """`user` names the layer or operation that needs these values quantized."""
        self.demands.setdefault(slot, _Demand(spec, user, channel_axis)).values.extend(values)

    def _groups(self) -> list[list[str]]:
        """Slots that are joined, directly or through others, by asking the same of the same tensor."""
        partition = Partition()
        for slot, demand in self.demands.items():
            if not demand.spec.enabled or demand.spec.multiplies:
                continue
            for value in demand.values:
                if demand.spec.static_per_tensor:
                    key: Hashable = (value.source if value.source in self.produced else value, demand.spec)
                else:
                    key = (value, demand.spec, demand.channel_axis)
                partition.join(slot, key)
        groups = defaultdict(list)
        for slot in self.demands:
            groups[partition.leader(slot)].append(slot)
        return sorted(groups.values(), key=lambda slots: min(map(self._order, slots)))

    def _order(self, slot: str) -> float:
        return min((value.order for value in self.demands[slot].values), default=math.inf)

    def _edge(self, slots: list[str], rules: Rules) -> Edge:
        demands = [self.demands[slot] for slot in slots]
        values = [value for demand in demands for value in demand.values]
        users = tuple(dict.fromkeys(demand.user for demand in demands))
        asked = rules.for_quantizer([display_name(slot) for slot in slots], users, demands[0].spec)
        is_output = any(None in value.final_consumers for value in values)
        is_last = bool(values) and self.before_layers.isdisjoint(values)
        allowed = asked if self.may_equalize else asked.filled(equalize=False)
        spec = defaults.for_activation(allowed, self.target, values, is_output, is_last)
        flat_below, flat_above = flat_beyond(values)
        plan = QuantizerPlan(
            slots=tuple(slots),
            spec=spec,
            shape=_amax_shape(slots[0], spec, values),
            channel_axis=demands[0].channel_axis,
            chosen=defaults.unset_keys(asked, is_weight=False),
            needed_by=tuple(demand.user for demand in demands),
            flat_below=flat_below,
            flat_above=flat_above,
            is_last=is_last,
        )
        return Edge(plan, values)

    def resolved(self, rules: Rules) -> list[Edge]:
        """One for each quantizer, in the order in which the example reached them."""
        return [self._edge(slots, rules) for slots in self._groups()]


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
