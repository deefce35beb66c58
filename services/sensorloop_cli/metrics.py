"""The metrics of all services together."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from sensorloop import Connection
from sensorloop.errors import UnavailableError
from sensorloop.services import SERVICES


class AllServices(Collector):
    """Every service's metrics, with its name as the label `service`."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect

    def collect(self) -> Iterator[Metric]:
        texts = [""] * len(SERVICES)
        # Side by side, so that services which hang do not add up to Prometheus's timeout.
        with suppress(UnavailableError), self._connect() as loop, ThreadPoolExecutor() as threads:
            texts = list(threads.map(partial(_text, loop), SERVICES))
        up = GaugeMetricFamily("sensorloop_up", "1 for a service that answers.", labels=["service"])
        merged: dict[str, Metric] = {}
        for name, text in zip(SERVICES, texts, strict=True):
            up.add_metric([name], bool(text))
            for family in text_string_to_metric_families(text):
                samples = [s._replace(labels=s.labels | {"service": name}) for s in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        yield up
        yield from merged.values()


def _text(loop: Connection, service: str) -> str:
    with suppress(UnavailableError):
        return loop.monitor.metrics(service)
    return ""
