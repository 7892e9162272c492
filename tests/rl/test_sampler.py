"""Real episodes on the engine: ids in and out, the prefix cache, and paused stragglers."""

import contextlib
import threading

import jax
import numpy as np
import pytest

import k3jax
from k3jax.agents.groups import Arena, Attempt
from k3jax.agents.harness import Harness
from k3jax.agents.policy import Conversation, Sampling
from k3jax.agents.sandboxes.protocol import SandboxError
from k3jax.agents.scripted import Script
from k3jax.agents.tasks import Task
from k3jax.agents.verifiers import Verifier
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.rl.rollouts import Position, Rollouts
from k3jax.rl.sampler import Sampler
from k3jax.rl.samples import sample_of
from k3jax.rl.teachers import effort_message
from k3jax.text.tokenizer import byte_tokenizer
from tests.agents.doubles import play, results, shell
from tests.helpers import toy_model

TOKENIZER, CONTEXT, BLOCK = byte_tokenizer(), 2048, 16
HELLO = {"role": "user", "content": "Hello."}


@pytest.fixture(scope="module")
def models():
    """Neither ends a turn by itself, so that a test decides how long each is."""
    model = toy_model(vocab_size=512, layers="KM", experts=0)
    head = named_leaves(model)["head"].at[:, list(TOKENIZER.stop_ids)].set(0)
    return [with_leaves(model, {"head": scale * head}) for scale in (5, 6)]


@pytest.fixture(scope="module")
def engine(models):
    options = {"slots": 2, "context": CONTEXT, "prefill_chunk": 64, "hash_block_size": BLOCK}
    return k3jax.Engine(models[0], speculate="ngram", **options)


@pytest.fixture
def sampler(engine, models):
    engine.set_weights(models[0])
    with Sampler(engine, TOKENIZER) as sampler:
        yield sampler


class Dubbed(Script):
    """The engine reads and writes each turn, but the script says what that turn does."""

    context = CONTEXT

    def __init__(self, sampler, turns, tokens=12):
        super().__init__(turns)
        self.sampler, self.tokens = sampler, tokens

    def reply(self, conversation, sampling, max_tokens):
        self.sampler.reply(conversation, sampling._replace(effort="none"), self.tokens)
        return super().reply(conversation, sampling, max_tokens)


def logprobs_under(model, trace):
    ids = np.pad(trace.ids, (0, CONTEXT - len(trace.ids)))
    every = np.asarray(jax.nn.log_softmax(model(ids[None])[0]))
    return np.append(0, every[np.arange(len(trace.ids) - 1), trace.ids[1:]])


def test_a_trace_holds_the_ids_as_written_with_their_own_log_probabilities(
    backend, sampler, models
):
    trajectory = sampler.serving(lambda: play(backend, Dubbed(sampler, [shell("echo hi"), ""])))
    conversation = trajectory.conversations[0]
    trace, options = conversation.trace, {"tools": conversation.tools, "thinking": False}
    written = np.array(trace.versions) == 0
    prompt = TOKENIZER.encode_chat(conversation.messages[:1], **options)
    assert trace.ids[: len(prompt)] == prompt and written[len(prompt) :][:12].all()
    assert written.sum() == 24 and written[-12:].all()
    assert TOKENIZER.decode(trace.ids[len(prompt) + 12 : -12]) == (
        '<|end_of_msg|><|open|>message role="tool" tool="shell" index="1"<|sep|>hi<|close|>message'
        '<|sep|><|end_of_msg|><|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    )
    wanted = logprobs_under(models[0], trace) * written
    np.testing.assert_allclose(trace.logprobs, wanted, atol=1e-4)


def test_the_prefix_cache_survives_a_tool_that_is_found_midway(backend, sampler, mcp, monkeypatch):
    generations, prepare = [], sampler.engine.prepare
    monkeypatch.setattr(
        sampler.engine, "prepare", lambda x: generations.append(prepare(x)) or generations[-1]
    )
    turns = [("find_tools", {"keywords": "add"}), ("sums__add", {"a": 1, "b": 2}), ""]
    trajectory = sampler.serving(
        lambda: play(backend, Dubbed(sampler, turns), "mcp=search", mcp=mcp)
    )
    assert results(trajectory)[1] == "3"
    first, second, third = generations
    assert "sums__add" not in TOKENIZER.decode(first.tokens)
    assert "New Tools Available" in TOKENIZER.decode(second.tokens[len(first.tokens) :])
    assert second.cached_tokens > first.prompt_length - BLOCK > 500
    assert third.cached_tokens > second.prompt_length - BLOCK

    # Declared with the others instead, it would have cost nearly all of that.
    own = trajectory.conversations[0]
    merged = Conversation(own.tools + own.messages[3]["tools"], own.messages[:3])
    sampler.serving(lambda: sampler.reply(merged, Sampling(effort="none"), 1))
    assert generations[-1].cached_tokens < second.cached_tokens / 2


@pytest.mark.parametrize("tools", [[], [{"type": "function", "function": {"name": "f"}}]])
def test_a_teacher_sees_the_prompt_without_its_effort(sampler, tools):
    conversation = Conversation(tools, [HELLO])
    sampler.serving(lambda: sampler.reply(conversation, Sampling(effort="low"), 5))
    sample = sample_of(conversation.trace, 0, "low", "teacher")
    shown = np.delete(sample.ids, effort_message(sample, TOKENIZER)).tolist()
    assert "thinking_effort=low" in TOKENIZER.decode(sample.ids)
    assert shown[:-5] == TOKENIZER.encode_chat([HELLO], tools, thinking_effort=None)


def test_stragglers_wait_with_their_sandboxes_and_none_is_lost_or_trained_twice(
    backend, sampler, models, monkeypatch
):
    sandboxes, create = {}, backend.create

    def noting(files, limits):
        sandboxes[int(files["number"])] = create(files, limits)
        return sandboxes[int(files["number"])]

    monkeypatch.setattr(backend, "create", noting)
    both_lines = Verifier("def verify(sandbox):\n    return sandbox.read('f') == b'1\\n2\\n'")
    is_thinking, engine, step = threading.Event(), sampler.engine, 0
    advance = engine.step

    def step_unless_only_the_straggler_runs():
        limits = [sequence.request.max_new_tokens for sequence in engine.replicas[0].sequences]
        if limits == [200] and engine.replicas[0].decoding():
            is_thinking.set()
        return [] if limits == [200] and is_thinking.is_set() and step < 3 else advance()

    monkeypatch.setattr(engine, "step", step_unless_only_the_straggler_runs)

    class Slow(Dubbed):
        def reply(self, conversation, sampling, max_tokens):
            self.tokens = 200 if len(conversation.messages) == 3 else 1
            return super().reply(conversation, sampling, max_tokens)

    def start(number):
        if number:
            is_thinking.wait()
        task = Task(name="", objective="x", files={"number": b"%d" % number}, hidden=both_lines)
        turns = [shell("echo 1 > f"), shell("echo 2 >> f"), ""]
        policy = Dubbed(sampler, turns, tokens=2) if number else Slow(sampler, turns)
        return Arena(policy, backend).start(task, [Attempt(Harness(), Sampling())])

    rollouts, trained = Rollouts(start, count=2, fraction=0.5, position=Position()), []
    while 0 not in dict(trained):
        trained += sampler.serving(rollouts.collect).items()
        if not step:
            assert rollouts.position == Position(2, (0,))
            with pytest.raises(SandboxError, match="paused"):
                sandboxes[0].run("true")
        sampler.set_weights(models[(step := step + 1) % 2], step)
    numbers, position = [number for number, _ in trained], rollouts.position
    assert sorted([*numbers, *position.unfinished]) == list(range(position.begun))
    assert all(group[0].is_success for _, group in trained)

    trace = dict(trained)[0][0].conversations[0].trace
    versions = np.array(trace.versions)
    assert (versions >= 0).sum() == 202 and {0, 1, 2, 3} <= set(versions)
    wanted = np.where(versions % 2, *(logprobs_under(x, trace) for x in models[::-1]))
    np.testing.assert_allclose(trace.logprobs, wanted * (versions >= 0), atol=1e-4)


def test_after_a_restart_the_unfinished_groups_begin_again(backend):
    begun = []

    def start(number):
        begun.append(number)
        attempt = Attempt(Harness(), Sampling())
        return Arena(Script([""]), backend).start(Task(name="", objective="x"), [attempt])

    rollouts = Rollouts(start, count=4, fraction=1, position=Position(9, (2, 7)))
    assert list(rollouts.collect()) == begun == [2, 7, 9, 10]
    assert rollouts.position == Position(11, ())


def test_closing_the_sampler_ends_the_episodes_that_wait(backend, engine):
    with contextlib.ExitStack() as held:
        arena = Arena(held.enter_context(Sampler(engine, TOKENIZER)), backend)
        group = arena.start(Task(name="", objective="x"), [Attempt(Harness(), Sampling())] * 3)
    assert [x.error for x in group.scored.result(60)] == ["The sampler has stopped."] * 3
    assert not engine.is_busy
