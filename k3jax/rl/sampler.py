"""Our engine as a policy, ids in and ids out: what the model wrote is never tokenized again."""

import dataclasses
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from k3jax.agents.policy import ContextFull, Conversation, Reply, Sampling
from k3jax.agents.threads import in_thread
from k3jax.errors import UserError, require
from k3jax.inference.engine import Engine
from k3jax.inference.generation import Generation
from k3jax.inference.requests import Request
from k3jax.model.model import Model
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.messages import Channel
from k3jax.text.messages import effort_options
from k3jax.text.tokenizer import Tokenizer

IDLE_SECONDS = 1.0
_STOPPED = "The sampler has stopped."


@dataclasses.dataclass
class _Order:
    generation: Generation
    done: Future[None] = dataclasses.field(default_factory=Future)
    versions: list[int] = dataclasses.field(default_factory=list)

    def credit(self, version: int) -> None:
        """Puts the ids that have come since the last call down to these weights."""
        self.versions += [version] * (len(self.generation.ids) - len(self.versions))


class Sampler:
    """Episodes call it from their threads. They get on only while its owner is in `serving`."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, version: int = 0):
        self.engine, self.context = engine, engine.sizes.context
        self._channel = Channel()
        self._tokenizer, self._version = tokenizer, version
        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._running: dict[Generation, _Order] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def count(self, conversation: Conversation, sampling: Sampling) -> int:
        return len(self._prompt(conversation, sampling))

    def reply(self, conversation: Conversation, sampling: Sampling, max_tokens: int) -> Reply:
        prompt = self._prompt(conversation, sampling)
        if len(prompt) >= self.context:
            raise ContextFull
        request = Request(
            prompt,
            max_new_tokens=min(max_tokens, self.context - len(prompt)),
            temperature=sampling.temperature,
            seed=sampling.seed,
            stop_ids=self._tokenizer.stop_ids,
            turn_ends=self._tokenizer.turn_ends(prompt, conversation.messages),
        )
        order = _Order(generation := self.engine.prepare(request))
        with self._lock:
            require(not self._is_closed, _STOPPED)
            self._orders.put(order)
        order.done.result()
        require(not generation.error, generation.error or "")

        trace = conversation.trace
        read = len(prompt) - len(trace.ids)
        trace.ids, trace.messages = prompt + generation.ids, len(conversation.messages) + 1
        trace.logprobs += [0.0] * read + [score.logprob for score in generation.scores]
        trace.versions += [-1] * read + order.versions
        parser = self._tokenizer.reply_parser(thinking=sampling.effort != "none")
        parser.feed(generation.ids)
        parser.finish()
        is_cut_off = generation.finish_reason == "length"
        return Reply(parser.message, len(generation.ids), parser.reasoning_tokens, is_cut_off)

    def serving[T](self, work: Callable[[], T]) -> T:
        """Steps the engine until `work` has returned, and leaves unfinished replies as they are.

        Every process of a job calls this and gets the result, but only the first does `work`.
        """
        result: Future[Any] = in_thread(work if is_first_host() else lambda: None)
        result.add_done_callback(lambda _: self._orders.put(None))
        while True:
            orders = self._take_orders() if is_first_host() else []
            requests = [order.generation.request for order in orders]
            (requests, is_done), _ = self._channel.share((requests, result.done()))
            for order in orders or [_Order(self.engine.prepare(each)) for each in requests]:
                self._running[self.engine.submit(order.generation)] = order
            if is_done:
                break
            for generation in self.engine.step():
                if generation.finish_reason:
                    order = self._running.pop(generation)
                    order.credit(self._version)
                    order.done.set_result(None)
        with failing_together():
            value = result.result()
        return self._channel.share(value)[0]

    def set_weights(self, model: Model, version: int) -> None:
        for order in self._running.values():
            order.credit(self._version)
        self.engine.set_weights(model)
        self._version = version

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The episodes that are waiting end with an error, and so free their sandboxes."""
        with self._lock:
            self._is_closed = True
        self._orders.put(None)
        for order in (*self._take_orders(), *self._running.values()):
            self.engine.cancel(order.generation)
            order.done.set_exception(UserError(_STOPPED))
        self._running.clear()

    def _take_orders(self) -> list[_Order]:
        try:
            orders = [self._orders.get(not self.engine.is_busy, IDLE_SECONDS)]
        except queue.Empty:
            return []
        orders += [self._orders.get() for _ in range(self._orders.qsize())]
        return [order for order in orders if order]

    def _prompt(self, conversation: Conversation, sampling: Sampling) -> list[int]:
        """The ids so far, and those of the messages that have come since."""
        tokenizer, trace = self._tokenizer, conversation.trace
        options = {"tools": conversation.tools or None} | effort_options(sampling.effort)
        whole = tokenizer.encode_chat(conversation.messages, **options)
        if not trace.ids:
            return whole
        known, end = conversation.messages[: trace.messages], tokenizer.turn_end_id
        turns = tokenizer.encode_chat(known, add_generation_prompt=False, **options).count(end)
        cut = [place for place, token in enumerate(whole, 1) if token == end][turns - 1]
        return trace.ids + [end] * (trace.ids[-1] != end) + whole[cut:]
