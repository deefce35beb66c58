"""What a replay sets off at given moments. Triggers are cues, so they follow every control."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from sensorloop.batch import DUE, FLAGS, SEQUENCE, SIZE, TIME, Batch, new_rows
from sensorloop.bus.lateness import Lateness
from sensorloop.bus.subscription import SPIN_NS
from sensorloop.channel import Channel
from sensorloop.devices.udp import MAX_DATAGRAM_BYTES, UdpTarget
from sensorloop.errors import Error, InvalidError, LimitError
from sensorloop.extras import extra
from sensorloop.sample import Flag
from sensorloop.v1.replay_pb2 import Trigger
from sensorloop_replay.cues import POSITION, Cues
from sensorloop_replay.timeline import Timeline

MAX_TRIGGERS = 256
DEFAULT_PULSE_US, MAX_PULSE_US = 1000.0, 1e6
# A job names no file outside the data folder, save for these.
SERIAL_PORT = re.compile(r"/dev/(tty[A-Za-z]+\d+|pts/\d+)")

Action = Callable[[memoryview], object]


class Triggers:
    def __init__(self, triggers: Iterable[Trigger], timeline: Timeline) -> None:
        self.channels: dict[str, Channel] = {}
        """Those that triggers publish on."""
        self.failures: dict[str, str] = {}
        self.lateness: defaultdict[str, Lateness] = defaultdict(Lateness)
        """Of datagrams and pulses, by where they go."""
        self.fired = 0
        self._timeline = timeline
        # By the id of a channel that stands for it. Each place has a thread: a pulse takes time.
        self._actions: dict[int, tuple[Action, ThreadPoolExecutor]] = {}
        self._threads: dict[str, ThreadPoolExecutor] = {}
        self._ports: dict[Path, Any] = {}
        if len(triggers := list(triggers)) > MAX_TRIGGERS:
            raise LimitError(f"{len(triggers)} triggers are over the limit of {MAX_TRIGGERS}")
        with ExitStack() as self._resources:
            batches = [self._batch(trigger) for trigger in triggers]
            self._resources = self._resources.pop_all()
        cues = Cues.merged([Cues.of(batches)], POSITION)
        cues.rows[:, SEQUENCE] = np.arange(len(cues))
        self.cues = cues[: cues.count_until(POSITION, timeline.end_ns, inclusive=False)]
        """Those of one lap."""

    def takes(self, batch: Batch) -> bool:
        """Sets a datagram or a pulse off at its due time. False for any other cue."""
        if entry := self._actions.get(id(batch.channel)):
            action, thread = entry
            firing = thread.submit(self._fire, action, batch)
            if not batch.rows.item(DUE):
                # Nothing else would keep the samples after it from going first.
                firing.result()
        return bool(entry)

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        self._resources.close()

    def _fire(self, action: Action, batch: Batch) -> None:
        name, due_ns = batch.channel.name, batch.rows.item(DUE)
        time.sleep(max(0, due_ns - SPIN_NS - time.monotonic_ns()) / 1e9)
        while (now_ns := time.monotonic_ns()) < due_ns:
            pass
        try:
            action(batch.payloads())
        except (Error, OSError) as error:
            self.failures[name] = f"the trigger for {name} failed: {error}"
            return
        self.fired += 1
        if due_ns:
            self.lateness[name].add([now_ns - due_ns])

    def _batch(self, trigger: Trigger) -> Batch:
        moments = self._moments(trigger)
        payloads = [(trigger.payload or name).encode() for _, name in moments]
        if (size := max(map(len, payloads))) > MAX_DATAGRAM_BYTES:
            raise LimitError(f"a trigger has {size} bytes; the limit is {MAX_DATAGRAM_BYTES}")
        rows = new_rows(len(moments))
        rows[:, POSITION] = [position_ns for position_ns, _ in moments]
        if self._timeline.from_beginning:
            # The chosen channels can begin later than the recording.
            rows[:, POSITION] = rows[:, POSITION].clip(min=self._timeline.start_ns)
        rows[:, TIME] = rows[:, POSITION]
        rows[:, SIZE], rows[:, FLAGS] = list(map(len, payloads)), Flag.INJECTED
        return Batch.packed(self._channel(trigger), rows, memoryview(b"".join(payloads)))

    def _moments(self, trigger: Trigger) -> list[tuple[int, str]]:
        timeline = self._timeline
        if trigger.HasField("mark"):
            return timeline.marks(trigger.mark)
        if (at_ns := timeline.moment(trigger, "at")) is None:
            raise InvalidError("a trigger needs one of at_s, at_ns and mark")
        if not timeline.zero_ns <= at_ns <= timeline.last_ns:
            raise InvalidError(
                f"a trigger at {timeline.seconds(at_ns):g} s is outside the recording, whose last "
                f"sample is at {timeline.seconds(timeline.last_ns):g} s"
            )
        return [(at_ns, "trigger")]

    def _channel(self, trigger: Trigger) -> Channel:
        action: Action
        match trigger.WhichOneof("action"):
            case "channel":
                channel = Channel(trigger.channel, "raw", clock=self._timeline.clock)
                return self.channels.setdefault(channel.name, channel)
            case "udp":
                action = self._resources.enter_context(UdpTarget(trigger.udp)).send
                place = f"udp {trigger.udp}".replace("[", "(").replace("]", ")")
            case "serial":
                action, place = self._pulse(trigger), f"rts {trigger.serial}"
            case _:
                raise InvalidError("a trigger needs one of channel, udp and serial")
        channel = Channel(place, "raw")
        thread = self._threads.setdefault(place, ThreadPoolExecutor(1, "trigger"))
        self._actions[id(channel)] = action, thread
        return channel

    def _pulse(self, trigger: Trigger) -> Action:
        if not 0 <= trigger.pulse_us <= MAX_PULSE_US:
            raise InvalidError(
                f"pulse_us is from 0 to {MAX_PULSE_US:.0f}, not {trigger.pulse_us:g}"
            )
        port, seconds = self._port(trigger.serial), (trigger.pulse_us or DEFAULT_PULSE_US) / 1e6

        def pulse(_: memoryview) -> None:
            port.rts = True
            time.sleep(seconds)
            port.rts = False

        return pulse

    def _port(self, name: str) -> Any:
        with extra("devices", "a trigger on a serial port"):
            import serial

        path = Path(name).resolve() if name.isprintable() else Path()
        if not SERIAL_PORT.fullmatch(str(path)):
            raise InvalidError(f"{name!r:.200} is no serial port, such as /dev/ttyUSB0")
        if path not in self._ports:
            port = serial.Serial()
            port.port, port.rts = str(path), False
            try:
                port.open()
                self._resources.callback(port.close)
                # Opening is silent about a port without that line.
                port.rts = False
            except OSError as error:
                raise InvalidError(f"cannot drive the RTS line of {name}: {error}") from None
            self._ports[path] = port
        return self._ports[path]
