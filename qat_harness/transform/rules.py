"""Resolves `quant.rules` to the settings of each module."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from qat_harness.errors import ConfigError, suggestion
from qat_harness.nn.names import depth_of_match, lineage, require_match
from qat_harness.nn.registry import kind_of
from qat_harness.spec import QuantConfig, QuantSpec, Rule, check_roles


@dataclass(frozen=True)
class Choice:
    enabled: bool
    weight: QuantSpec
    activation: QuantSpec


def _type_names(module: nn.Module) -> set[str]:
    return {cls.__name__ for cls in type(module).__mro__[:-1]}


def _priorities(rule: Rule, modules: dict[str, nn.Module], aliases: dict[str, list[str]]) -> dict[str, int]:
    """The modules that a rule reaches, each with the rule's priority there. A type ranks below every name."""
    if rule.match is not None:
        require_match(rule.match, [alias for names in aliases.values() for alias in names], f"The rule {rule}")
        depths = {name: [depth_of_match(rule.match, alias) for alias in aliases[name]] for name in modules}
        found = {name: [depth for depth in each if depth is not None] for name, each in depths.items()}
        return {name: max(each) for name, each in found.items() if each}
    wanted = str(rule.type).rpartition(".")[2]
    typed = {name for name, module in modules.items() if wanted in _type_names(module)}
    if not typed:
        known = sorted(set().union(*map(_type_names, modules.values())))
        raise ConfigError(f"The rule {rule} matches no module of the model.{suggestion(wanted, known)}")
    return {name: -1 for name in modules if typed.intersection(lineage(name))}


def _widened(spec: QuantSpec, num_bits: int) -> QuantSpec:
    """For the first and the last layer."""
    if spec.settled().num_bits >= num_bits:
        return spec
    return spec.changed(format="int", num_bits=num_bits, block_size=spec.block_size if spec.dynamic else None)


def resolve(model: nn.Module, config: QuantConfig, ends: Collection[str] = ()) -> dict[str, Choice]:
    """A choice for every module. Rules apply from the weakest to the strongest, each changing only the keys it has.

    `ends` names the first and the last layer. Any rule beats `first_last_bits`.
    """
    modules = dict(model.named_modules())
    first_name = {module: name for name, module in modules.items()}
    aliases: dict[str, list[str]] = {name: [] for name in modules}
    for alias, module in model.named_modules(remove_duplicate=False):
        aliases[first_name[module]].append(alias)
    kinds = {name: kind for name, module in modules.items() if (kind := kind_of(module))}
    reached = [_priorities(rule, modules, aliases) for rule in config.rules]
    # `{match: "*"}` is meant for the weighted layers; it should not also quantize the input of every BatchNorm.
    aimed_at_optional = [all(kinds[name].optional for name in each if name in kinds) for each in reached]

    choices = {}
    for name in modules:
        optional = name in kinds and kinds[name].optional
        enabled, weight, activation = config.enabled and not optional, config.weight, config.activation
        if name in ends and config.first_last_bits is not None:
            weight, activation = (_widened(spec, config.first_last_bits) for spec in (weight, activation))
        for _, index in sorted((each[name], index) for index, each in enumerate(reached) if name in each):
            rule = config.rules[index]
            if optional and rule.enabled is not False:
                enabled = enabled or (aimed_at_optional[index] and bool(rule.enabled or rule.activation))
            elif rule.enabled is not None:
                enabled = rule.enabled
            weight, activation = weight.overridden(rule.weight), activation.overridden(rule.activation)
        check_roles(weight, activation, config.target)
        choices[name] = Choice(enabled, weight.settled(), activation.settled())
    if config.rules and not config.enabled and not any(choice.enabled for choice in choices.values()):
        raise ConfigError("quant.enabled is false and no rule enables a layer. Add `enabled: true` to a rule.")
    return choices


def resolve_operations(model: nn.Module, choices: dict[str, Choice]) -> dict[str, Choice]:
    """The choice for the operations that each module runs. A pool's own choice is about its input quantizer only."""
    return {
        name: choices[name.rpartition(".")[0]]
        if name and (kind := kind_of(module)) and kind.optional
        else choices[name]
        for name, module in model.named_modules()
    }
