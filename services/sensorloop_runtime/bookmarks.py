"""Where a job's inputs and outputs stand, so that its next start can count what was lost.

An output goes on with its epoch and its counter. Its subscribers therefore count what died in the
old process, and the job adds what its input has published since.
"""

import hashlib
import zlib
from pathlib import Path
from typing import NamedTuple

from sensorloop.bus.receiver import Receiver
from sensorloop.bus.wire import Position
from sensorloop.channel import Channel
from sensorloop_runtime.checkpoint import Checkpoint

_OUTPUT = "output-"


def fingerprint(channel: Channel) -> int:
    """Subscribers read a description once an epoch, so one that has changed needs a new epoch."""
    return zlib.crc32(channel.to_proto().SerializeToString(deterministic=True))


class Bookmark(NamedTuple):
    """Of one output, just after its last sample."""

    name: str
    description: int
    epoch: int
    counter: int
    source: str
    source_epoch: int
    source_counter: int


class Bookmarks:
    """Each output is for one thread, and the rest for the job's own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._inputs = Checkpoint(folder / "inputs")
        self._epochs: dict[str, int] | None = None
        self._outputs: dict[str, Checkpoint] = {}
        saved = (Checkpoint(path).load() for path in folder.glob(f"{_OUTPUT}*"))
        self.left = {mark.name: mark for mark in (Bookmark(*row) for row in saved if row)}
        """What the job's last run has left, by output."""
        self.resume = self._resume(self._inputs.load())
        """From where on each input has yet to be accounted for; None if nobody knows."""

    def note_inputs(self, receiver: Receiver, anew: bool = False) -> None:
        """For those that have no output. Unless `anew`, only when a publisher has come."""
        positions = receiver.positions()
        if (epochs := {name: p.epoch for name, p in positions.items()}) != self._epochs or anew:
            self._epochs = epochs
            self._inputs.save(positions)

    def done_since(self, output: str, source: Position) -> int:
        """How many inputs, from that one on, the last run has made this output of.

        The bus gives a latched sample, and video since its keyframe, once more.
        """
        left = self.left.get(output)
        same = left and left.source_epoch == source.epoch
        return max(0, left.source_counter - source.counter) if left and same else 0

    def save(self, mark: Bookmark) -> None:
        """Comes before the sample is sent: a counter that is used twice passes for a repeat."""
        if not (checkpoint := self._outputs.get(mark.name)):
            name = _OUTPUT + hashlib.sha256(mark.name.encode()).hexdigest()[:32]
            checkpoint = self._outputs[mark.name] = Checkpoint(self._folder / name)
        checkpoint.save(mark)

    def forget(self, output: str) -> None:
        if checkpoint := self._outputs.pop(output, None):
            checkpoint.remove()

    def _resume(self, inputs: dict[str, list[int]] | None) -> dict[str, Position] | None:
        if inputs is None:
            return None
        joined = {name: Position(*position) for name, position in inputs.items()}

        def rank(mark: Bookmark) -> tuple[bool, int]:
            """Last comes the output that is furthest behind, of those of the latest publisher."""
            latest = joined.get(mark.source)
            return bool(latest and latest.epoch == mark.source_epoch), -mark.source_counter

        marks = sorted(self.left.values(), key=rank)
        return joined | {m.source: Position(m.source_epoch, m.source_counter) for m in marks}
