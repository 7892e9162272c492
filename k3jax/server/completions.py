"""`/v1/completions`."""

import collections
from typing import Annotated, cast

from k3jax.errors import UserError, require
from k3jax.inference.generation import Score
from k3jax.inference.requests import MOST_TOP_LOGPROBS, Request, check_room
from k3jax.server.answers import Choice
from k3jax.server.bodies import LARGEST_INT32, MOST_CHOICES, ChoicesBody
from k3jax.server.choices import ChoicesAnswer, spelling
from k3jax.server.config import Served
from k3jax.server.fields import Items, Json, TokenIds, Whole, between, must
from k3jax.text.constrained.content import text_grammar
from k3jax.text.parsers import PlainParser
from k3jax.text.reply import Delta, ReplyParser


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        str | TokenIds | Items[str | TokenIds],
        must("be text, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[Whole, between(0, LARGEST_INT32)] = 16
    echo: bool = False
    logprobs: Annotated[Whole, between(0, MOST_TOP_LOGPROBS)] | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return cast(list[str | list[int]], given if is_batch else [given])


class TextAnswer(ChoicesAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, sent: Json, served: Served):
        body = CompletionBody.read(sent, served)
        super().__init__(body, served)
        require(served.tokenizer or not body.stop, "With no tokenizer, use stop_token_ids.")
        require(
            len(body.prompts) * body.n <= MOST_CHOICES,
            f"The prompts, times n, must be at most {MOST_CHOICES}; send fewer at once.",
        )
        self._stop, self._echoes, self._top = body.stop, body.echo, body.logprobs
        self._offsets: collections.Counter[int] = collections.Counter()
        shared: Json = {
            "top_logprobs": body.logprobs or 0,
            "score_prompt": body.echo and body.logprobs is not None,
        }
        if structure := body.structure:
            if served.tokenizer is None:
                raise UserError("This model has no tokenizer, which structured_outputs needs.")
            shared["grammar"] = text_grammar(served.tokenizer, structure)
        each_choice, self.requests = body.sampling(served, body.max_tokens), []
        for ids in map(self._encode, body.prompts):
            check_room(len(ids), body.max_tokens, served.context)
            self.requests += [Request(ids, **shared, **each) for each in each_choice]

    def _encode(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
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
