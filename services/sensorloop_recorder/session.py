"""One recording that is being written, whether its samples come from the bus or from a call."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sensorloop.batch import PUBLISH, SEQUENCE, TIME, Batch
from sensorloop.channel import as_patterns, matches
from sensorloop.errors import Error, InvalidError, file_errors
from sensorloop.protobuf import as_dict
from sensorloop.rec import annotations
from sensorloop.rec.annotations import Attachment, Place
from sensorloop.rec.keys import load_key
from sensorloop.rec.mapped import numbered_segments
from sensorloop.rec.recording import Recording
from sensorloop.rec.seal import Sealer
from sensorloop.rec.writer import Writer
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop_recorder import annotating, ring
from sensorloop_recorder.channel_clocks import ChannelClocks
from sensorloop_recorder.host_clock import HostClockMonitor
from sensorloop_recorder.library import RING_LABEL, Library
from sensorloop_recorder.triggers import Triggers, expressions_in
from sensorloop_runtime.config import RecorderConfig

DEFAULT_SEGMENT_GB = 16.0
TICK_SECONDS = 0.05
JUDGE_SECONDS, NOTE_SECONDS = 1.0, 10.0
MARK_EVERY_NS = 10**8


@dataclass(frozen=True)
class Facilities:
    """What the sessions of a service share."""

    config: RecorderConfig
    library: Library
    sealer: Sealer
    host_clock: HostClockMonitor


def recorded_patterns(settings: pb.RecordJob) -> list[str]:
    """With the channels that set marks."""
    named = [name for each in expressions_in(settings.mark_when) for name in each.names]
    return [*as_patterns(list(settings.channels)), *settings.mark_on, *named]


class Session:
    """One thread calls `write`, and at last `close`. Any may call the rest."""

    def __init__(self, folder: Path, settings: pb.RecordJob, shared: Facilities) -> None:
        """It goes on after the segments that `folder` has."""
        self.name, self._shared = folder.name, shared
        self.samples = 0
        self.catch_up: Callable[[], None] = lambda: None
        """Returns when `write` has been given all that was on its way."""
        tags = annotations.changed_tags({}, dict(settings.tags))
        # Earlier segments hand their tags on, which may have been changed since.
        self._tags = {} if numbered_segments(folder) else tags
        self._mark_on = as_patterns(list(settings.mark_on)) if settings.mark_on else []
        self._marked_ns: dict[str, int] = {}
        self._started_ns = time.time_ns()
        self._triggers = None
        if settings.mark_when:
            self._triggers = Triggers(settings.mark_when, self._mark, self._prolong)
            if numbered_segments(folder):
                with suppress(Error), Recording(folder) as earlier:
                    self._triggers.attach(earlier.attachments)
        size, seconds = _segment_limits(settings)
        self.ring = None
        if settings.HasField("ring"):
            self.ring = ring.Ring(folder, settings.ring, shared.library, shared.sealer)
        else:
            with file_errors(folder):
                (folder / RING_LABEL).unlink(missing_ok=True)
        self.writer = Writer(
            folder,
            # Most of a ring is dropped, and so only what it saves is sealed.
            seal=not self.ring,
            append=True,
            compress=settings.compress,
            key=load_key() if settings.encrypt else None,
            segment_bytes=size,
            segment_seconds=seconds,
            flush_seconds=shared.config.flush_seconds,
            min_free_bytes=shared.config.min_free_bytes,
            sync_source=shared.host_clock.state.sync_source,
            on_segment=self.ring.add if self.ring else None,
        )
        self.clocks = ChannelClocks(shared.config.clock_limits.drift_ppm)
        self.concerns = ""
        """What is flagged, for people."""
        self._judged_at = self._noted_at = time.monotonic()
        self._failure: Error | None = None
        self.closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep_ring, name="sensorloop-ring", daemon=True)
        if self.ring:
            self._keeper.start()
        if self._triggers:
            self._triggers.start()

    def store_tags(self) -> None:
        """Comes after the first channels, which the header lists."""
        if self._tags:
            self.writer.tag(self._tags)

    def write(self, batches: Sequence[Batch]) -> None:
        """Has to be called several times a second, with or without batches."""
        if failure := self._failure or (self._triggers and self._triggers.failure):
            raise failure
        self.writer.write(batches)
        self.samples += sum([len(batch.rows) for batch in batches])
        self.clocks.add(batches)
        if self._mark_on:
            self._mark_samples(batches)
        if self._triggers:
            self._triggers.add(batches)
        if time.monotonic() - self._judged_at >= JUDGE_SECONDS:
            self._judge_clocks()

    def annotate(self, added: pb.Annotations) -> str:
        """Returns the name of the recording that keeps them."""
        annotating.store(self.writer, added)
        if self._triggers:
            self._triggers.attach(Attachment(f.name, "", 0, f.content) for f in added.attachments)
        return self._save() if added.marks else self.name

    def close(self) -> None:
        """Returns when all is sealed."""
        if self._triggers:
            self._triggers.close()
        self.closing.set()
        if self.ring:
            self._keeper.join()
        try:
            with suppress(Error):
                self.clocks.update()
                self._note_clocks()
            self.writer.close()
        finally:
            if self.ring:
                self.ring.close()

    def _mark_samples(self, batches: Sequence[Batch]) -> None:
        for channel, rows, _ in batches:
            if matches(channel.name, self._mark_on):
                for sequence, time_ns, host_ns in rows[:, [SEQUENCE, TIME, PUBLISH]].tolist():
                    last_ns = self._marked_ns.get(channel.name, -math.inf)
                    old = channel.latched and host_ns < self._started_ns
                    if not old and abs(host_ns - last_ns) >= MARK_EVERY_NS:
                        self._marked_ns[channel.name] = host_ns
                        place = channel.clock, time_ns
                        self._mark(channel.name, {"sequence": sequence}, place, host_ns)

    def _mark(
        self, name: str, details: Mapping[str, Any], place: Place, host_ns: int | None = None
    ) -> None:
        self.writer.place_mark(name, details, host_ns, place)
        self._save()

    def _prolong(self) -> None:
        if self.ring:
            self.ring.save()

    def _save(self) -> str:
        if not self.ring:
            return self.name
        name = self.ring.save()
        self._note_clocks()
        return name

    def _judge_clocks(self) -> None:
        self._judged_at = time.monotonic()
        self.clocks.update()
        host = self._shared.host_clock.state
        self.writer.claim_sync(host.sync_source)
        concerns = [f"the clock of {c.channel} drifts" for c in self.clocks.health() if c.drifting]
        # A host that follows one network card may well have another, whose clock runs free.
        judged = [s for s in host.sources if s.kind == "pps" or host.sync_source == "internal"]
        concerns += [f"the offset of {s.device} is over its limit" for s in judged if s.flagged]
        concerns += self._triggers.concerns() if self._triggers else []
        before, self.concerns = self.concerns, "; ".join(concerns)
        if self.concerns != before or self._judged_at - self._noted_at >= NOTE_SECONDS:
            self._note_clocks()

    def _note_clocks(self) -> None:
        self._noted_at = time.monotonic()
        health = pb.ClockHealth(host=self._shared.host_clock.state, channels=self.clocks.health())
        self.writer.note(annotations.CLOCK_HEALTH, as_dict(health))

    def _keep_ring(self) -> None:
        assert self.ring
        try:
            while not self.closing.wait(TICK_SECONDS):
                if self.ring.due:
                    now = time.monotonic()
                    self.catch_up()
                    if self.ring.end_event(unless_after=now):
                        self.writer.rotate()
                self.ring.tidy()
        except Error as error:
            self._failure = error


def _segment_limits(settings: pb.RecordJob) -> tuple[float, float | None]:
    for name, least in ("segment_gb", 1e-4), ("segment_seconds", 0.1):
        if (value := getattr(settings, name)) and not value >= least:
            raise InvalidError(f"{name} is at least {least:g}, not {value:g}")
    seconds = settings.segment_seconds or None
    if settings.HasField("ring"):
        seconds = min(ring.segment_seconds(settings.ring), seconds or math.inf)
    return (settings.segment_gb or DEFAULT_SEGMENT_GB) * 1e9, seconds
