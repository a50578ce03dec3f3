"""Hashes of the things that a stage depends on besides its settings."""

import ast
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from typing import Any

import qat_harness
from qat_harness.data.base import digest
from qat_harness.numerics.paging import release

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SOURCES: dict[str, tuple[ModuleSpec, bytes]] = {}


def _spec(name: str) -> ModuleSpec | None:
    """Where a module is, whether or not it has been imported. This runs none of it."""
    if name in sys.modules:
        spec, file = (_namespace(name).get(key) for key in ("__spec__", "__file__"))
        return spec_from_file_location(name, file) if spec is None and file else spec  # a script has no spec
    parent, _, child = name.rpartition(".")
    if not parent:
        return find_spec(name) if name else None
    package = _spec(parent)
    if package is None or not package.submodule_search_locations:
        return None
    return PathFinder.find_spec(child, list(package.submodule_search_locations))


def _source(name: str, spec: ModuleSpec) -> bytes:
    """Read once for each import, so that an edit during a sweep is not credited to the code that still runs."""
    if name not in _SOURCES or _SOURCES[name][0] is not spec:
        _SOURCES[name] = spec, Path(str(spec.origin)).read_bytes()
    return _SOURCES[name][1]


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    """What may be a module among all that a file imports, inside its functions too."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                with suppress(ImportError):  # a relative import in a file that is in no package
                    home = resolve_name("." * level + (module or ""), package)
                    yield from (f"{home}.{each.name}" for each in names)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield package + name if name.startswith(".") else name


def _held(name: str, namespace: dict[str, Any]) -> Iterator[str]:
    """The modules that its globals come from. A package's own submodules depend on what else has run."""
    for key, value in namespace.items():
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if isinstance(home, str) and home != f"{name}.{key}" and not key.startswith("__"):
            yield home


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in (bool, int, float, str)


def _constants(namespace: dict[str, Any], tree: ast.AST) -> dict[str, Any]:
    """Their values may come from the environment, a data file or an installed package."""
    variables = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    names = sorted(name for name in namespace if name.isupper() and name not in variables)
    return {name: namespace[name] for name in names if _is_constant(namespace[name])}


def _is_library(name: str, spec: ModuleSpec) -> bool:
    return str(spec.origin).startswith(_INSTALLED) or name.partition(".")[0] == qat_harness.__name__


def _has_file(spec: ModuleSpec) -> bool:
    return spec.has_location and Path(str(spec.origin)).is_file()


def _parsed(source: bytes) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # an extension module, or a broken file that is never imported
        return ast.parse("")


def _namespace(name: str) -> dict[str, Any]:
    return dict(getattr(sys.modules.get(name), "__dict__", {}))


def _users_files(names: Iterable[str]) -> dict[str, bytes]:
    """Those of these modules that are the user's own, with their packages and all that they import in turn."""
    sources: dict[str, bytes] = {}
    waiting, seen = list(names), set()
    while waiting:
        for name in _with_parents(waiting.pop()):
            if name in seen:
                continue
            seen.add(name)
            spec = _spec(name)
            if spec is not None and _has_file(spec) and not _is_library(name, spec):
                sources[name] = _source(name, spec)
                package = name if spec.submodule_search_locations is not None else name.rpartition(".")[0]
                waiting += _imported(_parsed(sources[name]), package)
                waiting += _held(name, _namespace(name))
    return sources


def code_digest(things: Iterable[Any], targets: Iterable[str] = ()) -> str:
    """Hashes the files that define these classes and functions, their constants, and the user's files behind them.

    `targets` are dotted names, whose modules count too.
    """
    definitions = [each for thing in things for each in (inspect.getmro(thing) if inspect.isclass(thing) else [thing])]
    homes = sorted({str(getattr(each, "__module__", "")) for each in definitions})
    sources = _users_files([*homes, *targets])
    constants = {}
    for name in homes:
        if (spec := _spec(name)) is not None and _has_file(spec):
            constants[name] = _constants(_namespace(name), _parsed(sources.get(name, b"")))
            sources[name] = _source(name, spec)
    return digest(sorted(sources.items()), constants)


def state_digest(state: dict[str, Any]) -> str:
    return digest(*(part for item in state.items() for part in item), after_each=release)


@functools.cache
def harness_digest() -> str:
    """Hashes all of our own code."""
    root = Path(qat_harness.__file__).parent
    files = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".c"))
    return digest(*(path.read_bytes() for path in files))
