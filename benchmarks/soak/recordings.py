"""Recording all of a run on a bounded disk: each part is read back, and then goes."""

from pathlib import Path

from benchmarks.soak.ledger import audit
from benchmarks.soak.member import Failure
from benchmarks.soak.vehicle import Load
from sensorloop import Connection
from sensorloop.services import recording_folder

RING = "ring"
RING_SECONDS, SEGMENT_SECONDS = 3, 4


class Archive:
    """A take for each round, which overlaps the next, and one ring for the whole run."""

    def __init__(self, loop: Connection, data: Path, load: Load) -> None:
        self._recordings, self._data, self._load = loop.recordings, data, load
        self._takes = 0
        self._done = self._event = ""
        self.counts = dict.fromkeys(load.recorded, 0)
        """By channel, how many samples have been read back, without a break from the first."""
        self._taken_bytes = 0
        self._recordings.start(RING, load.recorded, ring={"before_seconds": RING_SECONDS})
        self._take = self._begin()

    def turn(self) -> None:
        """Begins the next take, and saves an event from the ring."""
        self._done, self._take = self._take, self._begin()
        self._event = self._recordings.mark(RING, "round", number=self._takes)

    def check(self) -> None:
        """Ends the take before, reads it back, and leaves it to retention."""
        self._check_take(self._done)
        self._recordings.tag(self._done, {"keep": None})

    def check_event(self) -> bool:
        """False while the ring is still at work on it."""
        if (info := self._recordings.describe(self._event)).active or not info.sealed:
            return False
        audit(recording_folder(self._data, self._event), self._load)
        # Retention spares it for its mark.
        self._recordings.delete(self._event)
        return True

    def written_bytes(self) -> int:
        active = self._recordings.status().recordings
        return self._taken_bytes + sum(recording.written_bytes for recording in active)

    def close(self) -> dict[str, int]:
        """Gives how many samples the ring has taken, by channel."""
        self._check_take(self._take)
        outputs = self._recordings.stop(RING).outputs
        return {name: output.samples for name, output in outputs.items()}

    def _begin(self) -> str:
        self._takes += 1
        name = f"take-{self._takes}"
        self._recordings.start(
            name, self._load.recorded, tags={"keep": ""}, segment_seconds=SEGMENT_SECONDS
        )
        return name

    def _check_take(self, name: str) -> None:
        self._recordings.stop(name)
        self._taken_bytes += self._recordings.describe(name).size
        ledger = audit(recording_folder(self._data, name), self._load)
        for channel, first in ledger.first.items():
            if first > self.counts[channel]:
                lost = f"samples {self.counts[channel]} to {first - 1}"
                raise Failure(f"{channel}: {lost} are in no recording")
            self.counts[channel] = ledger.last[channel] + 1
