"""Builds frozen dataclasses from nested dicts and command-line text, checking keys and types."""

import dataclasses
import difflib
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any

from k3jax.errors import UserError, require

_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def field_types(cls: type, prefix: str = "") -> dict[str, Any]:
    """The type of every setting, by its dotted key."""
    found: dict[str, Any] = {}
    for name, kind in typing.get_type_hints(cls).items():
        nested = dataclasses.is_dataclass(kind)
        found |= field_types(kind, f"{prefix}{name}.") if nested else {prefix + name: kind}
    return found


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def unknown_key(key: str, known: list[str]) -> UserError:
    last = key.rpartition(".")[2]
    close = [name for name in known if name.startswith(f"{key}.") or name.endswith(f".{last}")]
    close = close or difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean {close[0]}?" if close else "docs/config.md lists the keys."
    return UserError(f"There is no config key {key}; {hint}")


def from_dict[T](cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds `cls`. Keys that are left out keep their defaults."""
    kinds = typing.get_type_hints(cls)
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if name not in kinds:
            raise unknown_key(prefix + name, list(field_types(cls, prefix)))
        kind: Any = kinds[name]
        if dataclasses.is_dataclass(kind):
            require(isinstance(value, Mapping), f"{prefix}{name} is a section, not {value!r}.")
            fields[name] = from_dict(typing.cast(type, kind), value, f"{prefix}{name}.")
        else:
            fields[name] = _checked(prefix + name, value, kind)
    return cls(**fields)


def check_types(settings: Any, prefix: str) -> None:
    """For a frozen dataclass that is built directly. Lists become tuples, and 1e3 becomes 1000."""
    for name, kind in typing.get_type_hints(type(settings)).items():
        object.__setattr__(settings, name, _checked(prefix + name, getattr(settings, name), kind))


def _unwrap_optional(kind: Any) -> tuple[Any, bool]:
    optional = isinstance(kind, types.UnionType)
    return (typing.get_args(kind)[0] if optional else kind), optional


def _checked(key: str, value: Any, kind: Any) -> Any:
    kind, optional = _unwrap_optional(kind)
    if value is None and optional:
        return None
    if typing.get_origin(kind) is tuple:
        require(isinstance(value, list | tuple), f"{key} must be a list, not {value!r}.")
        return tuple(_checked(key, item, typing.get_args(kind)[0]) for item in value)
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif kind is float and type(value) is int:
        value = float(value)
    elif kind is int and isinstance(value, numbers.Real) and not isinstance(value, int):
        value = int(float(value)) if float(value).is_integer() else value
    fits = isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
    require(
        fits and (kind is not float or math.isfinite(value)),
        f"{key} must be {_DESCRIPTIONS[kind]}, not {value!r}.",
    )
    return value


def parse_value(key: str, text: str, kind: Any) -> Any:
    """Reads a value as typed on a command line."""
    plain, optional = _unwrap_optional(kind)
    if optional and text.lower() in ("none", ""):
        return None
    if typing.get_origin(plain) is tuple:
        items = [item.strip() for item in text.strip("[]()").split(",") if item.strip()]
        return tuple(parse_value(key, item, typing.get_args(plain)[0]) for item in items)
    value: Any = text
    if plain is bool:
        value = {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    elif plain is not str:
        try:
            value = int(text) if text.isdigit() else float(text)
        except ValueError:
            value = text
    return _checked(key, value, kind)
