"""Reads a setting's value as its annotation says. The core does this itself, to run wherever torch and Lightning do."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

Reader = Callable[[Any], Any]

_TRUTHS = dict.fromkeys("true t yes y on 1".split(), True) | dict.fromkeys("false f no n off 0".split(), False)
_BOUNDS = {"ge": "greater than or equal to", "gt": "greater than", "le": "less than or equal to", "lt": "less than"}


class BadValueError(ValueError):
    """`path` holds the keys that lead to the value."""

    def __init__(self, reason: str, path: tuple[Any, ...] = ()) -> None:
        super().__init__(reason)
        self.path = path


@contextmanager
def under_key(key: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadValueError(str(error), (key, *getattr(error, "path", ()))) from None


def _should_be(wanted: str, value: Any) -> ValueError:
    return ValueError(f"input should be {wanted}, not {value!r}")


@dataclass(frozen=True)
class Limits:
    """For `Annotated`: the bounds of a number, or of a tuple's length."""

    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None

    def check(self, read: Any, given: Any) -> None:
        size = len(read) if isinstance(read, tuple) else read
        for name, words in _BOUNDS.items():
            if (bound := getattr(self, name)) is not None and not getattr(operator, name)(size, bound):
                raise _should_be(f"{'of a length ' * isinstance(read, tuple)}{words} {bound}", given)


@dataclass(frozen=True)
class First:
    """For `Annotated`: what is done to a value before it is read."""

    prepare: Reader


def _choice(value: Any, known: Iterable[str]) -> str:
    *others, last = known = list(known)
    if not (isinstance(value, str) and value.lower() in known):
        raise _should_be(f"{', '.join(map(repr, others))} or {last!r}" if others else repr(last), value)
    return value.lower()


def one_of(names: Callable[[], Iterable[str]]) -> First:
    """For `Annotated[str, one_of(TABLE.keys)]`: the name of a table's member, typed in any case."""
    return First(lambda value: _choice(value, names()))


Text = Annotated[str, First(lambda value: str(value) if type(value) in (int, float) else value)]
as_list = First(lambda value: [value] if isinstance(value, str | int) else value)  # one item stands for a list of it


def _bool(value: Any) -> bool:
    if (truth := _TRUTHS.get(str(value).lower().removesuffix(".0"))) is None:
        raise _should_be("a valid boolean", value)
    return truth


def _float(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise _should_be("a valid number", value) from None
    if not math.isfinite(number):
        raise _should_be("a finite number", value)
    return number


def _int(value: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, str):
            return int(value.removesuffix(".0"))
        if int(value) == value:
            return int(value)
    raise _should_be("a valid integer", value)


def _str(value: Any) -> str:
    if not isinstance(value, str):
        raise _should_be("a valid string", value)
    return value


def _tuple(value: Any, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _should_be("a list", value)
    items, read = list(value), []
    kinds = [parts[0]] * len(items) if parts[-1] is ... else parts
    if len(items) != len(kinds):
        raise _should_be(f"a list of {len(kinds)}", value)
    for at, (item, kind) in enumerate(zip(items, kinds, strict=True)):
        with under_key(at):
            read.append(read_as(kind, item))
    return tuple(read)


def _dict(value: Any, parts: tuple[Any, ...]) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise _should_be("a valid dictionary", value)
    read = {}
    for key, item in value.items():
        with under_key(key):
            read[read_as(parts[0], key)] = read_as(parts[1], item)
    return read


def _union(value: Any, parts: tuple[Any, ...]) -> Any:
    """The first member that takes the value. If none does, the first says why."""
    if NoneType in parts and (value is None or (isinstance(value, str) and value.lower() in ("none", "null"))):
        return None
    errors = []
    for part in parts:
        try:
            if part is not NoneType:
                return read_as(part, value)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _annotated(value: Any, parts: tuple[Any, ...]) -> Any:
    kind, *notes = parts
    for note in notes:
        value = note.prepare(value) if isinstance(note, First) else value
    read = read_as(kind, value)
    for note in notes:
        if isinstance(note, Limits):
            note.check(read, value)
    return read


_PLAIN: dict[Any, Reader] = {bool: _bool, int: _int, float: _float, str: _str, Any: lambda value: value}
_COMPOSED: dict[Any, Callable[[Any, tuple[Any, ...]], Any]] = {
    Annotated: _annotated,
    Literal: _choice,
    Union: _union,
    UnionType: _union,
    tuple: _tuple,
    dict: _dict,
}


def read_as(kind: Any, value: Any) -> Any:
    """Takes `"8"` for 8, `None` for null and `MSE` for `mse`, but never `true` for a number or for text."""
    if (origin := get_origin(kind)) is not None:
        return _COMPOSED[origin](value, get_args(kind))
    if isinstance(value, bool) and kind not in (bool, Any):
        raise ValueError(f"{str(value).lower()} is not a value for this key")
    return _PLAIN[kind](value) if kind in _PLAIN else kind.read(value)
