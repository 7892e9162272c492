"""Builds frozen dataclasses from nested dicts and command-line text, checking keys and values.

A field's annotation says what it may hold, and pydantic enforces that. The wording is ours.
"""

import dataclasses
import difflib
import functools
import glob
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from k3jax.errors import UserError, require

# A range's description completes the sentence "KEY must be ...".
PositiveInt = Annotated[int, Field(gt=0, description="positive")]
PositiveFloat = Annotated[float, Field(gt=0, description="positive")]
NonNegativeInt = Annotated[int, Field(ge=0, description="0 or more")]
NonNegativeFloat = Annotated[float, Field(ge=0, description="0 or more")]
NegativeFloat = Annotated[float, Field(lt=0, description="negative")]
Fraction = Annotated[float, Field(ge=0, le=1, description="from 0 to 1")]
PositiveFraction = Annotated[float, Field(gt=0, le=1, description="above 0 and at most 1")]
BelowOne = Annotated[float, Field(ge=0, lt=1, description="at least 0 and below 1")]

_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
# What was wanted, for each of pydantic's types of error. The braces take the error's context.
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "dict_type": "a section",
    "model_type": "a section",
    "literal_error": "{expected}",
    "greater_than": "above {gt}",
    "greater_than_equal": "{ge} or more",
    "less_than": "below {lt}",
    "less_than_equal": "{le} at most",
}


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
    if key in known:
        section, _, name = key.partition(".")
        return UserError(f"In a dict, write {key} nested, as {{{section!r}: {{{name!r}: ...}}}}.")
    section, _, last = key.rpartition(".")
    close = [name for name in known if name.startswith(f"{key}.") or name.endswith(f".{last}")]
    # The names beside it, with their initials: "lr" stands for learning_rate.
    beside = {
        x.removeprefix(f"{section}.").partition(".")[0] for x in known if x.startswith(section)
    }
    meant = [x for x in sorted(beside) if "_" in x and last == "".join(w[0] for w in x.split("_"))]
    meant += difflib.get_close_matches(last, beside, n=1)
    close = close or [f"{section}.{name}".lstrip(".") for name in meant]
    close = close or difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean {close[0]}?" if close else "docs/config.md lists the keys."
    return UserError(f"There is no config key {key}; {hint}")


def from_dict[T](cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds `cls`. Keys that are left out keep their defaults."""
    kinds = _annotations(typing.cast(type, cls))
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if name not in kinds:
            raise unknown_key(prefix + name, list(field_types(cls, prefix)))
        kind = kinds[name]
        if dataclasses.is_dataclass(kind):
            require(isinstance(value, Mapping), f"{prefix}{name} is a section, not {value!r}.")
            fields[name] = from_dict(typing.cast(type, kind), value, f"{prefix}{name}.")
        else:
            fields[name] = _checked(prefix + name, value, kind)
    return cls(**fields)


def check_types(settings: Any, prefix: str) -> None:
    """For a frozen dataclass that is built directly. Lists become tuples, and 1e3 becomes 1000."""
    for name, kind in _annotations(settings.__class__).items():
        value = getattr(settings, name)
        if dataclasses.is_dataclass(kind):
            check_types(value, f"{prefix}{name}.")
        else:
            object.__setattr__(settings, name, _checked(prefix + name, value, kind))


def parse_value(key: str, text: str, kind: Any) -> Any:
    """Reads a value as typed on a command line. `kind` is one of `field_types`."""
    if kind == str | tuple[str, ...]:
        # A file's name may have a comma, and a glob brackets.
        path = os.path.expanduser(text)
        is_list = "," in text or (text.startswith("[") and text.endswith("]"))
        if not is_list or os.path.exists(path) or glob.glob(path, recursive=True):
            return text
        inside = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return tuple(item.strip().strip("'\"") for item in inside.split(",") if item.strip())
    plain, optional = _unwrap_optional(kind)
    if optional and text.lower() in ("none", ""):
        return None
    if typing.get_origin(plain) is tuple:
        if text.lower() == "none" and typing.get_args(plain)[0] is not str:
            return ()
        items = [item.strip() for item in text.strip("[]()").split(",") if item.strip()]
        return tuple(parse_value(key, item, typing.get_args(plain)[0]) for item in items)
    value: bool | float | str = text
    if plain is bool:
        value = {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    elif plain in (int, float):
        try:
            value = int(text) if text.isdigit() else float(text)
        except ValueError:
            value = text
    return _checked(key, value, kind)


def wanted_by(fault: Mapping[str, Any]) -> str:
    """Words for what a value should have been, given one of a `ValidationError`'s `errors()`."""
    words = _WANTED.get(fault["type"], "of another type")
    return words.format_map(fault.get("ctx", {})).replace("'", "")


@functools.cache
def _annotations(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@functools.cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=_STRICT)


def _unwrap_optional(kind: Any) -> tuple[Any, bool]:
    optional = typing.get_origin(kind) in (types.UnionType, typing.Union)
    return (typing.get_args(kind)[0] if optional else kind), optional


def _tidied(value: Any) -> Any:
    """The only conversions that are allowed. pydantic's own would also take "3" and True for 3."""
    if isinstance(value, list | tuple):
        return tuple(map(_tidied, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Real) and not isinstance(value, int) and float(value).is_integer():
        return int(float(value))
    return value


def _checked(key: str, value: Any, kind: Any) -> Any:
    try:
        checked = _validator(kind).validate_python(_tidied(value))
    except ValidationError as error:
        raise UserError(_complaint(key, value, kind, error.errors()[0])) from None
    # pydantic returns a plain float, which would lose the mark of training's `Default`.
    return value if isinstance(value, float) and isinstance(checked, float) else checked


def _complaint(key: str, value: Any, kind: Any, fault: Mapping[str, Any]) -> str:
    wanted = wanted_by(fault)
    if fault["type"].startswith(("greater_than", "less_than")):
        # The fault names one bound only, where a description gives the whole range.
        for note in getattr(_unwrap_optional(kind)[0], "__metadata__", ()):
            wanted = getattr(note, "description", None) or wanted
    is_item = isinstance(value, list | tuple) and fault["loc"] and isinstance(fault["loc"][0], int)
    return f"{key} must be {wanted}, not {value[fault['loc'][0]] if is_item else value!r}."
