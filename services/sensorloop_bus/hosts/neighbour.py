"""One other host, whose link is kept up for as long as it may be there."""

import asyncio
import logging
from collections import deque
from typing import TYPE_CHECKING

from sensorloop.errors import Error, UnavailableError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.link_pb2 import RelayRequest, RelayResponse
from sensorloop_bus.hosts.inlet import Inlet
from sensorloop_bus.hosts.packing import unpacked
from sensorloop_runtime.config import LOOPBACK
from sensorloop_runtime.dialing import ClockReading, Line, dial

if TYPE_CHECKING:
    from sensorloop_bus.hosts.neighbourhood import Neighbourhood

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
CLOCK_SECONDS, CLOCK_READINGS = 1.0, 16
# One that Redis has not listed for this long, and that does not answer, is no longer shown.
FORGET_SECONDS = 3600.0


class Neighbour:
    def __init__(self, hosts: "Neighbourhood", bus: pb.Service) -> None:
        self.hosts, self.bus = hosts, bus
        self.inlet: Inlet | None = None
        self.tried = False
        """Whether the first attempt at a link is over."""
        self.unlisted_seconds = 0.0
        """For how long Redis has answered without its lease."""
        self.progress = RelayResponse.Progress()
        self.seen: dict[tuple[str, int], tuple[int, int]] = {}
        """By name and epoch: a stream's counter when the link broke, and that time."""
        self._status = pb.HostStatus(problem="it has not answered yet")
        self._readings: deque[ClockReading] = deque(maxlen=CLOCK_READINGS)
        self.task = asyncio.create_task(self._keep())

    @property
    def is_forgotten(self) -> bool:
        """How far its streams had come is kept, or on its return they would count as lost."""
        return self.unlisted_seconds >= FORGET_SECONDS

    def status(self) -> pb.HostStatus:
        round_trip_ns, offset_ns = min(self._readings, default=(0, 0))
        status = pb.HostStatus(bus=self.bus, clock_offset_ns=offset_ns, round_trip_ns=round_trip_ns)
        status.MergeFrom(self._status)
        return status

    def linked(self) -> None:
        log.info("linked to the host %s", self.bus.host)
        self._status.problem, self.tried = "", True
        self.seen.clear()
        self.hosts.release_subscribers()

    async def _keep(self) -> None:
        while True:
            try:
                if self.unlisted_seconds:
                    raise UnavailableError("its lease in Redis has ended")
                await self._link()
            except Error as error:
                is_confined = self.bus.address == LOOPBACK and not self.unlisted_seconds
                hint = "; if it is on another machine, it has to set `listen`" * is_confined
                self._note(f"{error}{hint}")
            except Exception as error:
                log.exception("the link to the host %s has failed", self.bus.host)
                self._note(f"{type(error).__name__}: {error}")
            await asyncio.sleep(RETRY_SECONDS)

    def _note(self, problem: str) -> None:
        if not (self._status.problem and self.tried):
            log.warning("no link to the host %s: %s", self.bus.host, problem)
        self._status.breaks += not self._status.problem
        self._status.problem, self.tried = problem, True
        self.hosts.release_subscribers()

    async def _link(self) -> None:
        async with dial(self.hosts.access, self.bus) as (line, reading):
            self._readings.clear()
            self._readings.append(reading)
            first = RelayRequest(
                host=self.hosts.name,
                resume=self.progress,
                added=self.hosts.wanted(),
                shared=self.hosts.shared,
            )
            inlet = self.inlet = Inlet(self, first)
            timing = asyncio.create_task(self._read_clock(line))
            try:
                async for data in line.relay(inlet.requests()):
                    self._status.received_bytes += len(data)
                    inlet.take(*await unpacked(data))
            finally:
                timing.cancel()
                self.inlet = None
                inlet.cut()
        raise UnavailableError("the link has ended")

    async def _read_clock(self, line: Line) -> None:
        while True:
            # The first few come quickly, since the very first has waited for the connection.
            await asyncio.sleep(CLOCK_SECONDS if len(self._readings) > 3 else 0)
            if reading := await line.read_clock():
                self._readings.append(reading)
            else:
                await asyncio.sleep(CLOCK_SECONDS)
