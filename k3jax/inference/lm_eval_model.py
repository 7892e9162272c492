"""A model for lm-evaluation-harness that runs on an engine in this process."""

from collections.abc import Sequence
from typing import Any

from k3jax.errors import require
from k3jax.extras import import_extra
from k3jax.inference.engine import Engine
from k3jax.inference.generation import Generation
from k3jax.inference.requests import Request
from k3jax.text.tokenizer import Tokenizer

import_extra("lm_eval", "eval")

from lm_eval import utils  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402

NEW_TOKENS = 256  # For a task that sets no limit, as in the harness's other models.
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class EngineLM(TemplateLM):
    """`truncated` counts the prompts that lost their beginning to fit the engine's context."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer):
        super().__init__()
        self._engine, self._tokenizer, self._context = engine, tokenizer, engine.sizes.context
        self.truncated = 0

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return self._tokenizer.encode(string)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **__: Any) -> list[tuple[float, bool]]:
        """For each continuation: its log-probability, and whether greedy decoding gives it."""
        options: dict[str, Any] = {"max_new_tokens": 0, "score_prompt": True, "top_logprobs": 1}
        asked = [
            Request(self._fitted(prompt, len(ending)) + ending, **options)
            for _, prompt, ending in requests
        ]
        results = []
        endings = [ending for _, _, ending in requests]
        for ending, generation in zip(endings, self._engine.generate(asked), strict=True):
            require(not generation.error, generation.error or "")
            scores = generation.prompt_scores[len(generation.prompt_scores) - len(ending) :]
            is_greedy = [next(iter(x.top)) for x in scores] == ending
            results.append((sum(x.logprob for x in scores), is_greedy))
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], **__: Any) -> list[float]:
        """Each text follows an [EOS], and is cut into windows that do not overlap."""
        windows, owners = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for pair in utils.get_rolling_token_windows(
                ids, self.eot_token_id, self._context - 1, 1
            ):
                windows.append((None, *utils.make_disjoint_window(pair)))
                owners.append(number)
        totals = [0.0] * len(requests)
        for number, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        stops: dict[Generation, list[str]] = {}
        for number, request in enumerate(requests):
            asked, until = self._generation_request(number, *request.args)
            stops[self._engine.submit(asked)] = until
        while self._engine.is_busy:
            for generation in self._engine.step():
                require(not generation.error, generation.error or "")
                if any(stop in self._text(generation) for stop in stops[generation]):
                    self._engine.cancel(generation)
        texts = [self._text(generation) for generation in stops]
        return [
            min((text.partition(stop)[0] for stop in until), key=len, default=text)
            for text, until in zip(texts, stops.values(), strict=True)
        ]

    def _generation_request(
        self, seed: int, text: str, settings: dict[str, Any]
    ) -> tuple[Request, list[str]]:
        settings = dict(settings)
        until, samples = settings.pop("until", None) or [], settings.pop("do_sample", None)
        limits = [settings.pop(x, None) for x in ("max_gen_toks", "max_new_tokens", "max_tokens")]
        limit = next(filter(None, limits), NEW_TOKENS)
        unknown = sorted(settings.keys() - set(_SAMPLING))
        require(not unknown, f"A task generates with {', '.join(unknown)}, which k3jax lacks.")
        if samples is not None:
            settings["temperature"] = settings.get("temperature", 1.0) if samples else 0.0
        prompt = self._fitted(self.tok_encode(text) or [self.eot_token_id], limit)
        stop_ids = [*self._engine.config.stop_ids, self.eot_token_id]
        request = Request(prompt, max_new_tokens=limit, seed=seed, stop_ids=stop_ids, **settings)
        return request, list(filter(None, [until] if isinstance(until, str) else until))

    def _fitted(self, prompt: list[int], after: int) -> list[int]:
        room = self._context - after
        require(room > 0, f"A task needs {after:,} tokens after its prompt; raise --context.")
        self.truncated += len(prompt) > room
        return prompt[-room:]

    def _text(self, generation: Generation) -> str:
        tokenizer = self._tokenizer
        return tokenizer.decode([x for x in generation.ids if x < tokenizer.first_special_id])
