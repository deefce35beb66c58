"""Starting and steering replays."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sensorloop.bus.endpoint import Endpoint
from sensorloop.bus.jobs import Jobs
from sensorloop.job import parse, rate_field
from sensorloop.v1 import replay_pb2 as pb
from sensorloop.v1.replay_pb2_grpc import ReplayServiceStub

# A seek reads the disk, and a fault may have a file to load.
CALL_SECONDS = 60.0


class Replays:
    """`Connection.replays`."""

    def __init__(self, endpoint: Endpoint, jobs: Jobs) -> None:
        self._endpoint, self._jobs = endpoint, jobs

    def start(self, recording: str, /, name: str = "", **fields: Any) -> "Replay":
        """Starts a replay, with the fields of `ReplayJob`. By default it draws a name."""
        name = name or f"play-{secrets.token_hex(3)}"
        replay = {"recording": str(recording), **fields}
        return self.get(self._jobs.create({"name": name, "replay": replay}).job.name)

    def get(self, name: str = "") -> "Replay":
        """The replay of that name. Without one, whichever is the only one at each call."""
        return Replay(self._endpoint, self._jobs, name)

    def list(self) -> list[pb.ReplayStatus]:
        with _stub(self._endpoint) as stub:
            return list(stub.ListReplays(pb.ListReplaysRequest(), timeout=CALL_SECONDS).replays)


class Replay:
    """One replay. Results are the API's messages; replay.proto explains their fields."""

    def __init__(self, endpoint: Endpoint, jobs: Jobs, name: str) -> None:
        self._endpoint, self._jobs, self.name = endpoint, jobs, name

    def status(self) -> pb.ReplayStatus:
        return self.control()

    def pause(self) -> pb.ReplayStatus:
        """Returns when what was sent ahead has played out."""
        return self.control(paused=True)

    def resume(self) -> pb.ReplayStatus:
        return self.control(paused=False)

    def step(self, count: int = 1, channel: str = "") -> pb.ReplayStatus:
        """Pauses, and sends the next `count` samples, or all up to so many of `channel`."""
        return self.control(step={"count": count, "channel": channel})

    def seek(self, to_s: float | None = None, **where: Any) -> pb.ReplayStatus:
        """Goes to a second of the recording, or else to `to_ns`, `by_s` or `to_mark`."""
        return self.control(to_s=to_s, **where)

    def set_rate(self, rate: float | str) -> pb.ReplayStatus:
        """From 0.1 to 10, or "unlimited"."""
        return self.control(rate=rate)

    def control(self, /, **fields: Any) -> pb.ReplayStatus:
        """Takes the fields of `ControlReplayRequest`."""
        fields |= {"name": self.name, "rate": rate_field(fields.get("rate"))}
        request = parse(fields, pb.ControlReplayRequest(), "the request")
        with _stub(self._endpoint) as stub:
            return stub.ControlReplay(request, timeout=CALL_SECONDS).status

    def add_fault(self, /, channel: str = "", type: str = "", **fields: Any) -> pb.Fault:
        """Takes the fields of `Fault`, and gives it back with its id."""
        fault = parse({"channel": channel, "type": type, **fields}, pb.Fault(), "the fault")
        with _stub(self._endpoint) as stub:
            request = pb.AddFaultRequest(name=self.name, fault=fault)
            return stub.AddFault(request, timeout=CALL_SECONDS).fault

    def remove_fault(self, id: int | None = None) -> pb.ReplayStatus:
        """Removes one fault, or all."""
        request = parse({"name": self.name, "id": id}, pb.RemoveFaultRequest(), "the request")
        with _stub(self._endpoint) as stub:
            return stub.RemoveFault(request, timeout=CALL_SECONDS).status

    def report(self) -> pb.ReplayReport:
        with _stub(self._endpoint) as stub:
            return stub.GetReport(pb.GetReportRequest(name=self.name), timeout=CALL_SECONDS).report

    def wait(self, timeout: float | None = None) -> pb.ReplayReport:
        """Waits until it has ended, well or not, and gives its report."""
        name = self.name or self.report().name
        self._jobs.wait(name, "replay", timeout)
        return Replay(self._endpoint, self._jobs, name).report()

    def stop(self) -> pb.ReplayReport:
        name = self.name or self.status().name
        self._jobs.stop(name, "replay")
        return Replay(self._endpoint, self._jobs, name).report()


@contextmanager
def _stub(endpoint: Endpoint) -> Iterator[ReplayServiceStub]:
    with endpoint.service("replay") as channel:
        yield ReplayServiceStub(channel)
