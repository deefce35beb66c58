"""The recorder's status, as metrics."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sensorloop.rec.format import SYNC_SOURCES
from sensorloop.v1.recorder_pb2 import GetRecorderStatusResponse, HostClock

Values = Iterable[tuple[Sequence[str], float]]


class RecorderMetrics(Collector):
    def __init__(self, status: Callable[[], GetRecorderStatusResponse]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield from _disk(status)
        yield from _channel_clocks(status.recordings)
        yield from _host_clock(status.host_clock)


def _disk(status: GetRecorderStatusResponse) -> Iterator[Metric]:
    for name, meaning in (
        ("free_bytes", "Free space on the data disk."),
        ("floor_bytes", "The free space at which recordings end."),
        ("seal_backlog_bytes", "What is on the disk and has yet to be read for a seal."),
    ):
        yield _family(f"recorder_{name}", meaning, [], [([], getattr(status, name))])
    for name, meaning in (
        ("written_bytes", "What has been written to a recording's files."),
        ("durable_samples", "Samples of a recording that are on the disk."),
    ):
        values = [([active.name], getattr(active, name)) for active in status.recordings]
        yield _family(f"recorder_{name}_total", meaning, ["name"], values)


def _channel_clocks(recordings: Iterable[GetRecorderStatusResponse.Active]) -> Iterator[Metric]:
    clocks = [([active.name, c.channel], c) for active in recordings for c in active.clocks]
    for name, field, scale, meaning in (
        ("offset_seconds", "offset_ns", 1e-9, "Host time less a channel's time, at its least."),
        ("drift_ppm", "drift_ppm", 1, "How much faster a channel's clock runs than the host's."),
        ("jitter_seconds", "jitter_ns", 1e-9, "The standard deviation of a channel's delay."),
        ("gaps_total", "gaps", 1, "Intervals of more than 1.5 periods."),
        ("drifting", "drifting", 1, "1 for a channel whose drift has been over the limit."),
    ):
        known = [
            (labels, c) for labels, c in clocks if field != "drift_ppm" or c.HasField("drift_ppm")
        ]
        values = [(labels, getattr(clock, field) * scale) for labels, clock in known]
        yield _family(f"clock_{name}", meaning, ["name", "channel"], values)


def _host_clock(host: HostClock) -> Iterator[Metric]:
    following = [([name], name == host.sync_source) for name in SYNC_SOURCES]
    yield _family(
        "host_clock_sync", "1 for what the host is seen to follow.", ["source"], following
    )
    for name, value, meaning in (
        ("kernel_synchronized", host.kernel_synchronized, "1 if the kernel counts it as such."),
        ("kernel_max_error_seconds", host.kernel_max_error_ns / 1e9, "The kernel's bound."),
    ):
        yield _family(f"host_clock_{name}", meaning, [], [([], value)])
    measured = [source for source in host.sources if source.HasField("offset_ns")]
    for name, field, scale, meaning in (
        ("offset_seconds", "offset_ns", 1e-9, "Host time less a source's time."),
        ("spread_seconds", "spread_ns", 1e-9, "The range of the latest offsets."),
        ("flagged", "flagged", 1, "1 for a source whose offset or spread is over its limit."),
    ):
        values = [([source.device], getattr(source, field) * scale) for source in measured]
        yield _family(f"host_clock_{name}", meaning, ["device"], values)


def _family(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"sensorloop_{name}", meaning, labels=labels)
    for label_values, value in values:
        family.add_metric(label_values, float(value))
    return family
