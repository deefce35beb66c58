"""A GNSS receiver's byte stream, split into UBX, NMEA and RTCM 3 messages."""

import re
from functools import reduce
from itertools import accumulate
from operator import xor
from typing import NamedTuple

from sensorloop.channel import Channel
from sensorloop.extras import extra

with extra("gnss", "reading a GNSS receiver's messages"):
    from pyrtcm import calc_crc24q

# A false start in noise holds a live stream up until as many bytes have come as it claims.
MAX_UBX_BYTES = 16384
MAX_LINE_BYTES = 1024

_START = re.compile(
    rb"(?P<nmea>[$!](?P<fields>[A-Z][A-Z0-9]{2,9}(?:,[^$!*\x00-\x1f\x7f-\xff]{0,1000})?)"
    rb"(?:\*(?P<sum>[0-9A-Fa-f]{2})(?:\r*\n|\r)?|\r*\n))"
    rb"|(?P<ubx>\xb5\x62..(?P<length>..))"
    rb"|(?P<rtcm>\xd3[\x00-\x03].)"
    rb"|(?P<comment>(?<![^\r\n])#[^\x00-\x08\n-\x1f]{0,1000}(?:\r*\n|\r))",
    re.DOTALL,
)


class Message(NamedTuple):
    protocol: str
    """ubx, nmea or rtcm."""
    data: bytes


def gnss_channel(name: str, protocol: str) -> Channel:
    """The channel `name/protocol`."""
    return Channel(f"{name}/{protocol}", "raw", kind="gnss", metadata={"protocol": protocol})


class Splitter:
    """Takes a stream in pieces of any size. Messages stay untouched, line ends included."""

    def __init__(self) -> None:
        self.comments = 0
        """Lines that start with #."""
        self.damaged = 0
        """Sentences and UBX messages with a wrong checksum."""
        self.stray_bytes = 0
        """Those that belong to no sound message and no comment, line ends aside."""
        # What is undecided, after the byte before it, which tells whether a line starts there.
        self._rest = b"\n"

    def feed(self, data: bytes, last: bool = False) -> list[Message]:
        """The messages that `data` completes. After the `last` piece, nothing is held back."""
        data, messages = self._rest + data, []
        done = at = 1
        while match := _START.search(data, at):
            (start, end), protocol = match.span(), match.lastgroup
            if protocol == "ubx":
                end += int.from_bytes(match["length"], "little") + 2
            elif protocol == "rtcm":
                end += int.from_bytes(match[0][1:]) + 3
            elif end == len(data) and data[-1:] != b"\n":
                end += not last
            at = start + 1
            if end - start > MAX_UBX_BYTES or (last and end > len(data)):
                continue
            if end > len(data):
                break
            if protocol == "comment":
                self.comments += 1
            elif _is_sound(match, message := data[start:end]):
                messages.append(Message(str(protocol), message))
            else:
                self.damaged += protocol != "rtcm"
                continue
            if start > done:
                self._stray(data[done:start])
            done = at = end
        else:
            start = len(data) if last else max(at, len(data) - MAX_LINE_BYTES)
        self._stray(data[done:start])
        self._rest = data[start - 1 :]
        return messages

    def _stray(self, data: bytes) -> None:
        self.stray_bytes += len(data.translate(None, b"\r\n"))


def _is_sound(match: re.Match[bytes], message: bytes) -> bool:
    if match.lastgroup == "nmea":
        return not match["sum"] or reduce(xor, match["fields"]) == int(match["sum"], 16)
    if match.lastgroup == "rtcm":
        return len(message) > 6 and not calc_crc24q(message)
    body = message[2:-2]
    return (sum(body) & 255, sum(accumulate(body)) & 255) == (message[-2], message[-1])
