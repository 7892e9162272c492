import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import k3jax
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.training.config import OptimizerConfig
from k3jax.training.optimizer import (
    INITIALIZERS,
    UpdateRule,
    apply_gradients,
    init_optimizer,
    learning_rate,
)
from k3jax.training.orthogonalizing import muon_update
from tests.helpers import assert_trees_close, relative_error, toy_model

PER_HEAD = [
    f"stack.{kind}.body.{name}" for kind in ("kda", "mla") for name in ("query", "key", "value")
]
ADAMW = ("norm", "taps", "a_log", "dt_bias", "read.query", "embedding", "head")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def as_a_transformation(rule, model, grads, state, rate):
    updates, state = k3jax.muon(rate).update(grads, state, model)
    return optax.apply_updates(model, updates), state


@pytest.mark.parametrize("apply", [apply_gradients, as_a_transformation])
def test_three_updates_match_optax_on_every_weight(apply):
    model, config, rate = toy_model(), UpdateRule.of(OptimizerConfig()), 0.01
    bias = "stack.moe.body.router.bias"

    def as_optax_takes_them(tree):
        """Each matrix gets a leading axis for its heads."""
        arrays = {name: np.asarray(x) for name, x in named_leaves(tree).items() if name != bias}
        return {k: np.stack(np.split(x, 2 if k in PER_HEAD else 1, -1)) for k, x in arrays.items()}

    params = as_optax_takes_them(model)
    matrices = optax.contrib.MuonDimensionNumbers(-2, -1)
    oracle = optax.chain(
        optax.partition(
            {
                "adam": optax.scale_by_adam(0.9, 0.95),
                # Optax's own Muon momentum is bias-corrected, which Moonshot's is not.
                "muon": optax.chain(
                    optax.trace(0.95, nesterov=True),
                    optax.contrib.muon(
                        -1.0,
                        beta=0.0,
                        consistent_rms=0.2,
                        muon_weight_dimension_numbers=lambda p: jax.tree.map(lambda _: matrices, p),
                    ),
                ),
            },
            {name: "adam" if name.endswith(ADAMW) else "muon" for name in params},
        ),
        optax.add_decayed_weights(0.1, {name: not name.endswith(ADAMW[:-2]) for name in params}),
        optax.scale(-rate),
    )
    init = init_optimizer if apply is apply_gradients else k3jax.muon(rate).init
    before, state, oracle_state = params, init(model), oracle.init(params)
    ours, theirs = jax.jit(apply, static_argnums=0), jax.jit(oracle.update)
    for seed in range(3):
        grads = with_leaves(
            model, {k: normal(*x.shape, seed=seed) for k, x in named_leaves(model).items()}
        )
        model, state = ours(config, model, grads, state, rate)
        updates, oracle_state = theirs(as_optax_takes_them(grads), oracle_state, params)
        params = jax.tree.map(np.add, params, updates)

    moved = [
        jax.tree.map(np.subtract, after, before) for after in (as_optax_takes_them(model), params)
    ]
    assert_trees_close(*moved, 1e-3)
    np.testing.assert_array_equal(named_leaves(model)[bias], named_leaves(toy_model())[bias])


def test_muon_takes_a_users_matrices_stacked_or_not():
    def block(seed):
        return {"linear": nnx.Linear(24, 8, rngs=nnx.Rngs(seed)), "bare": normal(8, 24, seed=seed)}

    def updates(params, **options):
        muon = k3jax.muon(1.0, weight_decay=0.0, **options)
        gradients = jax.tree.map(lambda x: np.sin(100 * x) + 0.1, params)
        return named_leaves(jax.jit(muon.update)(gradients, muon.init(params), params)[0])

    alone = updates(block(1))
    stacked = updates(jax.tree.map(lambda *x: np.stack(x), block(0), block(1)))
    assert_trees_close({name: x[1] for name, x in stacked.items()}, alone, 1e-4)
    for name in ("linear.kernel", "bare"):  # Orthogonal, with an RMS of about 0.2.
        values = np.linalg.svd(alone[name], compute_uv=False) / (0.2 * 24**0.5)
        assert 0.65 < values.min() < values.max() < 1.2
    np.testing.assert_allclose(alone["linear.bias"], -1, rtol=1e-4)  # Adam's first step.
    by_adam = updates(block(1), adamw=["linear.*"])["linear.kernel"]
    np.testing.assert_allclose(np.abs(by_adam), 1, rtol=1e-3)


def test_muon_in_flaxs_optimizer_still_knows_heads_and_what_not_to_decay():
    model, muon = toy_model(layers="M"), k3jax.muon(1.0)
    gradients = jax.tree.map(lambda x: np.sin(100 * np.asarray(x)), model)
    want = optax.apply_updates(model, jax.jit(muon.update)(gradients, muon.init(model), model)[0])
    optimizer = nnx.Optimizer(model, muon, wrt=nnx.Param)
    nnx.jit(nnx.Optimizer.update)(optimizer, model, gradients)
    assert_trees_close(model, want, 1e-5)


def test_one_heads_huge_gradient_changes_no_heads_update():
    gradient = normal(2, 32, 4 * 8)
    scaled = gradient * np.repeat([1, 1000, 1, 1], 8).astype(np.float32)
    assert (
        relative_error(muon_update(scaled, 4, "float32"), muon_update(gradient, 4, "float32"))
        < 1e-4
    )
    assert (
        relative_error(muon_update(scaled, 1, "float32"), muon_update(gradient, 1, "float32")) > 0.1
    )
    assert not np.asarray(muon_update(0 * gradient, 4, "float32")).any()


@pytest.mark.parametrize(
    ("spec", "heads"),
    [
        (P(None, "expert", "fsdp", "tensor"), 1),
        (P(None, "expert", ("tensor", "fsdp")), 1),
        (P(None, None, ("expert", "fsdp"), "tensor"), 6),
    ],
)
def test_a_sharded_stack_gives_the_same_update_and_is_never_gathered(spec, heads):
    momentum = normal(3, 6, 16, 24)
    with jax.set_mesh(k3jax.make_mesh(fsdp=2, expert=2, tensor=2)):
        sharded = jax.device_put(momentum, spec)
        update = muon_update(sharded, heads, "float32")
        assert "all-gather" not in muon_update.lower(sharded, heads, "float32").compile().as_text()
    assert relative_error(update, muon_update(momentum, heads, "float32")) < 1e-4


def test_the_rate_warms_up_over_a_hundredth_and_then_follows_a_cosine():
    config = OptimizerConfig(learning_rate=1.0)
    rates = [learning_rate(config, step, 1000) for step in (1, 5, 10, 340, 505, 1000)]
    np.testing.assert_allclose(rates, [0.1, 0.5, 1, 0.775, 0.55, 0.1], rtol=1e-5)
    assert learning_rate(config, 1, 1) == 1


@pytest.mark.parametrize(
    ("schedule", "want"),
    [("constant", [0.5, 1, 1, 1, 1, 1]), ("wsd", [0.5, 1, 1, 0.9955, 0.55, 0.1])],
)
def test_the_other_schedules(schedule, want):
    config = OptimizerConfig(learning_rate=1.0, schedule=schedule)
    rates = [learning_rate(config, step, 1000) for step in (5, 10, 800, 801, 900, 1000)]
    np.testing.assert_allclose(rates, want, rtol=1e-5)


def test_adamw_alone_matches_optax():
    model, rule = toy_model(), UpdateRule.of(OptimizerConfig())
    state = INITIALIZERS["adamw"](model)
    params = {k: np.asarray(x) for k, x in named_leaves(model).items() if "router.bias" not in k}
    assert not state.momentum and state.mean.keys() == params.keys()
    decays = {name: not name.endswith(ADAMW[:-2]) for name in params}
    oracle = optax.adamw(0.01, 0.9, 0.95, weight_decay=0.1, mask=decays)
    grads = {name: normal(*x.shape) for name, x in params.items()}
    updates, _ = jax.jit(lambda g, p: oracle.update(g, oracle.init(p), p))(grads, params)
    after = named_leaves(
        jax.jit(apply_gradients, static_argnums=0)(rule, model, grads, state, 0.01)[0]
    )
    assert_trees_close({k: np.asarray(after[k]) - x for k, x in params.items()}, updates, 1e-4)
