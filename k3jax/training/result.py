"""What `k3jax.train` returns."""

import dataclasses

from k3jax.model.model import Model
from k3jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    model: Model
    tokenizer: Tokenizer
    eval_loss: float | None = None  # In nats a token. None if nothing was held out.
    eval_success: float | None = None  # Of reinforcement learning, on held-out tasks.
