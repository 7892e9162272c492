"""What the engine's tests share: small sizes, and the same model run with no cache at all."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from k3jax import Request
from k3jax.inference.drafting import Drafter
from k3jax.inference.sampling import Settings, sample
from k3jax.model.trees import with_leaves
from tests.helpers import toy_model

BLOCK, CONTEXT = 4, 96
SIZES = {"hash_block_size": BLOCK, "page_size": 16, "prefill_chunk": 16, "context": CONTEXT}


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(1, 64, size=length).tolist()


def model_with_a_nan(**changes):
    """Id 0 makes a NaN. It is also what pads a batch."""
    model = toy_model(**changes)
    return with_leaves(model, {"embedding": model.embedding[...].at[0].set(jnp.nan)})


def request(prompt, new=4, **options):
    return Request(prompt, max_new_tokens=new, logit_bias={0: -100}, **options)


def plain_logits(model, tokens):
    return np.asarray(model([tokens + [1] * (CONTEXT - len(tokens))]))[0, : len(tokens)]


def plain_reply(model, asked):
    """A whole pass of the model for each token."""
    tokens, counts = list(asked.prompt), np.zeros(64)
    settings = Settings.of(
        [(asked.seed or 0, asked.temperature, asked.top_p, asked.top_k, asked.min_p)]
    )
    bias = np.bincount(list(asked.logit_bias), list(asked.logit_bias.values()), 64)
    for draw in range(asked.max_new_tokens):
        penalty = asked.presence_penalty * (counts > 0) + asked.frequency_penalty * counts
        logits = plain_logits(model, tokens)[-1:] + bias
        for seen in set(tokens):
            logits[0, seen] *= asked.repetition_penalty ** (-1 if logits[0, seen] > 0 else 1)
        if draw < asked.min_new_tokens:
            logits[0, [*(asked.stop_ids or ()), *asked.closing_ids]] = -np.inf
        logits = np.float32(logits - penalty)
        tokens.append(int(jax.jit(sample)(logits, settings, np.array([draw]))[0]))
        counts[tokens[-1]] += 1
        if tokens[-1] in (asked.stop_ids or ()):
            break
    return tokens[len(asked.prompt) :]


def assert_right(model, generation, reason="length"):
    assert generation.finish_reason == reason
    logprobs = np.asarray(jax.nn.log_softmax(plain_logits(model, generation.tokens)))
    want = logprobs[np.arange(len(logprobs) - 1), generation.tokens[1:]]
    got = [score.logprob for score in generation.prompt_scores + generation.scores]
    np.testing.assert_allclose(got, want[len(want) - len(got) :], atol=2e-4, rtol=0)


class ScriptedDrafts(Drafter):
    """Knows the reply, and spoils the tokens at the positions for which `is_wrong` holds."""

    def __init__(self, generation, reply, is_wrong=lambda position: False):
        super().__init__(generation.tokens)
        whole = enumerate(generation.tokens + reply + [1] * 8)
        self.text = [token % 63 + 1 if is_wrong(at) else token for at, token in whole]

    def guess(self, count):
        return self.text[len(self.tokens) :][:count]

    def observe(self):
        pass

    def reach(self):
        return 100


@contextlib.contextmanager
def compiles():
    events = []

    def listener(name, *_, **__):
        events.extend([name] if "/compile/" in name else [])

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
