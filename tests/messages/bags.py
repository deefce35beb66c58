"""ROS messages that rosbags serializes, and samples without a bus or a file."""

from functools import cache

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from sensorloop import Channel, Schema
from sensorloop.batch import SIZE, TIME, Batch, new_rows
from sensorloop.sample import Unpacker

SCAN = {
    "velodyne_msgs/msg/VelodyneScan": "std_msgs/Header header\nVelodynePacket[] packets",
    "velodyne_msgs/msg/VelodynePacket": "builtin_interfaces/Time stamp\nuint8[1206] data",
}


@cache
def store(encoding="cdr"):
    types = get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_HUMBLE)
    for name, text in SCAN.items():
        types.register(get_types_from_msg(text, name))
    return types


def make(name, /, **fields):
    """A ROS 2 message of sensor_msgs, or of the package in its name."""
    kind = store().types[name.replace("/", "/msg/") if "/" in name else f"sensor_msgs/msg/{name}"]
    if "header" in kind.__dataclass_fields__:
        stamp = make("builtin_interfaces/Time", sec=1, nanosec=2)
        fields["header"] = make("std_msgs/Header", stamp=stamp, frame_id="sensor")
    return kind(**fields)


def serialized(message):
    return bytes(store().serialize_cdr(message, message.__msgtype__))


def channel_for(message, name="topic", **fields):
    text, _ = store().generate_msgdef(message.__msgtype__, ros_version=2)
    schema = Schema(message.__msgtype__, "ros2msg", text.encode())
    return Channel(name, "cdr", schema=schema, **fields)


def image(pixels, encoding, padding=0, big=False):
    rows = pixels.reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)))
    height, width = pixels.shape[:2]
    layout = {"height": height, "width": width, "step": rows.shape[1], "is_bigendian": big}
    return make("Image", encoding=encoding, data=rows.ravel(), **layout)


def cloud(points):
    numbers = {"float32": 7, "uint16": 4}
    fields = [
        make("PointField", name=name, offset=offset, datatype=numbers[member.name], count=1)
        for name, (member, offset) in points.dtype.fields.items()
    ]
    height, width = np.atleast_2d(points).shape
    steps = {"point_step": points.itemsize, "row_step": points.itemsize * width}
    data = points.ravel().view(np.uint8)
    shape = {"height": height, "width": width, "is_bigendian": False, "is_dense": True}
    return make("PointCloud2", fields=fields, data=data, **steps, **shape)


def imu(accel, gyro=(0, 0, 0), oriented=True):
    def vector(numbers):
        return make("geometry_msgs/Vector3", **dict(zip("xyz", numbers, strict=True)))

    return make(
        "Imu",
        orientation=make("geometry_msgs/Quaternion", x=0, y=0, z=0, w=1),
        orientation_covariance=np.full(9, 0.0 if oriented else -1.0),
        angular_velocity=vector(gyro),
        angular_velocity_covariance=np.zeros(9),
        linear_acceleration=vector(accel),
        linear_acceleration_covariance=np.arange(9.0),
    )


def batch_of(channel, payloads, times_ns=0):
    rows = new_rows(len(payloads))
    rows[:, SIZE], rows[:, TIME] = list(map(len, payloads)), times_ns
    return Batch.packed(channel, rows, memoryview(b"".join(payloads)))


def samples_of(channel, payloads, times_ns=0):
    return list(Unpacker().samples(batch_of(channel, payloads, times_ns)))


def sample_of(message):
    return samples_of(channel_for(message), [serialized(message)])[0]


def topics_in(path):
    """Of a ROS 1 bag: each topic's channel and payloads, and what rosbags makes of them."""
    with AnyReader([path]) as bag:
        for topic in bag.connections:
            payloads = [bytes(data) for _, _, data in bag.messages([topic])]
            name = topic.msgtype.replace("/msg/", "/")
            schema = Schema(name, "ros1msg", topic.msgdef.data.encode())
            messages = [bag.deserialize(payload, topic.msgtype) for payload in payloads]
            yield Channel(topic.topic, "ros1", schema=schema), payloads, messages
