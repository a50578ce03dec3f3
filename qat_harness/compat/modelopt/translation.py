"""From ModelOpt's `quant_cfg` to the keys of each layer's two quantizers."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from qat_harness.errors import ConfigError
from qat_harness.nn.registry import kind_of
from qat_harness.plan import Layout, join

Keys = dict[str, Any]

_FLOATS = {(4, 3): "fp8_e4m3", (5, 2): "fp8_e5m2"}
_BLOCK_FLOATS = {((2, 1), 16, (4, 3)): "nvfp4", ((2, 1), 32, (8, 0)): "mxfp4", ((4, 3), 32, (8, 0)): "mxfp8"}
_READ = {"num_bits", "axis", "unsigned", "narrow_range", "type", "block_sizes"}
_IGNORED = {"effective_bits", "trt_high_precision_dtype", "pass_through_bwd"}
_ONLY = {"fake_quant": True, "calibrator": "max"}  # any other attribute must be off
_IN_ATTENTION = "bmm_quantizer", "softmax_quantizer"


class Entry(NamedTuple):
    pattern: str
    parent: str | None
    attributes: Any  # None changes only `enable`
    enable: bool

    def matches(self, name: str, layer: nn.Module) -> bool:
        classes = {cls.__name__ for cls in type(layer).__mro__}
        return fnmatchcase(name, self.pattern) and (self.parent is None or self.parent.rpartition(".")[2] in classes)


def _older(pattern: str, value: Any, parent: str | None = None) -> Iterator[Entry]:
    if pattern.startswith("nn."):
        yield from (entry for inner, each in value.items() for entry in _older(inner, each, pattern))
    elif isinstance(value, Mapping):
        attributes = {key: each for key, each in value.items() if key != "enable"}
        yield Entry("*" if pattern == "default" else pattern, parent, attributes or None, value.get("enable", True))
    else:
        yield Entry(pattern, parent, value, True)


def entries_of(quant_cfg: Any) -> list[Entry]:
    """In the order in which they apply. A dict's `default` comes first."""
    if isinstance(quant_cfg, Mapping):
        quant_cfg = [{key: quant_cfg[key]} for key in sorted(quant_cfg, key=lambda key: key != "default")]
    entries: list[Entry] = []
    for each in quant_cfg:
        if not isinstance(each, Mapping):
            raise ConfigError(f"quant_cfg holds {each!r}, but its entries must be dicts.")
        if "quantizer_name" not in each:
            entries += [entry for pattern, value in each.items() for entry in _older(pattern, value)]
        elif unknown := each.keys() - {"quantizer_name", "parent_class", "cfg", "enable"}:
            raise ConfigError(
                f"The entry for {each['quantizer_name']!r} has {unknown.pop()!r}, which belongs in `cfg`."
            )
        else:
            entries.append(
                Entry(each["quantizer_name"], each.get("parent_class"), each.get("cfg"), each.get("enable", True))
            )
    return entries


def _refusal(name: str, what: str) -> ConfigError:
    return ConfigError(f"{name}: {what} is not supported here. See docs/porting.md.")


def _format(name: str, attributes: Mapping[str, Any]) -> Keys:
    bits, blocks = attributes.get("num_bits", 8), dict(attributes.get("block_sizes") or {})
    bits = tuple(bits) if isinstance(bits, list) else bits
    is_dynamic, scale_bits = blocks.pop("type", None) == "dynamic", blocks.pop("scale_bits", None)
    if blocks.keys() - {-1}:
        raise _refusal(name, f"block_sizes={attributes['block_sizes']}, along another axis than the last,")
    if scale_bits is not None:
        if not is_dynamic or (kind := (bits, blocks.get(-1), tuple(scale_bits))) not in _BLOCK_FLOATS:
            raise _refusal(name, f"num_bits={bits} with block_sizes={attributes['block_sizes']}")
        return {"format": _BLOCK_FLOATS[kind]}  # type: ignore[index]
    if not isinstance(bits, int) and bits not in _FLOATS:
        raise _refusal(name, f"num_bits={bits}")
    keys: Keys = {"format": _FLOATS[bits]} if bits in _FLOATS else {"num_bits": bits, "symmetric": True}
    if isinstance(bits, int):
        keys |= {key: bool(attributes.get(key)) for key in ("unsigned", "narrow_range")}
    if is_dynamic or attributes.get("type") == "dynamic":
        keys["dynamic"] = True
    return keys | ({"block_size": blocks[-1] or -1} if blocks else {"axis": attributes.get("axis")})


def _keys(name: str, attributes: Any, layout: Layout | None, rank: int) -> Keys:
    if not isinstance(attributes, Mapping):
        raise _refusal(name, "a sequence of quantizers")
    for key in attributes.keys() - _READ - _IGNORED:
        if attributes[key] != _ONLY[key] if key in _ONLY else attributes[key]:
            raise _refusal(name, f"{key}={attributes[key]!r}")
    keys = _format(name, attributes)
    if isinstance(axis := keys.get("axis"), list | tuple):
        if len(axis) != 1:
            raise _refusal(name, f"axis={axis}")
        keys["axis"] = axis = axis[0]
    if layout is not None and axis is not None:
        if axis % rank not in (layout.output_axis, layout.input_axis):
            raise _refusal(name, f"axis={axis}")
        keys["axis"] = int(axis % rank != layout.output_axis)
    if layout is not None and keys.get("axis") == 0 and keys.get("unsigned") is False:
        keys["narrow_range"] = True  # the same codes, and a BatchNorm folds into them
    return keys


def _resolved(entries: list[Entry], name: str, layer: nn.Module, attributes: Any, enable: bool) -> tuple[Any, bool]:
    for entry in entries:
        if entry.matches(name, layer):
            attributes, enable = attributes if entry.attributes is None else entry.attributes, entry.enable
    return attributes, enable


class Choice(NamedTuple):
    keys: Keys
    enable: bool


def choices(model: nn.Module, entries: list[Entry]) -> dict[str, dict[str, Choice]]:
    """By layer and then by `input` or `weight`. Attention of torch's own is left out, as ModelOpt leaves it."""
    for entry in entries:
        if entry.enable and entry.pattern.endswith(_IN_ATTENTION):
            raise _refusal(entry.pattern, "a quantizer inside attention, or of its cache,")
    attention = {
        each for whole in model.modules() if isinstance(whole, nn.MultiheadAttention) for each in whole.modules()
    }
    found: dict[str, dict[str, Choice]] = {}
    for path, layer in model.named_modules():
        if (kind := kind_of(layer)) is None or layer in attention:
            continue
        if _resolved(entries, join(path, "output_quantizer"), layer, None, False)[1]:
            raise _refusal(join(path, "output_quantizer"), "a quantizer on a layer's output")
        roles: dict[str, tuple[Layout | None, int]] = {} if isinstance(layer, nn.Embedding) else {"input": (None, 0)}
        for weight, layout in list(kind.weights(layer).items())[:1]:
            is_turned = "addmm" in kind.functions  # ModelOpt turns Hugging Face's Conv1D into a Linear
            roles["weight"] = Layout() if is_turned else layout, getattr(layer, weight).ndim
        found[path] = {}
        for role, (own, rank) in roles.items():
            name = join(path, f"{role}_quantizer")
            attributes, enable = _resolved(entries, name, layer, {} if own is None else {"axis": own.output_axis}, True)
            found[path][role] = Choice(_keys(name, attributes, own, rank), enable)
    return found
