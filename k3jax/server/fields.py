"""Reads a request's JSON, and the fields that both routes have. Nothing is filled in or reordered:
tools and arguments reach the prompt as they were sent."""

import json
from typing import Any, NoReturn

from k3jax.errors import UserError, require
from k3jax.server.config import Served
from k3jax.server.errors import ApiError

MOST_DEPTH = 64
MOST_CHOICES = 128
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}

Json = dict[str, Any]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def parse_body(data: bytes, served: Served) -> Json:
    too_deep = f"The body is nested more than {MOST_DEPTH} levels deep; flatten it."
    try:
        body = json.loads(data, parse_constant=_refuse)
    except RecursionError:
        raise UserError(too_deep) from None
    except ValueError as error:
        raise UserError(f"The body is not valid JSON: {error}.") from None
    require(isinstance(body, dict), "The body must be a JSON object.")
    level = [body]
    for _ in range(MOST_DEPTH):
        children = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for each in children for x in each if type(x) in (dict, list)]
    require(not level, too_deep)
    if (name := field(body, "model", str)) and name not in served.names:
        raise ApiError(404, f"There is no model {name!r:.100}; this server has {served.names[0]}.")
    return body


def field(parent: Json, name: str, kind: type, default: Any = None, inside: str = "") -> Any:
    """A null counts as absent."""
    if (value := parent.get(name)) is None:
        return default
    if kind is float and type(value) is int and abs(value) < 2**64:
        value = float(value)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    require(type(value) is kind, f"{inside}{name} must be {_NAMES[kind]}, not {value!r:.60}.")
    return value


def in_range(parent: Json, name: str, kind: type, default: Any, least: float, most: float) -> Any:
    value = field(parent, name, kind, default)
    require(
        value is None or least <= value <= most,
        f"{name} must be from {least:,} to {most:,}, not {value!r:.60}.",
    )
    return value


def id_list(values: Any, name: str) -> list[int]:
    is_ids = isinstance(values, list) and all(type(x) is int and 0 <= x < 2**31 for x in values)
    require(is_ids, f"{name} must be a list of token ids, not {values!r:.60}.")
    return values


def stop_strings(body: Json, most: int, most_bytes: int) -> list[str]:
    stop = body.get("stop")
    texts = [stop] if isinstance(stop, str) else field(body, "stop", list, [])
    require(
        len(texts) <= most
        and all(
            isinstance(x, str) and len(x.encode(errors="replace")) <= most_bytes for x in texts
        ),
        f"stop must be at most {most} strings of at most {most_bytes} bytes each.",
    )
    return texts


def _logit_bias(body: Json) -> dict[int, float]:
    given = field(body, "logit_bias", dict, {})
    require(
        all(key.isdecimal() and len(key) < 10 for key in given),
        'logit_bias must map token ids to numbers, as in {"42": -100}.',
    )
    return {int(key): field(given, key, float, 0.0, "logit_bias.") for key in given}


def sampling(body: Json, served: Served) -> list[Json]:
    """The fields of an engine's `Request`, for each of the `n` choices."""
    stop_ids = id_list(field(body, "stop_token_ids", list, []), "stop_token_ids")
    settings = {
        "temperature": in_range(body, "temperature", float, 1.0, 0, 2),
        # Clients send 0 for the likeliest id alone, and a top_k of -1 for no limit.
        "top_p": max(in_range(body, "top_p", float, 1.0, 0, 1), 1e-9),
        "top_k": max(in_range(body, "top_k", int, 0, -1, 2**31 - 1), 0),
        "presence_penalty": in_range(body, "presence_penalty", float, 0.0, -2, 2),
        "frequency_penalty": in_range(body, "frequency_penalty", float, 0.0, -2, 2),
        "logit_bias": _logit_bias(body),
        "stop_ids": stop_ids if field(body, "ignore_eos", bool) else [*served.stop_ids, *stop_ids],
    }
    salt = field(body, "cache_salt", str)
    require(salt != "", "cache_salt is empty; give some text, or leave it out.")
    settings["cache_salt"] = json.dumps([served.client, salt])
    n, seed = in_range(body, "n", int, 1, 1, MOST_CHOICES), field(body, "seed", int)
    if seed is None:
        return [settings] * n
    # A large odd stride, so that the choices of one seed are not those of the next.
    return [settings | {"seed": (seed + 0x9E3779B9 * i) % 2**32} for i in range(n)]
