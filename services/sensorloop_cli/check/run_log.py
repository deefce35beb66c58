"""The recording of one run."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from sensorloop.batch import OFFSET, SEQUENCE, SIZE, TIME, Batch
from sensorloop.channel import Channel
from sensorloop.digest import Digest
from sensorloop.rec.writer import Writer
from sensorloop.sender import cost
from sensorloop_cli.check.drive import Drive

WRITE_BYTES = 256 << 10


class RunLog:
    def __init__(self, path: Path, drive: Drive, keeps: Callable[[str, bool], bool]) -> None:
        """`keeps` gets a name, and whether it is the drive's."""
        self.digests: defaultdict[str, Digest] = defaultdict(Digest)
        """Of every output, kept or not."""
        self.writer = Writer(path, key=drive.key)
        self._keeps = keeps
        self._waiting: list[Batch] = []
        self._bytes = 0
        for clock, offset_ns in drive.offsets.items():
            self.writer.relate_clock(clock, 0, offset_ns)

    def hear(self, batch: Batch, of_drive: bool) -> None:
        name, data = batch.channel.name, batch.data
        if not of_drive:
            for sequence, time_ns, at, size in batch.rows[
                :, [SEQUENCE, TIME, OFFSET, SIZE]
            ].tolist():
                self.digests[name].add(sequence, time_ns, data[at : at + size])
        if self._keeps(name, of_drive):
            self._waiting.append(batch)
            self._bytes += cost(batch)
            if self._bytes > WRITE_BYTES:
                self._write()

    def declare(self, outputs: Iterable[Channel]) -> None:
        """So that one which has stayed silent shows."""
        self._write()
        silent = [channel for channel in outputs if channel.name not in self.digests]
        self.writer.declare(channel for channel in silent if self._keeps(channel.name, False))
        self.digests |= {channel.name: Digest() for channel in silent}

    def close(self) -> None:
        with self.writer:
            self._write()

    def _write(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        self.writer.write(waiting)
