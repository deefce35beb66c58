"""CAN frames to the signals that a DBC names: one frame in Python, or many with NumPy."""

import copy
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel, Schema
from sensorloop.errors import Error, InvalidError, LimitError
from sensorloop.layouts import MAX_STANDARD_ID, CanFlag, frame_flags, holds_frames
from sensorloop.messages.dbc import PACKED, PLAIN, messages_in
from sensorloop.messages.table import Columns, Table

if TYPE_CHECKING:
    from cantools.database.can import Message, Signal

FRAME_BYTES = 64
_FLOATS = {16: "<e", 32: "<f", 64: "<d"}
_EXTENDED = int(CanFlag.EXTENDED)
# A frame's key is its id with these flags above it. No message has that of a frame without data.
_KINDS = int(CanFlag.EXTENDED | CanFlag.REMOTE | CanFlag.ERROR)


class _Signal:
    def __init__(self, message: "Message", signal: "Signal") -> None:
        self.name, self.bits = f"{message.name}.{signal.name}", signal.length
        self.big = signal.byte_order == "big_endian"
        # Counted from the first byte's top bit in Motorola's order, and else from its lowest.
        first = signal.start ^ 7 if self.big else signal.start
        self.start, self.end = first // 8, -(-(first + self.bits) // 8)
        self.shift = 8 * FRAME_BYTES - first - self.bits if self.big else first
        """In the frame as one integer of 64 bytes."""
        self.mask = (1 << self.bits) - 1
        self.sign = 1 << self.bits - 1 if signal.is_signed and not signal.is_float else 0
        self.float = _FLOATS.get(self.bits) if signal.is_float else None
        self.scale, self.offset = map(_usable, (signal.scale, signal.offset))
        self.parent = signal.multiplexer_signal and f"{message.name}.{signal.multiplexer_signal}"
        self.pages = signal.multiplexer_ids or []
        """The raw values of `parent` with which a frame holds it."""

    def raw(self, data: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """From a row for each byte of the frames."""
        raw: Any = 0
        for index in range(self.start, self.end):
            place = 8 * (FRAME_BYTES - 1 - index if self.big else index) - self.shift
            raw |= data[index] << place if place >= 0 else data[index] >> -place
        return np.asarray(raw & self.mask)

    def scaled(self, raw: NDArray[np.uint64]) -> NDArray[Any]:
        numbers: NDArray[Any] = raw
        if self.float:
            numbers = raw.astype(f"<u{self.bits // 8}").view(self.float)
        elif self.sign or self.bits < 64:
            numbers = ((raw ^ np.uint64(self.sign)) - np.uint64(self.sign)).view(np.int64)
        if not self.float and (self.scale, self.offset) == (1, 0):
            return numbers
        whole = isinstance(self.scale + self.offset, int) and not self.float
        whole = whole and self.mask * abs(self.scale) + abs(self.offset) < 1 << 63
        with np.errstate(all="ignore"):
            return (numbers if whole else numbers.astype(np.float64)) * self.scale + self.offset


def _usable(number: float) -> float:
    """An integer of any length can be written, and arithmetic would then fail."""
    return number if abs(number) < 1 << 63 else float(str(number))


class _Message:
    def __init__(self, message: "Message") -> None:
        self.name = message.name
        fitting = (s for s in message.signals if 0 < s.length <= 64)
        left = [s for s in (_Signal(message, s) for s in fitting) if s.end <= FRAME_BYTES]
        self.signals: list[_Signal] = []
        """A multiplexer comes before the signals that it selects."""
        known: set[str | None] = {None}
        while ready := [s for s in left if s.parent in known]:
            self.signals += ready
            left = [s for s in left if s.parent not in known]
            known |= {s.name for s in ready}
        self._parents = {signal.parent for signal in self.signals}
        # Unpacking a tuple takes a third of the time of looking up as many attributes.
        members = attrgetter("name", "end", "big", "shift", "mask", "sign", "scale", "offset")
        self._steps: list[Any] = [
            (*members(s), s if s.parent or s.float or s.name in self._parents else None)
            for s in self.signals
        ]

    def values(self, data: bytes, out: dict[str, Any]) -> None:
        length = len(data)
        words = int.from_bytes(data, "little"), int.from_bytes(data) << 8 * (FRAME_BYTES - length)
        raws: dict[str, int] = {}
        for name, end, big, shift, mask, sign, scale, offset, special in self._steps:
            if end > length:
                continue
            raw = words[big] >> shift & mask
            if special:
                if special.parent and raws.get(special.parent, -1) not in special.pages:
                    continue
                raws[name] = raw
                if special.float:
                    (raw,) = struct.unpack(special.float, raw.to_bytes(special.bits // 8, "little"))
            out[name] = (raw - 2 * sign if sign and raw >= sign else raw) * scale + offset

    def columns(self, frames: NDArray[Any], wanted: Callable[[str], bool]) -> Columns:
        data, lengths = frames["data"].T.astype(np.uint64, "C"), frames["length"]
        shortest = int(lengths.min())
        columns: Columns = {}
        found: dict[str, tuple[NDArray[np.uint64], Any]] = {}
        for signal in self.signals:
            lacking = signal.end > len(data) or (signal.parent and signal.parent not in found)
            if lacking or not (wanted(signal.name) or signal.name in self._parents):
                continue
            raw = signal.raw(data)
            absent: Any = signal.end > shortest and lengths < signal.end
            if signal.parent:
                page, no_page = found[signal.parent]
                absent = absent | no_page | ~np.isin(page, signal.pages)
            found[signal.name] = raw, absent
            if wanted(signal.name):
                values = signal.scaled(raw)
                columns[signal.name] = (
                    np.ma.array(values, mask=absent)
                    if absent is not False and absent.any()
                    else values
                )
        return columns


class Database:
    """A frame that several DBCs define has the signals of each."""

    def __init__(self, messages: list["Message"]) -> None:
        found: defaultdict[int, dict[str, _Message]] = defaultdict(dict)
        for message in messages:
            key = _EXTENDED * message.is_extended_frame << 32 | message.frame_id
            found[key][message.name] = _Message(message)
        self._messages = {key: list(named.values()) for key, named in found.items()}

    def names(self) -> dict[str, list[str]]:
        """Each message's signals."""
        messages = (message for some in self._messages.values() for message in some)
        return {message.name: [s.name for s in message.signals] for message in messages}

    def values(self, frame: dict[str, Any], out: dict[str, Any]) -> dict[str, Any]:
        """Adds the signals of a frame, less those that it is too short for, or of another page."""
        number = frame["id"]
        key = (frame.get("flags", 0) & _KINDS | (number > MAX_STANDARD_ID)) << 32 | number
        for message in self._messages.get(key, ()):
            message.values(frame["data"].tobytes()[: frame["length"]][:FRAME_BYTES], out)
        return out

    def tables(
        self, frames: NDArray[Any], samples: NDArray[np.intp], wanted: Callable[[str], bool]
    ) -> Iterator[Table]:
        """One for each message among the frames. `samples` has each frame's sample."""
        keys = (frame_flags(frames) & _KINDS) << 32 | frames["id"].astype(np.int64)
        for key in np.unique(keys).tolist():
            for message in self._messages.get(key, ()):
                if any(wanted(signal.name) for signal in message.signals):
                    rows = np.flatnonzero(keys == key)
                    yield Table(
                        message.name, samples[rows], message.columns(frames.take(rows), wanted)
                    )


def database_of(channel: Channel) -> Database | None:
    """Of a CAN channel that has DBCs as its schema."""
    schema = channel.schema
    explained = schema and schema.encoding in (PLAIN, PACKED) and holds_frames(channel)
    found = _database(schema) if explained else None
    if isinstance(found, Error):
        raise copy.copy(found)
    return found


@lru_cache(maxsize=16)
def _database(schema: Schema) -> Database | Error:
    """A failure is kept too, or a bad DBC would be parsed again for each sample."""
    try:
        return Database(messages_in(schema))
    except (InvalidError, LimitError) as error:
        return copy.copy(error)
