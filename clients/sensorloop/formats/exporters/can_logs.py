"""CAN logs: candump's, and through python-can Vector's ASC and BLF."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from sensorloop.extras import extra
from sensorloop.formats.can_bits import ERROR_BIT, FD_SHIFT
from sensorloop.formats.exporters.can_frames import bus_numbers, each_frame
from sensorloop.formats.exporters.outflow import Outflow, file_names
from sensorloop.layouts import CanFlag, holds_frames

# BLF stores no earlier date.
_YEAR_1990 = 631152000
_EXTENDED, _REMOTE, _ERROR = int(CanFlag.EXTENDED), int(CanFlag.REMOTE), int(CanFlag.ERROR)
_FD, _TRANSMITTED = int(CanFlag.FD), int(CanFlag.TRANSMITTED)


def write_candump(outflow: Outflow, path: Path) -> None:
    """python-can's writer would drop the cause of an error frame, and a remote frame's length."""
    names = _buses(outflow)
    interfaces = file_names(name.rpartition("/")[2] for name in names)
    with path.open("w") as file:
        for bus, time_ns, id_, length, flags, data in each_frame(outflow, names):
            id_ |= ERROR_BIT if flags & _ERROR else 0
            frame = f"{id_:08X}#" if flags & (_EXTENDED | _ERROR) else f"{id_:03X}#"
            if flags & _FD:
                frame += f"#{flags >> FD_SHIFT & 3}"
            frame += f"R{min(length, 8) or ''}" if flags & _REMOTE else data[:length].hex().upper()
            seconds, micros = divmod((time_ns + 500) // 1000, 10**6)
            way = " T" if flags & _TRANSMITTED else ""
            file.write(f"({seconds}.{micros:06}) {interfaces[bus]} {frame}{way}\n")


def write_asc(outflow: Outflow, path: Path) -> None:
    with extra("can", "an ASC log"):
        import can
    names = _buses(outflow)
    with can.ASCWriter(path) as writer:
        # Its own header would have today's date, and lose the first frame's fraction of a second.
        zero = outflow.start_ns // 10**9
        date = f"{datetime.fromtimestamp(zero):%a %b %d %H:%M:%S.000 %Y}"
        writer.file.seek(0)
        writer.file.truncate()
        writer.file.write(f"date {date}\nbase hex  timestamps absolute\ninternal events logged\n")
        writer.file.write(f"Begin Triggerblock {date}\n")
        writer.header_written = True
        writer.log_event("Start of measurement", 0)
        _forward(outflow, names, writer.on_message_received, zero * 10**9)


def write_blf(outflow: Outflow, path: Path) -> None:
    with extra("can", "a BLF log"):
        import can
    names = _buses(outflow)
    zero = seconds if (seconds := outflow.start_ns // 10**9) >= _YEAR_1990 else 0
    with can.BLFWriter(path) as writer:
        # A float since 1970 has no room for nanoseconds. It rounds down, hence half of one less.
        writer.start_timestamp = -0.5e-9
        _forward(outflow, names, writer.on_message_received, zero * 10**9)
        writer.start_timestamp, writer.stop_timestamp = zero, outflow.end_ns / 1e9


def _buses(outflow: Outflow) -> list[str]:
    names = outflow.keep(holds_frames, "CAN frames")
    outflow.avoid_negative_times()
    return names


def _forward(
    outflow: Outflow, names: list[str], write: Callable[[Any], None], zero_ns: int
) -> None:
    from sensorloop.devices.can_bus import message_of

    numbers = bus_numbers(names)
    for bus, time_ns, id_, length, flags, data in each_frame(outflow, names):
        message = message_of((time_ns - zero_ns) / 1e9, id_, length, flags, data[:length])
        message.channel = numbers[bus]
        write(message)
