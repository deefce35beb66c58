"""CAN frames onto any interface that python-can drives."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from sensorloop.errors import Error, InvalidError
from sensorloop.extras import extra
from sensorloop.layouts import CanFlag, frame_dtype, frame_flags
from sensorloop.sample import Sample

with extra("can", "a CAN device"):
    import can

SEND_SECONDS = 1.0
CAN_ERRORS = (can.CanError, OSError, ValueError)
"""What python-can's interfaces raise."""
_EXTENDED, _REMOTE, _ERROR, _FD, _SWITCH, _ERROR_STATE, _TRANSMITTED = map(int, CanFlag)


def open_bus(interface: str, device: str, bitrate: int | None, fd: bool) -> can.BusABC:
    """`interface` and `device` are python-can's, such as socketcan and vcan0."""
    if interface not in can.VALID_INTERFACES:
        known = ", ".join(sorted(can.VALID_INTERFACES))
        raise InvalidError(f"python-can has no interface {interface!r}; it has {known}")
    options: dict[str, Any] = {k: v for k, v in (("bitrate", bitrate), ("fd", fd)) if v}
    try:
        # It is the bus that the caller names, and not one that a configuration file does.
        return can.Bus(device, interface, ignore_config=True, **options)
    except (can.CanError, OSError, ValueError, ImportError, TypeError) as error:
        raise InvalidError(f"cannot open {interface} {device}: {error}") from None


class CanTarget:
    def __init__(self, interface: str, device: str, bitrate: int | None, fd: bool = False) -> None:
        self._name = f"{interface} {device}"
        self._bus = open_bus(interface, device, bitrate, fd)

    def forward(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            for message in messages_of(sample):
                try:
                    self._bus.send(message, SEND_SECONDS)
                except (can.CanError, OSError) as error:
                    hint = " (a CAN FD frame needs --fd)" if message.is_fd else ""
                    raise Error(f"cannot send on {self._name}: {error}{hint}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bus.shutdown()


def messages_of(sample: Sample) -> Iterator[can.Message]:
    frame_dtype(sample.info)
    frames = sample.array()
    for frame, flags in zip(frames, frame_flags(frames).tolist(), strict=True):
        data = frame["data"][: frame["length"]].tobytes()
        yield message_of(sample.time_ns / 1e9, int(frame["id"]), len(data), flags, data)


def message_of(seconds: float, id_: int, length: int, flags: int, data: bytes) -> can.Message:
    """`length` bytes of `data` count."""
    return can.Message(
        timestamp=seconds,
        arbitration_id=id_,
        is_extended_id=bool(flags & _EXTENDED),
        is_remote_frame=bool(flags & _REMOTE),
        is_error_frame=bool(flags & _ERROR),
        is_fd=bool(flags & _FD),
        bitrate_switch=bool(flags & _SWITCH),
        error_state_indicator=bool(flags & _ERROR_STATE),
        is_rx=not flags & _TRANSMITTED,
        dlc=length,
        data=data[:length],
    )


def flags_of(message: can.Message) -> int:
    """Its `CanFlag`s."""
    return (
        message.is_extended_id * _EXTENDED
        | message.is_remote_frame * _REMOTE
        | message.is_error_frame * _ERROR
        | message.is_fd * _FD
        | message.bitrate_switch * _SWITCH
        | message.error_state_indicator * _ERROR_STATE
        | (not message.is_rx) * _TRANSMITTED
    )
