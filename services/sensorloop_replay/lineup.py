"""What is sent next: the score's cues with their new stamps, after the faults have had them."""

import time

from sensorloop.batch import TIME
from sensorloop.errors import InvalidError
from sensorloop.rec.selection import EARLIEST_NS, clamped
from sensorloop_replay.clock import ReplayClock
from sensorloop_replay.cues import ELAPSED, POSITION, Cues
from sensorloop_replay.faults.backlog import Backlog
from sensorloop_replay.faults.injector import Injector
from sensorloop_replay.progress import Place, Places, Progress, advanced
from sensorloop_replay.read_ahead import ReadAhead
from sensorloop_replay.score import Score
from sensorloop_replay.timeline import Timeline

TIMESTAMPS = ("recorded", "scaled", "now")


def checked_timestamps(timestamps: str) -> str:
    if (word := timestamps.lower() or "recorded") not in TIMESTAMPS:
        raise InvalidError(f"timestamps is one of {', '.join(TIMESTAMPS)}, not {timestamps!r:.60}")
    return word


class Lineup:
    """The order of its cues does not depend on how many are taken at a time."""

    def __init__(
        self, timeline: Timeline, injector: Injector, clock: ReplayClock, timestamps: str
    ) -> None:
        self.position_ns = timeline.start_ns
        self.lap = self.skipped_ns = 0
        self.has_moved = False
        """Whether there has been a seek. Until then it also plays what is stamped too early."""
        self._timeline, self._injector = timeline, injector
        self._clock, self._timestamps = clock, timestamps
        self._score: Score | None = None
        # Fixed, or a step of the host's clock would send times backwards.
        self._to_wall_ns = time.time_ns() - clock.now()
        self._reader: ReadAhead | None = None
        self._unread = Cues.of([])
        self.backlog = Backlog(injector)
        self._places = self._places_at(None if timeline.from_beginning else timeline.start_ns)

    def begin(self, score: Score) -> None:
        """Starts to read, at `position_ns` in `lap`. Time stands until the disk has answered."""
        self._score = score
        start_ns = self.position_ns if self.has_moved else None
        places = self._places if self.has_moved else {}
        with self._clock.held():
            self._reader = ReadAhead(score.pages(self.lap, start_ns, self._clock.settle(), places))
            self._head()

    def go_on_from(self, lap: int, position_ns: int, places: Places) -> None:
        """Before `begin`, for a run after a restart."""
        self.lap = lap
        self.seek(position_ns)
        self._places = {**self._places, **places}

    def seek(self, position_ns: int) -> None:
        """What faults have delayed is skipped with the rest."""
        score, self.position_ns, self.has_moved = self._score, position_ns, True
        self._places = self._places_at(position_ns)
        self.close()
        if score:
            self.begin(score)

    @property
    def work_ns(self) -> int:
        """How long `take` can be busy with one sample."""
        return self._injector.work_ns

    def next_ns(self) -> int | None:
        """No cue is played before this elapsed time. None at the end."""
        heads = [
            cues.rows.item(0, ELAPSED) for cues in (self._head(), self.backlog.delayed) if cues
        ]
        return min(heads, default=None)

    def progress(self) -> Progress:
        """Of the first cue that has not been taken."""
        if head := self._head():
            position_ns, elapsed_ns = head.rows[0, [POSITION, ELAPSED]].tolist()
        else:
            position_ns, elapsed_ns = self.position_ns + bool(self._reader), self._clock.sent_ns
        return Progress(self.lap, position_ns, elapsed_ns, self._places)

    def take(self, until_ns: float, most: int) -> Cues:
        """Up to `most` of the cues up to an elapsed time; perhaps none, though more will come."""
        head = self._head()
        horizon_ns = min(until_ns, head.rows.item(0, ELAPSED)) if head else until_ns
        room = max(0, most - self.backlog.delayed.count_until(ELAPSED, horizon_ns))
        count = min(room, head.count_until(ELAPSED, until_ns))
        cues, self._unread = head[:count], head[count:]
        recorded_ns = cues.rows[:, TIME] - self._timeline.lap_ns(self.lap)
        if cues and self._score:
            self.position_ns = max(self.position_ns, cues.rows.item(-1, POSITION))
            self._places = advanced(self._places, cues, recorded_ns, self._score.names)
            self._restamp(cues)
        if self.backlog.idle:
            return cues
        if head := self._head():
            until_ns = min(until_ns, head.rows.item(0, ELAPSED))
        return self.backlog.advance(cues, recorded_ns, until_ns, most, last=not head)

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = self._score = None
        self._unread = Cues.of([])
        self.backlog.clear()

    def _places_at(self, position_ns: int | None) -> Places:
        return {
            clock: Place(EARLIEST_NS if position_ns is None else clamped(position_ns - shift))
            for clock, shift in self._timeline.shifts.items()
        }

    def _head(self) -> Cues:
        if not self._unread and self._reader and (page := self._reader.next()):
            if page.lap != self.lap:
                self.lap, self.position_ns = page.lap, page.cues.rows.item(0, POSITION)
                self._places = self._places_at(self._timeline.start_ns)
            self._unread = page.cues
            self.skipped_ns += page.skipped_ns
        return self._unread

    def _restamp(self, cues: Cues) -> None:
        elapsed_ns = cues.rows[:, ELAPSED]
        if self._timestamps == "scaled":
            cues.rows[:, TIME] += self._clock.scaled(elapsed_ns) - elapsed_ns
        elif self._timestamps == "now":
            cues.rows[:, TIME] = self._clock.host_times(elapsed_ns) + self._to_wall_ns
