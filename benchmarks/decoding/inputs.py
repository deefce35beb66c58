"""Real data where SENSORLOOP_TEST_DATA names it, and else generated."""

import os
import struct
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import cantools.database
import numpy as np
from numpy.typing import NDArray
from rosbags.typesys import Stores, get_typestore

from sensorloop import Channel, Schema, layouts

PACKAGES = {"Odometry": "nav_msgs", "TFMessage": "tf2_msgs"}
TRANSFORMS, POINTS = 8, 100_000


def ros(label: str, encoding: str, count: int) -> tuple[Channel, list[bytes], Callable[..., Any]]:
    """Messages of random numbers, and the function with which rosbags reads them."""
    ros1, random = encoding == "ros1", np.random.default_rng(0)
    store: Any = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    name = f"{PACKAGES.get(label, 'sensor_msgs')}/msg/{label}"

    def made(description: Any) -> Any:
        shape, what = description
        if shape == 1:
            return {"string": "base_link", "float64": random.random()}.get(what[0], 0)
        if shape == 2:
            return store.types[what](*(made(field) for _, field in store.fielddefs[what][1]))
        if what[0][0] == 1:
            return random.random(what[1]).astype(what[0][1][0])
        return [made(what[0]) for _ in range(TRANSFORMS)]

    messages = [made((2, name)) for _ in range(min(count, 500))]
    if label == "Image":
        vars(messages[0]).update(height=1080, width=1920, step=3 * 1920, encoding="bgr8")
        messages[0].data = random.integers(0, 256, 1080 * 1920 * 3, np.uint8)
    if label == "PointCloud2":
        field = store.types["sensor_msgs/msg/PointField"]
        fields = [field(axis, 4 * n, 7, 1) for n, axis in enumerate(layouts.POINT.names or ())]
        vars(messages[0]).update(height=1, width=POINTS, point_step=16, row_step=16 * POINTS)
        messages[0].fields, messages[0].data = (
            fields,
            random.random(4 * POINTS, np.float32).view(np.uint8),
        )
    write = store.serialize_ros1 if ros1 else store.serialize_cdr
    read = store.deserialize_ros1 if ros1 else store.deserialize_cdr
    payloads = [bytes(write(message, name)) for message in messages] * (count // len(messages))
    text, _ = store.generate_msgdef(name, ros_version=1 if ros1 else 2)
    schema = Schema(name, "ros1msg" if ros1 else "ros2msg", text.encode())
    return Channel("topic", encoding, schema=schema), payloads, partial(read, typename=name)


def can() -> tuple[bytes, NDArray[Any]]:
    """A DBC, and frames that it defines: those of a Toyota's radar, or random ones."""
    if folder := _real():
        text = (folder / "can/dbc/toyota_adas.dbc").read_bytes()
        ids, data = (
            np.load(folder / f"comma2k19_rav4/CAN/raw_can/{n}.npy") for n in ("address", "data")
        )
    else:
        signals = "".join(f' SG_ S{n} : {10 * n}|10@1- (0.5,1) [0|0] "" E\n' for n in range(6))
        text = (
            'VERSION ""\n' + "".join(f"BO_ {n} M{n}: 8 E\n{signals}" for n in range(32))
        ).encode()
        random = np.random.default_rng(0)
        ids, data = random.integers(0, 32, 50_000), random.integers(0, 1 << 63, 50_000)
    frames = np.zeros(len(ids), layouts.CAN)
    frames["id"], frames["length"], frames["data"] = ids, 8, data.view(np.uint8).reshape(-1, 8)
    database: Any = cantools.database.load_string(text.decode(), "dbc", strict=False)
    return text, frames[np.isin(ids, [message.frame_id for message in database.messages])]


def velodyne() -> list[bytes]:
    if folder := _real():
        return _datagrams(folder / "pcap/velodyne/sample_velodyne_vlp16_gps.pcap", 2368) * 20
    beams = struct.pack("<HB", 5000, 50) * 32
    blocks = [struct.pack("<2H", 0xEEFF, n * 40 % 36000) + beams for n in range(12 * 6000)]
    tails = (struct.pack("<I2B", n * 1327, 0x37, 0x22) for n in range(6000))
    return [b"".join(blocks[12 * n : 12 * n + 12]) + tail for n, tail in enumerate(tails)]


def ouster() -> tuple[str, list[bytes]] | None:
    """The sensor's metadata, and its one real frame under 20 numbers."""
    if not (folder := _real()):
        return None
    stem = folder / "pcap/ouster/OS-0-32-U1_v2.2.0_1024x10"
    frame = _datagrams(Path(f"{stem}.pcap"), 7502)
    packets = [data[:2] + struct.pack("<H", n) + data[4:] for n in range(20) for data in frame]
    return Path(f"{stem}.json").read_text(), packets


def _real() -> Path | None:
    return Path(folder) if (folder := os.environ.get("SENSORLOOP_TEST_DATA")) else None


def _datagrams(path: Path, port: int) -> list[bytes]:
    dpkt: Any = import_module("dpkt")
    with path.open("rb") as file:
        found = [dpkt.ethernet.Ethernet(data).data.data for _, data in dpkt.pcap.Reader(file)]
    return [udp.data for udp in found if udp.dport == port]
