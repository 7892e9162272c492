"""Reads a request's JSON into pydantic models, and says in our own words what is wrong with it."""

import dataclasses
import difflib
import json
import math
from collections.abc import Callable
from typing import Annotated, Any, NoReturn, Self, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, FailFast, Field, WrapValidator
from pydantic_core import core_schema

from k3jax.errors import UserError, require
from k3jax.server.config import Served
from k3jax.server.errors import ApiError

MOST_DEPTH = 64
_KINDS = {  # By the type of pydantic's error.
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
}

Json = dict[str, Any]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"the number {text:.40} is too large")
    return value


def parse_object(data: str | bytes, name: str) -> Json:
    too_deep = f"{name} is nested more than {MOST_DEPTH} levels deep; flatten it."
    try:
        body = json.loads(data, parse_constant=_refuse, parse_float=_finite)
    except RecursionError:
        raise UserError(too_deep) from None
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
    require(isinstance(body, dict), f"{name} must be a JSON object.")
    level = [body]
    for _ in range(MOST_DEPTH):
        children = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for each in children for x in each if type(x) in (dict, list)]
    require(not level, too_deep)
    return body


def parse_body(data: bytes, served: Served) -> Json:
    body = parse_object(data, "The body")
    if isinstance(name := body.get("model"), str) and name and name not in served.names:
        raise ApiError(404, f"There is no model {name!r:.100}; this server has {served.names[0]}.")
    return body


class Fault(ValueError):
    """A validator raises this with the rest of a sentence that begins with the field's name."""


class Fields(pydantic.BaseModel):
    """An object in a request. Types are strict, and a null counts as absent."""

    model_config = pydantic.ConfigDict(strict=True, frozen=True, extra="forbid")

    @classmethod
    def read(cls, body: Json, served: Served) -> Self:
        """Raises UserError for the first fault. Validators get `served` as their context."""
        try:
            return cls.model_validate(body, context=served)
        except pydantic.ValidationError as error:
            raise _explain(error) from None

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        """Is called for a key that is not a field. If it returns, the key is dropped."""
        if cls.model_config["extra"] == "forbid":
            keys, mend = ", ".join(known), did_you_mean(key, known)
            raise Fault(f"does not take {shown(key)}, which is none of {keys}; {mend}")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        # A required field that is absent stays as None, so that its error says what it must be.
        kept = {name: None for name, field in fields.items() if field.is_required()}
        for key, value in data.items():
            if value is not None and key in fields:
                kept[key] = value
            elif value is not None:
                cls.other_key(key, value, list(fields))
        return kept


class OrderedFields(Fields):
    """For a tool: a model's own template shows its keys in the order that the client gave."""

    _order: list[str] = pydantic.PrivateAttr(default_factory=list)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, data: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        model = validate(data)
        model._order = [key for key in data if key in model.model_fields_set]
        return model

    def given(self, *names: str) -> Json:
        return {key: getattr(self, key) for key in self._order if key in names}


def shown(text: str) -> str:
    """A client's text, for a validator's message. Pydantic fails on half a surrogate pair."""
    return text[:80].encode(errors="backslashreplace").decode()


def did_you_mean(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(shown(key), known, n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else "leave it out."


def _must(rule: str, value: object) -> Fault:
    return Fault(f"must {rule}." if value is None else f"must {rule}, not {value!r:.60}.")


def _explain(error: pydantic.ValidationError) -> UserError:
    first = error.errors()[0]
    context = first.get("ctx", {})
    if isinstance(fault := context.get("error"), UserError):
        return fault
    if not isinstance(fault, Fault):  # It is one of pydantic's own: a wrong type or choice.
        kind = _KINDS.get(first["type"]) or context.get("expected", "valid").replace("'", "")
        fault = _must(f"be {kind}", first["input"])
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.60}" for x in first["loc"])
    return UserError(f"{path.removeprefix('.')} {fault}")


def must(rule: str) -> WrapValidator:
    """Gives one message for any value that does not have the annotated type."""

    def check(value: object, validate: pydantic.ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except pydantic.ValidationError:
            raise _must(rule, value) from None

    return WrapValidator(check)


def only_if(holds: Callable[[Any], object], rule: str) -> AfterValidator:
    """A further condition on a value that has the annotated type."""

    def check(value: object) -> object:
        if not holds(value):
            raise _must(rule, value)
        return value

    return AfterValidator(check)


def between(least: float, most: float) -> AfterValidator:
    return only_if(lambda value: least <= value <= most, f"be from {least:,} to {most:,}")


@dataclasses.dataclass(frozen=True)
class ChosenBy:
    """Annotates a union of models. An object is read as the one whose `key` has its value."""

    key: str
    default: str | None = None
    mend: str = ""  # For an object that is none of them.

    def __get_pydantic_core_schema__(self, union: Any, _: object) -> core_schema.CoreSchema:
        models = get_args(union) or [union]
        tags = {x: get_args(x.model_fields[self.key].annotation) for x in models}
        known = " or ".join(tag for each in tags.values() for tag in each)

        def read(value: object, info: pydantic.ValidationInfo) -> object:
            if not isinstance(value, dict):
                raise _must("be an object", value)
            tag = value.get(self.key) or self.default
            for model, own in tags.items():
                if tag in own:
                    return model.model_validate(value | {self.key: tag}, context=info.context)
            raise Fault(f"must have a {self.key} of {known}, not {tag!r:.60}{self.mend}.")

        return core_schema.with_info_plain_validator_function(read)


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise _must("be text or a list", content)
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


OR_TEXT = BeforeValidator(_as_parts)  # For a list of parts, of which plain text stands for one.


def _as_whole(value: object) -> object:
    """JSON has one kind of number, so 2.0 is as whole as 2."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_as_whole)]
# This stops at the first bad item. Listing a million faults would hold up every other request.
type Items[T] = Annotated[list[T], FailFast()]
NonEmpty = Annotated[str, only_if(bool, "be some text")]
TokenIds = Annotated[Items[Annotated[int, Field(ge=0, lt=2**31)]], must("be a list of token ids")]
