"""The process that a service lives in: serving, health, reflection, metrics and draining."""

import asyncio
import errno
import logging
import os
import random
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import grpc
import prometheus_client
import uvloop
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

import sensorloop
from sensorloop.bus.endpoint import CHANNEL_OPTIONS, MESSAGE_OPTIONS, RETRY_SECONDS
from sensorloop.errors import ConflictError, Error, UnavailableError
from sensorloop.v1 import bus_pb2, bus_pb2_grpc
from sensorloop_runtime.config import LOOPBACK, Settings
from sensorloop_runtime.status import StatusInterceptor

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
MAX_CALLS = 4096

# With so_reuseport on, a second bus would bind the same port without complaint.
_SERVER_OPTIONS = (*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0))


class Host:
    """What a service's `install` function gets.

    That function offers its servicers, and leaves on `resources` what must be wound up when the
    service drains. By then it is unlisted, and its gRPC calls are still being served.
    """

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.resources = AsyncExitStack()
        self._server = grpc.aio.server(
            interceptors=[StatusInterceptor()],
            options=_SERVER_OPTIONS,
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self._offered: list[str] = []
        self.description = bus_pb2.Service(
            name=name,
            pid=os.getpid(),
            version=sensorloop.__version__,
            data_folder=str(settings.data),
        )

    def offer(self, add: Callable[[Any, Any], None], servicer: object, api: FileDescriptor) -> None:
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
                for name in self._offered:
                    await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
                everything = [*self._offered, health.SERVICE_NAME, reflection.SERVICE_NAME]
                reflection.enable_server_reflection(everything, self._server)
                await self._server.start()
                async with self._listed():
                    log.info("serving on %s:%d", LOOPBACK, self.description.port)
                    await stop.wait()
                log.info("draining")
                await checks.enter_graceful_shutdown()
        finally:
            await self._server.stop(GRACE_SECONDS)

    def _bind(self) -> None:
        port = self.settings.port if self.name == "bus" else 0
        check_port(port, "--port")
        try:
            self.description.port = self._server.add_insecure_port(f"{LOOPBACK}:{port}")
        except RuntimeError:
            raise ConflictError(f"port {port} is in use") from None
        exporter, _ = prometheus_client.start_http_server(0, LOOPBACK)
        self.description.metrics_port = exporter.server_port

    async def _bus_answers(self, stop: asyncio.Event) -> bool:
        while not stop.is_set():
            with suppress(UnavailableError):
                (await asyncio.to_thread(sensorloop.connect, self.settings.address)).close()
                return True
            await asyncio.sleep(RETRY_SECONDS)
        return False

    @asynccontextmanager
    async def _listed(self) -> AsyncIterator[None]:
        """Keeps the service in the bus's list, across restarts of the bus."""

        async def register(bus: Any) -> None:
            while True:
                with suppress(grpc.RpcError):
                    async for _ in bus.Register(bus_pb2.RegisterRequest(service=self.description)):
                        pass
                await asyncio.sleep(RETRY_SECONDS)

        async with grpc.aio.insecure_channel(self.settings.address, CHANNEL_OPTIONS) as channel:
            task = asyncio.create_task(register(bus_pb2_grpc.BusServiceStub(channel)))
            try:
                yield
            finally:
                task.cancel()


def run(
    name: str, settings: Settings, install: Callable[[Host], Any], lifeline: int | None
) -> None:
    """Runs a service until SIGTERM or SIGINT, or until the pipe `lifeline` is closed."""
    start_logging(name, settings)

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


def start_logging(name: str, settings: Settings) -> None:
    logging.basicConfig(
        level=settings.log_level.upper(), format=f"%(asctime)s {name:8} %(levelname)-7s %(message)s"
    )


def check_port(port: int, option: str) -> None:
    """Raises unless the port can be had on loopback."""
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConflictError(f"port {port} is in use; choose another with {option}") from None
        raise Error(f"port {port}: {os.strerror(error.errno or 0)}") from None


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
