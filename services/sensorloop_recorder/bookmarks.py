"""Which of each publisher's samples a recording has, so that a restart can count the rest.

Only the files say how far a channel got before a crash. They number its samples in a dense column
of their own, so a checkpoint ties those numbers to the publisher's counter, anew after each gap.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sensorloop.batch import Batch
from sensorloop.bus.receiver import Receiver
from sensorloop.bus.wire import Position
from sensorloop.errors import Error
from sensorloop.rec.recording import Recording
from sensorloop.rec.samples_block import POSITION
from sensorloop.rec.writer import Writer
from sensorloop_recorder.session import Session
from sensorloop_runtime.checkpoint import Checkpoint

TIDY_SECONDS = 2.0
# A writer's numbers start at random, and another's are further away than this.
_REACH = 1 << 40


class Tie(NamedTuple):
    """The sample with this `number` in the recording had that counter, and so on from there."""

    number: int
    epoch: int
    counter: int


class Bookmarks:
    def __init__(self, path: Path, recording: Path) -> None:
        self._checkpoint = Checkpoint(path)
        self._ties: dict[str, list[Tie]] = {}
        self._expected: dict[str, Position] = {}
        self._durable: dict[str, Position] = {}
        # The session's samples, the positions and the number of ties at a moment not long ago.
        self._moment: tuple[int, dict[str, Position], dict[str, int]] | None = None
        self._tidied_at = time.monotonic()
        self._next_numbers: dict[str, int] = {}
        self.resume: dict[str, Position] | None = None
        """What the recording accounts for, by channel; None if nobody knows."""
        if saved := self._checkpoint.load():
            self.resume = {name: Position(*position) for name, position in saved[0].items()}
            ties = {name: [Tie(*tie) for tie in listed] for name, listed in saved[1].items()}
            with suppress(Error), Recording(recording) as files:
                self._find(self.resume, ties, files)

    def begin(self, receiver: Receiver) -> None:
        self._durable = receiver.positions()
        self._save()

    def new_samples(self, batches: list[Batch], receiver: Receiver, writer: Writer) -> list[Batch]:
        """Less the video since a keyframe that the bus gives once more, and the recording has."""
        if not self._next_numbers:
            return batches
        new = []
        for batch, (epoch, counter) in zip(batches, receiver.origins, strict=True):
            name = batch.channel.name
            if (number := self._next_numbers.get(name)) is not None:
                assert self.resume
                had = (
                    self.resume[name].counter - counter if self.resume[name].epoch == epoch else -1
                )
                if had >= 0:
                    writer.carry(batch.take(slice(had)), number - had)
                    batch = batch.take(slice(had, None))
                if len(batch.rows):
                    del self._next_numbers[name]
            if len(batch.rows):
                new.append(batch)
        return new

    def written(self, batches: Sequence[Batch], receiver: Receiver, session: Session) -> None:
        """Follows each write of the `batches` that were just received."""
        broken = set()
        for batch, (epoch, counter) in zip(batches, receiver.origins, strict=True):
            name = batch.channel.name
            if self._expected.get(name) != (epoch, counter):
                broken.add(name)
            self._expected[name] = Position(epoch, counter + len(batch.rows))
        for name in broken:
            ties = _ties(name, batches, receiver.origins, session.writer.next_number(name))
            self._ties.setdefault(name, []).extend(reversed(list(ties)))
        if self._tidy(receiver, session) or broken:
            self._save()

    def end(self, receiver: Receiver) -> None:
        """All that the `receiver` gave is on the disk, with its last gaps."""
        self._durable = receiver.positions(with_gaps=True)
        self._save()

    def _tidy(self, receiver: Receiver, session: Session) -> bool:
        """Drops the ties that only samples from before the last durable ones could need."""
        if time.monotonic() - self._tidied_at < TIDY_SECONDS:
            return False
        self._tidied_at = time.monotonic()
        if self._moment:
            if session.writer.durable < self._moment[0]:
                return False
            _, self._durable, counts = self._moment
            for name, count in counts.items():
                del self._ties[name][: count - 1]
        counts = {name: len(ties) for name, ties in self._ties.items()}
        self._moment = session.samples, receiver.positions(), counts
        return True

    def _save(self) -> None:
        self._checkpoint.save([self._durable, self._ties])

    def _find(
        self, resume: dict[str, Position], ties: dict[str, list[Tie]], files: Recording
    ) -> None:
        for segment in reversed(files.segments):
            numbers = [n for n, channel in segment.channels.items() if channel.name in ties]
            for last in reversed(list(segment.last_samples(numbers))):
                name, after = last.channel.name, last.rows.item(POSITION) + 1
                near = (t for t in reversed(ties.pop(name, ())) if 0 < after - t.number < _REACH)
                if tie := next(near, None):
                    found, known = (
                        Position(tie.epoch, tie.counter + after - tie.number),
                        resume.get(name),
                    )
                    # A clean end has noted the last gap as well.
                    if not (known and known.epoch == found.epoch and known.counter > found.counter):
                        resume[name] = found
                        self._next_numbers[name] = after
                        self._ties[name] = [tie]


def _ties(
    name: str, batches: Sequence[Batch], origins: Sequence[Position], after: int
) -> Iterator[Tie]:
    """For the channel's batches, from the last one back. `after` numbers its next sample."""
    for batch, origin in zip(reversed(batches), reversed(origins), strict=True):
        if batch.channel.name == name:
            after -= len(batch.rows)
            yield Tie(after, *origin)
