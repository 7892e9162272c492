"""Reads `rl.prompts` into questions, and holds some of them out."""

import hashlib
import json
import logging
from collections.abc import Iterator

from k3jax.agents.questions import Question, Reward
from k3jax.agents.task_sets import shuffled_order
from k3jax.agents.tasks import Budgets, Task
from k3jax.data.chat_formats import AS_TEXT, Record, as_turns, has_messages_as_text, is_blank
from k3jax.data.kinds import kind_of, read_records
from k3jax.data.readers import BLANK
from k3jax.data.sources import find_files
from k3jax.data.tally import Tally
from k3jax.errors import UserError, require
from k3jax.text.messages import Message, check_conversation
from k3jax.training.config import TrainConfig

log = logging.getLogger(__name__)

MOST_HELD_OUT = 0.2  # Of the different prompts.


class PromptSet:
    """It has the methods of a `TaskSet`. The questions are shuffled anew on each pass."""

    def __init__(self, config: TrainConfig):
        rl = config.rl
        assert rl.prompts and rl.reward
        reward = Reward(rl.reward)
        questions = list(_read(rl.prompts, config, reward))
        contents = _digest([[x.messages, x.record] for x in questions])
        self.digests = {contents: rl.prompts, _digest(reward.path.read_bytes()): str(reward.path)}
        if rl.eval_prompts:
            self.held_out = list(_read(rl.eval_prompts, config, reward))
            seen = {_digest(x.messages) for x in questions}
            if leaked := sum(_digest(x.messages) in seen for x in self.held_out):
                log.warning("%d of rl.eval_prompts are among rl.prompts too.", leaked)
        else:
            questions, self.held_out = _hold_out(questions, rl.eval_count)
        self._questions = questions

    def draw(self, seed: int, number: int) -> Task:
        passes, index = divmod(number, len(self._questions))
        return self._questions[shuffled_order(f"{seed} {passes}", len(self._questions))[index]]

    def first(self, count: int) -> list[Task]:
        return [self.draw(0, number) for number in range(min(count, len(self._questions)))]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


def _hold_out(questions: list[Question], count: int) -> tuple[list[Question], list[Question]]:
    """By the prompts' contents, so neither the order of the file nor a repeat in it matters."""
    digests = [_digest(x.messages) for x in questions]
    by_digest = dict(zip(digests, questions, strict=True))
    held = sorted(by_digest)[: min(count, int(MOST_HELD_OUT * len(by_digest)))]
    excluded = set(held)
    kept = [x for x, digest in zip(questions, digests, strict=True) if digest not in excluded]
    return kept, [by_digest[digest] for digest in held]


def _read(pattern: str, config: TrainConfig, reward: Reward) -> Iterator[Question]:
    field, encoding, tally = config.rl.prompt_field, config.data.encoding, Tally()
    budgets, is_empty = Budgets(tokens=config.rl.max_tokens or config.data.sequence_length), True
    for path in find_files(pattern, field, encoding, tally):
        if (kind := kind_of(path, field, encoding)) == "text":
            tally.add("Left out # file(s) that are neither JSON nor Parquet", path)
            continue
        for where, record in read_records(path, kind, None, encoding):
            try:
                messages = _messages(record, field)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            if has_messages_as_text(messages):
                tally.add(AS_TEXT, where)
            if messages:
                is_empty = False
                yield Question(
                    name=where, messages=messages, record=record, reward=reward, budgets=budgets
                )
            else:
                tally.add(BLANK, where)
    require(not is_empty, " ".join([f"There is no prompt in {pattern}.", *tally.lines()]))
    for line in tally.lines():
        log.warning("%s", line)


def _messages(record: Record, field: str) -> list[Message]:
    """None for a blank record."""
    require(
        field in record or not record,
        f"there is no field {field!r}, only {list(record)}; name the one with the prompt by "
        "rl.prompt_field.",
    )
    if is_blank(record.get(field)):
        return []
    messages = as_turns(record[field], "user")
    check_conversation(messages, None)
    if not is_blank(record.get("system")):
        messages = [x for x in as_turns(record["system"], "system") if x not in messages] + messages
    require(
        messages[-1]["role"] != "assistant",
        "this prompt ends with the assistant's message; move that answer to a field of its own.",
    )
    parts = (part for x in messages if isinstance(x.get("content"), list) for part in x["content"])
    require(
        all(part.get("type") == "text" for part in parts),
        "this prompt has an image, and RL takes only text; remove the record.",
    )
    return messages
