"""The running replays, for Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sensorloop_replay.job import Replays


class ReplayMetrics(Collector):
    def __init__(self, replays: Replays) -> None:
        self._replays = replays

    def collect(self) -> Iterator[Metric]:
        position, faults, lateness = (
            GaugeMetricFamily(f"sensorloop_replay_{name}", meaning, labels=["name", *labels])
            for name, meaning, labels in (
                ("position_seconds", "How far a replay is in its recording.", []),
                ("faults", "Faults that are in force.", []),
                ("lateness_seconds", "Since the replay began.", ["channel", "quantile"]),
            )
        )
        for name, job in self._replays.running().items():
            status = job.replay.status()
            position.add_metric([name], status.position_s)
            faults.add_metric([name], len(status.faults))
            for row in job.replay.report().channels:
                quantiles = {"0.5": row.p50_us, "0.99": row.p99_us, "1": row.max_us}
                for quantile, value in quantiles.items() if row.HasField("p50_us") else ():
                    lateness.add_metric([name, row.name, quantile], value / 1e6)
        yield from (position, faults, lateness)
