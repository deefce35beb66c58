"""Forcing a CAN signal to a value. A DBC says which bits those are; no other bit changes."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, NotFoundError, file_errors
from sensorloop.layouts import CanFlag, frame_dtype, frame_flags
from sensorloop.messages.dbc import MAX_DBC_BYTES, is_dbc, read_dbc
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.effect import Bools, Files, Floats, RecordEffect, number
from sensorloop_replay.selection import locate

if TYPE_CHECKING:
    from cantools.database.can import Message, Signal

MAX_FRAME_BYTES = 64


class _Bits(NamedTuple):
    """A signal's place in a frame, and one value of it, for the bytes that it reaches to."""

    mask: NDArray[np.uint8]
    value: NDArray[np.uint8]


class CanSignal(RecordEffect):
    takes = ("dbc", "signal", "value")

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        width = frame_dtype(channel)["data"].shape[0]
        value = number(fault, "value", -1e300, 1e300)
        message, signal = _find(fault, files)
        self._id, self._extended = message.frame_id, message.is_extended_frame
        self._forced = _bits(signal, _raw(signal, value))
        # For each multiplexer above the signal, the values with which a frame holds it.
        self._selectors: list[list[_Bits]] = []
        while signal.multiplexer_signal and len(self._selectors) < len(message.signals):
            ids, signal = (
                signal.multiplexer_ids,
                message.get_signal_by_name(signal.multiplexer_signal),
            )
            self._selectors.append([_bits(signal, raw) for raw in ids or ()])
        everything = [self._forced, *(bits for choices in self._selectors for bits in choices)]
        self._length = max(len(bits.mask) for bits in everything)
        if self._length > width:
            raise InvalidError(f"{channel.name} has frames of {width} bytes, not {self._length}")

    def alter(self, records: NDArray[Any], hit: Bools, seconds: Floats) -> Bools:
        kinds = frame_flags(records) & (CanFlag.EXTENDED | CanFlag.REMOTE | CanFlag.ERROR)
        hit = hit & (records["id"] == self._id) & (kinds == CanFlag.EXTENDED * self._extended)
        hit &= records["length"] >= self._length
        data = records["data"]
        for choices in self._selectors:
            hit &= np.any([(data[:, : len(m)] & m == v).all(axis=1) for m, v in choices], axis=0)
        mask, value = self._forced
        data[hit, : len(mask)] = data[hit, : len(mask)] & ~mask | value
        return np.asarray(hit)


def _raw(signal: "Signal", value: float) -> float:
    if not signal.scale:
        raise InvalidError(f"the DBC gives {signal.name} a factor of 0")
    raw = (value - signal.offset) / signal.scale
    low = -(1 << signal.length - 1) if signal.is_signed else 0
    high = low + (1 << signal.length) - 1
    if signal.is_float:
        low, high = (sign * int(np.finfo(f"f{signal.length // 8}").max) for sign in (-1, 1))
    if not math.isfinite(raw) or not low <= round(raw) <= high:
        ends = sorted(end * signal.scale + signal.offset for end in (low, high))
        raise InvalidError(f"{signal.name} holds from {ends[0]:g} to {ends[1]:g}, not {value:g}")
    return raw if signal.is_float else round(raw)


def _bits(signal: "Signal", raw: float) -> _Bits:
    from cantools.database.can import Message, Signal
    from cantools.database.conversion import BaseConversion

    def encoded(value: float, is_float: bool, is_signed: bool) -> NDArray[np.uint8]:
        conversion = BaseConversion.factory(is_float=is_float)
        place = signal.start, signal.length, signal.byte_order
        alone = Signal("it", *place, is_signed, conversion=conversion)
        message = Message(0, "alone", MAX_FRAME_BYTES, [alone], strict=False)
        return np.frombuffer(message.encode({"it": value}, scaling=False, strict=False), np.uint8)

    mask = np.trim_zeros(encoded((1 << signal.length) - 1, False, False), "b")
    return _Bits(mask, encoded(raw, signal.is_float, signal.is_signed)[: len(mask)])


def _find(fault: Fault, files: Files) -> tuple["Message", "Signal"]:
    if not fault.signal:
        raise InvalidError("it needs signal")
    found = {
        f"{message.name}.{signal.name}": (message, signal)
        for name, content in _sources(fault.dbc, files)
        for message in read_dbc(name, content)
        for signal in message.signals
        if fault.signal in (signal.name, f"{message.name}.{signal.name}")
    }
    if not found:
        raise NotFoundError(f"the DBC has no signal {fault.signal!r}")
    if len(found) > 1:
        raise InvalidError(f"several messages have that signal; name one of {', '.join(found)}")
    return next(iter(found.values()))


def _sources(dbc: str, files: Files) -> Iterator[tuple[str, bytes]]:
    attached = [
        attachment
        for attachment in (files.recording.attachments if files.recording else ())
        if (attachment.name == dbc if dbc else is_dbc(attachment.name))
    ]
    yield from ((attachment.name, attachment.content) for attachment in attached)
    if not attached and not dbc:
        raise InvalidError("the recording has no DBC attached, so it needs dbc")
    if not attached:
        path = locate(files.data_folder, dbc, "DBC")
        if not path.is_file():
            raise InvalidError(f"{dbc} is no file")
        with file_errors(dbc), path.open("rb") as file:
            yield dbc, file.read(MAX_DBC_BYTES + 1)
