"""Budgets of tokens in flight: one each for short and long requests, so neither starves."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from k3jax.inference.requests import Request
from k3jax.server.config import ServerConfig
from k3jax.server.errors import ApiError


class Admission:
    """`config` has its defaults filled in. One thread uses this."""

    def __init__(self, config: ServerConfig):
        assert config.long_prompt and config.short_budget and config.long_budget
        self.budgets = {"short": config.short_budget, "long": config.long_budget}
        self.in_flight = dict.fromkeys(self.budgets, 0)
        self._long_prompt = config.long_prompt
        self._least = config.long_prompt // 16  # So that tiny requests cannot queue without end.

    @contextlib.contextmanager
    def hold(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Yields the requests, with long ones marked so that they leave slots to the others.

        Clients ask for far more new tokens than they use, so only the first ones are counted. If
        many replies do run long, the engine pre-empts.
        """
        prompts = sum(x.length for x in requests)
        kind = "long" if prompts > self._long_prompt else "short"
        budget = self.budgets[kind]
        cost = prompts + sum(min(x.max_new_tokens, self._long_prompt // 4) for x in requests)
        if prompts > budget:
            raise ApiError(
                400,
                f"These prompts have {prompts:,} tokens, and the whole budget for {kind} requests "
                f"is {budget:,}; send fewer at once, or raise --{kind}_budget.",
            )
        cost = min(max(cost, self._least * len(requests)), budget)
        if self.in_flight[kind] + cost > budget:
            raise ApiError(429, f"The server is busy with other {kind} requests; try again soon.")
        self.in_flight[kind] += cost
        try:
            yield [dataclasses.replace(x, bulk=kind == "long") for x in requests]
        finally:
            self.in_flight[kind] -= cost
