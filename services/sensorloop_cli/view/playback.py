"""A recording on a stage, at its own pace and under the viewer's control."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from foxglove.websocket import PlaybackCommand, PlaybackState, PlaybackStatus

from sensorloop.batch import Batch
from sensorloop.channel import as_patterns, matches
from sensorloop.display.topic import viewable
from sensorloop.errors import NotFoundError
from sensorloop.rec.recording import Recording
from sensorloop.sample import Sample, Unpacker
from sensorloop_cli.view.stage import Stage

POLL_SECONDS = 0.05
# A viewer subscribes to its topics one after another.
SETTLE_SECONDS = 0.2
LATE_SECONDS = 0.25
MAX_GAP_NS = 5 * 10**9
# After a seek so much is sent even in a pause, so that there is something to see.
PREVIEW_NS = 100_000_000
MIN_RATE, MAX_RATE = 0.01, 100.0


class Playback:
    """Begins when a viewer subscribes, and again if one does so after the end."""

    def __init__(self, recording: Recording, patterns: Sequence[str], rate: float) -> None:
        self._recording, self._patterns = recording, as_patterns(patterns)
        totals = [t for t in recording.summary() if matches(t.channel.name, self._patterns)]
        if not (totals := [total for total in totals if total.count]):
            raise NotFoundError(f"{recording.path} has no samples of {', '.join(self._patterns)}")
        self.channels = [recording.described(total.channel) for total in totals]
        # As when reading, all times are moved to the first clock among these.
        clocks = {total.channel.clock for total in totals}
        offsets = {name: at for name, at in recording.offsets.items() if name in clocks}
        self._shifts = {name: at - next(iter(offsets.values())) for name, at in offsets.items()}
        times = [
            (time_ns or 0) + self._shifts.get(total.channel.clock, 0)
            for total in [t for t in totals if not t.channel.latched] or totals
            for time_ns in (total.start_ns, total.end_ns)
        ]
        self.span = min(times), max(times)
        self._changed = threading.Condition()
        self._rate, self._status = rate, PlaybackStatus.Playing
        self._seek_ns: int | None = None
        # A position, and when it was reached.
        self._anchor = self.span[0], math.inf

    def run(self, stage: Stage, stop: threading.Event, loop: bool) -> None:
        while not stop.is_set() and not stage.watched.wait(POLL_SECONDS):
            pass
        stop.wait(SETTLE_SECONDS)
        while not stop.is_set():
            with self._changed:
                start_ns, self._seek_ns = self._seek_ns, None
                self._anchor = self.span[0] if start_ns is None else start_ns, time.monotonic()
                stage.server.broadcast_playback_state(self._state(sought=True))
            stage.interrupt()
            if self._play(stage, stop, start_ns):
                stage.finish()
                if not loop:
                    self._rest(stage, stop)
                stop.wait(POLL_SECONDS)

    def control(self, request: Any) -> PlaybackState:
        """On the library's thread."""
        with self._changed:
            position_ns, play = (
                self._position_ns(),
                request.playback_command == PlaybackCommand.Play,
            )
            if request.seek_time is not None:
                position_ns = self._seek_ns = min(
                    max(request.seek_time, self.span[0]), self.span[1]
                )
            elif play and self._status == PlaybackStatus.Ended:
                position_ns = self._seek_ns = self.span[0]
            if request.playback_speed > 0:
                self._rate = min(max(request.playback_speed, MIN_RATE), MAX_RATE)
            if self._status != PlaybackStatus.Ended or self._seek_ns is not None:
                self._status = PlaybackStatus.Playing if play else PlaybackStatus.Paused
            self._anchor = position_ns, time.monotonic()
            self._changed.notify()
            return self._state(self._seek_ns is not None, request.request_id)

    def _play(self, stage: Stage, stop: threading.Event, start_ns: int | None) -> bool:
        """Whether it got to the end."""
        at_once_ns = self._anchor[0] + PREVIEW_NS * (start_ns is not None)
        for sample in self._samples(start_ns):
            time_ns = sample.time_ns + self._shifts.get(sample.info.clock, 0)
            while True:
                stage.greet()
                with self._changed:
                    if stop.is_set() or self._seek_ns is not None:
                        return False
                    if (wait := 0 if time_ns <= at_once_ns else self._seconds_until(time_ns)) <= 0:
                        break
                    self._changed.wait(min(wait, POLL_SECONDS))
            stage.tick(max(time_ns, self.span[0] if start_ns is None else start_ns))
            stage.show(sample, time_ns, late=wait < -LATE_SECONDS)
        return True

    def _rest(self, stage: Stage, stop: threading.Event) -> None:
        stage.watched.clear()
        with self._changed:
            if self._seek_ns is None:
                self._status, self._anchor = PlaybackStatus.Ended, (self.span[1], math.inf)
                stage.server.broadcast_playback_state(self._state(sought=False))
            while not stop.is_set() and self._seek_ns is None:
                if stage.watched.is_set():
                    self._status = PlaybackStatus.Playing
                    self._changed.wait(SETTLE_SECONDS)
                    return
                self._changed.wait(POLL_SECONDS)

    def _samples(self, start_ns: int | None) -> Iterator[Sample]:
        """With what leads up to the start, which a viewer needs to decode video."""
        recording, unpacker = self._recording, Unpacker()
        for group in recording.groups(self._patterns, start_ns=start_ns, latched=True):
            batches = [Batch(recording.described(c), rows, data) for c, rows, data in group.batches]
            yield from unpacker.merged(batches, group.order)

    def _seconds_until(self, time_ns: int) -> float:
        if self._status != PlaybackStatus.Playing:
            return math.inf
        if time_ns - self._position_ns() > MAX_GAP_NS:
            self._anchor = time_ns, time.monotonic()
        return (time_ns - self._position_ns()) / self._rate / 1e9

    def _position_ns(self) -> int:
        position_ns, since = self._anchor
        played = max(0, time.monotonic() - since) * (self._status == PlaybackStatus.Playing)
        return position_ns + round(played * self._rate * 1e9)

    def _state(self, sought: bool, request: str | None = None) -> PlaybackState:
        position_ns = viewable(min(self._position_ns(), self.span[1]))
        return PlaybackState(self._status, position_ns, self._rate, sought, request)
