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
    for frame, flags in zip(frames, map(CanFlag, frame_flags(frames).tolist()), strict=True):
        data = frame["data"][: frame["length"]].tobytes()
        yield can.Message(
            timestamp=sample.time_ns / 1e9,
            arbitration_id=int(frame["id"]),
            is_extended_id=CanFlag.EXTENDED in flags,
            is_remote_frame=CanFlag.REMOTE in flags,
            is_error_frame=CanFlag.ERROR in flags,
            is_fd=CanFlag.FD in flags,
            bitrate_switch=CanFlag.BITRATE_SWITCH in flags,
            error_state_indicator=CanFlag.ERROR_STATE in flags,
            is_rx=CanFlag.TRANSMITTED not in flags,
            dlc=len(data),
            data=None if CanFlag.REMOTE in flags else data,
        )


def flags_of(message: can.Message) -> int:
    """Its `CanFlag`s."""
    return (
        message.is_extended_id
        | message.is_remote_frame << 1
        | message.is_error_frame << 2
        | message.is_fd << 3
        | message.bitrate_switch << 4
        | message.error_state_indicator << 5
        | (not message.is_rx) << 6
    )
