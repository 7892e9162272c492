"""Tokens a second, and the share of the devices' peak that they make."""

import contextlib
import time
from collections.abc import Iterator

import jax

from k3jax.model.accounting import training_flops_per_token
from k3jax.model.config import ModelConfig
from k3jax.training.config import DataConfig

# Dense bfloat16 FLOP/s of one JAX device, as the makers publish it. A tpu7x chip is two devices.
PEAK_FLOPS = {
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5e": 197e12,
    "TPU v5": 459e12,
    "TPU v5p": 459e12,
    "TPU v6 lite": 918e12,
    "TPU v6e": 918e12,
    "TPU7x": 2307e12 / 2,
    "NVIDIA L4": 121e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100-PCIE-40GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
}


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
        if peak := PEAK_FLOPS.get(jax.devices()[0].device_kind):
            flops = training_flops_per_token(self._model, length)
            speed["mfu"] = speed["tokens_per_second"] * flops / (peak * jax.device_count())
        self._steps, self._seconds = 0, 0.0
        return speed
