"""Selecting modules by name. A name selects its whole subtree, and `layers.1` never catches `layers.10`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from qat_harness.errors import ConfigError, suggestion


def lineage(name: str) -> list[str]:
    """The names from the root's, which is empty, down to `name`."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def depth_of_match(pattern: str, name: str) -> int | None:
    """The depth of the shallowest module at or above `name` that a name or glob matches."""
    return next((depth for depth, each in enumerate(lineage(name)) if fnmatchcase(each, pattern)), None)


def require_match(pattern: str, names: Sequence[str], what: str) -> None:
    if not any(fnmatchcase(name, pattern) for name in names):
        hint = suggestion(pattern, names) or f" Its names begin: {', '.join(names[1:9])}."
        raise ConfigError(f"{what} matches no module of the model.{hint}")
