"""The one way from a simulator to the bus, and the rules that all its samples keep."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from sensorloop.bus.connection import Connection
from sensorloop.bus.publisher import Publisher
from sensorloop.channel import Channel
from sensorloop.payload import Payload
from sensorloop.sample import Flag
from sensorloop.sender import Sender

PLACEHOLDER = {"placeholder": "true"}
"""The metadata of a channel whose data is made up. All its samples are flagged invalid."""
# After so many samples, a channel that is this far off its declared rate is reported.
RATE_SAMPLES, RATE_TOLERANCE = 50, 0.1

_INVALID, _KEYFRAME = int(Flag.INVALID), int(Flag.KEYFRAME)


class Reading(NamedTuple):
    """One measurement. Its payload may be a buffer that the next one fills again."""

    channel: Channel
    time_ns: int
    """On the simulator's clock: when it measured, or began to."""
    payload: Payload
    exposure_ns: int = 0
    valid: bool = True
    keyframe: bool = False
    missed: int = 0
    """Measurements that were lost just before this one."""


@dataclass
class Tally:
    samples: int = 0
    missed: int = 0
    """Subscribers see these as gaps."""
    repeats: int = 0
    """Readings that were left out, since they had the time of the one before."""
    invalid: int = 0
    rate_hz: float = 0.0
    """As measured on the simulator's clock, since it last started."""


class Outlet(ABC):
    """Numbers and sends readings. Each channel takes them from one thread at a time."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.note = note
        self._tracks: dict[str, _Track] = {}

    @property
    def tallies(self) -> dict[str, Tally]:
        return {name: track.tally for name, track in list(self._tracks.items())}

    def open(self, channel: Channel) -> None:
        """Takes a channel before its first reading, which otherwise does so."""
        self._track(channel).open(channel)

    def publish(self, reading: Reading) -> bool:
        """False for a measurement that has been published already."""
        return self._track(reading.channel).publish(reading, once=True)

    def announce(self, event: Reading) -> None:
        """For what is no measurement, and can happen several times at one instant."""
        self._track(event.channel).publish(event, once=False)

    @abstractmethod
    def sender(self, channel: Channel, old: Sender | None) -> Sender:
        """One for a channel, in place of the `old` one of that name."""

    def _track(self, channel: Channel) -> "_Track":
        if channel.name not in self._tracks:
            self._tracks[channel.name] = _Track(self)
        return self._tracks[channel.name]


class Feed(Outlet):
    """The outlet onto the bus."""

    def __init__(self, loop: Connection, note: Callable[[str], None], *, live: bool) -> None:
        """`live` is for a simulator that cannot wait: a full subscriber then sees a gap."""
        super().__init__(note)
        self.loop, self.live = loop, live

    def sender(self, channel: Channel, old: Sender | None) -> Sender:
        return self.loop.publisher(channel, live=self.live, replacing=cast(Publisher | None, old))

    def unlatch(self) -> None:
        """What a simulator has latched would else be taken for the next one's."""
        for track in self._tracks.values():
            if (publisher := track.sender) and publisher.channel.latched:
                track.sender = None
                cast(Publisher, publisher).close(unlatch=True)


class _Track:
    """One name's numbers, which go on through restarts and changes of its description."""

    def __init__(self, outlet: Outlet) -> None:
        self.tally = Tally()
        self.sender: Sender | None = None
        self._outlet = outlet
        self._channel: Channel | None = None
        self._placeholder = False
        self._sequence = self._untold = 0
        self._first = 0, 0
        self._last_ns: int | None = None

    def open(self, channel: Channel) -> Sender:
        old, self.sender = self.sender, None
        self.sender = self._outlet.sender(replace(channel, clock="simulation", simulated=True), old)
        self._channel, self._placeholder = channel, PLACEHOLDER.items() <= channel.metadata.items()
        return self.sender

    def publish(self, reading: Reading, once: bool) -> bool:
        channel, time_ns, payload, exposure_ns, valid, keyframe, missed = reading
        tally, sender, last_ns = self.tally, self.sender, self._last_ns
        if once and time_ns == last_ns and not channel.latched:
            tally.repeats += 1
            return False
        if last_ns is not None and time_ns < last_ns:
            # A new publisher tells jobs that what they remember of the stream no longer holds.
            self._outlet.note(f"{channel.name}: the simulation has started again")
            sender = last_ns = None
        if not sender or (channel is not self._channel and channel != self._channel):
            sender = self.open(channel)
        # The number is spent before the send, so one that fails leaves a gap and no twin.
        sequence, untold = self._sequence + missed, self._untold + missed
        self._sequence, self._untold = sequence + 1, untold + 1
        tally.missed += missed + 1
        flags = _KEYFRAME * keyframe | _INVALID * (self._placeholder or not valid)
        sender.send(
            payload, time_ns, sequence=sequence, exposure_ns=exposure_ns, flags=flags, missed=untold
        )
        self._untold, self._last_ns = 0, time_ns
        tally.missed -= 1
        tally.samples += 1
        tally.invalid += bool(flags & _INVALID)
        if last_ns is None:
            self._first = tally.samples, time_ns
        elif time_ns > last_ns:
            self._measure_rate(channel, time_ns)
        return True

    def _measure_rate(self, channel: Channel, time_ns: int) -> None:
        steps, declared = self.tally.samples - self._first[0], channel.rate_hz
        rate = self.tally.rate_hz = steps * 1e9 / (time_ns - self._first[1])
        if steps == RATE_SAMPLES and declared and abs(rate / declared - 1) > RATE_TOLERANCE:
            self._outlet.note(f"{channel.name} comes at {rate:.3g} Hz, not at {declared:g} Hz")
