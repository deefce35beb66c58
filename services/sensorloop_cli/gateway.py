"""The HTTP port of `up`: one Prometheus target for all services, whose own ports are not fixed."""

import http.client
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

import sensorloop
from sensorloop.services import SERVICES
from sensorloop_runtime.config import LOOPBACK, Settings
from sensorloop_runtime.host import check_port

SCRAPE_SECONDS = 2.0


class AllServices(Collector):
    """Every service's metrics, with its name as the label `service`."""

    def __init__(self, address: str) -> None:
        self._address = address

    def collect(self) -> Iterator[Metric]:
        services = {}
        with suppress(sensorloop.UnavailableError), sensorloop.connect(self._address) as loop:
            services = loop.services()
        up = GaugeMetricFamily("sensorloop_up", "1 for a service that answers.", labels=["service"])
        merged: dict[str, Metric] = {}
        for name in SERVICES:
            text = _scrape(services[name].metrics_port) if name in services else ""
            up.add_metric([name], bool(text))
            for family in text_string_to_metric_families(text):
                samples = [s._replace(labels=s.labels | {"service": name}) for s in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        yield up
        yield from merged.values()


@contextmanager
def gateway(settings: Settings) -> Iterator[int]:
    """Serves, and gives the port."""
    check_port(settings.http_port, "--http-port")
    registry = prometheus_client.CollectorRegistry()
    registry.register(AllServices(settings.address))
    server, _ = prometheus_client.start_http_server(settings.http_port, LOOPBACK, registry)
    with server:
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _scrape(port: int) -> str:
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=SCRAPE_SECONDS)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    return ""
