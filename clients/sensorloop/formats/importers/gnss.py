"""Logs of a GNSS receiver. They hold no receive times, so a message gets that of its epoch."""

import re
import struct
from datetime import UTC, datetime
from functools import cache
from typing import IO, Any

from sensorloop.errors import InvalidError
from sensorloop.extras import extra
from sensorloop.formats.gnss import Message, Splitter, gnss_channel
from sensorloop.formats.importers.intake import STEP_BYTES, Inlet, Intake
from sensorloop.formats.importers.source import Source

with extra("gnss", "a GNSS log"):
    from pyubx2 import UBX_MSGIDS, UBX_PAYLOADS_GET, UBX_PAYLOADS_SET

DAY_NS = 86400 * 10**9
LEAP_NS = 18 * 10**9
"""GPS time less UTC since 2017, for a log that does not say."""
MAX_COMMAND_BYTES = 1 << 20

_GPS_ZERO_NS = 315964800 * 10**9
# Which field of a sentence is the time of day.
_TIME_FIELDS = dict.fromkeys((b"RMC", b"GGA", b"GNS", b"GST", b"GBS", b"GRS", b"ZDA"), 1)
_TIME_FIELDS[b"GLL"] = 5
_TIME = re.compile(rb"([01]\d|2[0-3])([0-5]\d)([0-6]\d)(?:\.(\d{0,9}))?")
# By class and id: where in the payload the year is, and the flags, and which of them say "valid".
_UTC = {b"\x01\x07": (4, 11, 0b11), b"\x01\x21": (12, 19, 0b100)}
# The same for the GPS week.
_WEEK = {b"\x01\x06": (8, 11, 0b1100), b"\x01\x20": (8, 11, 0b11)}


def read(source: Source, intake: Intake) -> None:
    splitter, commands = Splitter(), bytearray()
    inlets: dict[str, Inlet] = {}
    with source.path.open("rb") as file:
        clock = _clock_at_start(file, intake)
        while True:
            data = file.read(STEP_BYTES)
            for message in splitter.feed(data, last=not data):
                protocol, payload = message
                if protocol == "ubx" and _is_command(payload[2:4]):
                    intake.skip("commands to the receiver, which are attached instead")
                    commands += payload
                    continue
                if protocol not in inlets:
                    inlets[protocol] = intake.inlet(gnss_channel(source.name or "gnss", protocol))
                intake.add(inlets[protocol], clock.follow(message), payload)
            if commands and (not data or len(commands) > MAX_COMMAND_BYTES):
                intake.attach(f"{source.path.stem}-commands.ubx", bytes(commands))
                commands.clear()
            intake.reached(file.tell())
            if not data:
                break
    if splitter.stray_bytes > 200 and not inlets:
        raise InvalidError(f"{source.path} holds no UBX or NMEA message")
    intake.skip("comment lines", splitter.comments)
    intake.skip("messages with a wrong checksum", splitter.damaged)
    intake.skip("bytes outside sound messages", splitter.stray_bytes)


class _Clock:
    """UTC since 1970, from times of day and now and then a date."""

    def __init__(self, now_ns: int = 0, leap_ns: int = LEAP_NS) -> None:
        self.now_ns, self.leap_ns = now_ns, leap_ns
        self.timed = self.dated = self.knows_leap = False
        self._of_week = -1

    def follow(self, message: Message) -> int:
        try:
            if message.protocol == "nmea" and message.data[3:6] in _TIME_FIELDS:
                self._nmea(message.data[3:6], message.data.partition(b"*")[0].split(b","))
            elif message.protocol == "ubx":
                self._ubx(message.data[2:4], message.data[6:-2])
        except (ValueError, IndexError, struct.error):
            pass
        return self.now_ns

    def _nmea(self, kind: bytes, fields: list[bytes]) -> None:
        if not (time := _TIME.fullmatch(fields[_TIME_FIELDS[kind]])):
            return
        hours, minutes, seconds, part = time.groups(b"")
        of_day = (int(hours) * 60 + int(minutes)) * 60 * 10**9 + int(seconds + part.ljust(9, b"0"))
        self._move_to(of_day)
        if kind == b"RMC":
            day, month, year = (int(fields[9][at : at + 2]) for at in (0, 2, 4))
            self._date(_utc_ns(year + (1900 if year >= 80 else 2000), month, day) + of_day)
        elif kind == b"ZDA":
            self._date(_utc_ns(int(fields[4]), int(fields[3]), int(fields[2])) + of_day)

    def _ubx(self, kind: bytes, payload: bytes) -> None:
        if (at := _time_of_week_at(kind)) is None:
            return
        of_week = struct.unpack_from("<I", payload, at)[0] * 10**6
        if of_week == self._of_week and self.knows_leap:
            return
        self._of_week = of_week
        date_at, flags_at, valid = _UTC.get(kind) or _WEEK.get(kind) or (0, 0, 0)
        dated = valid and payload[flags_at] & valid == valid
        if dated and kind in _UTC:
            utc = _utc_ns(*struct.unpack_from("<H5B", payload, date_at))
            nanos = struct.unpack_from("<i", payload, 16 if kind == b"\x01\x07" else 8)[0]
            self.leap_ns, self.knows_leap = round(_within_a_day(of_week - utc - nanos), -9), True
            self._date(utc)
        elif dated:
            week = struct.unpack_from("<h", payload, date_at)[0]
            self._date(_GPS_ZERO_NS + week * 7 * DAY_NS + of_week - self.leap_ns)
        self._move_to(of_week - self.leap_ns)

    def _date(self, utc_ns: int) -> None:
        self.now_ns, self.dated = utc_ns, True

    def _move_to(self, of_day_ns: int) -> None:
        first = not (self.timed or self.now_ns)
        self.now_ns += of_day_ns % DAY_NS if first else _within_a_day(of_day_ns - self.now_ns)
        self.timed = True


def _clock_at_start(file: IO[bytes], intake: Intake) -> _Clock:
    """What comes before the first time and the first date takes them."""
    ahead, first = _Clock(), None
    for message in Splitter().feed(file.read(STEP_BYTES)):
        ahead.follow(message)
        first = first or (message if ahead.timed else None)
        if ahead.dated and (ahead.knows_leap or message.protocol == "nmea"):
            break
    file.seek(0)
    if not ahead.dated:
        intake.note(f"it starts with no {'date' if first else 'time'}, so that is 1970-01-01")
    clock = _Clock(ahead.now_ns, ahead.leap_ns)
    if first:
        clock.follow(first)
    return clock


def _within_a_day(span_ns: int) -> int:
    return (span_ns + DAY_NS // 2) % DAY_NS - DAY_NS // 2


def _utc_ns(
    year: int, month: int, day: int, hour: int = 0, minute: int = 0, second: int = 0
) -> int:
    if not 1980 <= year < 2200:
        raise ValueError(year)
    return (int(datetime(year, month, day, hour, minute, tzinfo=UTC).timestamp()) + second) * 10**9


@cache
def _is_command(kind: bytes) -> bool:
    """u-center logs what it sends, too."""
    name = UBX_MSGIDS.get(kind)
    return name in UBX_PAYLOADS_SET and name not in UBX_PAYLOADS_GET


@cache
def _time_of_week_at(kind: bytes) -> int | None:
    """Where a navigation message has its epoch."""
    members: Any = UBX_PAYLOADS_GET.get(UBX_MSGIDS.get(kind, ""), {})
    at = 0
    for name, member in members.items():
        if name == "iTOW":
            return at if kind[0] == 1 else None
        # A type like U004, alone or with a scale or with bits.
        type_ = member if isinstance(member, str) else member[0]
        if not re.fullmatch(r"[A-Z]\d{3}", str(type_)):
            break
        at += int(type_[1:])
    return None
