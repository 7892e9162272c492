"""What `/metrics` shows, and the load that routers read there or at `/v1/loads`."""

from collections.abc import Iterator
from typing import NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from k3jax.inference.engine import Engine
from k3jax.server.admission import Admission
from k3jax.server.answers import Answer
from k3jax.server.fields import Json

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Load(NamedTuple):
    """Over all of the engine's replicas."""

    running: int
    waiting: int
    blocks_in_use: int  # A cached block that could be evicted is not in use.
    blocks: int
    block_tokens: int

    @property
    def cache_usage(self) -> float:
        return self.blocks_in_use / self.blocks

    def report(self) -> Json:
        """In SGLang's form. smg reads the gauges only of the servers that it knows by name."""
        load = {
            "dp_rank": 0,
            "num_running_reqs": self.running,
            "num_waiting_reqs": self.waiting,
            "num_total_reqs": self.running + self.waiting,
            "num_used_tokens": self.blocks_in_use * self.block_tokens,
            "max_total_num_tokens": self.blocks * self.block_tokens,
            "token_usage": self.cache_usage,
        }
        return {"dp_rank_count": 1, "loads": [load]}


class Metrics(prometheus.registry.Collector):
    def __init__(self, engine: Engine, admission: Admission):
        self._engine, self._admission = engine, admission
        registry = self.registry = prometheus.CollectorRegistry()
        self.responses = prometheus.Counter(
            "k3jax_requests", "By status. 499: the client left.", ["status"], registry=registry
        )
        self.first_token = prometheus.Histogram(
            "k3jax_time_to_first_token_seconds",
            "From arrival.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = [
            prometheus.Counter(f"k3jax_{kind}_tokens", "As in usage.", registry=registry)
            for kind in ("prompt", "cached", "completion")
        ]
        self._drafted, self._accepted = (
            prometheus.Counter(f"k3jax_{kind}_tokens", "With --speculate.", registry=registry)
            for kind in ("drafted", "accepted")
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def count_tokens(self, answer: Answer) -> None:
        usage = answer.usage(answer.choices)
        counts = (usage.prompt, usage.cached, usage.new)
        for counter, count in zip(self._tokens, counts, strict=True):
            counter.inc(count)
        for choice in answer.choices:
            self._drafted.inc(choice.generation.drafted_tokens)
            self._accepted.inc(choice.generation.accepted_tokens)

    def load(self) -> Load:
        replicas = self._engine.replicas
        has_slot = [x.slot is not None for replica in replicas for x in list(replica.sequences)]
        pools = [replica.pool.device for replica in replicas]
        return Load(
            running=has_slot.count(True),
            waiting=has_slot.count(False),
            blocks_in_use=sum(x.size - x.available for x in pools),
            blocks=sum(x.size for x in pools),
            block_tokens=self._engine.sizes.page_size,
        )

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, about: str, label: str, values: dict[str, int]) -> Metric:
            family = GaugeMetricFamily(f"k3jax_{name}", about, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            return family

        load, replicas = self.load(), self._engine.replicas
        # The Gateway API Inference Extension reads vLLM's names unless it is told others.
        for prefix in ("k3jax_", "vllm:num_"):
            yield GaugeMetricFamily(f"{prefix}requests_running", "With a slot.", load.running)
            yield GaugeMetricFamily(f"{prefix}requests_waiting", "Without one.", load.waiting)
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "From 0 to 1.", load.cache_usage)
        labels = ["block_size", "num_gpu_blocks"]
        pool = GaugeMetricFamily("vllm:cache_config_info", "The pool's size.", labels=labels)
        pool.add_metric([str(load.block_tokens), str(load.blocks)], 1)
        yield pool
        preemptions = sum(replica.preemptions for replica in replicas)
        yield CounterMetricFamily("k3jax_preemptions", "For lack of blocks.", preemptions)
        yield gauge("tokens_in_flight", "Of each budget.", "class", self._admission.in_flight)
        pools = [replica.pool for replica in replicas]
        blocks = {
            "in_use": load.blocks_in_use,
            "cached": sum(x.device.available - len(x.device.free) for x in pools),
            "free": sum(len(x.device.free) for x in pools),
            "on_host": sum(x.host.size - len(x.host.free) for x in pools),
        }
        yield gauge("cache_blocks", "Of the pool.", "state", blocks)
