"""Where a replay's publishers stand, so that after a restart they go on as the same publishers.

Subscribers then count what died with the old process, and drop what is sent once more: the latched
sample, and video since its keyframe. Video that a fault has touched is no repeat: it may come out
otherwise this time, and what follows would then be decoded from the wrong pictures.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from sensorloop.batch import FLAGS, SEQUENCE, Batch
from sensorloop.bus.publisher import Publisher
from sensorloop.bus.wire import Position
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.sample import Flag
from sensorloop.v1.replay_pb2 import ReplayJob
from sensorloop_runtime.bookmarks import fingerprint
from sensorloop_runtime.checkpoint import Checkpoint
from sensorloop_runtime.job_context import JobContext

_KEYFRAME, _INJECTED = int(Flag.KEYFRAME), int(Flag.INJECTED)


@dataclass
class _Bookmark:
    description: int
    epoch: int
    counter: int
    # What would be sent once more: its first counter, and its first and last sequence numbers.
    again: Sequence[int] = ()


class Bookmarks:
    """By published name. The player's thread counts, and any saves under the player's lock."""

    def __init__(self, context: JobContext) -> None:
        """Moves the job's progress on to the checkpoint's, which is ahead of what was stored."""
        job = context.job.replay
        self._checkpoint: Checkpoint | None = Checkpoint(context.own_folder / "progress")
        saved: Mapping[str, Sequence[Any]] = {}
        if job.HasField("progress") and (state := self._checkpoint.load()):
            job.ParseFromString(bytes.fromhex(state[0]))
            saved = state[1]
        else:
            self._checkpoint.remove()
        if job.lockstep:
            self._checkpoint = None
        self._left = {name: _Bookmark(*fields) for name, fields in saved.items()}
        self._now: dict[str, _Bookmark] = {}

    def start(self, channel: Channel) -> Position | None:
        """Where the channel's publisher goes on, if it is the one from before."""
        left = self._left.get(channel.name)
        if left and channel.name not in self._now and left.description == fingerprint(channel):
            return Position(left.epoch, left.again[0] if left.again else left.counter)
        self._left.pop(channel.name, None)
        return None

    def opened(self, publisher: Publisher) -> None:
        channel = publisher.channel
        self._now[channel.name] = _Bookmark(
            fingerprint(channel), publisher.epoch, publisher.counter
        )

    def repeats(self, batch: Batch) -> int:
        """How many of its first samples were sent before the restart."""
        name = batch.channel.name
        if not ((left := self._left.get(name)) and left.again):
            return 0
        (counter, first, last), sequences = left.again, batch.rows[:, SEQUENCE]
        if self._now[name].counter <= counter and sequences.item(0) != first:
            return 0
        old = (sequences >= first) & (sequences <= last)
        if batch.channel.encoding in VIDEO:
            old &= batch.rows[:, FLAGS] & _INJECTED == 0
        return int(np.append(old, False).argmin())

    def _counters_to_skip(self, batch: Batch) -> int:
        """So that no new sample gets the counter of an old one, whatever is sent once more."""
        name = batch.channel.name
        if name not in self._left or self.repeats(batch):
            return 0
        return max(0, self._left.pop(name).counter - self._now[name].counter)

    def add(self, batch: Batch) -> int:
        """Counts a batch that is about to be sent. Returns how many counters to skip first.

        Either all of its samples are `repeats`, or none is.
        """
        channel, rows, mark = batch.channel, batch.rows, self._now[batch.channel.name]
        mark.counter += (skipped := self._counters_to_skip(batch))
        if channel.encoding in VIDEO:
            starts = np.flatnonzero(rows[:, FLAGS] & _KEYFRAME).tolist()
            if (rows[max(starts, default=0) :, FLAGS] & _INJECTED).any():
                starts, mark.again = [], ()
        else:
            starts = [len(rows) - 1] * channel.latched
        if starts:
            mark.again = mark.counter + starts[-1], rows.item(starts[-1], SEQUENCE)
        if mark.again:
            mark.again = *mark.again[:2], rows.item(-1, SEQUENCE)
        self.skip(channel.name, len(rows))
        return skipped

    def skip(self, name: str, count: int) -> None:
        self._now[name].counter += count
        if (left := self._left.get(name)) and left.counter < self._now[name].counter:
            del self._left[name]

    def save(self, job: Callable[[], ReplayJob], unsent: Callable[[], Mapping[str, int]]) -> None:
        """`unsent` are samples from before the job's position, which a restart would lose."""
        if self._checkpoint:
            late = unsent()
            marks = {
                name: (mark.description, mark.epoch, mark.counter + late.get(name, 0), mark.again)
                for name, mark in self._now.copy().items()
            } | {name: astuple(mark) for name, mark in self._left.copy().items()}
            self._checkpoint.save([job().SerializeToString().hex(), marks])

    def close(self, withdraw: bool = False) -> None:
        """Saves no more. With `withdraw`, a restart has only the stored job to go by."""
        if self._checkpoint and withdraw:
            self._checkpoint.remove()
        self._checkpoint = None
