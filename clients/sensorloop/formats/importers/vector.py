"""Vector's CAN logs, ASC and BLF, through python-can."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, cast

from sensorloop.devices.can_bus import flags_of
from sensorloop.errors import InvalidError
from sensorloop.extras import extra
from sensorloop.formats.importers.can_buses import STEP_FRAMES, Buses, Frame
from sensorloop.formats.importers.intake import CUT_OFF, Intake
from sensorloop.formats.importers.source import Source

with extra("can", "an ASC or BLF log"):
    import can
    from can.io.blf import BLFParseError

_EVENT = re.compile(r"\s*(\d+\.\d+)(\s.*)", re.DOTALL)
_HEADER = re.compile(r"\s*(date\s+\w+\s+\S|base\s+(hex|dec))", re.I)
_TRIGGER = re.compile(r"\s*begin\s", re.I)
_RELATIVE = re.compile(r"\s*base\s+\w+\s+timestamps\s+relative", re.I)


def read_asc(source: Source, intake: Intake) -> None:
    with source.path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = _Lines(file, intake)
        frames = Buses(source, intake).add_each(_asc_frames(lines, intake))
    intake.skip("events that are no whole CAN frames", lines.events - frames)
    if not (lines.events or lines.has_header):
        intake.skip("bytes that are no ASC log", source.path.stat().st_size)


def read_blf(source: Source, intake: Intake) -> None:
    def frames() -> Iterator[Frame]:
        try:
            for number, message in enumerate(reader):
                yield _frame(message, zero_ns + round(message.timestamp * 1e9))
                if not number % STEP_FRAMES:
                    intake.reached(file.tell())
        except (BLFParseError, struct.error, zlib.error, ValueError):
            intake.skip("bytes that are damaged or cut off", max(1, size - file.tell()))

    size = source.path.stat().st_size
    with source.path.open("rb") as file:
        try:
            reader = can.BLFReader(file)
        except (struct.error, ValueError):
            intake.skip(CUT_OFF, size)
            return
        except BLFParseError:
            raise InvalidError(f"{source.path} is no BLF file") from None
        # A float since 1970 has no room for nanoseconds.
        zero_ns, reader.start_timestamp = round(reader.start_timestamp * 1000) * 10**6, 0.0
        count = Buses(source, intake).add_each(frames())
    if size < reader.file_size:
        intake.note("it is cut off")
    intake.skip("objects that are no CAN frames, or are lost", reader.object_count - count)


class _Lines(io.TextIOBase):
    """A log as python-can needs it: with no empty lines, and with times from the start."""

    def __init__(self, file: IO[str], intake: Intake) -> None:
        self.events, self.restarted, self.has_header = 0, True, False
        self._lines = self._read(file, intake)

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        # Not the generator itself, which a reader that fails would close.
        return iter(self._lines.__next__, "")

    def _read(self, file: IO[str], intake: Intake) -> Iterator[str]:
        relative, now, size = False, Decimal(0), 0
        for line in file:
            size += len(line)
            if event := _EVENT.match(line):
                self.events += "Start of measurement" not in line
                if relative:
                    line = f"{(now := now + Decimal(event[1])):f}{event[2]}"
                if not self.events % STEP_FRAMES:
                    intake.reached(size)
            elif _HEADER.match(line):
                self.has_header = True
                relative = relative or bool(_RELATIVE.match(line))
                yield line
                continue
            elif not _TRIGGER.match(line):
                continue
            if self.restarted:
                # Whenever the reader starts, it drops the first line that is no header.
                self.restarted = False
                yield "-"
            yield line


def _asc_frames(lines: _Lines, intake: Intake) -> Iterator[Frame]:
    reader = can.ASCReader(cast(io.TextIOWrapper, lines), relative_timestamp=False)
    while True:
        try:
            for message in reader:
                if message.is_remote_frame or len(message.data) >= _length(message):
                    yield _frame(message, round(message.timestamp * 1e6) * 1000)
            if not reader.start_time:
                intake.note("it has no date that can be read, so its times count from 0")
            return
        except (ValueError, IndexError, OverflowError) as error:
            # It goes on with the next line.
            lines.restarted = True
            if "datetime" in str(error):
                reader.relative_timestamp = True


def _length(message: can.Message) -> int:
    return min(message.dlc, 64 if message.is_fd else 8)


def _frame(message: can.Message, time_ns: int) -> Frame:
    data = bytes(message.data)
    length = _length(message) if message.is_remote_frame else min(len(data), 64)
    bus = cast(int, message.channel or 0)
    return bus, time_ns, message.arbitration_id & 0x1FFFFFFF, length, flags_of(message), data
