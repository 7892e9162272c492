"""Checks a whole model on the device against the same weights on the host's CPU."""

import dataclasses
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.checking.accuracy import Arrays, Limits, compare, host, with_repeat
from k3jax.checking.kernel_jobs import Size
from k3jax.checking.report import Row
from k3jax.inference.engine import Engine
from k3jax.inference.requests import MOST_TOP_LOGPROBS, Request
from k3jax.model.accounting import abstract_model
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.trees import named_leaves, on_devices, with_leaves
from k3jax.model.types import Batch
from k3jax.model.weights import cast
from k3jax.parallel.mesh import make_mesh

VOCABULARY = 512
# As narrow as it can be while every kernel takes it.
CONFIG = ModelConfig(
    vocab_size=VOCABULARY,
    width=256,
    layers="KKM",
    kda_heads=2,
    kda_head_size=128,
    mla_heads=2,
    kv_rank=128,
    key_size=128,
    shared_key_size=64,
    value_size=128,
    experts_per_token=3,
    expert_width=128,
)
# On a CPU, bfloat16 is off by a third of its limits. Float32 is off by a hundredth of its own, and
# by ten times them if only the experts round their operands to bfloat16.
LIMITS = {"float32": Limits(3e-4, 1e-3), "bfloat16": Limits(4e-2, 1e-1)}
NEW_TOKENS = 8
ROUTER_BIAS = "stack.moe.body.router.bias"
_one_reference_at_a_time = threading.Lock()  # So that cases which run together compile it once.


def seeded_model(config: ModelConfig) -> Model:
    """A model on the current mesh in which every weight matters, and some heads remember long."""
    shapes = on_devices(abstract_model(config))
    rng = np.random.default_rng(0)

    def draw(name: str, like: jax.ShapeDtypeStruct) -> Array:
        x = rng.normal(size=like.shape)
        if name.endswith("norm"):
            x = 1 + 0.2 * x
        elif name.endswith("dt_bias"):
            x = 3 * x - 3
        elif name.endswith(("a_log", "bias", "read.query")):
            x = 0.2 * x
        elif name != "embedding":
            x = x * like.shape[-2] ** -0.5
        return jax.device_put(x.astype(np.float32), like.sharding)

    return with_leaves(shapes, {name: draw(name, x) for name, x in named_leaves(shapes).items()})


def _model(dtype: str, kernels: str) -> Model:
    """Two choices are made blunt, since rounding would tip them.

    A large bias settles which experts are chosen, and small queries soften the attention residuals.
    """
    model = seeded_model(dataclasses.replace(CONFIG, dtype=dtype, kernels=kernels))
    leaves = named_leaves(model)
    changes = {name: np.asarray(x) / 8 for name, x in leaves.items() if name.endswith("read.query")}
    ranks = np.random.default_rng(0).random(leaves[ROUTER_BIAS].shape).argsort(-1)
    changes[ROUTER_BIAS] = 2 * ranks.astype(np.float32)
    placed = {name: jax.device_put(x, leaves[name].sharding) for name, x in changes.items()}
    return with_leaves(model, placed)


@jax.jit
def _logits_and_gradients(model: Model, tokens: Array, segment_ids: Array) -> Arrays:
    def loss(model: Model) -> tuple[Array, Array]:
        hidden = model.forward(Batch(tokens=tokens, segment_ids=segment_ids, is_packed=True)).hidden
        is_real = segment_ids != 0
        losses = model.cross_entropy(hidden, (tokens + 1) % VOCABULARY)
        return jnp.sum(losses * is_real), jnp.where(is_real[..., None], model.logits(hidden), 0)

    gradients, logits = jax.grad(loss, has_aux=True)(model)
    return Arrays([logits], jax.tree.leaves(gradients))


def _results(model: Model, tokens: np.ndarray, segment_ids: np.ndarray) -> Arrays:
    """The relative error of a few values is too noisy to bound, so those gradients count as one."""
    logits, gradients = jax.device_get(_logits_and_gradients(model, tokens, segment_ids))
    few = np.concatenate([x.ravel() for x in gradients if x.size < 100])
    return Arrays(logits, [few, *(x for x in gradients if x.size >= 100)])


def _on_host(tokens: np.ndarray, segment_ids: np.ndarray) -> Arrays:
    with _one_reference_at_a_time, jax.set_mesh(make_mesh([host()])):
        return _results(_model("float32", "xla"), tokens, segment_ids)


def _tokens(size: Size) -> np.ndarray:
    """The checked rows are longer than a page of the engine's cache."""
    shape = (2, size.pick(96, 640))
    return np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32)


def check_model(size: Size, dtype: str, kernels: str) -> Row:
    """On two packed rows, of which one ends in padding."""
    tokens = _tokens(size)
    length = tokens.shape[1]
    segment_ids = 1 + (np.arange(length, dtype=np.int32) > np.array([[length // 3], [10]]))
    segment_ids = segment_ids.astype(np.int32)
    segment_ids[1, -length // 5 :] = 0
    with jax.set_mesh(make_mesh(jax.local_devices()[:1])):
        model = _model(dtype, kernels)
        runs = [_results(model, tokens, segment_ids) for _ in range(2)]
    row = compare(runs, _on_host(tokens, segment_ids), LIMITS[dtype])
    return with_repeat(row, runs[0], runs[1], must_repeat=False)


def check_engine(size: Size, dtype: str, kernels: str) -> Row:
    """Two prompts decode together, and then again from the prefix cache.

    The host reads the prompts and the replies as plain rows. So a close choice between two tokens
    may go either way, but the likeliest tokens' log-probabilities must agree at every step.
    """
    tokens = _tokens(size)
    lengths = [tokens.shape[1] - NEW_TOKENS, 21]
    requests = [
        Request(row[:n].tolist(), max_new_tokens=NEW_TOKENS, top_logprobs=MOST_TOP_LOGPROBS)
        for row, n in zip(tokens, lengths, strict=True)
    ]
    with jax.set_mesh(make_mesh(jax.local_devices()[:1])):
        model = cast(_model(dtype, kernels), dtype)
        engine = Engine(model, slots=2, context=1024, cache_tokens=16384, prefill_chunk=32)
    got, want = [], []
    for _ in range(2):
        generations = engine.generate(requests)
        for row, length, generation in zip(tokens, lengths, generations, strict=True):
            if generation.error:
                return {"Result": f"wrong: {generation.error}"}
            if generation.ids != [next(iter(score.top)) for score in generation.scores]:
                return {"Result": "wrong: a greedy token was not the likeliest"}
            row[length : length + NEW_TOKENS] = generation.ids
        [logits] = _on_host(tokens, np.ones_like(tokens)).outputs
        logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        for own, length, generation in zip(logprobs, lengths, generations, strict=True):
            for expected, score in zip(own[length - 1 :], generation.scores, strict=False):
                got.append(list(score.top.values()))
                want.append(expected[list(score.top)])
    if not generations[0].cached_tokens:
        return {"Result": "wrong: the prefix cache was not used"}
    # Measured from a uniform guess, so that what all log-probabilities share hides no error.
    ours, theirs = (Arrays([np.array(x) + math.log(VOCABULARY)]) for x in (got, want))
    return compare([ours], theirs, LIMITS[dtype])
