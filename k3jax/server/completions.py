"""`/v1/completions`."""

import collections

from k3jax.errors import UserError, require
from k3jax.inference.generation import Score
from k3jax.inference.requests import MOST_TOP_LOGPROBS, Request, check_room
from k3jax.server.answers import Answer, Choice, spelling
from k3jax.server.config import Served
from k3jax.server.fields import MOST_CHOICES, Json, field, id_list, in_range, sampling, stop_strings
from k3jax.server.known_fields import COMPLETION, check_fields
from k3jax.text.parsers import PlainParser
from k3jax.text.reply import Delta, ReplyParser


class TextAnswer(Answer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, served: Served):
        super().__init__(body, served)
        check_fields(body, COMPLETION)
        each_choice, self._stop = sampling(body, served), stop_strings(body, 16, 256)
        require(served.tokenizer or not self._stop, "With no tokenizer, use stop_token_ids.")
        self._echoes = field(body, "echo", bool, False)
        self._top = in_range(body, "logprobs", int, None, 0, MOST_TOP_LOGPROBS)
        self._offsets: collections.Counter[int] = collections.Counter()
        shared: Json = {
            "max_new_tokens": in_range(body, "max_tokens", int, 16, 0, 2**31 - 1),
            "top_logprobs": self._top or 0,
            "score_prompt": self._echoes and self._top is not None,
        }
        given, self.n = body.get("prompt"), len(each_choice)
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_batch and given else [given]
        require(
            len(prompts) * self.n <= MOST_CHOICES,
            f"The prompts, times n, must be at most {MOST_CHOICES}; send fewer at once.",
        )
        self.requests = []
        for ids in map(self._encode, prompts):
            check_room(len(ids), shared["max_new_tokens"], served.context)
            self.requests += [Request(ids, **shared, **each) for each in each_choice]

    def _encode(self, prompt: object) -> list[int]:
        require(isinstance(prompt, str | list), "prompt must be text, or a list of token ids.")
        if not isinstance(prompt, str):
            return id_list(prompt, "prompt")
        if (tokenizer := self.served.tokenizer) is None:
            raise UserError("This model has no tokenizer; give prompt as a list of token ids.")
        return tokenizer.encode(prompt) or [tokenizer.eos_id]  # That starts a new document.

    def _text_of(self, token: int) -> bytes:
        """Control tokens are no part of the text."""
        tokenizer = self.served.tokenizer
        return (
            tokenizer.bytes_of(token) if tokenizer and token < tokenizer.first_special_id else b""
        )

    def parser(self, request: Request) -> ReplyParser:
        return PlainParser(self._text_of, {}, request.stop_ids or (), False, self._stop)

    def pieces(self, choice: Choice, deltas: list[Delta], start: int) -> list[Json]:
        return [self._piece(choice, "".join(delta["content"] for delta in deltas), start)]

    def whole_choice(self, choice: Choice) -> Json:
        return self._piece(choice, choice.parser.message["content"], 0)

    def _piece(self, choice: Choice, text: str, start: int) -> Json:
        generation, new = choice.generation, slice(start, choice.count)
        ids = generation.ids[new]
        scores: list[Score | None] = list(generation.scores[new])
        if self._echoes and not choice.has_begun:
            prompt = list(generation.request.prompt)
            text = b"".join(map(self._text_of, prompt)).decode(errors="replace") + text
            ids, scores = prompt + ids, [None, *generation.prompt_scores, *scores]
        logprobs = None if self._top is None else self._logprobs(choice.index, ids, scores)
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, index: int, ids: list[int], scores: list[Score | None]) -> Json:
        def top(token: int, score: Score | None) -> Json | None:
            both = score.top | {token: score.logprob} if score else {}
            return {spelling(self.served.tokenizer, k): x for k, x in both.items()} or None

        offsets = []
        for token in ids:
            offsets.append(self._offsets[index])
            # Each character has one byte that is not a continuation.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in self._text_of(token))
        return {
            "tokens": [spelling(self.served.tokenizer, token) for token in ids],
            "token_logprobs": [score.logprob if score else None for score in scores],
            "top_logprobs": list(map(top, ids, scores)),
            "text_offset": offsets,
        }
