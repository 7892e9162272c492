"""A model's next-token loss on rows of data: in a run, and for `k3jax eval`."""

import math
from typing import NamedTuple

import jax
import numpy as np

from k3jax.data.batches import Rows, evaluation_batches
from k3jax.model.model import Model
from k3jax.parallel.rows import from_own_rows, own_rows
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.step import eval_step


class Loss(NamedTuple):
    nats: float  # Summed over the targets.
    tokens: int

    @property
    def mean(self) -> float:
        return self.nats / self.tokens


def summed_loss(model: Model, rows: Rows, layout: jax.ShapeDtypeStruct, most_rows: int) -> Loss:
    """Over all the rows, or over `most_rows` spread evenly. `layout` is that of one batch."""
    batches = evaluation_batches(rows, layout.shape[0], most_rows, own_rows(layout))
    sums = [eval_step(model, from_own_rows(batch, layout)) for batch in batches]
    nats, weight = np.sum(jax.device_get(sums), axis=0, dtype=np.float64)
    return Loss(float(nats), round(weight))


def target_bytes(rows: Rows, tokenizer: Tokenizer, most_rows: int) -> int:
    """The UTF-8 bytes of the targets that `summed_loss` scores. A control token has none."""
    sizes = np.zeros(tokenizer.vocab_size, np.int64)
    for token in range(tokenizer.first_special_id):
        sizes[token] = len(tokenizer.bytes_of(token))
    batches = evaluation_batches(rows, max(1, 2**16 // rows.length), most_rows)
    return sum(int(sizes[x["targets"]][x["weights"] > 0].sum()) for x in batches)


def figures(loss: Loss, size: int) -> dict[str, float | None]:
    """Only bits per byte can be compared between tokenizers. `size` is in bytes."""
    return {
        "loss": loss.mean,
        "perplexity": math.exp(min(loss.mean, 700)),
        "bits_per_byte": loss.nats / math.log(2) / size if size else None,
        "tokens": loss.tokens,
        "bytes": size,
    }
