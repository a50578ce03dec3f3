"""The base of all typed settings: frozen, closed to unknown keys, with errors that name the key."""

import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from qat_harness.errors import ConfigError, suggestion

Text = Annotated[str, Field(coerce_numbers_to_str=True)]


def _leaves(annotation: Any) -> Iterator[Any]:
    """The types and literal values that an annotation is made of."""
    parts = typing.get_args(annotation)
    if not parts:
        yield annotation
    for part in parts:
        yield from _leaves(part)


def one_of(names: Callable[[], Iterable[str]]) -> pydantic.BeforeValidator:
    """For `Annotated[str, one_of(TABLE.keys)]`: the name of a table's member, typed in any case."""

    def member(value: Any) -> str:
        *others, last = known = list(names())
        if str(value).lower() not in known:
            raise ValueError(f"input should be {', '.join(map(repr, others))} or {last!r}, not {value!r}")
        return str(value).lower()

    return pydantic.BeforeValidator(member)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and cls.model_config["extra"] == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    hint = suggestion(str(key), known) or f" The keys are {', '.join(known)}."
                    raise ValueError(f"unknown key {key!r}.{hint}")
        return data

    @field_validator("*", mode="before")
    @classmethod
    def _take_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Takes `None` for `null` and `MSE` for `mse`, but never `true` for a number."""
        allowed = list(_leaves(cls.model_fields[str(info.field_name)].annotation))
        if isinstance(value, bool) and bool not in allowed and Any not in allowed:
            raise ValueError(f"{str(value).lower()} is not a value for this key")
        if isinstance(value, str):
            if value.lower() in allowed:
                return value.lower()
            if value.lower() in ("none", "null") and type(None) in allowed:
                return None
        return value

    @classmethod
    def parse(cls, data: Any, under: str = "") -> Self:
        """Validates plain data. `under` is the key that it stands under, for the error message."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            parts = map(str, (under, *first["loc"]))
            key = ".".join(part for part in parts if part and not part.startswith("constrained-"))  # a union's member
            message = first["msg"].removeprefix("Value error, ")
            if first["type"] not in ("value_error", "missing"):
                message = f"{message[0].lower()}{message[1:]}, not {first['input']!r}"
            raise ConfigError(f"{key}: {message}" if key else message) from None

    def plain(self) -> dict[str, Any]:
        """As JSON-ready data, which `parse` takes back."""
        return self.model_dump(mode="json", by_alias=True)

    def changed(self, **changes: Any) -> Self:
        """A validated copy with some fields replaced."""
        return self.parse(self.plain() | changes)
