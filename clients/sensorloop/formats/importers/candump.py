"""candump's logs, and what it prints with -ta, -tz or -td.

python-can's reader would round the times, and drop the bus and the cause of an error frame.

    (1.500000) can0 123#11223344        with 123##1... for CAN FD, 123#R4, and R or T after it
    (1.500000) can0 123 [4] 11 22 33 44  with [04] for CAN FD, and "remote request" for data
    (1.500000) can0 TX B E 123 [04] ...  the same with -x
"""

import re

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.errors import InvalidError, LimitError
from sensorloop.formats.can_bits import ERROR_BIT, FD_SHIFT
from sensorloop.formats.importers.can_buses import Buses, can_frames
from sensorloop.formats.importers.intake import STEP_BYTES, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.kernel import inlined, kernel
from sensorloop.layouts import CanFlag

Bytes = NDArray[np.uint8]

MAX_BUSES = 256
MAX_LINE_BYTES = 4096

# The columns that `_scan` fills.
_TIME, _ID, _LENGTH, _FLAGS, _BUS, _BUS_END = range(6)
_EXTENDED, _REMOTE, _ERROR = int(CanFlag.EXTENDED), int(CanFlag.REMOTE), int(CanFlag.ERROR)
_FD, _TRANSMITTED = int(CanFlag.FD), int(CanFlag.TRANSMITTED)
_SPACE, _TAB, _END, _POINT, _HASH, _OPEN, _CLOSE, _LEFT, _RIGHT, _R, _T, _DLC = b" \t\n.#()[]rt_"
_X, _BRS, _ESI = b"XBE"
_LOWER = 0x20
_DIGITS = np.array(
    [int(chr(c), 16) if chr(c) in "0123456789abcdefABCDEF" else 16 for c in range(256)]
)
_LAST_SECOND = (1 << 63) // 10**9


def read(source: Source, intake: Intake) -> None:
    buses, frames, lines = Buses(source, intake), 0, 0
    # Set only where each line has the time since the one before.
    now_ns: int | None = None
    with source.path.open("rb") as file:
        while text := file.read(STEP_BYTES) + file.readline(MAX_LINE_BYTES):
            text = text.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")
            whole, _, last = text.rpartition(b"\n")
            if last and _is_cut(last, whole):
                text, lines = whole, lines + 1
            most = text.count(b"\n") + 1
            rows, data = np.empty((most, 6), np.int64), np.zeros((most, 64), np.uint8)
            count, filled = _scan(np.frombuffer(text + b"\n\n", np.uint8), rows, data)
            if count < 0:
                raise LimitError(f"{source.path} names more than {MAX_BUSES} buses")
            if count:
                times_ns = rows[:count, _TIME]
                if not frames and _are_steps(text, times_ns):
                    intake.note("its times are taken as those between frames, as -td prints them")
                    now_ns = 0
                if now_ns is not None:
                    times_ns[:] = now_ns + times_ns.cumsum()
                    now_ns = times_ns.item(-1)
                _add(text, rows[:count], data[:count], buses)
            frames, lines = frames + count, lines + filled
            intake.reached(file.tell())
    if lines > 1 and not frames:
        raise InvalidError(
            f"{source.path} has no line like `(1.5) can0 123#11223344`; use candump -l"
        )
    intake.skip("lines that are no whole CAN frames", lines - frames)


def _are_steps(text: bytes, times_ns: Ints) -> bool:
    """-td and -tz print alike, but the times of -tz rise."""
    backward = np.count_nonzero(np.diff(times_ns) < 0)
    return text.lstrip().startswith(b"(000.000000)") and bool(backward > len(times_ns) // 10)


def _is_cut(last: bytes, before: bytes) -> bool:
    """Of a line with no line end: whether its id has had only longer data until then."""
    if not (frame := re.search(rb"( \w+#)([#\dA-Fa-f]*)$", last)):
        return False
    return len(frame[2]) < min(map(len, re.findall(frame[1] + rb"([#\w]*)", before)), default=0)


def _add(text: bytes, rows: Ints, data: Bytes, buses: Buses) -> None:
    places, firsts, ids = np.unique(rows[:, _BUS], return_index=True, return_inverse=True)
    ends = rows[firsts, _BUS_END]
    names = [text[at:end].decode("latin-1") for at, end in zip(places, ends, strict=True)]
    width = 64 if rows[:, _LENGTH].max() > 8 else 8
    frames = can_frames(rows[:, _ID], rows[:, _LENGTH], rows[:, _FLAGS], data[:, :width])
    buses.add_numbered(names, ids, rows[:, _TIME], frames)


@kernel
def _scan(text: Bytes, rows: Ints, data: Bytes) -> tuple[int, int]:
    """Returns the frames, and the lines that are not empty. `text` ends in two line ends.

    Of a bus's name, each row has the place where that first stands.
    """
    at = count = lines = 0
    buses = [(0, 0)]
    while at < len(text):
        at = _after_blanks(text, at)
        if text[at] != _END:
            lines += 1
            row = rows[count]
            if _line(text, at, row, data[count]):
                for start, end in buses:
                    if _same(text, start, end, row[_BUS], row[_BUS_END]):
                        row[_BUS], row[_BUS_END] = start, end
                        break
                else:
                    if len(buses) > MAX_BUSES:
                        return -1, lines
                    buses.append((row[_BUS], row[_BUS_END]))
                count += 1
            else:
                data[count] = 0
        while text[at] != _END:
            at += 1
        at += 1
    return count, lines


@inlined
def _line(text: Bytes, at: int, row: Ints, data: Bytes) -> bool:
    if text[at] != _OPEN:
        return False
    at, seconds, digits = _number(text, _after_blanks(text, at + 1), 10, 10)
    part = places = 0
    if text[at] == _POINT:
        at, part, places = _number(text, at + 1, 10, 9)
    if not digits or seconds >= _LAST_SECOND or text[at] != _CLOSE:
        return False
    row[_TIME] = seconds * 10**9 + part * 10 ** (9 - places)
    at = row[_BUS] = _after_blanks(text, at + 1)
    while text[at] > _SPACE:
        at += 1
    row[_BUS_END] = at
    at, flags = _extras(text, _after_blanks(text, at))
    at, number, digits = _number(text, at, 16, 8)
    row[_ID] = number & ERROR_BIT - 1
    row[_FLAGS] = flags | (_ERROR if number & ERROR_BIT else _EXTENDED * (digits == 8))
    if digits != 3 and digits != 8:
        return False
    if text[at] == _HASH:
        return _logged(text, at + 1, row, data)
    return _printed(text, _after_blanks(text, at), row, data)


@inlined
def _extras(text: Bytes, at: int) -> tuple[int, int]:
    """Where the id starts, and the flags that -x has printed before it."""
    if text[at] == _END or text[at + 1] != _X or at + 7 >= len(text) or text[at + 6] != _SPACE:
        return at, 0
    bits = (text[at + 3] == _BRS) + 2 * (text[at + 5] == _ESI)
    flags = bits << FD_SHIFT | _TRANSMITTED * (text[at] | _LOWER == _T)
    return _after_blanks(text, at + 6), flags


@inlined
def _logged(text: Bytes, at: int, row: Ints, data: Bytes) -> bool:
    if text[at] == _HASH:
        at, bits, _ = _number(text, at + 1, 16, 1)
        row[_FLAGS] |= _FD | (bits & 3) << FD_SHIFT
    length = 0
    if text[at] | _LOWER == _R:
        at, length, _ = _number(text, at + 1, 9, 1)
        row[_FLAGS] |= _REMOTE
    else:
        while length < len(data) and _DIGITS[text[at]] < 16 and _DIGITS[text[at + 1]] < 16:
            at, data[length], _ = _number(text, at, 16, 2)
            length += 1
    row[_LENGTH] = length
    if text[at] == _DLC:
        at, _, _ = _number(text, at + 1, 16, 1)
    at = _after_blanks(text, at)
    if text[at] | _LOWER == _R or text[at] | _LOWER == _T:
        row[_FLAGS] |= _TRANSMITTED * (text[at] | _LOWER == _T)
        at = _after_blanks(text, at + 1)
    return bool(text[at] == _END)


@inlined
def _printed(text: Bytes, at: int, row: Ints, data: Bytes) -> bool:
    if text[at] != _LEFT:
        return False
    at, length, digits = _number(text, at + 1, 10, 2)
    if text[at] != _RIGHT or length > len(data):
        return False
    row[_LENGTH] = length
    row[_FLAGS] |= _FD * (digits == 2)
    at = _after_blanks(text, at + 1)
    if text[at] == _R:
        row[_FLAGS] |= _REMOTE
        return bool(length <= 8)
    for place in range(length):
        at, data[place], digits = _number(text, _after_blanks(text, at), 16, 2)
        if digits != 2:
            return False
    return True


@inlined
def _number(text: Bytes, at: int, base: int, most: int) -> tuple[int, int, int]:
    """Where it ends, its value, and its number of digits."""
    value = digits = 0
    while digits < most and _DIGITS[text[at + digits]] < base:
        value = value * base + _DIGITS[text[at + digits]]
        digits += 1
    return at + digits, value, digits


@inlined
def _same(text: Bytes, start: int, end: int, other: int, other_end: int) -> bool:
    while start < end and text[start] == text[other]:
        start, other = start + 1, other + 1
    return start == end and other == other_end


@inlined
def _after_blanks(text: Bytes, at: int) -> int:
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    return at
