"""What can be asked of the engine."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from k3jax.errors import UserError, require
from k3jax.model.config import ModelConfig
from k3jax.model.images import Expansion, Image, ImageLike, expand
from k3jax.model.rows import check_ids
from k3jax.text.grammar import Grammar

MOST_TOP_LOGPROBS = 20


class ContextExceeded(UserError):
    """Clients know this error by its first words, which are OpenAI's, and then compact."""

    def __init__(self, context: int, cause: str, length: int | None = None):
        super().__init__(f"This model's maximum context length is {context} tokens. {cause}")
        self.context, self.length = context, length  # The tokens that were asked for, if known.


@dataclasses.dataclass(frozen=True)
class Request:
    """docs/engine.md describes the fields."""

    prompt: Sequence[int]
    _: dataclasses.KW_ONLY
    images: Sequence[ImageLike] = ()
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop_ids: Sequence[int] | None = None
    closing_ids: Sequence[int] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    top_logprobs: int = 0
    score_prompt: bool = False
    grammar: Grammar | None = None
    turn_ends: Sequence[int] = ()
    bulk: bool = False
    cache_salt: str | None = None

    @property
    def length(self) -> int:
        """Of the prompt, with the tokens of those images that have been preprocessed."""
        return len(self.prompt) + sum(len(x) - 1 for x in self.images if isinstance(x, Image))


def _check_whole(name: str, value: Any, most: int) -> None:
    require(
        isinstance(value, int | np.integer) and 0 <= value <= most,
        f"{name} must be a whole number from 0 to {most:,}, not {value!r}.",
    )


def check_prompt(prompt: Any, config: ModelConfig) -> np.ndarray:
    ids = np.asarray(prompt)
    require(
        ids.ndim == 1 and ids.size and ids.dtype.kind in "iu",
        "Prompts must be non-empty lists of ids, like tokenizer.encode(text).",
    )
    check_ids(ids, config)
    return ids.astype(np.int32)


def check_sampling(max_new_tokens: int, temperature: float, top_p: float, seed: int | None) -> None:
    _check_whole("max_new_tokens", max_new_tokens, 2**32 - 1)
    _check_whole("seed", 0 if seed is None else seed, 2**32 - 1)
    require(0 <= temperature < 1e30, f"temperature must be 0 or more, not {temperature}.")
    require(0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}.")


def check_stop_ids(stop_ids: Iterable[int] | None, config: ModelConfig) -> frozenset[int]:
    try:
        return frozenset(map(operator.index, config.stop_ids if stop_ids is None else stop_ids))
    except TypeError:
        raise UserError(f"stop_ids must be a list of ids, not {stop_ids!r:.60}.") from None


def check_room(length: int, max_new_tokens: int, context: int) -> None:
    if length + max_new_tokens > context:
        raise ContextExceeded(
            context,
            f"However, you requested {length + max_new_tokens} tokens ({length} in the prompt, "
            f"{max_new_tokens} for the completion); shorten either to fit the context length of "
            f"{context:,}.",
            length + max_new_tokens,
        )


def check_request(request: Request, config: ModelConfig, context: int) -> Expansion:
    """Reads its images, and says how they lengthen its prompt."""
    require(isinstance(request, Request), f"Expected a k3jax.Request, not {request!r:.60}.")
    assert config.vocab_size
    ids = check_prompt(request.prompt, config)
    check_sampling(request.max_new_tokens, request.temperature, request.top_p, request.seed)
    _check_whole("top_k", request.top_k, 2**31 - 1)
    _check_whole("min_new_tokens", request.min_new_tokens, request.max_new_tokens)
    for token in request.closing_ids:
        _check_whole("Each of closing_ids", token, config.vocab_size - 1)
    require(0 <= request.min_p <= 1, f"min_p must be from 0 to 1, not {request.min_p}.")
    require(
        0.01 <= request.repetition_penalty <= 100,
        f"repetition_penalty must be from 0.01 to 100, not {request.repetition_penalty}.",
    )
    _check_whole("top_logprobs", request.top_logprobs, MOST_TOP_LOGPROBS)
    require(isinstance(request.cache_salt, str | None), "cache_salt must be text.")
    bias = request.logit_bias or {}
    for token in bias:
        _check_whole("Each id in logit_bias", token, config.vocab_size - 1)
    biases = (request.presence_penalty, request.frequency_penalty, *bias.values())
    require(
        all(math.fabs(x) <= 100 for x in biases),
        "Penalties, and the values in logit_bias, must be from -100 to 100.",
    )
    expansion = expand(ids, request.images, config)
    require(
        not expansion.images or ids[-1] != config.image_id,
        "A prompt cannot end with an image's placeholder; follow it with at least one id, as "
        "encode_chat_with_images does.",
    )
    check_room(int(expansion.repeats.sum()), request.max_new_tokens, context)
    return expansion
