"""Our engine as a policy, ids in and ids out: what the model wrote is never tokenized again."""

import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, cast

from k3jax.agents.policy import ContextFull, Conversation, Reply, Sampling
from k3jax.agents.threads import in_thread
from k3jax.errors import UserError, require
from k3jax.inference.driver import Driver
from k3jax.inference.engine import Engine
from k3jax.inference.generation import Generation
from k3jax.inference.requests import Request
from k3jax.model.model import Model
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.text.messages import effort_options
from k3jax.text.tokenizer import Tokenizer

_STOPPED = "The sampler has stopped."


@dataclasses.dataclass
class _PendingReply:
    generation: Generation
    done: Future[None] = dataclasses.field(default_factory=Future)
    versions: list[int] = dataclasses.field(default_factory=list)  # Of the weights, for each id.

    def credit(self, version: int) -> None:
        """Records that this version of the weights wrote the ids that are new since last time."""
        self.versions += [version] * (len(self.generation.ids) - len(self.versions))


class Sampler:
    """Episodes call it from their threads. The engine runs only during `serving`."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, version: int = 0):
        self.engine, self.context = engine, engine.sizes.context
        self._driver = Driver(engine)
        self._tokenizer, self._version = tokenizer, version
        self._lock = threading.Lock()  # Guards the next two.
        self._pending: dict[Generation, _PendingReply] = {}
        self._is_closed = False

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
        generation = self.engine.prepare(request)
        pending = _PendingReply(generation)
        with self._lock:
            require(not self._is_closed, _STOPPED)
            self._pending[generation] = pending
            self._driver.submit(generation)
        pending.done.result()
        require(not generation.error, generation.error or "")

        trace = conversation.trace
        read = len(prompt) - len(trace.ids)
        trace.ids, trace.messages = prompt + generation.ids, len(conversation.messages) + 1
        trace.logprobs += [0.0] * read + [score.logprob for score in generation.scores]
        trace.versions += [-1] * read + pending.versions
        parser = self._tokenizer.reply_parser(thinking=sampling.effort != "none")
        parser.feed(generation.ids)
        parser.finish()
        is_cut_off = generation.finish_reason == "length"
        return Reply(parser.message, len(generation.ids), parser.reasoning_tokens, is_cut_off)

    def serving[T](self, work: Callable[[], T]) -> T:
        """Steps the engine until `work` has returned, and leaves unfinished replies as they are.

        Every process of a job calls this and gets the result, but only the first does `work`.
        """
        result = in_thread(lambda: work() if is_first_host() else None)
        result.add_done_callback(lambda _: self._driver.wake())
        self._driver.run(self._hand_over_finished, is_over=result.done)
        with failing_together():
            value = result.result()
        return cast(T, self._driver.channel.share(value))

    def set_weights(self, model: Model, version: int) -> None:
        with self._lock:
            for pending in self._pending.values():
                pending.credit(self._version)
        self.engine.set_weights(model)
        self._version = version

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The episodes that are waiting end with an error, and so free their sandboxes."""
        with self._lock:
            self._is_closed = True
        self._driver.cancel_all()
        for pending in self._pending.values():
            pending.done.set_exception(UserError(_STOPPED))
        self._pending.clear()

    def _hand_over_finished(self, generations: list[Generation]) -> None:
        """Only the first process has episodes, so the others have nothing pending."""
        with self._lock:
            for generation in generations:
                if generation.finish_reason and (pending := self._pending.pop(generation, None)):
                    pending.credit(self._version)
                    pending.done.set_result(None)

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
        if trace.ids[-1] == end:
            return trace.ids + whole[cut:]
        return [*trace.ids, end, *whole[cut:]]  # The last reply did not end its own turn.
