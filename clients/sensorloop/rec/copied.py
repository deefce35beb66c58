"""A new file that is made of other files' blocks. Payloads, times and order stay as they were."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sensorloop.batch import ARRIVAL, Batch
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.rec import annotations
from sensorloop.rec.clocks import Reading
from sensorloop.rec.file_builder import Identity
from sensorloop.rec.files import Files, Plan
from sensorloop.rec.format import SYNC_SOURCES, Feature, Header, Type
from sensorloop.rec.keys import load_key
from sensorloop.rec.samples_block import POSITION


class Packing(NamedTuple):
    """How a copy is stored. None: as any of its sources is."""

    compress: bool | None = None
    encrypt: bool | None = None
    key: bytes | None = None
    """For the sources and the copy. By default it is `load_key`'s."""


AS_THE_SOURCES = Packing()


def sync_source_of(headers: Sequence[Header]) -> str:
    """The one that all files claim, if they agree."""
    claims = {dict(enumerate(SYNC_SOURCES)).get(h.sync_source, "internal") for h in headers}
    return claims.pop() if len(claims) == 1 else "internal"


class Copy:
    """Closed and sealed when its `with` block ends normally, and removed otherwise."""

    def __init__(self, path: Path, sources: Sequence[Header], packing: Packing, how: str) -> None:
        """It notes `how` it was made, and the seals of its sources."""
        compress, encrypt, key = packing
        if compress is None:
            compress = any(header.features & Feature.COMPRESSION for header in sources)
        if encrypt is None:
            encrypt = any(header.encrypted for header in sources)
        plan = Plan(True, compress, (key or load_key()) if encrypt else None, None, None, None)
        started = min((header.start_time_ns for header in sources), default=None)
        self._files = Files(path, plan, Identity(sync_source_of(sources), b"", 0, started), None)
        self._path, self._file = path, self._files.current
        seals = [header.seal.hex() if any(header.seal) else None for header in sources]
        self._origin = {"made_by": how, "source_seals": seals}
        self.samples = self.carried = 0
        self._first_arrival = self._next_arrival = 0

    def next_source(self) -> None:
        """What follows is from another file, and arrived after all that is there."""
        self._first_arrival = self._next_arrival

    def declare(self, channel: Channel) -> None:
        self._file.number(channel)

    def relate_clock(self, clock: str, reading: Reading) -> None:
        self._file.relate_clock(clock, reading)

    def add(self, batch: Batch, carried: bool = False) -> None:
        """Takes samples of one block, in its order."""
        cuts = [0, len(batch.rows)]
        if batch.channel.encoding in VIDEO:
            # A block says of its packets that each follows the one before.
            cuts[1:1] = (np.flatnonzero(np.diff(batch.rows[:, POSITION]) != 1) + 1).tolist()
        for start, stop in pairwise(cuts if len(batch.rows) else ()):
            piece = batch.take(slice(start, stop)).repacked()
            piece.rows[:, ARRIVAL] += self._first_arrival
            self._next_arrival = max(self._next_arrival, int(piece.rows[:, ARRIVAL].max()) + 1)
            self._file.out.reserve(len(piece.data) + piece.rows.nbytes)
            self._file.samples(piece, carried)
            self.samples += stop - start
            self.carried += (stop - start) * carried

    def gap(self, channel: Channel | None, count: int, time_ns: int) -> None:
        self._file.gap(channel, count, time_ns)

    def annotation(self, kind: Type, host_ns: int, body: bytes) -> None:
        self._file.out.reserve(len(body))
        self._file.annotation(kind, host_ns, body)

    def note(self, note: Mapping[str, Any]) -> None:
        """Takes one as `Segment.notes` gives it."""
        fields = dict(note)
        host_ns = fields.pop("host_time_ns", None) or time.time_ns()
        self.annotation(Type.NOTE, host_ns, annotations.to_json(fields))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        complete = False
        try:
            try:
                if not failure:
                    self.note(self._origin | {"type": annotations.ORIGIN})
            finally:
                self._files.finish(self.samples, abandon_seal=bool(failure))
            for done in wait(self._files.outstanding(seals=True)).done:
                if not failure:
                    done.result()
            complete = not failure
        finally:
            if not complete:
                self._path.unlink(missing_ok=True)
