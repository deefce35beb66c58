"""msgpack-rpc as AirSim speaks it, with no wait that cannot be ended."""

import socket
import threading
import time
from contextlib import suppress
from itertools import count
from typing import Any, Self

from sensorloop.address import host_and_port
from sensorloop.bridges.capture import POLL_SECONDS
from sensorloop.bridges.simulators.airsim.unpacking import Unpacker, pack
from sensorloop.bridges.simulators.running import Gone
from sensorloop.errors import InvalidError

CONNECT_SECONDS, CALL_SECONDS = 1.0, 5.0

_REQUEST, _RESPONSE = 0, 1
# The first byte of Linux's tcp_info.
_ESTABLISHED = b"\x01"

FIELDS = {
    "vector": "x_val y_val z_val",
    "quaternion": "w_val x_val y_val z_val",
    "pose": "position orientation",
    "camera": "pose fov proj_mat",
    "imu": "time_stamp orientation angular_velocity linear_acceleration",
    "gps": "time_stamp gnss is_valid",
    "gnss": "geo_point eph epv velocity fix_type time_utc",
    "geo_point": "latitude longitude altitude",
    "lidar": "time_stamp point_cloud pose segmentation",
    "image": "image_data_uint8 image_data_float camera_position camera_name camera_orientation "
    "time_stamp message pixels_as_float compress width height image_type",
    "encoded": "bitstream camera_name camera_position camera_orientation time_stamp message "
    "width height image_type encode_mode pix_fmt encoded_size",
}
"""Of each struct, in the order in which Colosseum sends them as an array."""


class Refusal(InvalidError):
    """The simulator has answered a call with an error."""


def struct(kind: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return dict(zip(FIELDS[kind].split(), value, strict=False))


def numbers(kind: str, value: Any) -> list[float]:
    """The members of a vector, a quaternion or a geo_point."""
    return [value[name] for name in FIELDS[kind].split()] if isinstance(value, dict) else [*value]


class Rpc:
    """One connection, for one thread. A call raises `Gone` soon after `stop` is set."""

    def __init__(self, address: str, stop: threading.Event) -> None:
        host, port = host_and_port(address, "AirSim's address")
        self._address, self._stop, self._ids = address, stop, count()
        try:
            self._socket = socket.create_connection((host.strip("[]"), port), CONNECT_SECONDS)
        except (OSError, UnicodeError) as error:
            raise self._gone(error) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(POLL_SECONDS)
        self._unpacker, self._deadline = Unpacker(self._receive_into), 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def is_open(self) -> bool:
        """At both ends. Any thread may ask."""
        try:
            return self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _ESTABLISHED
        except OSError:
            return False

    def call(self, method: str, *arguments: Any) -> Any:
        """A picture in the result is good until the next call."""
        number, self._deadline = next(self._ids) % 2**32, time.monotonic() + CALL_SECONDS
        try:
            self._socket.sendall(pack([_REQUEST, number, method, arguments]))
            kind, answered, error, result = self._unpacker.next()
            if (kind, answered) != (_RESPONSE, number):
                raise ValueError
        except OSError as failure:
            raise self._gone(failure) from None
        except (ValueError, TypeError, RecursionError):
            raise InvalidError(f"what answers at {self._address} is not AirSim") from None
        if error is not None:
            raise Refusal(f"AirSim refuses {method}: {error!s:.300}")
        return result

    def _receive_into(self, buffer: memoryview) -> int:
        while not self._stop.is_set() and time.monotonic() < self._deadline:
            with suppress(TimeoutError):
                if size := self._socket.recv_into(buffer):
                    return size
                raise ConnectionError("it has closed the connection")
        raise TimeoutError(f"no answer within {CALL_SECONDS:g} s")

    def _gone(self, error: Exception) -> Gone:
        cause = getattr(error, "strerror", None) or error
        return Gone(f"AirSim does not answer at {self._address}: {cause}")
