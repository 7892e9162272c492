"""Where drafts come from. test_engine.py checks that no draft, right or wrong, changes anything."""

import dataclasses

import jax
import numpy as np
import pytest

import k3jax
from k3jax.errors import require
from k3jax.inference import placement, unstacking
from k3jax.inference.drafting import NGramDrafts, PredictedDrafts
from k3jax.inference.sequences import Sizes
from k3jax.inference.shapes import most_drafts, step_shapes
from k3jax.model import experts
from k3jax.model.mla import expands_keys
from k3jax.model.trees import bytes_per_device, named_leaves
from k3jax.model.types import BatchInfo
from k3jax.parallel import stripes
from k3jax.parallel.sharding import mesh_of
from tests.helpers import toy_model
from tests.inference.toy_engine import (
    CONTEXT,
    SIZES,
    ScriptedDrafts,
    assert_right,
    ids,
    plain_reply,
    request,
)
from tests.text.test_grammar import BYTES, HI, SCHEMAS, bits, start, tool

REQUIRED = {"tool_choice": "required", "thinking": False}


@pytest.mark.parametrize(("lengths", "want"), [((2, 3), [4, 9, 2]), ((2,), [5, 1, 2])])
def test_the_longest_suffix_is_looked_up_at_its_latest_occurrence(lengths, want):
    assert NGramDrafts([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], 99, lengths).guess(3) == want


def test_a_copy_is_found_again_after_an_edit_and_trust_follows_its_record():
    text = np.random.default_rng(0).permutation(1000)[:60].tolist()
    tokens = [*text, 1000]
    drafter, reaches = NGramDrafts(tokens, 999), []

    def follow(new):
        for token in new:
            tokens.append(token)
            drafter.observe()
        reaches.append(drafter.reach())

    assert drafter.guess(5) == []
    follow([*text[:30], 1001, *text[31:33]])
    assert drafter.guess(5) == text[33:38]
    follow(text[33:50])
    follow(x for pair in range(0, 40, 5) for x in text[pair : pair + 2])
    assert reaches[1] > 7 and reaches[2] == 0


def test_drafts_shorten_as_the_batch_grows_and_the_shapes_stay_few():
    fields = dict.fromkeys((x.name for x in dataclasses.fields(Sizes)), 64)
    sizes = Sizes(**fields | {"slots": 32, "prefill_chunk": 1024, "draft_tokens": 7})
    assert [most_drafts(sizes, rows) for rows in (1, 2, 8, 9, 32)] == [7, 3, 3, 1, 1]
    assert len(step_shapes(dataclasses.replace(sizes, draft_tokens=0))) == 7
    assert len(step_shapes(dataclasses.replace(sizes, slots=4096))) <= 14


@pytest.mark.parametrize("limit", [150, 330, 700])
@pytest.mark.parametrize("thinking", [False, True])
def test_a_grammar_gives_drafts_the_masks_that_it_would_give_them_in_turn(limit, thinking):
    options = {"tools": [tool("f", SCHEMAS[0])], "tool_choice": "required", "thinking": thinking}
    plain, drafted = (start(BYTES, limit, **options) for _ in range(2))
    rng, reply, masks, is_over = np.random.default_rng(limit), [], [], False
    while not is_over:
        masks.append(plain.allowed().copy())
        reply.append(int(rng.choice(bits(masks[-1]))))
        is_over = plain.accept(reply[-1], 0)
    counts = []
    for at, token in enumerate(reply):
        along = drafted.allowed_along(reply[at : at + 3])
        np.testing.assert_array_equal(along, masks[at : at + len(along)])
        counts.append(len(along))
        refused = np.setdiff1d(range(BYTES.vocab_size), bits(masks[at]))[:1].tolist()
        assert len(drafted.allowed_along(refused)) == 1
        drafted.accept(token, 0)
    assert max(counts) == (4 if limit > 150 else 1)  # The shortest is being ended all along.


def test_drafts_change_no_reply_under_a_grammar_nor_where_it_fails(monkeypatch):
    model, tools = toy_model(vocab_size=BYTES.vocab_size), [tool("f", SCHEMAS[0])]
    engine = k3jax.Engine(model, BYTES, slots=1, prefix_cache=False, speculate="ngram", context=512)
    grammar = BYTES.reply_grammar(HI, tools, **REQUIRED)

    def run(seed, reply=None, is_wrong=None):
        asked = k3jax.Request([1], max_new_tokens=330, temperature=1.0, seed=seed, grammar=grammar)
        generation = engine.prepare(asked)
        generation.drafter = reply and ScriptedDrafts(generation, reply, is_wrong)
        engine.submit(generation)
        while engine.is_busy:
            engine.step()
        return generation

    for seed in range(3):
        plain = run(seed)
        for is_wrong in (lambda _: False, lambda position: position % 5 == 0):
            drafted = run(seed, plain.ids, is_wrong)
            assert (drafted.ids, drafted.finish_reason) == (plain.ids, "stop")
            assert drafted.accepted_tokens > 20

    # A schema can outgrow the matcher's limits in the middle of a reply.
    mask, fatal = engine.constraints.mask, start(BYTES, 330, tools=tools, **REQUIRED)
    for token in plain.ids[:12]:
        fatal.accept(token, 0)

    def failing(matcher):
        result = mask(matcher)
        require(not np.array_equal(result[0], fatal.allowed()), "Too complex.")
        return result

    monkeypatch.setattr(engine.constraints, "mask", failing)
    alone, drafted = run(seed), run(seed, plain.ids, lambda _: False)
    assert (alone.finish_reason, alone.error) == ("error", "Too complex.")
    assert (drafted.finish_reason, drafted.error, drafted.ids) == ("error", alone.error, alone.ids)


def second_guesses(model, tokens):
    """What the layer predicts after each prefix, in one pass with no cache."""

    @jax.jit
    def logits(model, padded):
        hidden = model.forward(padded[:, :-1]).hidden
        return model.logits(model.predict_next(hidden, padded[:, 1:], BatchInfo()).hidden)

    padded = np.array([tokens + [1] * (CONTEXT + 1 - len(tokens))])
    return np.asarray(logits(model, padded))[0].argmax(-1).tolist()


def serve_with_mtp(engine, plain, monkeypatch):
    """A low temperature with few ids to choose from makes even a random layer often right."""
    seen, settle = [], PredictedDrafts.settle

    def spy(drafter, drafts):
        seen.append((drafter.tokens, len(drafter.tokens), drafter.guess(1)))
        return settle(drafter, drafts)

    monkeypatch.setattr(PredictedDrafts, "settle", spy)
    monkeypatch.setattr(PredictedDrafts, "reach", lambda _: 3)
    greedy = [request(ids(length, length), 20) for length in (37, 6)]
    sampled = request(ids(9), 40, temperature=30.0, seed=3, presence_penalty=0.5)
    for is_again in (False, True):
        done = [*engine.generate(greedy), *engine.generate([sampled])]
        assert all(bool(x.cached_tokens) == is_again for x in done)
        for generation in done:
            assert generation.ids == plain_reply(plain, generation.request)
            assert_right(plain, generation)
        for generation in done[:2]:
            want = second_guesses(plain, generation.tokens)
            guesses = {at: x for tokens, at, x in seen if tokens is generation.tokens and x}
            assert len(guesses) > 10 and guesses == {at: [want[at - 2]] for at in guesses}
        # Drafts are drawn with their tokens' own random keys.
        assert done[2].accepted_tokens > 15 and done[0].drafted_tokens > done[0].accepted_tokens


def test_multi_token_prediction_drafts_what_it_would_with_no_cache(monkeypatch):
    """The decoding steps have each layer's weights apart, as those of larger models do on a CPU."""
    monkeypatch.setattr(unstacking, "WORTH_SPARING", range(2**30))
    model = toy_model(layers="KM", mtp=True)
    assert any(isinstance(x, list) for x in unstacking.unstacked(model))
    serve_with_mtp(k3jax.Engine(model, slots=2, speculate="mtp", **SIZES), model, monkeypatch)


@pytest.mark.parametrize(
    "axes",
    [
        {"expert": 2, "tensor": 2},
        pytest.param({"data": 2, "context": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param({"fsdp": 2, "expert": 4}, marks=pytest.mark.slow),
    ],
)
def test_and_on_a_mesh_with_all_that_large_models_get(axes, monkeypatch):
    """Those are split columns, windows of experts' rows, and keys expanded a block at a time."""
    changes = {"layers": "KM", "mtp": True, "kv_rank": 128, "key_size": 4, "value_size": 4}
    plain = toy_model(**changes)
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[: np.prod([*axes.values()])], **axes)):
        model = toy_model(**changes)
    with mesh_of(model):
        before = bytes_per_device(placement.resident(model, True))
        monkeypatch.setattr(placement, "LEAST_SPLIT", 0)
        served = placement.resident(model, True)
        assert (bytes_per_device(served) < before) == ("tensor" in axes)
        assert expands_keys(model.config, 16) == ("context" not in axes)
        assert named_leaves(placement.resident(served, True)).keys() == named_leaves(model).keys()
    monkeypatch.setattr(experts, "LEAST_WINDOW", 1)
    monkeypatch.setattr(stripes, "CPU_EXPANDED_TOKENS", 8)
    serve_with_mtp(k3jax.Engine(model, slots=1, speculate="mtp", **SIZES), plain, monkeypatch)
