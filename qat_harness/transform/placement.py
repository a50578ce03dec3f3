"""Places every quantizer for the target, and writes the result down as a Plan. The model is not changed."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from qat_harness.errors import ConfigError
from qat_harness.nn.simulation import slot_names
from qat_harness.numerics.granularity import Granularity, channels_first
from qat_harness.plan import SITE_HOLDER, LayerPlan, Note, Plan, QuantizerPlan, Site, display_name, join
from qat_harness.spec import QuantConfig, QuantSpec
from qat_harness.transform import defaults
from qat_harness.transform.channel_groups import equalizers
from qat_harness.transform.edges import Edges
from qat_harness.transform.graph import Graph, Node, SiteKey, Value
from qat_harness.transform.layers import Layer, choose_layers, has_integer_kernel, may_saturate
from qat_harness.transform.operations import QUANTIZED, Family
from qat_harness.transform.regions import Regions
from qat_harness.transform.rules import Rules

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict


def _edge_spec(activation: QuantSpec) -> QuantSpec:
    """For the edges that a target needs beside the layers' inputs."""
    return activation.changed(num_bits=8, smooth=None, unsigned=None if activation.unsigned else activation.unsigned)


class _Placement:
    def __init__(self, model: nn.Module, config: QuantConfig, graph: Graph) -> None:
        self.model, self.config, self.target, self.graph = model, config, config.target, graph
        self.portable = config.portable and config.target != "tensorrt"
        ran = [node.layer for node in graph.nodes if node.layer is not None]
        self.rules = Rules(model, config, graph)
        choices = self.rules.for_modules(ends=ran[:1] + ran[-1:])
        self.layers, self.layer_notes = choose_layers(model, config.target, choices, graph)
        self.choices = self.rules.for_operations(choices)
        self.regions = Regions(graph, config.target, self.layers, self.choices)
        self.edges = Edges(config.target)
        self.sites: dict[SiteKey, dict[str, Any]] = {}
        self.fused: set[SiteKey] = set()
        self.results: dict[Node, Value] = {}  # of each integer operator, after what fuses into it
        self.readers: dict[int, list[Node]] = defaultdict(list)  # by the id of a parameter or buffer
        for node in graph.nodes:
            for value in (each for each in node.inputs if each.tensor is not None):
                self.readers[id(value.tensor)].append(node)

    def plan(self) -> Plan:
        for layer in self.layers.values():
            self._place_layer(layer)
        for node in self.regions.nodes:
            if node.site in self.regions.integer:
                self._place_operation(node)
        for node in self.regions.nodes:  # a site that a module reaches twice acts on both calls
            if output := self.sites.get(node.site, {}).get("output"):
                self.edges.demands[output].values.append(node.outputs[0])
                self.sites[node.site]["is_relu"] &= not node.aliased
        for node in self.regions.nodes:
            self._place_feed(node)
        quantizers, operation_notes = self._quantizers(), self._operation_notes()
        self._check_rules(quantizers, operation_notes)
        return Plan(
            target=self.target,
            portable=self.portable,
            rules=self.config.rules,
            layers=tuple(map(self._layer_plan, self.layers.values())),
            quantizers=tuple(quantizers),
            sites=tuple(
                Site(owner=key[0], op=key[1], index=key[2], train_index=self.graph.train_index.get(key, key[2]), **rest)
                for key, rest in self.sites.items()
            ),
            notes=(*self.layer_notes, *operation_notes),
        )

    def _quantizers(self) -> list[QuantizerPlan]:
        weights, edges = self._weight_quantizers(), self.edges.resolved(self.rules)
        found = equalizers(edges, weights, self.layers, self.regions, self.results)
        plans = [*weights, *(edge.plan for edge in edges)]
        return [plan.model_copy(update={"equalizer": found.get(plan.slots[0])}) for plan in plans]

    def _check_rules(self, quantizers: list[QuantizerPlan], notes: list[Note]) -> None:
        activations = [display_name(slot) for plan in quantizers if plan.layout is None for slot in plan.slots]
        acting = {node.name for node in self.graph.nodes if self.sites.get(node.site, {}).keys() & {"inputs", "output"}}
        idle = {node.name: "it does not compute on activations" for node in self.graph.nodes}
        idle |= {note.name: note.reason or note.treatment for note in notes}
        self.rules.check_used(activations, {name: why for name, why in idle.items() if name not in acting})

    def _layer_plan(self, layer: Layer) -> LayerPlan:
        after = layer.calls[0].outputs[0].only_consumer if len(layer.calls) == 1 else None
        after = after.outputs[0].only_consumer if after is not None and after.op == "relu" else after
        fed = self.layers.get(after.layer) if after is not None and after.layer and after.op == "linear" else None
        fed = fed if fed and fed.activation.smooth is None else None
        readers = [user for name in layer.weights for user in self.readers[id(layer.module._parameters.get(name))]]
        return LayerPlan(
            name=layer.name,
            method=layer.method,
            batch_norm=layer.batch_norm,
            integer_bias=layer.integer_bias,
            derived_weight=any(node.derived_weight for node in layer.calls),
            weight_is_read=any(node.owner != layer.name and node.owner not in self.layers for node in readers),
            feeds=join(fed.name, "input_quantizer") if fed and has_integer_kernel(fed.weight, fed.activation) else None,
        )

    def _slot(self, node: Node, tensor: str) -> str:
        """Hosted by a leaf module: a parent's forward may loop over its children, as Sequential's does."""
        leaves = (
            name
            for name, module in self.model.get_submodule(node.owner).named_modules(prefix=node.owner)
            if not module._modules and not isinstance(module, _CONTAINERS | torch.jit.ScriptModule)
        )
        return join(next(leaves, node.owner), SITE_HOLDER, f"{node.name}_{tensor}".replace(".", "/"))

    def _place_layer(self, layer: Layer) -> None:
        def demand(slot: str, values: list[Value]) -> None:
            self.edges.demand(join(layer.name, slot), layer.name, layer.activation, values, layer.kind.channel_axis)

        if layer.method == "wrap":
            demand("input_quantizer", self.graph.entered.get(layer.name, []))
            return
        demand("input_quantizer", [node.inputs[node.op == "addmm"] for node in layer.calls])
        crossed = not layer.calls or any(len(set(node.inputs[:3])) > 1 for node in layer.calls)
        if isinstance(layer.module, nn.MultiheadAttention) and crossed:
            demand("key_quantizer", [node.inputs[1] for node in layer.calls])
            demand("value_quantizer", [node.inputs[2] for node in layer.calls])
        keys = [node.site for node in layer.calls] or [(layer.name, op, 0) for op in layer.kind.functions]
        for key in keys:
            if layer.method == "intercept" or key[0] != layer.name:
                self.sites[key] = {"layer": layer.name}
        for node in layer.calls if layer.integer_output else ():
            self._place_output(node, layer.name, layer.activation)

    def _place_operation(self, node: Node) -> None:
        tensors, choice = QUANTIZED[self.target][node.family], self.choices[node.site]
        exempt = None
        if "skip" in tensors:  # the longer branch stays inside the kernel of the convolution that ends it
            branches = [index for index, value in enumerate(node.inputs) if self.regions.from_conv(value, through=())]
            exempt = max(branches, key=lambda index: node.inputs[index].depth)
        slots = [None if index == exempt else self._slot(node, f"in{index}") for index in range(len(node.inputs))]
        for slot, value in zip(slots, node.inputs, strict=True):
            if slot is not None:
                self.edges.demand(
                    slot, node.name, _edge_spec(choice.activation).overridden(choice.own).settled(), [value]
                )
        self.sites.setdefault(node.site, {})["inputs"] = tuple(slots)
        if "output" in tensors:
            self._place_output(node, node.name, choice.activation)

    def _place_output(self, start: Node, user: str, activation: QuantSpec) -> None:
        """Quantizes an integer operator's result, after the BatchNorm and the ReLU that fuse into it."""
        end = start
        for fuses in (self.regions.is_folded, lambda node: node.family is Family.RELU):
            following = end.outputs[0].only_consumer
            if following is not None and fuses(following):
                turned_off = self.choices[following.site].own.get("enabled") is False
                if turned_off and following.family is not Family.RELU:
                    raise ConfigError(f"A rule turns {following.name} off, which folds into {user!r}. Name that layer.")
                if following.reachable and not turned_off:
                    end = following
                    self.fused.add(end.site)
                elif following.family is not Family.RELU:
                    return  # its BatchNorm is out of reach, and a quantizer before it could not be folded
        value = end.outputs[0]
        consumers = [node and self.layers.get(node.layer) for node in value.final_consumers]  # type: ignore[arg-type]
        asked = {layer.activation if isinstance(layer, Layer) else None for layer in consumers}
        spec = asked.pop() if len(asked) == 1 else None
        if spec is None or not spec.static_per_tensor or spec.num_bits > 8 or spec.smooth is not None:
            spec = _edge_spec(activation)
        for node in (start, end):
            if node.layer is None:
                spec = spec.overridden(self.choices[node.site].own).settled()
        self.edges.produced.add(value)
        self.results[start] = value
        if end.layer is not None:
            self.edges.demand(join(end.layer, "output_quantizer"), user, spec, [value])
            return
        slot = self._slot(end, "out")
        self.edges.demand(slot, user, spec, [value])
        self.sites.setdefault(end.site, {}).update(output=slot, is_relu=end.op == "relu")

    def _place_feed(self, node: Node) -> None:
        if node.family is not Family.RELU or not node.reachable or node.site in self.sites:
            return
        for consumer in node.outputs[0].consumers:
            if consumer.layer in self.layers and self.layers[consumer.layer].activation.static_per_tensor:
                self.sites[node.site] = {"feeds": join(consumer.layer, "input_quantizer")}
                return

    def _weight_quantizers(self) -> list[QuantizerPlan]:
        """Tied weights that are quantized alike share a quantizer, so they stay one tensor in the export."""
        shared: dict[Hashable, QuantizerPlan] = {}
        for layer in self.layers.values():
            spec = defaults.for_weight(layer.weight)
            granularity = Granularity.of(spec, is_weight=True)
            for name, attribute in slot_names(layer.weights).items():
                slot, layout = join(layer.name, attribute), layer.weights[name]
                stored = layer.module._parameters.get(name)
                own = stored is None or spec.dynamic or layer.activation.smooth is not None
                key = (slot if own else id(stored), spec, layout, layer.batch_norm)
                arranged = channels_first(getattr(layer.module, name).to("meta"), layout, spec.axis == 1)
                shape = () if spec.dynamic else tuple(granularity.rows(arranged).shape[:-1])
                before = shared.get(key) or QuantizerPlan(slots=(), spec=spec)
                shared[key] = QuantizerPlan(
                    slots=(*before.slots, slot),
                    spec=spec,
                    shape=shape,
                    layout=layout,
                    chosen=defaults.unset_keys(layer.weight, is_weight=True),
                    needed_by=(*before.needed_by, layer.name),
                    paired=before.paired or (self.portable and may_saturate(layer)),
                )
        return list(shared.values())

    def _operation_notes(self) -> list[Note]:
        notes: dict[SiteKey, Note] = {}
        acting = {key for key, site in self.sites.items() if "feeds" not in site}
        for node in self.graph.nodes:
            inside_layer = node.layer is not None or (node.owner in self.layers and node.site not in acting)
            if inside_layer or not any(value.variable and value.floating for value in node.inputs):
                continue
            note = {"treatment": "float", "reason": self.regions.reason(node)}
            if self.regions.is_folded(node):
                note = {"treatment": "fused", "reason": "folds into the convolution before it"}
            elif node.site in self.fused:
                note = {"treatment": "fused", "reason": "fuses into the integer operator before it"}
            elif node.site in self.regions.integer:
                note = {"treatment": "quantized"}
            elif node.family is Family.MOVE:
                passes = node.inputs[0].source in self.edges.produced
                note = {"treatment": "passes scale"} if passes else note | {"reason": "its input is not quantized"}
            notes.setdefault(node.site, Note.parse({"name": node.name, "op": node.op} | note))
        return list(notes.values())


def place(model: nn.Module, config: QuantConfig, graph: Graph) -> Plan:
    return _Placement(model, config, graph).plan()
