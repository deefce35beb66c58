"""What exporters read: the chosen channels in time order, on one timeline, with all counted."""

import mmap
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sensorloop.batch import SIZE, TIME, Batch, Ints
from sensorloop.channel import Channel
from sensorloop.errors import Error, NotFoundError
from sensorloop.formats.names import distinct
from sensorloop.formats.report import Report
from sensorloop.lidar.sweeps import PacketSource, holds_packets
from sensorloop.rec.merge import Group
from sensorloop.rec.recording import Recording
from sensorloop.sample import Sample, Unpacker

UNDECODABLE = "samples that cannot be decoded"

_RELEASED_BYTES = 32 << 20


class Outflow:
    """Every sample that it gives out counts as exported, until it is `skip`ped."""

    def __init__(
        self,
        recording: Recording,
        patterns: Sequence[str],
        progress: Callable[[float], None],
        rate_hz: float | None,
        extra_topics: bool | None,
        overlay: Sequence[str] = (),
    ) -> None:
        self.recording, self.report = recording, Report()
        self.rate_hz, self.extra_topics, self.overlay = rate_hz, extra_topics, overlay
        # Equal descriptions are one object here, so that exporters can tell them by identity.
        self._described = {c: recording.described(c) for c in recording.select(patterns).spans}
        self.channels = list(self._described.values())
        """A channel whose description has changed is here with each."""
        names = {channel.name for channel in self.channels}
        self.totals = {s.channel.name: s for s in recording.summary() if s.channel.name in names}
        self._progress, self._unreleased = progress, 0
        zero = recording.offsets.get(recording.timeline or "", 0)
        self._shifts = {clock: offset - zero for clock, offset in recording.offsets.items()}

    def keep(self, fits: Callable[[Channel], object], what: str) -> list[str]:
        """Leaves out the channels that the format cannot hold. `what` it holds has to be there."""
        unfit = {channel.name for channel in self.channels if not fits(channel)}
        self.channels = [channel for channel in self.channels if channel.name not in unfit]
        if not self.channels:
            among = f" among {', '.join(sorted(unfit)):.300}" if unfit else ""
            causes = "".join(f"; {note}" for note in self.report.notes[:1])
            raise NotFoundError(f"{self.recording.path} has no {what}{among}{causes}")
        for total in map(self.totals.pop, sorted(unfit)):
            self.report.skip(total.channel.name, f"samples that are no {what}", total.count)
            self._progress(total.payload_bytes)
        return list(self.totals)

    @property
    def start_ns(self) -> int:
        starts = [(t.start_ns, t.channel) for t in self.totals.values() if t.start_ns is not None]
        return min((start + self.shift_of(channel) for start, channel in starts), default=0)

    @property
    def end_ns(self) -> int:
        ends = [(t.end_ns, t.channel) for t in self.totals.values() if t.end_ns is not None]
        return max((end + self.shift_of(channel) for end, channel in ends), default=0)

    def avoid_negative_times(self) -> None:
        if (start_ns := self.start_ns) < 0:
            self._shifts = {clock: shift - start_ns for clock, shift in self._shifts.items()}
            self.report.notes.append(f"times start before 0, so they are {-start_ns} ns later")

    def shift_of(self, channel: Channel) -> int:
        return self._shifts.get(channel.clock, 0)

    def times_of(self, batch: Batch) -> Ints:
        return batch.rows[:, TIME] + self.shift_of(batch.channel)

    def groups(self, *names: str) -> Iterator[Group]:
        """Of these channels, or of all that are kept."""
        for group in self.recording.groups(names or self.totals) if self.totals else ():
            batches = [b._replace(channel=self._described[b.channel]) for b in group.batches]
            for batch in batches:
                self.report.channels[batch.channel.name] += len(batch.rows)
            yield group._replace(batches=batches)
            size = sum(int(batch.rows[:, SIZE].sum()) for batch in batches)
            self._progress(size)
            self._release(batches, size)

    def samples(self, *names: str) -> Iterator[tuple[int, Sample]]:
        """Each with its time on the timeline."""
        unpacker, shifts = Unpacker(), self._shifts
        for group in self.groups(*names):
            for sample in unpacker.merged(group.batches, group.order):
                yield sample.time_ns + shifts.get(sample.decoder.channel.clock, 0), sample

    def skip(self, name: str, what: str = UNDECODABLE, count: int = 1) -> None:
        self.report.skip(name, what, count)
        self.report.channels[name] -= count

    def lacks_decoder(self, channel: Channel) -> bool:
        """Whether it holds a lidar's packets that cannot be turned into points here."""
        try:
            if holds_packets(channel):
                PacketSource(channel)
        except Error as error:
            self.note(channel, error)
            return True
        return False

    def note(self, channel: Channel, cause: Error) -> None:
        text = f"{channel.name}: {str(cause).removeprefix(f'{channel.name}: ')}"
        if text not in self.report.notes:
            self.report.notes.append(text)

    def files(self, path: Path, suffix: str) -> Iterator[tuple[str, Path]]:
        """For a format that holds one channel: `path` itself, or one file for each."""
        if len(self.totals) == 1:
            return zip(self.totals, [path], strict=True)
        stem, suffix = path.name[: -len(suffix)], path.name[-len(suffix) :]
        paths = (path.with_name(f"{stem}-{name}{suffix}") for name in file_names(self.totals))
        return zip(self.totals, paths, strict=True)

    def _release(self, batches: Sequence[Batch], size: int) -> None:
        """The pages of the recording that have been read would all count as the process's."""
        self._unreleased += size + 32 * sum(len(batch.rows) for batch in batches)
        if self._unreleased > _RELEASED_BYTES:
            self._unreleased = 0
            for mapped in {id(batch.data.obj): batch.data.obj for batch in batches}.values():
                if isinstance(mapped, mmap.mmap):
                    with suppress(OSError):
                        mapped.madvise(mmap.MADV_DONTNEED)


def file_names(channels: Iterable[str]) -> list[str]:
    return distinct(
        re.sub(r"[^\w.]+", "_", name, flags=re.A).strip("_.")[:120] for name in channels
    )
