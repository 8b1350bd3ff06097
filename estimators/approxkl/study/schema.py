"""Strict config tables, whose errors name the key and the cure."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from approxkl._core import checks


def whole(least: int = 1, most: float = 1e18) -> BeforeValidator:
    return BeforeValidator(lambda value: checks.count("it", value, least=least, most=most))


def one_of(name: str, options: Iterable[str]) -> BeforeValidator:
    return BeforeValidator(lambda value: checks.choice(name, value, options))


def _several(value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise ValueError("the list is empty: give at least one")
    if len(set(map(repr, values))) < len(values):
        raise ValueError("the list holds an entry twice: drop one")
    return values


SEVERAL = BeforeValidator(_several)  # one value stands for a list of one
Count = Annotated[int, whole()]
Seed = Annotated[int, whole(0, 2**63 - 1)]


class Keys(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                cure = checks.suggestion(str(key), cls.model_fields)
                raise ValueError(f"unknown key {key!r}: {cure}")
        return data

    @classmethod
    def read(cls, data: Any) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors()[0]
        key = _key_at(problem["loc"], data)
        if problem["type"] == "value_error":
            cause = str(problem["ctx"]["error"])
        elif problem["type"] == "missing":
            cause = "this key is missing: add it"
        elif problem["type"] == "too_long":
            most, given = problem["ctx"]["max_length"], problem["ctx"]["actual_length"]
            cause = f"it has {given or 'more'} entries, past the limit of {most}: split the study"
        else:
            expected = problem["msg"].split(" or instance of")[0].replace("dictionary", "table")
            cause = f"{expected.replace('Input should', 'it must')}, not {problem['input']!r:.60}"
        raise ValueError(f"{key.lstrip('.')}: {cause}" if key else cause)


@contextmanager
def under(key: str) -> Iterator[None]:
    """Say where in the config an error arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error.__cause__


def _key_at(location: tuple[int | str, ...], data: Any) -> str:
    key = ""
    for part in location:
        # A union adds the name of the type that it tried, and one value stands for a list of one.
        if isinstance(part, int) and isinstance(data, list | tuple):
            key, data = f"{key}[{part}]", data[part]
        elif isinstance(part, str) and isinstance(data, dict):
            key, data = f"{key}.{part}", data.get(part)
    return key


def as_data(value: Any) -> Any:
    """Turn a Python config's arrays and paths into what a TOML file would hold."""
    if isinstance(value, Mapping):
        return {key: as_data(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [one if type(one) is float else as_data(one) for one in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
