"""Closing a file whose writer never did, by appending to it."""

import os
from contextlib import ExitStack
from pathlib import Path

from sensorloop.errors import DamagedError, file_errors
from sensorloop.rec.blocks import Blocks
from sensorloop.rec.disk import Appender, Buffers, open_alone
from sensorloop.rec.format import ALIGNMENT, SEAL, Entry
from sensorloop.rec.segment import TAIL, Segment


def has_seal(path: Path) -> bool:
    with file_errors(path), path.open("rb", buffering=0) as file:
        return any(file.read(SEAL.stop)[SEAL])


def close_after_crash(path: Path) -> None:
    """Gives a file that has no seal an end which says that the seal came after a crash.

    `ConflictError` means that its writer is still at work.
    """
    with ExitStack() as unless_taken_over:
        fd = open_alone(path)
        unless_taken_over.callback(os.close, fd)
        segment = Segment(path)
        if not segment.header:
            raise DamagedError(f"{path} is cut off before its first block")
        if any(segment.header.seal) or segment.crash_offset:
            return
        if missing := -segment.size % ALIGNMENT:
            with file_errors(path):
                os.pwrite(fd, bytes(missing), segment.size)
            # The zeros may be just what a block lacked.
            segment = Segment(path)
        assert segment.header
        out = Appender(path, Buffers(), fd=fd)
        unless_taken_over.pop_all()
    indexed = segment.summary[segment.summary["offset"] != TAIL]
    last_index = int(indexed["offset"].max(initial=0))
    unindexed = map(Entry._make, segment.tail.tolist())
    blocks = Blocks(out, segment.header.file_id, indexed.tobytes(), last_index, unindexed)
    blocks.crash(segment.sound_end)
    blocks.finish().result()
