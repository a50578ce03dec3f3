"""Applies `key=value` overrides to a config outside the command line."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

from qat_harness.errors import ConfigError


def _apply(config: DictConfig, override: str) -> None:
    with suppress(OverrideParseException):
        (parsed,) = OverridesParser.create().parse_overrides([override])
        if not parsed.is_sweep_override() and not isinstance(parsed.value(), str):
            OmegaConf.update(config, parsed.key_or_group, parsed.value())
            return
    config.merge_with_dotlist([override])


def overridden(data: dict[str, Any], overrides: Iterable[str], under: str) -> Any:
    """Takes Hydra's grammar, and YAML for text and where that ends. A key may begin with `under`."""
    config = OmegaConf.create(data)
    for override in overrides:
        if "=" not in override or override.startswith("~"):
            raise ConfigError(f"The override {override!r} is not of the form key=value.")
        try:
            _apply(config, override.lstrip("+").removeprefix(f"{under}."))
        except Exception as error:  # YAML's and OmegaConf's errors share no base
            raise ConfigError(f"Cannot read the override {override!r}: {error}") from None
    return OmegaConf.to_container(config, resolve=True)
