"""The bus's metrics. They are read off the broker at each scrape, and cost a sample nothing."""

import asyncio
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sensorloop.channel import KINDS
from sensorloop.v1.bus_pb2 import HostStatus, ListChannelsResponse
from sensorloop_bus.broker import Broker

_KINDS: dict[int, str] = dict(enumerate(KINDS, 1))


class BusMetrics(Collector):
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._loop = asyncio.get_running_loop()

    def describe(self) -> list[Metric]:
        # Without this, registering would collect on the event loop's own thread.
        return []

    def collect(self) -> Iterator[Metric]:
        status, hosts = asyncio.run_coroutine_threadsafe(self._status(), self._loop).result()
        for field, meaning in (
            ("samples", "Samples published."),
            ("payload_bytes", "Payload published."),
            ("dropped", "Samples that lossless subscribers lost."),
        ):
            family = CounterMetricFamily(
                f"sensorloop_bus_{field}", meaning, labels=["channel", "kind"]
            )
            # Or a sum over all hosts would count a sample again wherever it has gone.
            for channel in (c for c in status.channels if field == "dropped" or not c.host):
                kind = _KINDS.get(channel.channel.kind, "other")
                family.add_metric([channel.channel.name, kind], getattr(channel, field))
            yield family
        backlog = max((subscriber.backlog_bytes for subscriber in status.subscribers), default=0)
        for name, meaning, value in (
            ("subscribers", "Subscriptions.", len(status.subscribers)),
            ("backlog_max_bytes", "The largest backlog of any subscription.", backlog),
            ("pool_used_bytes", "Shared memory in use.", status.pool_used_bytes),
            ("pool_bytes", "All shared memory.", status.pool_bytes),
        ):
            yield GaugeMetricFamily(f"sensorloop_bus_{name}", meaning, value)
        yield from _of_hosts(hosts)

    async def _status(self) -> tuple[ListChannelsResponse, list[HostStatus]]:
        return self._broker.status(), self._broker.hosts.statuses() if self._broker.hosts else []


def _of_hosts(hosts: list[HostStatus]) -> Iterator[Metric]:
    up = GaugeMetricFamily("sensorloop_link_up", "1 while there is a link.", labels=["peer"])
    received = CounterMetricFamily(
        "sensorloop_link_received_bytes", "What has come over it.", labels=["peer"]
    )
    breaks = CounterMetricFamily("sensorloop_link_breaks", "How often it broke.", labels=["peer"])
    for host in hosts:
        up.add_metric([host.bus.host], not host.problem)
        received.add_metric([host.bus.host], host.received_bytes)
        breaks.add_metric([host.bus.host], host.breaks)
    yield from (up, received, breaks)
