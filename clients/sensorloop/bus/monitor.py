"""Asking the services how they are."""

from contextlib import suppress

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sensorloop.bus.endpoint import Endpoint
from sensorloop.errors import UnavailableError
from sensorloop.v1.bus_pb2 import Service
from sensorloop.v1.metrics_pb2 import GetMetricsRequest
from sensorloop.v1.metrics_pb2_grpc import MetricsServiceStub

ANSWER_SECONDS = 2.0


class Monitor:
    """`Connection.monitor`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def is_ready(self, service: str) -> bool:
        with suppress(UnavailableError, grpc.RpcError), self._endpoint.dial(service) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
            answer = check(health_pb2.HealthCheckRequest(), timeout=ANSWER_SECONDS)
            return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)
        return False

    def metrics(self, service: str) -> str:
        """In Prometheus's text format."""
        with self._endpoint.service(service) as channel:
            ask = MetricsServiceStub(channel).GetMetrics
            return ask(GetMetricsRequest(), timeout=ANSWER_SECONDS).text

    def all_hosts(self) -> list[Service]:
        """The services of every host that shares this one's Redis."""
        return self._endpoint.all_services()
