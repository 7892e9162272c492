"""What request bodies share. A field is used, known to leave the reply as it is, or refused."""

import json
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, FailFast, Field, model_validator

from k3jax.errors import UserError, require
from k3jax.server import fields
from k3jax.server.config import Served
from k3jax.server.fields import Fault, Fields, Items, Json, TokenIds, Whole, between, only_if

MOST_CHOICES = 128
LARGEST_INT32 = 2**31 - 1
MOST_SCHEMA_BYTES = 2**17

# These only affect a provider's billing, routing or speed. The last two change nothing here, since
# our tokenizers add no special tokens.
_NO_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "request_id", "rid", "session_id"),
    *("service_tier", "priority", "prediction", "prompt_cache_key", "prompt_cache_retention"),
    *("prompt_cache_options", "client_metadata", "cache_control", "inference_geo", "speed"),
    *("add_special_tokens", "spaces_between_special_tokens"),
}
# What other servers implement, each with the value that asks for what this one does anyway.
# Clients and routers fill these in unasked.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("n", "length_penalty", "typical_p", "best_of"), 1),
    **dict.fromkeys(("top_a", "top_logprobs"), 0),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), True),
    **dict.fromkeys(("echo", "continue_final_message", "use_beam_search"), False),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), False),
    **dict.fromkeys(("return_hidden_states", "return_tokens_as_token_ids"), False),
    "return_token_strs": False,
    "bad_words": [],
    "functions": [],
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "suffix": "",
    "verbosity": "medium",
}
_INSTEAD = {
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema"),
        "use structured_outputs, in a chat or a completion",
    ),
    "functions": "declare them as a chat's tools",
    "function_call": "use a chat's tool_choice",
}


class Body(Fields):
    """A whole request, on any route."""

    OWN_NAMES: ClassVar[dict[str, str]] = {}  # For other protocols' fields.
    model: str | None = None  # `parse_body` has checked that it is served.

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        if key in _NO_EFFECT:
            return
        if (own := cls.OWN_NAMES.get(key)) and value != _NEUTRAL.get(key):
            raise UserError(f"This route does not take the field {key}; use {own}.")
        instead = _INSTEAD.get(key)
        if key not in _NEUTRAL:
            mend = f"{instead}." if instead else fields.did_you_mean(key, known)
            raise UserError(f"This route does not take the field {fields.shown(key)}; {mend}")
        neutral = _NEUTRAL[key]
        require(
            value == neutral and isinstance(value, bool) == isinstance(neutral, bool),
            f"This route does not take {key}, unless it is {json.dumps(neutral)}; "
            f"{instead or 'leave it out'}.",
        )


LogitBias = Annotated[
    dict[str, float | None],
    FailFast(),
    only_if(
        lambda bias: all(key.isdecimal() and len(key) < 10 for key in bias),
        'map token ids to numbers, as in {"42": -100}',
    ),
]


def stops_fit(texts: list[str], most: int, most_bytes: int) -> bool:
    sizes = (len(text.encode(errors="replace")) for text in texts)
    return len(texts) <= most and all(size <= most_bytes for size in sizes)


def _check_size[T](schema: T) -> T:
    if len(json.dumps(schema, separators=(",", ":"))) > MOST_SCHEMA_BYTES:
        raise Fault(f"is longer than the {MOST_SCHEMA_BYTES:,} bytes that a schema may have.")
    return schema


def _parse_if_text(schema: object) -> object:
    return fields.parse_object(schema, "structured_outputs.json") if type(schema) is str else schema


def _check_salt(salt: str) -> str:
    require(salt, "cache_salt is empty; give some text, or leave it out.")
    return salt


Stops = Annotated[
    Items[str],
    BeforeValidator(lambda x: [x] if isinstance(x, str) else x),
    only_if(
        lambda x: stops_fit(x, 256, 1024), "be at most 256 strings of at most 1,024 bytes each"
    ),
]
Schema = Annotated[dict, AfterValidator(_check_size)]
Source = Annotated[str, AfterValidator(_check_size)]


class StructuredOutputs(Fields):
    """vLLM's. It constrains the reply, and unlike a `response_format` is no part of the prompt."""

    json_: Annotated[Schema, BeforeValidator(_parse_if_text)] | None = Field(None, alias="json")
    json_object: Annotated[bool, only_if(bool, "be true, or left out")] | None = None
    choice: Annotated[Items[str], only_if(bool, "have some text to choose from")] | None = None
    regex: Source | None = None
    grammar: Source | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise Fault("must have exactly one of json, json_object, choice, regex and grammar.")
        return self


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False  # Has no effect.


class SamplingBody(Body):
    """What every route that generates takes. docs/api.md describes the fields."""

    stream: bool = False
    temperature: Annotated[float, between(0, 2)] = 1.0
    top_p: Annotated[float, between(0, 1)] = 1.0
    top_k: Annotated[Whole, between(-1, LARGEST_INT32)] = 0
    min_p: Annotated[float, between(0, 1)] = 0.0
    min_tokens: Annotated[Whole, between(0, LARGEST_INT32)] = 0
    repetition_penalty: Annotated[float, between(0.01, 100)] = 1.0
    presence_penalty: Annotated[float, between(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, between(-2, 2)] = 0.0
    logit_bias: LogitBias = Field(default_factory=dict)
    seed: Whole | None = None
    stop_token_ids: TokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: Annotated[str, AfterValidator(_check_salt)] | None = None

    def shared_fields(self) -> Json:
        """Those of these fields that were given, as JSON."""
        given = self.model_fields_set & SamplingBody.model_fields.keys()
        return {name: getattr(self, name) for name in given}


class ChoicesBody(SamplingBody):
    """What chat and text completions take besides."""

    n: Annotated[Whole, between(1, MOST_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    stop: Stops = Field(default_factory=list)
    structured_outputs: StructuredOutputs | None = None

    @property
    def structure(self) -> Json | None:
        given = self.structured_outputs
        return given.model_dump(by_alias=True, exclude_unset=True) if given else None

    def sampling(self, served: Served, limit: int) -> list[Json]:
        """The fields of an engine's `Request`, for each of the `n` choices."""
        require(
            self.min_tokens <= limit,
            f"min_tokens is above the limit of {limit:,} new tokens; lower it, or raise the limit.",
        )
        own_stop_ids = () if self.ignore_eos else served.stop_ids
        settings = {
            "max_new_tokens": limit,
            "min_new_tokens": self.min_tokens,
            "temperature": self.temperature,
            # Clients send 0 for the likeliest id alone, and a top_k of -1 for no limit.
            "top_p": max(self.top_p, 1e-9),
            "top_k": max(self.top_k, 0),
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(key): bias or 0.0 for key, bias in self.logit_bias.items()},
            "stop_ids": [*own_stop_ids, *self.stop_token_ids],
            "cache_salt": json.dumps([served.client, self.cache_salt]),
        }
        if self.seed is None:
            return [settings] * self.n
        # A large odd stride, so that the choices of one seed are not those of the next.
        return [settings | {"seed": (self.seed + 0x9E3779B9 * i) % 2**32} for i in range(self.n)]
