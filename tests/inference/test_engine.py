"""The engine against the same model with no cache at all."""

import collections
import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import k3jax
from k3jax import Request
from k3jax.errors import UserError
from k3jax.inference.config import EngineConfig, choose_sizes, unit_bytes
from k3jax.inference.programs import compile_programs
from k3jax.inference.shapes import Shape, step_shapes
from k3jax.model.trees import with_leaves
from tests.helpers import GOLDEN, golden, toy_model
from tests.inference.test_scheduler import check_books
from tests.inference.toy_engine import (
    BLOCK,
    CONTEXT,
    SIZES,
    ScriptedDrafts,
    assert_right,
    compiles,
    ids,
    model_with_a_nan,
    plain_logits,
    plain_reply,
    request,
)


@pytest.fixture(scope="module")
def model():
    return model_with_a_nan()


@pytest.fixture(scope="module")
def shared(model):
    """A snapshot takes 5 of its 16 blocks. A generation with no drafter is decoded plainly."""
    sizes = SIZES | {"prefill_chunk": 32, "cache_tokens": 256, "host_cache_gib": 3e-5}
    return k3jax.Engine(model, slots=4, speculate="ngram", **sizes)


@pytest.fixture
def engine(shared, model):
    shared.set_weights(model)
    yield shared
    assert not shared.is_busy
    check_books(shared.replicas[0])


def submit(engine, asked, reply=(), is_wrong=None):
    """With drafts of this `reply`, if `is_wrong` says which of them to spoil."""
    generation = engine.prepare(asked)
    generation.drafter = is_wrong and ScriptedDrafts(generation, list(reply), is_wrong)
    return engine.submit(generation)


def finish(engine):
    while engine.is_busy:
        engine.step()


DRAFTS = {
    "none": None,
    "right": lambda position: False,
    "wrong": lambda position: True,
    "partly right": lambda position: position % 7 in (2, 3) or position % 11 == 0,
}


def test_any_traffic_gives_the_logits_of_a_run_with_no_cache(engine, model, monkeypatch):
    seen, rows, pick, move = collections.Counter(), [], engine.runner.pick, engine.runner.move

    def spy_on_logits(step, *arguments):
        logits = np.asarray(step.forwarded.logits)
        for place, row in step.by_place.items():
            if row.is_live:
                rows.append((row.sequence, row.end - len(row.drafts), row.drafts, logits[place]))
                seen.update([step.shape])
        return pick(step, *arguments)

    monkeypatch.setattr(engine.runner, "pick", spy_on_logits)
    monkeypatch.setattr(engine.runner, "move", lambda *x: (seen.update([x[1].kind]), move(*x)))
    reply_to = functools.cache(lambda prompt, new: plain_reply(model, sampled(prompt, new)))

    def sampled(prompt, new):
        penalty = 0.5 * (len(prompt) % 2)
        return request(list(prompt), new, temperature=1.0, seed=0, frequency_penalty=penalty)

    class Traffic(stateful.RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            engine.set_weights(model)
            self.histories, self.generations = [ids(40), ids(60, 1)], {}

        def add(self, prompt, new, drafts="none"):
            reply = reply_to(tuple(prompt), new)
            generation = submit(engine, sampled(prompt, new), reply, DRAFTS[drafts])
            self.generations[generation] = reply
            return generation

        @stateful.rule(
            data=st.data(),
            tail=st.integers(1, 20),
            new=st.sampled_from([1, 9, 30]),
            drafts=st.sampled_from(list(DRAFTS)),
        )
        def arrive(self, data, tail, new, drafts):
            earlier = data.draw(st.sampled_from(self.histories))
            kept = len(earlier) - data.draw(st.integers(0, len(earlier)))
            prompt = (earlier[:kept] + ids(tail, len(self.histories)))[: CONTEXT - new]
            self.histories.append(self.add(prompt, new, drafts).tokens)

        @stateful.rule(count=st.integers(2, 4), drafts=st.sampled_from(list(DRAFTS)))
        def crowd_in(self, count, drafts):
            """These all fit at first, but not as they grow."""
            for _ in range(count):
                self.add(ids(50, len(self.generations)), 20, drafts)

        @stateful.rule(steps=st.integers(1, 20))
        def work(self, steps):
            for _ in range(steps):
                engine.step()
                check_books(engine.replicas[0])

        @stateful.precondition(lambda self: self.generations)
        @stateful.rule(data=st.data())
        def cancel(self, data):
            engine.cancel(data.draw(st.sampled_from(list(self.generations))))

        def teardown(self):
            finish(engine)
            check_books(engine.replicas[0])
            want = {x: plain_logits(model, x.tokens) for x in self.generations}
            while rows:
                sequence, known, drafts, logits = rows.pop()
                for count, own in enumerate(logits[: 1 + len(drafts)]):
                    if sequence.tokens[known : known + count] == drafts[:count]:
                        wanted = want[sequence][known + count - 1]
                        np.testing.assert_allclose(own, wanted, atol=2e-4, rtol=0)
            for generation, reply in self.generations.items():
                is_whole = generation.finish_reason == "length"
                assert generation.ids == reply[: None if is_whole else len(generation.ids)]
                assert_right(model, generation, generation.finish_reason)
                seen.update([generation.finish_reason])
                seen["accepted"] += generation.accepted_tokens
                seen["rejected"] += generation.drafted_tokens - generation.accepted_tokens

    settings = hypothesis.settings(
        max_examples=20, stateful_step_count=15, deadline=None, derandomize=True
    )
    preemptions = engine.replicas[0].preemptions
    # Random traffic seldom returns to a prefix while that is on the host, so this does.
    scripted = Traffic()
    for prompt in (ids(41), ids(80, 1), ids(80, 2), ids(41)):
        scripted.add(prompt, 1)
        finish(engine)
    for length in (3, 8, 5):  # Nor does it often have several short prompts at once.
        scripted.add(ids(length, length), 9, "partly right")
    scripted.teardown()
    assert seen["fetch"]
    stateful.run_state_machine_as_test(Traffic, settings=settings)
    events = {"copy", "spill", "fetch", "save", "restore", "length", "cancelled"}
    assert (+seen).keys() == {*events, "accepted", "rejected", *step_shapes(engine.sizes)}
    assert engine.replicas[0].preemptions > preemptions


@pytest.mark.parametrize("accepted", range(4))
def test_rejected_drafts_leave_nothing_in_the_states(engine, model, accepted):
    """Three drafts fill a hash block, and then come steps with none."""
    asked, states = request(ids(2 * BLOCK), BLOCK + 3), []
    reply = plain_reply(model, asked)
    for first_wrong in (None, 2 * BLOCK + 1 + accepted):
        generation = submit(engine, asked, reply, first_wrong and first_wrong.__le__)
        slot = None
        while not generation.finish_reason:
            engine.step()
            slot = generation.slot if slot is None else slot
            generation.drafter = None if generation.ids else generation.drafter
        assert generation.ids == reply
        assert_right(model, generation)
        states.append(
            [np.array(engine.runner.cache[x][:, slot]) for x in ("kda.state", "kda.history")]
        )
        engine.set_weights(model)
    assert (generation.drafted_tokens, generation.accepted_tokens) == (3, accepted)
    for plain, drafted in zip(*states, strict=True):
        np.testing.assert_allclose(drafted, plain, atol=2e-5, rtol=0)


def test_a_stop_id_among_accepted_drafts_ends_the_reply_and_its_cache_there(engine, model):
    prompt = ids(2 * BLOCK)
    reply = plain_reply(model, request(prompt, 12, temperature=1.0, seed=1))
    for last in range(4, 9):
        asked = request(prompt, 12, temperature=1.0, seed=1, stop_ids=[reply[last]])
        found = []
        for drafts in ("none", "right"):
            engine.set_weights(model)
            generation = submit(engine, asked, reply, DRAFTS[drafts])
            finish(engine)
            [later] = engine.generate([request(prompt + reply)])
            assert_right(model, later)
            found.append((generation.ids, generation.finish_reason, later.cached_tokens))
        assert found[0] == found[1] and found[0][:2] == (plain_reply(model, asked), "stop")


def test_a_step_is_launched_before_the_last_is_read_and_holds_streams_and_prompts(
    engine, monkeypatch
):
    calls = []
    for name in ("forward", "read"):

        def spy(name, call, *arguments):
            result = call(*arguments)
            calls.append((name, result if name == "forward" else arguments[0]))
            return result

        own = getattr(engine.runner, name)
        monkeypatch.setattr(engine.runner, name, functools.partial(spy, name, own))
    submit(engine, request(ids(3), 12, presence_penalty=1.0))
    engine.step()
    engine.generate([request(ids(length, length), 2) for length in (5, 6)])
    finish(engine)
    steps = [step for name, step in calls if name == "forward"]
    assert len(steps) == 12 and (steps[2].shape, len(steps[2].by_place)) == (Shape(4, 1, 4, 8), 3)
    for earlier, later in itertools.pairwise(steps):
        assert calls.index(("forward", later)) < calls.index(("read", earlier))


def test_ngram_drafts_speed_up_a_reply_that_repeats_and_no_other(engine, model):
    looping = Request(ids(3), max_new_tokens=60, logit_bias={7: 100})
    varied = request(ids(3), 60, temperature=9.0, seed=0)
    [fast], [plain] = engine.generate([looping]), engine.generate([varied])
    assert fast.ids == [7] * 60 and fast.accepted_tokens > 30
    assert plain.ids == plain_reply(model, varied) and not plain.drafted_tokens


def test_a_hit_restores_the_state_of_its_own_position(engine, model):
    first = ids(3 * BLOCK + 3)
    prompts = [first, first, first[: BLOCK + 3] + ids(6, 1), first]
    generations = [engine.generate([request(prompt)])[0] for prompt in prompts]
    assert [x.cached_tokens for x in generations] == [0, 3 * BLOCK, 0, 3 * BLOCK]
    for generation in generations:
        assert_right(model, generation)


def test_a_long_prompt_holds_up_a_stream_by_one_chunk_at_most(engine):
    stream = engine.submit(request(ids(3), 30))
    engine.step()
    long = engine.submit(request(ids(80, 1), 1))
    while not long.finish_reason:
        before = len(stream.ids), long.computed
        engine.step()
        assert len(stream.ids) > before[0] and long.computed - before[1] <= 32
    engine.cancel(stream)


def test_a_short_prompt_finds_no_chunk_of_a_long_one_queued(engine, model, monkeypatch):
    monkeypatch.setattr("k3jax.inference.pacing.SHORT_CHUNKS", 1)
    engine.generate([request(ids(3))])
    long = engine.submit(request(ids(90, 1), 1))
    engine.step()
    short = engine.submit(request(ids(3, 2), 1))
    assert engine.step() == [short]
    while engine.is_busy:
        engine.step()
    assert_right(model, long)


def test_a_seed_gives_the_same_ids_in_any_company_and_through_preemption(engine):
    requests = [request(ids(9, i), 80, temperature=1.0, top_p=0.9, seed=i // 2) for i in range(4)]
    alone = [engine.generate([each])[0].ids for each in requests]
    before = engine.replicas[0].preemptions
    assert [x.ids for x in engine.generate(requests)] == alone
    assert engine.replicas[0].preemptions > before
    assert list(engine.stream(request(ids(9), 80, temperature=1.0, top_p=0.9, seed=7))) != alone[0]


def test_a_request_preempted_at_a_pages_end_waits_until_it_can_go_on(engine):
    before = engine.replicas[0].preemptions
    done = engine.generate([request(ids(40 + i, i), 50, stop_ids=()) for i in range(4)])
    assert [len(x.ids) for x in done] == [50] * 4
    assert 0 < engine.replicas[0].preemptions - before <= 2


def test_requests_with_no_seed_each_get_their_own(engine):
    done = engine.generate([request(ids(3), 12, temperature=1.0)] * 8)
    assert len({tuple(x.ids) for x in done}) == 8
    [again] = engine.generate([request(ids(3), 12, temperature=1.0, seed=done[5].seed)])
    assert again.ids == done[5].ids


def test_a_prefix_is_shared_only_under_one_salt(engine):
    salts = [None, "a", "b", "a", None]
    done = [engine.generate([request(ids(BLOCK + 1), 1, cache_salt=x)])[0] for x in salts]
    assert [x.cached_tokens for x in done] == [0, 0, 0, BLOCK, BLOCK]


@pytest.mark.parametrize("where", ["prompt", "state", "snapshot"])
def test_a_nan_fails_its_own_request_and_nothing_else(engine, model, where):
    prompt = ids(23)
    if where == "snapshot":
        engine.generate([request(prompt, 1)])
        engine.runner.cache["pool"] |= np.uint32(0x7FC00000)
    mate = engine.submit(request(ids(9, 1), 20))
    victim = engine.submit(request([*prompt, 0] if where == "prompt" else prompt, 20))
    if where == "state":
        while not victim.ids:
            engine.step()
        states = engine.runner.cache["kda.state"]
        engine.runner.cache["kda.state"] = states.at[:, victim.slot].set(jnp.nan)
    while engine.is_busy:
        engine.step()
    assert victim.finish_reason == "error" and "not finite" in victim.error
    assert len(victim.ids) == 2 * (where == "state")  # The second was in flight.
    later = engine.generate([request(prompt), *(request(ids(2, i)) for i in range(4))])
    for generation in [mate, *later]:
        assert_right(model, generation)


def test_prompts_are_scored_even_if_they_are_cached(engine, model):
    prompt = ids(41)
    engine.generate([request(prompt)])
    for new in (0, 2):
        [generation] = engine.generate([request(prompt, new, score_prompt=True, top_logprobs=3)])
        assert (len(generation.prompt_scores), len(generation.ids)) == (40, new)
        assert_right(model, generation)
        best = np.argsort(-plain_logits(model, prompt)[:-1])[:, :3]
        assert [list(score.top) for score in generation.prompt_scores] == best.tolist()


def test_penalties_and_biases_are_added_to_the_logits(engine, model):
    options = {"presence_penalty": 0.7, "frequency_penalty": -0.2, "logit_bias": {0: -100, 5: 1.5}}
    [generation] = engine.generate([Request(ids(5), max_new_tokens=60, **options)])
    counts, bias = np.zeros(64), np.bincount([0, 5], [-100, 1.5], 64)
    for logits, token in zip(
        plain_logits(model, generation.tokens)[4:], generation.ids, strict=False
    ):
        assert token == np.argmax(logits + bias - 0.7 * (counts > 0) + 0.2 * counts)
        counts[token] += 1
    assert counts.max() > 1


@pytest.mark.parametrize("drafts", ["none", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.6, "presence_penalty": -0.5},
        {"repetition_penalty": 0.6},
        {"min_p": 0.7, "temperature": 2.0, "seed": 0},
        {"min_new_tokens": 11, "stop_ids": range(1, 40), "closing_ids": range(40, 50)},
    ],
)
def test_vllms_options_act_as_on_plain_logits(engine, model, options, drafts):
    asked = request(ids(20), 24, **options)
    reply = plain_reply(model, asked)
    generation = submit(engine, asked, reply, DRAFTS[drafts])
    finish(engine)
    assert generation.ids == reply
    without = request(ids(20), 24, **dict(list(options.items())[1:]))
    assert reply != plain_reply(model, without)


def test_new_weights_empty_the_cache_and_nothing_compiles(engine, model):
    other = with_leaves(model, {"embedding": model.embedding[...] * 0.5})
    with compiles() as events:
        engine.generate([request(ids(n, n), 30, temperature=1.0, top_k=5) for n in (1, 20, 50, 60)])
        engine.generate(
            [request(ids(20, 20), score_prompt=True, top_logprobs=2), request(ids(50, 50))]
        )
        running = engine.submit(request(ids(30), 10))
        while not running.ids:
            engine.step()
        engine.set_weights(other)
        [again] = engine.generate([request(ids(50, 50), 10)])
    assert not events
    assert again.cached_tokens == 0
    del running.scores[0]  # The second token was in flight, and is sampled again.
    for generation in (again, running):
        assert_right(other, generation)
    with compiles() as events:
        jax.jit(lambda x: x + 1)(0)
    assert events
    with pytest.raises(UserError, match="config, dtype and mesh"):
        engine.set_weights(toy_model(width=16))


def test_no_program_copies_the_pool_or_the_slots():
    model = toy_model(kda_head_size=64, mtp=True)
    options = EngineConfig(slots=64, cache_tokens=2**22, speculate="mtp", **SIZES)
    sizes = choose_sizes(options, model.config, None, 0)
    programs = compile_programs(model, sizes, [Shape(1), Shape(4, 2), Shape(64, 1, 1, 16)])
    states = sizes.slots * unit_bytes(model.config, sizes.page_size)[0]
    for name, program in programs.items():
        assert program.memory_analysis().temp_size_in_bytes < states / 2, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": []}, "non-empty"),
        ({"prompt": [64]}, "outside"),
        ({"prompt": [1] * 90, "max_new_tokens": 7}, "context length of 96"),
        ({"stop_ids": ["\n"]}, "list of ids"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"min_new_tokens": 2}, "min_new_tokens"),
        ({"min_new_tokens": 1, "stop_ids": range(64)}, "none is left"),
        ({"closing_ids": [64]}, "closing_ids"),
        ({"min_p": 1.5}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {64: 1}}, "logit_bias"),
        ({"presence_penalty": float("nan")}, "Penalties"),
    ],
)
def test_a_bad_request_is_refused_with_its_whole_batch(engine, options, message):
    with pytest.raises(UserError, match=message):
        engine.generate([request([1]), Request(**{"prompt": [1], "max_new_tokens": 1} | options)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slot": 2}, "no engine option slot"),
        ({"slots": 0}, "1 or more"),
        ({"speculate": "eagle"}, "speculate must be ngram or mtp"),
        ({"speculate": "mtp"}, "trained with model.mtp=true"),
        ({"draft_tokens": 3}, "nothing without speculate"),
        ({"speculate": "ngram", "draft_tokens": 99}, "15 or less"),
        ({"page_size": 100}, "multiple of 64"),
        ({"context": 1000, "cache_tokens": 500}, "does not fit"),
    ],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        k3jax.Engine(model, **options)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("k3-mxfp4", {"expert": 2, "context": 2}),
        pytest.param("k3-mxfp4", {"fsdp": 2, "expert": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param("k3-mxfp4", {"context": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param("k3-text", {"fsdp": 2, "expert": 4}, marks=pytest.mark.slow),
        pytest.param("kimi-linear", {"context": 4}, marks=pytest.mark.slow),
    ],
)
def test_moonshots_ids_on_a_mesh_and_again_from_the_cache(name, axes):
    _, expected = golden(name)
    with jax.set_mesh(k3jax.make_mesh(**axes)):
        # Two devices cannot split these experts' three groups of MXFP4.
        model = k3jax.load(GOLDEN / name, jnp.float32, packed=False if "tensor" in axes else None)
    engine = k3jax.Engine(model, slots=1, prefill_chunk=48, hash_block_size=8, context=256)
    requests = [Request(row, max_new_tokens=12, stop_ids=()) for row in expected["input_ids"]]
    for is_repeat in (False, True):
        generations = engine.generate(requests)
        assert [x.ids for x in generations] == expected["greedy_ids"].tolist()
        assert all(bool(x.cached_tokens) == is_repeat for x in generations)
    assert sum(bool(replica.cache.snapshots) for replica in engine.replicas) == len(requests)


@pytest.mark.slow
def test_packed_experts_split_as_k3s_plan_splits_them(tmp_path):
    k3jax.save(toy_model(expert_hidden=64, expert_width=32), tmp_path / "packed", packed=True)
    plain = k3jax.load(tmp_path / "packed", jnp.float32, packed=False)
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:4], expert=2, tensor=2)):
        model = k3jax.load(tmp_path / "packed", jnp.float32)
    assert model.config.packed_experts
    prompts = [ids(23), ids(9, 1)]
    engine = k3jax.Engine(model, slots=1, **SIZES)
    done = engine.generate(Request(x, max_new_tokens=8, stop_ids=()) for x in prompts)
    assert [x.ids for x in done] == k3jax.generate(plain, prompts, 8, stop_ids=())


def test_in_bfloat16_a_snapshot_comes_back_bit_for_bit_from_the_host():
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:2], tensor=2)):
        model = toy_model(dtype="bfloat16", layers="KM")
    engine = k3jax.Engine(model, slots=1, cache_tokens=192, host_cache_gib=1e-3, **SIZES)
    [cold] = engine.generate([request(ids(23))])
    engine.generate([request(ids(80, seed)) for seed in (1, 2, 3)])
    assert engine.replicas[0].find(cold).snapshot.on_host
    [warm] = engine.generate([request(ids(23))])
    assert warm.cached_tokens == 20 and warm.scores == cold.scores
