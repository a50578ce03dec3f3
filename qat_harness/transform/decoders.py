"""What a decoder language model gets by default, since a few channels of its activations are far above the rest."""

from collections import Counter

from torch import nn

from qat_harness.families import Family
from qat_harness.plan import Absorber, Note
from qat_harness.spec import AUTO, FOLDED
from qat_harness.transform.graph import Graph, Value
from qat_harness.transform.layers import OFF, Layer

_GATED = "its input is a gated product, whose tails are too long for one range"


def predicts_tokens(model: nn.Module, graph: Graph) -> bool:
    """Whether its last layer scores, at each position, every token of an embedding, from what other layers made."""
    ran = [node for node in graph.nodes if node.layer is not None]
    modules = [model.get_submodule(node.layer or "") for node in ran]
    vocabularies = {each.num_embeddings for each in modules if isinstance(each, nn.Embedding)}
    if not vocabularies or len(ran) < 3 or ran[-1].op != "linear" or len(shape := ran[-1].outputs[0].shape) != 3:
        return False
    return shape[-1] in vocabularies


def _nearest_layer(value: Value) -> str | None:
    while (node := value.producer) is not None and node.layer is None:
        value = max(node.inputs, key=lambda each: each.depth)
    return None if node is None else node.layer


def _is_gated(layer: Layer) -> bool:
    """Whether its input is a product of what two layers made. An activation that is written out multiplies one's."""
    producers = [node.inputs[node.op == "addmm"].source.producer for node in layer.calls]
    products = [each for each in producers if each is not None and each.family is Family.MUL]
    return any(len(set(map(_nearest_layer, each.inputs)) - {None}) > 1 for each in products)


def choose_smoothing(layers: dict[str, Layer]) -> None:
    """It is part of the default way to calibrate, so a calibrator that is set has none."""
    for layer in layers.values():
        spec = layer.activation
        is_unset = spec.smooth is None and spec.calibrator is None
        if is_unset and spec.enabled and spec.uniform and layer.function in ("linear", "addmm") and layer.calls:
            layer.activation, layer.chose_smoothing = spec.changed(smooth=AUTO), True


def spare_gated_inputs(layers: dict[str, Layer]) -> list[Note]:
    """Under `smooth=auto`, they stay float unless each token has its own range. Returns a note on each."""
    notes = []
    for layer in layers.values():
        spec = layer.activation
        if spec.enabled and spec.smooth == AUTO and spec.block_size is None and _is_gated(layer):
            layer.activation = OFF.changed(smooth=AUTO)
            layer.integer_bias = layer.integer_output = False
            notes.append(Note(name=f"{layer.name}.input", op="mul", treatment="float", reason=_GATED))
    return notes


def fold_smoothing(model: nn.Module, layers: dict[str, Layer], absorbers: list[Absorber]) -> None:
    """Marks the layers whose factors need no multiplication at run time. A tied weight cannot take them on."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    for absorber in absorbers:
        readers = [layers[name] for name in absorber.readers]
        if all(each.activation.smooth == AUTO and uses[id(each.module.weight)] == 1 for each in readers):
            for layer in readers:
                layer.activation = layer.activation.changed(smooth=FOLDED)
    for layer in layers.values():
        if layer.activation.smooth == AUTO and not layer.activation.enabled:
            layer.activation = OFF
