"""What a run has left: the drive, the outputs, and both together as one recording."""

import glob
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sensorloop.batch import PUBLISH, TIME, Batch
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import COMPLETE, TRUTHS, type_named
from sensorloop.query.fields import unknown
from sensorloop.rec.recording import Recording
from sensorloop.rec.writer import Writer
from sensorloop_cli.check.drive import Drive


class Evidence:
    """A name is that of an output if there is one, and else of the drive's channel."""

    def __init__(
        self,
        drive: Drive,
        run: Recording,
        outputs: Collection[str],
        doubtful: Collection[str],
        scratch: Path,
    ) -> None:
        """`doubtful` are the drive's channels that may hold an earlier build's answers."""
        self.drive, self.run = drive, run
        self.world = drive.recording()
        self.outputs = outputs
        self._doubtful = {*doubtful} - {*outputs}
        self._recorded = {
            new: old for old, new in drive.names.items() if old in self.world.channels
        }
        self._scratch = scratch
        self._views: dict[object, Recording] = {}

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.run.channels, *self._recorded]))

    def channel(self, name: str) -> Channel:
        recording, own_name = self._origin(name, delivered=True)
        return recording.channels[own_name]

    def refuse_doubtful(self, names: Iterable[str]) -> None:
        if doubtful := self._doubtful.intersection(names):
            raise InvalidError(
                f"the algorithm has not published {min(doubtful)}, and the recording's may be an "
                "earlier build's; if that is meant, list it under reference"
            )

    def looks_back(self, name: str) -> bool:
        """Whether views have it from before the drive's start, which is for ground truth that
        may name its host and what stands still only once.
        """
        if name in self.outputs or name not in self._recorded:
            return False
        channel = self.world.channels[self._recorded[name]]
        kind = channel.schema and type_named(channel.schema.name)
        return kind in TRUTHS and not COMPLETE.items() <= channel.metadata.items()

    def as_happened(self, names: Iterable[str], delivered: bool = False) -> Recording:
        """Outputs at the times at which they were published, and the drive without its faults.

        With `delivered`, the drive's samples are as and when the algorithm got them.
        """
        return self._view(tuple(sorted(names)), delivered, True, self.drive.start_ns, None)

    def as_stamped(
        self, names: Iterable[str], start_ns: int, end_ns: int | None, delivered: bool = False
    ) -> Recording:
        """All at their own times, so that a result lies beside what it was made of."""
        return self._view(tuple(sorted(names)), delivered, False, start_ns, end_ns)

    def close(self) -> None:
        for view in self._views.values():
            view.close()
            view.path.unlink()

    def _origin(self, name: str, delivered: bool) -> tuple[Recording, str]:
        of_drive = name in self._recorded and name not in self.outputs
        if name in self.run.channels and (delivered or not of_drive):
            return self.run, name
        if not of_drive:
            raise unknown("the run", "channel", name, self.names)
        return self.world, self._recorded[name]

    def _view(
        self,
        names: tuple[str, ...],
        delivered: bool,
        moved: bool,
        start_ns: int,
        end_ns: int | None,
    ) -> Recording:
        key = names, delivered, moved, start_ns, end_ns
        if key not in self._views:
            origins = {name: self._origin(name, delivered) for name in names}
            path = self._scratch / f"view-{len(self._views)}.rec"
            with Writer(path, seal=False, key=self.drive.key) as writer:
                writer.relate_clock("internal", 0, self.drive.offset_ns)
                # The drive first: at one instant, an answer comes after its cause.
                for name in sorted(names, key=lambda name: origins[name][0] is self.run):
                    recording, own_name = origins[name]
                    writer.declare([_renamed(recording, recording.channels[own_name], name)])
                    first_ns = None if self.looks_back(name) else start_ns
                    for batches in self._read(recording, own_name, moved, first_ns, end_ns):
                        writer.write(
                            [
                                b._replace(channel=_renamed(recording, b.channel, name))
                                for b in batches
                            ]
                        )
            self._views[key] = Recording(writer.path)
        return self._views[key]

    def _read(
        self, recording: Recording, name: str, moved: bool, start_ns: int | None, end_ns: int | None
    ) -> Iterator[list[Batch]]:
        """With positions on the drive as their times."""
        shift = self.drive.axis.shifts.get(recording.channels[name].clock, 0)
        moved &= recording is self.run
        if end_ns is None and recording is self.world:
            end_ns = self.drive.end_ns
        first, end = (None if moved or t is None else t - shift for t in (start_ns, end_ns))
        for group in recording.groups(glob.escape(name), start_ns=first, end_ns=end, latched=True):
            for _, rows, _ in group.batches:
                rows[:, TIME] = (
                    rows[:, PUBLISH] - self.drive.offset_ns if moved else rows[:, TIME] + shift
                )
            yield group.batches


def _renamed(recording: Recording, channel: Channel, name: str) -> Channel:
    return replace(recording.described(channel), name=name, clock="internal")
