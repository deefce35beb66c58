"""The bus's metrics. They are read off the broker at each scrape, and cost a sample nothing."""

import asyncio
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sensorloop.channel import KINDS
from sensorloop.v1.bus_pb2 import ListChannelsResponse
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
        status = asyncio.run_coroutine_threadsafe(self._status(), self._loop).result()
        for field, meaning in (
            ("samples", "Samples published."),
            ("payload_bytes", "Payload published."),
            ("dropped", "Samples that lossless subscribers lost."),
        ):
            family = CounterMetricFamily(
                f"sensorloop_bus_{field}", meaning, labels=["channel", "kind"]
            )
            for channel in status.channels:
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

    async def _status(self) -> ListChannelsResponse:
        return self._broker.status()
