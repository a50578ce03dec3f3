"""Places every quantizer for the target, and writes the result down as a Plan. The model is not changed."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import nn

from qat_harness.errors import ConfigError
from qat_harness.families import Family
from qat_harness.nn.simulation import slot_names
from qat_harness.numerics.granularity import Granularity, channels_first
from qat_harness.plan import SITE_HOLDER, LayerPlan, Note, Plan, QuantizerPlan, Site, Treatment, display_name, join
from qat_harness.spec import QuantConfig, QuantSpec
from qat_harness.targets import rules_of
from qat_harness.transform import decoders, defaults
from qat_harness.transform.absorbers import absorbers
from qat_harness.transform.channel_groups import equalizers
from qat_harness.transform.edges import Edges
from qat_harness.transform.graph import Graph, Node, SiteKey, Value
from qat_harness.transform.layers import Layer, choose_layers
from qat_harness.transform.provenance import sources
from qat_harness.transform.regions import Regions
from qat_harness.transform.rules import Rules

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict


def _edge_spec(activation: QuantSpec) -> QuantSpec:
    """For the edges that a target needs beside the layers' inputs."""
    return activation.changed(num_bits=8, smooth=None, unsigned=None if activation.unsigned else activation.unsigned)


class _Placement:
    def __init__(self, model: nn.Module, config: QuantConfig, graph: Graph) -> None:
        self.model, self.config, self.graph = model, config, graph
        self.target = rules_of(config.target)
        self.portable = config.portable and self.target.runs_on_x86
        ran = [node.layer for node in graph.nodes if node.layer is not None]
        self.rules = Rules(model, config, graph)
        choices = self.rules.for_modules(ends=ran[:1] + ran[-1:])
        self.layers, self.layer_notes = choose_layers(model, self.target, choices, graph)
        if decoders.predicts_tokens(model, graph):
            decoders.choose_smoothing(self.layers)
        self.layer_notes += decoders.spare_gated_inputs(self.layers)
        self.absorbers = absorbers(model, graph, self.layers)
        decoders.fold_smoothing(model, self.layers, self.absorbers)
        self.choices = self.rules.for_operations(choices)
        self.regions = Regions(graph, config.target, self.layers, self.choices)
        # An export moves an equalizer's factors into the scales of the weights around it.
        may_equalize = not any(layer.weight.power_of_two for layer in self.layers.values())
        self.edges = Edges(self.target, self._before_layers(), may_equalize)
        self.sites: dict[SiteKey, Site] = {}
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
            site = self.sites.get(node.site)
            if site is not None and site.output is not None:
                self.edges.demands[site.output].values.append(node.outputs[0])
                self.sites[node.site] = site.changed(is_relu=site.is_relu and not node.aliased)
        for node in self.regions.nodes:
            self._place_feed(node)
        quantizers, operation_notes = self._quantizers(), self._operation_notes()
        self._check_rules(quantizers, operation_notes)
        return Plan(
            target=self.config.target,
            portable=self.portable,
            rules=self.config.rules,
            layers=tuple(map(self._layer_plan, self.layers.values())),
            quantizers=tuple(quantizers),
            sites=self._described_sites(),
            absorbers=tuple(self.absorbers),
            has_one_path=not self.graph.depends_on_values,
            notes=(*self.layer_notes, *operation_notes),
        )

    def _site(self, key: SiteKey) -> Site:
        """The site as it stands so far, or a new one that does nothing."""
        owner, op, index = key
        train_index = self.graph.train_index.get(key, index)
        return self.sites.get(key) or Site(owner=owner, op=op, index=index, train_index=train_index)

    def _described_sites(self) -> tuple[Site, ...]:
        """With what it takes to know each call again."""
        found = sources(self.graph)
        makers = {node.site: node.module for node in reversed(self.graph.nodes) if node.module != node.owner}
        described = []
        for key, site in self.sites.items():
            name = makers.get(key)
            made_by = None if name is None else (name, type(self.model.get_submodule(name)).__name__)
            described.append(site.changed(made_by=made_by, sources=found.get(key)))
        return tuple(described)

    def _before_layers(self) -> set[Value]:
        """The values that a quantized layer's input depends on."""
        wrapped = (layer.name for layer in self.layers.values() if layer.method == "wrap")
        found = {value for name in wrapped for value in self.graph.entered.get(name, [])}
        for node in reversed(self.graph.nodes):
            if node.layer is not None or not found.isdisjoint(node.outputs):
                found.update(node.inputs)
        return found

    def _quantizers(self) -> list[QuantizerPlan]:
        weights, edges = self._weight_quantizers(), self.edges.resolved(self.rules)
        found = equalizers(edges, weights, self.layers, self.regions, self.results)
        plans = [*weights, *(edge.plan for edge in edges)]
        return [plan.model_copy(update={"equalizer": found.get(plan.slots[0])}) for plan in plans]

    def _check_rules(self, quantizers: list[QuantizerPlan], notes: list[Note]) -> None:
        activations = [display_name(slot) for plan in quantizers if plan.layout is None for slot in plan.slots]
        quantizing = {key for key, site in self.sites.items() if site.inputs or site.output}
        acting = {node.name for node in self.graph.nodes if node.site in quantizing}
        idle = {node.name: "it does not compute on activations" for node in self.graph.nodes}
        idle |= {note.name: note.reason or note.treatment for note in notes}
        self.rules.check_used(activations, {name: why for name, why in idle.items() if name not in acting})

    def _fed_slot(self, layer: Layer) -> str | None:
        """The input slot of the integer Linear that alone takes the layer's result, after at most a ReLU."""
        after = layer.calls[0].outputs[0].only_consumer if len(layer.calls) == 1 else None
        if after is not None and after.op == "relu":
            after = after.outputs[0].only_consumer
        if after is None or after.op != "linear" or not after.layer or after.layer not in self.layers:
            return None
        fed = self.layers[after.layer]
        return join(fed.name, "input_quantizer") if fed.is_integer_operator and not fed.activation.multiplies else None

    def _layer_plan(self, layer: Layer) -> LayerPlan:
        readers = [user for name in layer.weights for user in self.readers[id(layer.module._parameters.get(name))]]
        return LayerPlan(
            name=layer.name,
            method=layer.method,
            batch_norm=layer.batch_norm,
            integer_bias=layer.integer_bias,
            derived_weight=any(node.derived_weight for node in layer.calls),
            weight_is_read=any(node.owner != layer.name and node.owner not in self.layers for node in readers),
            chose_smoothing=layer.chose_smoothing,
            feeds=self._fed_slot(layer),
        )

    def _slot(self, node: Node, tensor: str) -> str:
        """The slot of an operation's tensor. A leaf module hosts it: a parent's forward may loop over its children."""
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
                self.sites[key] = self._site(key).changed(layer=layer.name)
        is_projection = layer.function in ("linear", "multi_head_attention_forward")
        if layer.integer_output and is_projection and not any(node.op == "linear" for node in layer.calls):
            # Attention's projections have their results inside its one call, so the example showed none.
            self.edges.demand(join(layer.name, "output_quantizer"), layer.name, _edge_spec(layer.activation), [])
        elif layer.integer_output:
            for node in layer.calls:
                self._place_output(node, layer.name, layer.activation)

    def _place_operation(self, node: Node) -> None:
        tensors, choice = self.target.quantized[node.family], self.choices[node.site]
        exempt = None
        if "skip" in tensors:  # the longer branch stays inside the kernel of the convolution that ends it
            branches = [index for index, value in enumerate(node.inputs) if self.regions.from_conv(value, through=())]
            exempt = max(branches, key=lambda index: node.inputs[index].depth)
        slots = [None if index == exempt else self._slot(node, f"in{index}") for index in range(len(node.inputs))]
        spec = _edge_spec(choice.activation).overridden(choice.own).settled()
        for slot, value in zip(slots, node.inputs, strict=True):
            if slot is not None:
                self.edges.demand(slot, node.name, spec, [value])
        self.sites[node.site] = self._site(node.site).changed(inputs=slots)
        if "output" in tensors:
            self._place_output(node, node.name, choice.activation)

    def _input_spec(self, node: Node | None) -> QuantSpec | None:
        """What a reader asks of its input, if it is a quantized layer."""
        if node is None or node.layer is None or node.layer not in self.layers:
            return None
        return self.layers[node.layer].activation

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
        asked = {self._input_spec(node) for node in value.final_consumers}
        spec = asked.pop() if len(asked) == 1 else None
        if spec is None or not spec.static_per_tensor or spec.num_bits > 8 or spec.multiplies:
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
        self.sites[end.site] = self._site(end.site).changed(output=slot, is_relu=end.op == "relu")

    def _place_feed(self, node: Node) -> None:
        if node.family is not Family.RELU or not node.reachable or node.site in self.sites:
            return
        for consumer in node.outputs[0].consumers:
            if consumer.layer in self.layers and self.layers[consumer.layer].activation.static_per_tensor:
                self.sites[node.site] = self._site(node.site).changed(feeds=join(consumer.layer, "input_quantizer"))
                return

    def _weight_quantizers(self) -> list[QuantizerPlan]:
        """Tied weights that are quantized alike share a quantizer, so they stay one tensor in the export."""
        shared: dict[Hashable, QuantizerPlan] = {}
        for layer in self.layers.values():
            spec = defaults.for_weight(layer.weight, self.target.block_scale_type)
            granularity = Granularity.of(spec, is_weight=True)
            for name, attribute in slot_names(layer.weights).items():
                slot, layout = join(layer.name, attribute), layer.weights[name]
                stored = layer.module._parameters.get(name)
                own = stored is None or spec.dynamic or layer.activation.multiplies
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
                    paired=before.paired or (self.portable and layer.may_saturate),
                )
        return list(shared.values())

    def _treatment(self, node: Node) -> tuple[Treatment, str]:
        if self.regions.is_folded(node):
            return "fused", "folds into the convolution before it"
        if node.site in self.fused:
            return "fused", "fuses into the integer operator before it"
        if node.site in self.regions.integer:
            return "quantized", ""
        if node.family is not Family.MOVE:
            return "float", self.regions.reason(node)
        if node.inputs[0].source in self.edges.produced:
            return "passes scale", ""
        return "float", "its input is not quantized"

    def _operation_notes(self) -> list[Note]:
        notes: dict[SiteKey, Note] = {}
        acting = {key for key, site in self.sites.items() if not site.only_speeds_training}
        for node in self.graph.nodes:
            inside_layer = node.layer is not None or (node.owner in self.layers and node.site not in acting)
            if inside_layer or not any(value.variable and value.floating for value in node.inputs):
                continue
            treatment, reason = self._treatment(node)
            notes.setdefault(node.site, Note(name=node.name, op=node.op, treatment=treatment, reason=reason))
        return list(notes.values())


def place(model: nn.Module, config: QuantConfig, graph: Graph) -> Plan:
    return _Placement(model, config, graph).plan()
