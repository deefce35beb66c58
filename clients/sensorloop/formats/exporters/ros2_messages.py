"""Any channel's samples as ROS 2 messages, of a standard type where there is one."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace as Fields
from typing import Any, NamedTuple

import numpy as np

from sensorloop.channel import Channel, Schema
from sensorloop.encodings import BAYER, PICTURES
from sensorloop.errors import DecodeError
from sensorloop.formats.names import distinct
from sensorloop.layouts import CanFlag, frame_flags, holds_frames
from sensorloop.lidar.sweeps import Sweeper, holds_packets
from sensorloop.messages.ros import codec_of, ros1_to_cdr
from sensorloop.messages.ros_types import known_schema
from sensorloop.sample import Sample

_CAN_FRAME = "uint32 id\nbool is_rtr\nbool is_extended\nbool is_error\nuint8 dlc\nuint8[8] data"
_FD_FRAME = "uint32 id\nbool is_extended\nbool is_error\nuint8 len\nuint8[<=64] data"
_RENAMED = {"tf/msg/tfMessage": "tf2_msgs/msg/TFMessage"}
_GREY = {"uint8": "mono8", "uint16": "mono16", "float32": "32FC1"}
_POINT_TYPES = "int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64"
_UNKNOWN = [0.0] * 9


class Conversion(NamedTuple):
    suffix: str
    """What its topic's name has after the channel's."""
    schema: Schema
    convert: Callable[[Sample, int], Iterable[bytes | memoryview]]
    """Takes a sample and its time on the timeline."""
    finish: Callable[[], Iterable[bytes]] = tuple


def conversions_of(channel: Channel) -> Iterator[Conversion]:
    """The first holds the channel's own content."""
    members = set((channel.dtype.names or ()) if channel.dtype is not None else ())
    if channel.encoding == "cdr" and (schema := channel.schema):
        schema = schema if schema.data else known_schema(schema.name, "ros2msg") or schema
        yield Conversion("", schema, lambda sample, _: [sample.payload])
    elif channel.encoding == "ros1" and channel.schema:
        schema, convert = ros1_to_cdr(channel.schema)
        schema = schema._replace(name=_RENAMED.get(schema.name, schema.name))
        yield Conversion("", schema, lambda sample, _: [convert(sample.payload)])
    elif channel.encoding in ("jpeg", "png"):
        yield _conversion("sensor_msgs/msg/CompressedImage", _compressed_image)
    elif channel.encoding in PICTURES:
        yield _conversion("sensor_msgs/msg/Image", _image)
    elif holds_frames(channel) and channel.dtype is not None:
        classic = channel.dtype["data"].shape[0] <= 8
        name = "can_msgs/msg/Frame" if classic else "ros2_socketcan_msgs/msg/FdFrame"
        yield _conversion(name, _frames, definition=_CAN_FRAME if classic else _FD_FRAME)
    elif members >= {"x", "y", "z"} and channel.kind in ("lidar", "radar"):
        yield _conversion("sensor_msgs/msg/PointCloud2", _cloud)
    elif members == {"accel", "gyro"}:
        yield _conversion("sensor_msgs/msg/Imu", _imu)
    elif channel.dtype is not None:
        yield _records(channel.name, channel.dtype)
    elif channel.encoding == "json":
        yield _conversion("std_msgs/msg/String", _string)
    else:
        yield _conversion("std_msgs/msg/UInt8MultiArray", _bytes)
    if members >= {"latitude", "longitude"}:
        yield _conversion("sensor_msgs/msg/NavSatFix", _fixes, "/fix")
    if holds_packets(channel) and channel.encoding == "raw":
        yield _sweeps(channel)


def _conversion(
    name: str,
    messages: Callable[[Sample], Iterable[dict[str, Any]]],
    suffix: str = "",
    definition: str = "",
) -> Conversion:
    """`messages` gives their fields but the header, which a `definition` leaves out too."""
    schema = known_schema("std_msgs/msg/Header" if definition else name, "ros2msg")
    assert schema
    if definition:
        text = f"std_msgs/Header header\n{definition}\n{'=' * 80}\nMSG: std_msgs/Header\n"
        schema = Schema(name, "ros2msg", text.encode() + schema.data)
    write = codec_of(schema, "cdr").write

    def convert(sample: Sample, time_ns: int) -> list[bytes]:
        seconds, nanos = divmod(time_ns, 10**9)
        header = Fields(stamp=Fields(sec=seconds, nanosec=nanos), frame_id=sample.channel)
        return [write(Fields(header=header, **fields)) for fields in messages(sample)]

    return Conversion(suffix, schema, convert)


def _payload(sample: Sample) -> np.typing.NDArray[np.uint8]:
    return np.frombuffer(sample.payload, np.uint8)


def _compressed_image(sample: Sample) -> Iterator[dict[str, Any]]:
    yield {"format": sample.info.encoding, "data": _payload(sample)}


def _image(sample: Sample) -> Iterator[dict[str, Any]]:
    pixels = np.ascontiguousarray(sample.array())
    encoding = "bgr8" if pixels.ndim == 3 else _GREY[pixels.dtype.name]
    if mosaic := BAYER.get(sample.info.plain_format):
        encoding = f"bayer_{mosaic.order}{8 * pixels.itemsize}"
    layout = {"height": len(pixels), "width": pixels.shape[1], "step": pixels[0].nbytes}
    yield layout | {"encoding": encoding, "is_bigendian": 0, "data": pixels.view(np.uint8).ravel()}


def _cloud(sample: Sample) -> Iterator[dict[str, Any]]:
    points = sample.array()
    fields = [
        Fields(
            name=name,
            offset=at,
            datatype=_POINT_TYPES.index(member.base.name) + 1,
            count=member.itemsize // member.base.itemsize,
        )
        for name, (member, at, *_) in (points.dtype.fields or {}).items()
        if member.base.name in _POINT_TYPES
    ]
    yield {
        "height": 1,
        "width": len(points),
        "fields": fields,
        "data": _payload(sample),
        "point_step": points.itemsize,
        "row_step": points.nbytes,
        "is_dense": False,
        "is_bigendian": sample.info.byte_order == "big",
    }


def _sweeps(channel: Channel) -> Conversion:
    clouds, shift = _conversion("sensor_msgs/msg/PointCloud2", _cloud, "/points"), [0]
    sweeper = Sweeper(channel)

    def converted(sweeps: Iterable[Sample]) -> list[Any]:
        return [data for s in sweeps for data in clouds.convert(s, s.time_ns + shift[0])]

    def convert(sample: Sample, time_ns: int) -> list[bytes]:
        shift[0] = time_ns - sample.time_ns
        return converted(sweeper.add(sample))

    return clouds._replace(convert=convert, finish=lambda: converted(sweeper.finish()))


def _imu(sample: Sample) -> Iterator[dict[str, Any]]:
    for record in sample.array():
        accel, gyro = (
            Fields(**dict(zip("xyz", record[n].tolist(), strict=True))) for n in ("accel", "gyro")
        )
        yield {
            # A first covariance of -1 says that there is no orientation.
            "orientation": Fields(x=0, y=0, z=0, w=1),
            "orientation_covariance": [-1.0, *_UNKNOWN[1:]],
            "angular_velocity": gyro,
            "angular_velocity_covariance": _UNKNOWN,
            "linear_acceleration": accel,
            "linear_acceleration_covariance": _UNKNOWN,
        }


def _fixes(sample: Sample) -> Iterator[dict[str, Any]]:
    for fix in sample.array():
        yield {
            "status": Fields(status=0 if np.isfinite(fix["latitude"]) else -1, service=0),
            "latitude": fix["latitude"],
            "longitude": fix["longitude"],
            "altitude": fix["altitude"] if "altitude" in fix.dtype.names else np.nan,
            "position_covariance": _UNKNOWN,
            "position_covariance_type": 0,
        }


def _frames(sample: Sample) -> Iterator[dict[str, Any]]:
    frames = sample.array()
    for frame, flags in zip(frames, map(CanFlag, frame_flags(frames).tolist()), strict=True):
        data, length = frame["data"], frame["length"]
        yield {
            "id": frame["id"],
            "dlc": length,
            "len": length,
            "is_rtr": CanFlag.REMOTE in flags,
            "is_extended": CanFlag.EXTENDED in flags,
            "is_error": CanFlag.ERROR in flags,
            "data": data[:length] if len(data) > 8 else np.pad(data, (0, 8 - len(data))),
        }


def _records(channel: str, dtype: np.dtype[Any]) -> Conversion:
    """A type of its own, with a field for each member."""
    members = dtype.names or ()
    words = ("_".join(re.findall(r"[a-z0-9]+", name.lower())) for name in members)
    names = distinct(
        ["header", *(w if w[:1].isalpha() else f"field_{w}".rstrip("_") for w in words)]
    )[1:]
    lines = [
        f"{dtype[member].base.name.replace('float16', 'float32')}"
        f"{f'[{np.prod(dtype[member].shape)}]' if dtype[member].shape else ''} {name}"
        for member, name in zip(members, names, strict=True)
    ]

    def messages(sample: Sample) -> Iterator[dict[str, Any]]:
        for record in sample.array().tolist():
            yield {n: np.ravel(v) if np.ndim(v) else v for n, v in zip(names, record, strict=True)}

    title = "".join(re.findall(r"[A-Za-z0-9]+", channel.title()))
    name = f"sensorloop_msgs/msg/Record{title}{zlib.crc32(str(lines).encode()):08X}"
    return _conversion(name, messages, definition="\n".join(lines))


def _string(sample: Sample) -> Iterator[dict[str, Any]]:
    try:
        yield {"data": str(sample.payload, "utf-8")}
    except UnicodeDecodeError:
        raise DecodeError(f"{sample.channel}: the payload is no text") from None


def _bytes(sample: Sample) -> Iterator[dict[str, Any]]:
    yield {"layout": Fields(dim=[], data_offset=0), "data": _payload(sample)}
