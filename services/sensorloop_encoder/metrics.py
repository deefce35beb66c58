"""Which back end runs, and why, as metrics."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sensorloop_encoder.encoder import Encoder


class EncoderMetrics(Collector):
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def collect(self) -> Iterator[Metric]:
        status = self._encoder.status()
        for name, meaning, backends in (
            ("backend", "1 for where a new video session would go.", [status.backend]),
            ("sessions", "Open sessions.", [session.backend for session in status.sessions]),
        ):
            family = GaugeMetricFamily(
                f"sensorloop_encoder_{name}", meaning, labels=["backend", "reason"]
            )
            for labels, count in Counter((b.name, b.reason) for b in backends).items():
                family.add_metric(labels, count)
            yield family
