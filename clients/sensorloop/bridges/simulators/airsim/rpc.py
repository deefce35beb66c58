"""msgpack-rpc as AirSim speaks it, with no wait that cannot be ended."""

import socket
import threading
import time
from itertools import count
from typing import Any, Self

import numpy as np

from sensorloop.address import host_and_port
from sensorloop.bridges.capture import POLL_SECONDS
from sensorloop.bridges.simulators.running import Gone
from sensorloop.errors import InvalidError, LimitError
from sensorloop.extras import extra

with extra("airsim", "the bridge to AirSim"):
    import msgpack

CONNECT_SECONDS, CALL_SECONDS = 1.0, 5.0
MAX_RESPONSE_BYTES = 512 << 20

_REQUEST, _RESPONSE = 0, 1
_ARRAYS, _MAPS = {*range(0x90, 0xA0), 0xDC, 0xDD}, {*range(0x80, 0x90), 0xDE, 0xDF}
_FLOAT_TAG, _FLOAT = 0xCA, np.dtype([("tag", "u1"), ("value", ">f4")])
_MANY_FLOATS = 64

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
        self._buffer = memoryview(bytearray(1 << 20))
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_RESPONSE_BYTES)
        try:
            self._socket = socket.create_connection((host.strip("[]"), port), CONNECT_SECONDS)
        except (OSError, UnicodeError) as error:
            raise self._gone(error) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(POLL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def call(self, method: str, *arguments: Any, floats: bool = False) -> Any:
        """With `floats`, long lists of them come as arrays, with no Python object for each."""
        number = next(self._ids) % 2**32
        try:
            self._socket.sendall(msgpack.packb([_REQUEST, number, method, arguments]))
            kind, answered, error, result = self._response(floats)
            if (kind, answered) != (_RESPONSE, number):
                raise ValueError
        except OSError as failure:
            raise self._gone(failure) from None
        except msgpack.BufferFull:
            raise LimitError(f"AirSim's answer is over {MAX_RESPONSE_BYTES} bytes") from None
        except (ValueError, TypeError, RecursionError):
            raise InvalidError(f"what answers at {self._address} is not AirSim") from None
        if error is not None:
            raise Refusal(f"AirSim refuses {method}: {error!s:.300}")
        return result

    def _response(self, floats: bool) -> Any:
        deadline, pieces = time.monotonic() + CALL_SECONDS, []
        while not self._stop.is_set() and time.monotonic() < deadline:
            try:
                size = self._socket.recv_into(self._buffer)
            except TimeoutError:
                continue
            if not size:
                raise ConnectionError("it has closed the connection")
            self._unpacker.feed(self._buffer[:size])
            try:
                if not floats:
                    return self._unpacker.unpack()
                pieces.append(bytes(self._buffer[:size]))
                if sum(map(len, pieces)) > MAX_RESPONSE_BYTES:
                    raise msgpack.BufferFull
                self._unpacker.skip()
                return unpack_with_arrays(b"".join(pieces))
            except msgpack.OutOfData:
                continue
        raise TimeoutError(f"no answer within {CALL_SECONDS:g} s")

    def _gone(self, error: Exception) -> Gone:
        cause = getattr(error, "strerror", None) or error
        return Gone(f"AirSim does not answer at {self._address}: {cause}")


def unpack_with_arrays(data: bytes) -> Any:
    """As `msgpack.unpackb`, but a long list of 32-bit floats becomes an array."""
    unpacker = msgpack.Unpacker(max_buffer_size=MAX_RESPONSE_BYTES)
    unpacker.feed(data)

    def value() -> Any:
        if (tag := data[unpacker.tell()]) in _MAPS:
            return {unpacker.unpack(): value() for _ in range(unpacker.read_map_header())}
        if tag not in _ARRAYS:
            return unpacker.unpack()
        length, start = unpacker.read_array_header(), unpacker.tell()
        if length >= _MANY_FLOATS and start + length * _FLOAT.itemsize <= len(data):
            floats = np.frombuffer(data, _FLOAT, length, start)
            if (floats["tag"] == _FLOAT_TAG).all():
                unpacker.read_bytes(floats.nbytes)
                return floats["value"].astype(np.float32)
        nested = length and data[start] in _ARRAYS | _MAPS
        read = value if nested or length < _MANY_FLOATS else unpacker.unpack
        return [read() for _ in range(length)]

    return value()
