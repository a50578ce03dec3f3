"""The base of all typed settings: frozen, closed to unknown keys, with errors that name the key."""

import copy
import json
import os
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from qat_harness.errors import ConfigError, suggestion
from qat_harness.values import BadValueError, read_as, under_key

_REQUIRED: Any = object()


class Field(NamedTuple):
    kind: Any
    default: Any
    key: str  # its name in a config


def _dumped(value: Any, mode: str) -> Any:
    if isinstance(value, Settings):
        return value.model_dump(mode=mode)
    if isinstance(value, Mapping):
        return {str(key) if mode == "json" else key: _dumped(item, mode) for key, item in value.items()}
    if type(value) in (list, tuple):
        return (list if mode == "json" else type(value))(_dumped(item, mode) for item in value)
    return os.fspath(value) if mode == "json" and isinstance(value, os.PathLike) else value


class Settings:
    """Each annotated attribute is a key. The methods that begin with `model_` are named as pydantic names them."""

    model_fields: ClassVar[dict[str, Field]] = {}
    spelled: ClassVar[dict[str, str]] = {}  # the keys that are not named as their attributes
    takes_other_keys: ClassVar[bool] = False  # and keeps them in `model_extra`

    def __init_subclass__(cls) -> None:
        cls.model_fields = {
            name: Field(kind, getattr(cls, name, _REQUIRED), cls.spelled.get(name, name))
            for name, kind in typing.get_type_hints(cls, include_extras=True).items()
            if typing.get_origin(kind) is not ClassVar
        }

    def __init__(self, /, **data: Any) -> None:
        vars(self).update(vars(self.parse(data)))

    @classmethod
    def _as_typed(cls, data: dict[str, Any]) -> dict[str, Any]:
        """A subclass may change the data before it is read,"""
        return data

    @classmethod
    def _as_read(cls, values: dict[str, Any]) -> dict[str, Any]:
        """change the values after that,"""
        return values

    def _check(self) -> None:
        """and raise a ValueError if they do not go together."""

    @classmethod
    def read(cls, data: Any) -> Self:
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise ValueError(f"input should be a valid dictionary, not {data!r}")
        others, values = cls._as_typed(dict(data)), {}
        known = [field.key for field in cls.model_fields.values()]
        for key in others:
            if key not in known and not cls.takes_other_keys:
                hint = suggestion(str(key), known) or f" The keys are {', '.join(known)}."
                raise ValueError(f"unknown key {key!r}.{hint}")
        for name, (kind, default, key) in cls.model_fields.items():
            if key in others:
                with under_key(key):
                    values[name] = read_as(kind, others.pop(key))
            elif default is _REQUIRED:
                raise BadValueError("Field required", (key,))
        built = cls.model_construct(**values)
        vars(built).update(cls._as_read(dict(built)))
        if others:
            vars(built)["_others"] = others
        built._check()
        return built

    @classmethod
    def parse(cls, data: Any, under: str = "") -> Self:
        """Validates plain data. `under` is the key that it stands under, for the error message."""
        try:
            return cls.read(data)
        except ValueError as error:
            key = ".".join(filter(None, map(str, (under, *getattr(error, "path", ())))))
            raise ConfigError(f"{key}: {error}" if key else str(error)) from None

    def plain(self) -> dict[str, Any]:
        """As JSON-ready data, which `parse` takes back."""
        return self.model_dump(mode="json")

    def changed(self, **changes: Any) -> Self:
        """A validated copy with some fields replaced."""
        return self.parse(self.plain() | changes)

    @property
    def model_extra(self) -> dict[str, Any]:
        return vars(self).get("_others", {})

    @classmethod
    def model_construct(cls, **values: Any) -> Self:
        """With no validation."""
        built = object.__new__(cls)
        for name, (_, default, _) in cls.model_fields.items():
            vars(built)[name] = values.get(name, {**default} if isinstance(default, dict) else default)
        return built

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """With no validation."""
        copied = copy.deepcopy(self) if deep else copy.copy(self)
        vars(copied).update(update or {})
        return copied

    def model_dump(
        self,
        *,
        mode: str = "python",
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        exclude_defaults: bool = False,
    ) -> dict[str, Any]:
        kept = {
            key: getattr(self, name)
            for name, (_, default, key) in self.model_fields.items()
            if (include is None or name in include) and name not in exclude
            if not (exclude_defaults and getattr(self, name) == default)
        }
        return _dumped(kept | self.model_extra, mode)

    def model_dump_json(self, *, indent: int | None = None) -> str:
        return json.dumps(self.plain(), indent=indent)

    @classmethod
    def model_validate(cls, data: Any) -> Self:
        return cls.parse(data)

    @classmethod
    def model_validate_json(cls, text: str | bytes) -> Self:
        return cls.parse(json.loads(text))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in self.model_fields)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise ConfigError(f"A {type(self).__name__} is frozen. Make another with changed({name}=...).")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self)})"
