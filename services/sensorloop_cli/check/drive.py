"""What a run plays, with the case's faults: the part that all drives share, and a recording."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from sensorloop.batch import TIME
from sensorloop.channel import Channel
from sensorloop.errors import DamagedError, InvalidError
from sensorloop.job import parse
from sensorloop.rec.keys import load_key
from sensorloop.rec.recording import Recording
from sensorloop.v1.replay_pb2 import Fault, ReplayJob
from sensorloop_cli.check.conductor import Conductor
from sensorloop_cli.check.scenario import Recorded
from sensorloop_replay import selection
from sensorloop_replay.cues import ELAPSED, POSITION, Cues
from sensorloop_replay.faults.backlog import Backlog
from sensorloop_replay.faults.effect import Files
from sensorloop_replay.faults.injector import Injector
from sensorloop_replay.score import Score, clock_channel
from sensorloop_replay.timeline import Axis, Timeline


class Drive(ABC):
    """Positions are times on its first clock. A cue's elapsed time counts from `start_ns`."""

    axis: Axis
    start_ns: int
    end_ns: int | None = None
    """Where only a part is played: the position that is left out."""
    offsets: dict[str, int]
    """What makes host times of the times on each clock."""
    channels: list[Channel]
    names: dict[str, str]
    """Of each channel, on the bus."""
    inputs: Sequence[str] = ()
    """The patterns of what it obeys. Without any, the loop is open."""
    key: bytes | None = None
    """Of an encrypted one. What a run writes may hold its samples, and is encrypted too."""
    ending = ""
    """Why it has ended before its time, if it has."""

    @property
    def offset_ns(self) -> int:
        """What makes a host time of a position."""
        clock = next(iter(self.offsets), "")
        return self.offsets.get(clock, 0) - self.axis.shifts.get(clock, 0)

    def inject(self, faults: Sequence[Fault], seed: int, recording: Recording | None) -> None:
        # A case may name a DBC or a trace anywhere.
        files = Files(Path("/"), recording)
        self.injector = Injector(self.axis, self.channels, self.names, seed, files)
        self._backlog = Backlog(self.injector)
        for fault in faults:
            self.injector.add(self.injector.prepare(fault, self.start_ns))

    def play(self, conductor: Conductor, channels: Sequence[Channel]) -> None:
        """Plays those of its channels to the end."""
        conductor.begin(self._described(self.injector.described(c)) for c in channels)
        self._play(conductor, channels)
        conductor.catch_up()

    def notes(self) -> list[str]:
        """What the author of a case with an algorithm should know of the run."""
        return []

    @abstractmethod
    def recording(self) -> Recording:
        """What has happened, before any fault. A simulator's ends with this call."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """For the report."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _play(self, conductor: Conductor, channels: Sequence[Channel]) -> None: ...

    def _described(self, channel: Channel) -> Channel:
        return channel

    def _deliver(self, conductor: Conductor, cues: Cues, until_ns: float) -> None:
        """Takes cues with their positions, and plays what arrives by a position; inf at the end."""
        cues.rows[:, ELAPSED] = cues.rows[:, POSITION] - self.start_ns
        if not self._backlog.idle:
            times, last = cues.rows[:, TIME].copy(), until_ns == math.inf
            cues = self._backlog.advance(cues, times, until_ns - self.start_ns, sys.maxsize, last)
        cues.sources = [(self._described(channel), data) for channel, data in cues.sources]
        conductor.play(cues)


class RecordedDrive(Drive):
    def __init__(self, recorded: Recorded, path: Path, faults: Sequence[Fault], seed: int) -> None:
        fields = recorded.model_dump(exclude={"path"}) | {"recording": str(recorded.path)}
        job = parse(fields, ReplayJob(), "recording")
        self._recording = recording = Recording(path)
        if any(s.header and any(s.header.seal) and not s.closed for s in recording.segments):
            raise DamagedError(f"{path} was sealed, but its end is cut off or damaged")
        if any(header.encrypted for header in recording.headers):
            self.key = load_key()
        self.channels = selection.descriptions(recording, job)
        self.names = selection.published_names(job, recording.channels)
        self.axis = self._timeline = timeline = Timeline(recording, self.channels, job)
        self.start_ns, self.end_ns = timeline.start_ns, timeline.end_ns if timeline.is_cut else None
        self.offsets = recording.offsets
        self.names = {channel.name: self.names[channel.name] for channel in self.channels}
        self.inject(faults, seed, recording)
        self._ticks = clock_channel(job, timeline)
        if self._ticks and self._ticks.name in recording.channels:
            raise InvalidError(f"clock_channel: the recording has a {self._ticks.name} already")
        if self._ticks:
            self.channels = [*self.channels, self._ticks]
            self.names = self.names | {self._ticks.name: self._ticks.name}
        if len(set(self.names.values())) < len(self.names):
            raise InvalidError("rename gives two channels one name")

    def recording(self) -> Recording:
        return self._recording

    def describe(self) -> dict[str, Any]:
        headers = self._recording.headers
        return {
            "recording": str(self._recording.path),
            "seals": [header.seal.hex() if any(header.seal) else None for header in headers],
            "tags": self._recording.tags,
        }

    def close(self) -> None:
        self._recording.close()

    def _described(self, channel: Channel) -> Channel:
        return self._recording.described(channel)

    def _play(self, conductor: Conductor, channels: Sequence[Channel]) -> None:
        ticks = self._ticks if self._ticks in channels else None
        # Ticks go as far as the samples do, whether or not anybody takes those.
        read = [c for c in (self.channels if ticks else channels) if c is not self._ticks]
        played = {channel.name for channel in channels}
        pages = Score(self._timeline, read, Cues.of([]), ticks, laps=1).pages(0, None, 0, {})
        for page, following in pairwise(chain(pages, [None])):
            assert page
            cues = page.cues[page.cues.on([c.name in played for c, _ in page.cues.sources])]
            until_ns = following.cues.rows.item(0, POSITION) if following else math.inf
            self._deliver(conductor, cues, until_ns)
