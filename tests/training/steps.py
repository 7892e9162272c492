"""Takes training steps on the toy model."""

import jax
import numpy as np

from k3jax.parallel.sharding import BATCH, SEQUENCE, spec
from k3jax.training.config import OptimizerConfig
from k3jax.training.optimizer import UpdateRule, init_optimizer, learning_rate
from k3jax.training.step import TrainState, train_step
from tests.helpers import toy_model

CONFIG = OptimizerConfig(qk_clip=2.0)  # Low enough to act on the toy model.


def take_steps(batches, accumulation=1, **changes):
    """Returns the state and the metrics after each step."""
    model = toy_model(**changes)
    state, history = TrainState(model, jax.jit(init_optimizer)(model)), []
    for step, batch in enumerate(batches, 1):
        split = {name: x.reshape(accumulation, -1, x.shape[-1]) for name, x in batch.items()}
        split = jax.device_put(split, spec(None, BATCH, SEQUENCE))
        rate = learning_rate(CONFIG, step, 10)
        state, metrics = train_step(state, split, rate, rule=UpdateRule.of(CONFIG))
        history.append(jax.tree.map(np.array, (state, metrics)))
    return history
