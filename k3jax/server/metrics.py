"""What `/metrics` shows."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from k3jax.inference.engine import Engine
from k3jax.server.admission import Admission
from k3jax.server.answers import Answer

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(prometheus.registry.Collector):
    def __init__(self, engine: Engine, admission: Admission):
        self._replicas, self._admission = engine.replicas, admission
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
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = (usage["prompt_tokens"], cached, usage["completion_tokens"])
        for counter, count in zip(self._tokens, counts, strict=True):
            counter.inc(count)
        for choice in answer.choices:
            self._drafted.inc(choice.generation.drafted_tokens)
            self._accepted.inc(choice.generation.accepted_tokens)

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, about: str, label: str, values: dict[str, int]) -> Metric:
            family = GaugeMetricFamily(f"k3jax_{name}", about, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            return family

        running = [
            x.slot is not None for replica in self._replicas for x in list(replica.sequences)
        ]
        yield GaugeMetricFamily("k3jax_requests_running", "With a slot.", running.count(True))
        yield GaugeMetricFamily("k3jax_requests_waiting", "Without one.", running.count(False))
        preemptions = sum(replica.preemptions for replica in self._replicas)
        yield CounterMetricFamily("k3jax_preemptions", "For lack of blocks.", preemptions)
        yield gauge("tokens_in_flight", "Of each budget.", "class", self._admission.in_flight)
        pools = [replica.pool for replica in self._replicas]
        blocks = {
            "in_use": sum(x.device.size - x.device.available for x in pools),
            "cached": sum(x.device.available - len(x.device.free) for x in pools),
            "free": sum(len(x.device.free) for x in pools),
            "on_host": sum(x.host.size - len(x.host.free) for x in pools),
        }
        yield gauge("cache_blocks", "Of the pool.", "state", blocks)
