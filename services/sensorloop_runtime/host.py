"""The process that a service lives in: serving, health, reflection, metrics and draining."""

import asyncio
import errno
import gc
import logging
import os
import random
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import grpc
import uvloop
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

import sensorloop
from sensorloop.bus.access import MESSAGE_OPTIONS, keepalive
from sensorloop.bus.endpoint import RETRY_SECONDS
from sensorloop.errors import ConflictError, Error, UnavailableError
from sensorloop.v1 import bus_pb2, bus_pb2_grpc, metrics_pb2, metrics_pb2_grpc
from sensorloop_runtime.config import LOOPBACK, Settings
from sensorloop_runtime.guard import TokenInterceptor
from sensorloop_runtime.metrics import MetricsServicer
from sensorloop_runtime.mirror import Mirror, Store
from sensorloop_runtime.status import StatusInterceptor

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
MAX_CALLS = 4096
MAX_STREAMS, MAX_BUS_STREAMS = 256, 2048
LEASE_SECONDS = 5

# With so_reuseport on, a second bus would bind the same port without complaint.
_SERVER_OPTIONS = (
    *MESSAGE_OPTIONS,
    ("grpc.so_reuseport", 0),
    # Clients and other hosts ping, to find a link that has been cut.
    ("grpc.http2.max_ping_strikes", 0),
)


class Host:
    """What a service's `install` function gets.

    That function offers its servicers, and leaves on `resources` what must be wound up when the
    service drains. By then it is unlisted, and its gRPC calls are still being served.
    """

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.resources = AsyncExitStack()
        self.redis = Store(settings) if settings.redis else None
        self._calls = StatusInterceptor(MAX_BUS_STREAMS if name == "bus" else MAX_STREAMS)
        self._server = grpc.aio.server(
            interceptors=[TokenInterceptor(settings.token.get_secret_value()), self._calls],
            # On loopback no client vanishes unnoticed, and one that is suspended keeps its place.
            options=_SERVER_OPTIONS + keepalive() * (not settings.listen.is_loopback),
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self._offered: list[str] = []
        self.description = bus_pb2.Service(
            name=name,
            host=settings.host,
            pid=os.getpid(),
            version=sensorloop.__version__,
            data_folder=str(settings.data),
        )

    def offer(
        self,
        add: Callable[[Any, Any], None],
        servicer: object,
        api: FileDescriptor,
        raw: Iterable[str] = (),
    ) -> None:
        """The methods named in `raw` take and give their messages as bytes."""
        self._calls.raw_methods.update(raw)
        add(servicer, self._server)
        self._offered += [service.full_name for service in api.services_by_name.values()]

    async def serve(self, install: Callable[["Host"], Any], stop: asyncio.Event) -> None:
        """Serves until `stop` is set, and then drains."""
        self._bind()
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
        try:
            async with self.resources:
                if self.name != "bus" and not await self._bus_answers(stop):
                    return
                await install(self)
                self.offer(
                    metrics_pb2_grpc.add_MetricsServiceServicer_to_server,
                    MetricsServicer(),
                    metrics_pb2.DESCRIPTOR,
                )
                for name in self._offered:
                    await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
                everything = [*self._offered, health.SERVICE_NAME, reflection.SERVICE_NAME]
                reflection.enable_server_reflection(everything, self._server)
                await self._server.start()
                async with self._listed(), self._leased():
                    log.info("serving on %s:%d", self.settings.bound_host, self.description.port)
                    await stop.wait()
                log.info("draining")
                await checks.enter_graceful_shutdown()
        finally:
            await self._server.stop(GRACE_SECONDS)

    def _bind(self) -> None:
        settings = self.settings
        port = settings.port if self.name == "bus" else 0
        check_port(port, "--port", str(settings.listen))
        address = f"{settings.bound_host}:{port}"
        try:
            self.description.port = (
                self._server.add_secure_port(address, settings.tls.grpc_credentials())
                if settings.tls
                else self._server.add_insecure_port(address)
            )
        except RuntimeError:
            raise ConflictError(f"port {port} is in use") from None
        if self.name == "bus" and not (settings.listen.is_loopback or settings.tls):
            log.warning("without tls, the token and all samples cross the network in the clear")

    async def _bus_answers(self, stop: asyncio.Event) -> bool:
        while not stop.is_set():
            with suppress(UnavailableError):
                (await asyncio.to_thread(self.settings.connect)).close()
                return True
            await asyncio.sleep(RETRY_SECONDS)
        return False

    @asynccontextmanager
    async def _listed(self) -> AsyncIterator[None]:
        """Keeps the service in the bus's list, across restarts of the bus."""

        access, request = self.settings.access, bus_pb2.RegisterRequest(service=self.description)

        async def register(bus: Any) -> None:
            while True:
                with suppress(grpc.RpcError):
                    async for _ in bus.Register(request, metadata=access.metadata):
                        pass
                await asyncio.sleep(RETRY_SECONDS)

        async with access.aio_channel(self.settings.address) as channel:
            task = asyncio.create_task(register(bus_pb2_grpc.BusServiceStub(channel)))
            try:
                yield
            finally:
                task.cancel()

    @asynccontextmanager
    async def _leased(self) -> AsyncIterator[None]:
        """Keeps the service in Redis, where other hosts find it."""

        def fields() -> dict[str, bytes]:
            # Each time, since a host may start without a network, or be given another address.
            self.description.address = advertised(self.settings)
            return {self.name: self.description.SerializeToString()}

        async with AsyncExitStack() as stack:
            if redis := self.redis:
                self.description.server_name = self.settings.access.server_name
                lease = Mirror(redis, redis.key("service", self.name), fields, LEASE_SECONDS)
                stack.push_async_callback(asyncio.to_thread, lease.close)
            yield


def run(
    name: str, settings: Settings, install: Callable[[Host], Any], lifeline: int | None
) -> None:
    """Runs a service until SIGTERM or SIGINT, or until the pipe `lifeline` is closed."""
    start_logging(name, settings)
    # Spares each full collection, and the exit, a pass over all that was imported.
    gc.freeze()
    # The usual 1,024 descriptors would run out long before any stated limit is reached.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, stop.set)

        def orphaned(fd: int) -> None:
            loop.remove_reader(fd)
            stop.set()

        if lifeline is not None:
            loop.add_reader(lifeline, orphaned, lifeline)
        await Host(name, settings).serve(install, stop)

    uvloop.run(main())


def advertised(settings: Settings) -> str:
    """Where other hosts reach this one: by default, at its address on the way to Redis."""
    if settings.advertise or not settings.listen.is_unspecified:
        return settings.advertise or settings.bound_host
    family = family_of(str(settings.listen))
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        # It only picks the route, and sends nothing.
        probe.connect((urlsplit(f"//{settings.redis_place}").hostname or LOOPBACK, 1))
        if not (own := ip_address(probe.getsockname()[0])).is_loopback:
            return f"[{own}]" if own.version == 6 else str(own)
    return socket.gethostname()


def start_logging(name: str, settings: Settings) -> None:
    logging.basicConfig(
        level=settings.log_level.upper(), format=f"%(asctime)s {name:8} %(levelname)-7s %(message)s"
    )
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs an error, with a traceback, for each client that dies while it is being sent to."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def check_port(port: int, option: str, host: str = LOOPBACK) -> None:
    """Raises unless the port can be had."""
    try:
        socket.create_server((host, port), family=family_of(host)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConflictError(f"port {port} is in use; choose another with {option}") from None
        raise Error(f"port {port} of {host}: {os.strerror(error.errno or 0)}") from None


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def free_port() -> int:
    """One below those that Linux hands out by itself, any of which can be gone a moment later."""
    for port in random.sample(range(10_000, 32_768), 1000):
        with suppress(ConflictError):
            check_port(port, "")
            return port
    raise ConflictError("no free port was found")


def reserve_port(port: int) -> socket.socket:
    """While this is open, Linux hands the port out to nobody, and a server can still take it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with suppress(OSError):
        reservation.bind((LOOPBACK, port))
    return reservation
