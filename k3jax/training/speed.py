"""Tokens a second, and the share of the devices' peak that they make."""

import contextlib
import time
from collections.abc import Iterator

import jax

from k3jax.model.accounting import training_flops_per_token
from k3jax.model.config import ModelConfig
from k3jax.parallel.chips import peak_flops
from k3jax.training.config import DataConfig


class Speedometer:
    """Only the steps are timed, not the evaluations and saves between them."""

    def __init__(self, model: ModelConfig, data: DataConfig):
        self._model, self._data = model, data
        self._steps, self._seconds = 0, 0.0

    @contextlib.contextmanager
    def timing_a_step(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._steps, self._seconds = self._steps + 1, self._seconds + time.perf_counter() - started

    def read(self) -> dict[str, float]:
        """Of the steps since the last reading."""
        length = self._data.sequence_length
        speed = {"tokens_per_second": self._steps * self._data.batch_size * length / self._seconds}
        if peak := peak_flops(jax.devices()[0].device_kind):
            flops = training_flops_per_token(self._model, length)
            speed["mfu"] = speed["tokens_per_second"] * flops / (peak * jax.device_count())
        self._steps, self._seconds = 0, 0.0
        return speed
