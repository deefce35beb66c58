"""candump's logs, and what it prints with -ta or -tz.

python-can's reader would round the times, and drop the bus and the cause of an error frame.
"""

import re
from binascii import a2b_hex
from collections.abc import Iterator

from sensorloop.errors import InvalidError
from sensorloop.formats.importers.can_buses import Buses, Frame
from sensorloop.formats.importers.intake import STEP_BYTES, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.layouts import CanFlag

ERROR_BIT = 1 << 29
LINE = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*\( *(\d{1,10})(?:\.(\d{0,9}))?\)[ \t]+(\S+)[ \t]+"
    rb"([0-9A-F]{3}|[0-9A-F]{8})"
    rb"(?:#(?:#([0-9A-F]))?(R[0-8]?|[0-9A-F]{0,128})(?:_[0-9A-F])?(?:[ \t]+([RT]))?"
    rb"|[ \t]+\[(\d\d?)\]((?: +[0-9A-F]{2}\b){0,64})( +remote request)?(?: +'.*| +ERRORFRAME)?)"
    rb"[ \t]*\r*$",
    re.I | re.M,
)

_FILLED_LINE = re.compile(rb"^[ \t]*\S", re.M)
_EXTENDED, _REMOTE, _ERROR = int(CanFlag.EXTENDED), int(CanFlag.REMOTE), int(CanFlag.ERROR)
_FD, _TRANSMITTED = int(CanFlag.FD), int(CanFlag.TRANSMITTED)
# SocketCAN has the bit-rate switch and the error state in its two lowest bits.
FD_SHIFT = CanFlag.BITRATE_SWITCH.bit_length() - 1


def read(source: Source, intake: Intake) -> None:
    buses, frames, lines = Buses(source, intake), 0, 0
    with source.path.open("rb") as file:
        while text := file.read(STEP_BYTES) + file.readline(STEP_BYTES):
            lines += len(_FILLED_LINE.findall(text))
            whole, _, last = text.rpartition(b"\n")
            frames += buses.add_each(_frames(whole if _may_be_cut(last) else text))
            intake.reached(file.tell())
    if lines > 1 and not frames:
        raise InvalidError(f"{source.path} has no line like `(1.5) can0 123#11223344`")
    intake.skip("lines that are no whole CAN frames", lines - frames)


def _may_be_cut(line: bytes) -> bool:
    """Of a last line with no line end: whether its data may once have gone on."""
    match = LINE.match(line)
    return not (match and (match[7] or match[8] or len(match[6]) == (128 if match[5] else 16)))


def _frames(text: bytes) -> Iterator[Frame]:
    for seconds, part, bus, id_, fd, data, way, count, spaced, remote in LINE.findall(text):
        number = int(id_, 16)
        flags = _ERROR if number & ERROR_BIT else _EXTENDED * (len(id_) == 8)
        if count:
            length, data = int(count), a2b_hex(spaced.replace(b" ", b""))
            flags |= _FD * (len(count) == 2) | _REMOTE * bool(remote)
            if length != len(data) and not remote:
                continue
        elif data[:1] in (b"R", b"r"):
            length, data, flags = int(data[1:] or 0), b"", flags | _REMOTE
        elif len(data) % 2:
            continue
        else:
            length = len(data := a2b_hex(data))
        if fd:
            flags |= _FD | (int(fd, 16) & 3) << FD_SHIFT
        if way in (b"T", b"t"):
            flags |= _TRANSMITTED
        time_ns = int(seconds + part.ljust(9, b"0"))
        yield bus.decode("latin-1"), time_ns, number & ERROR_BIT - 1, length, flags, data
