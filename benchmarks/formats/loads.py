"""What the files hold. Each load goes round a pool of payloads that is larger than any chunk."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth
from pyubx2.ubxmessage import UBXMessage
from rosbags.typesys import Stores, get_typestore

from benchmarks.encoder.footage import Clip
from benchmarks.osi.traffic import frames
from benchmarks.recorder.files import checksum
from sensorloop import Channel, Schema, Writer, layouts
from sensorloop.formats.osi_messages import osi_channel
from sensorloop.media.encode import to_jpeg
from sensorloop.media.packets import whole

START_NS = 1_700_000_000 * 10**9
STEP_NS = 250_000
POOL = 50_000


@dataclass(frozen=True)
class Load:
    channel: Channel
    pool: list[bytes]
    count: int = 0

    def of_bytes(self, size: float) -> "Load":
        """With about so many bytes of payload."""
        return replace(self, count=max(1, round(size / np.mean(list(map(len, self.pool))))))

    def payloads(self) -> Iterator[bytes]:
        return islice(cycle(self.pool), self.count)

    def samples(self) -> Iterator[tuple[int, bytes]]:
        return zip(range(START_NS, 1 << 63, STEP_NS), self.payloads(), strict=False)

    def checksum(self) -> int:
        whole, rest = divmod(self.count, len(self.pool))
        return checksum([*[b"".join(self.pool)] * whole, *self.pool[:rest]])

    def record(self, path: Path) -> None:
        pool: Any = self.pool
        if len(set(map(len, pool))) == 1:
            pool = np.frombuffer(b"".join(pool), np.uint8).reshape(len(pool), -1)
        with Writer(path, seal=False) as out:
            sender = out.channel(self.channel)
            for start in range(0, self.count, len(pool)):
                some = pool[: self.count - start]
                sender.send_many(some, START_NS + STEP_NS * np.arange(start, start + len(some)))


def _walk(columns: int, seed: int = 0) -> np.typing.NDArray[np.float64]:
    """Signals that wander, with three decimals."""
    return np.random.default_rng(seed).normal(0, 0.1, (POOL, columns)).cumsum(axis=0).round(3)


def _ros(name: str, topic: str, pool: list[bytes]) -> Load:
    definition = get_typestore(Stores.ROS2_HUMBLE).generate_msgdef(name, ros_version=2)[0]
    return Load(Channel(topic, "cdr", schema=Schema(name, "ros2msg", definition.encode())), pool)


@cache
def images() -> Load:
    """sensor_msgs/Image of 1280x720, with a sensor's noise of one level."""
    types, name = get_typestore(Stores.ROS2_HUMBLE), "sensor_msgs/msg/Image"
    scenes = Clip.make((1280, 720)).scenes
    scenes = np.minimum(scenes, 254) + np.random.default_rng(0).integers(0, 2, scenes.shape, "u1")
    header = types.types["std_msgs/msg/Header"](
        types.types["builtin_interfaces/msg/Time"](0, 0), ""
    )
    messages = (types.types[name](header, 720, 1280, "bgr8", 0, 3840, s.ravel()) for s in scenes)
    return _ros(name, "/camera", [bytes(types.serialize_cdr(m, name)) for m in messages])


@cache
def twists() -> Load:
    """geometry_msgs/Twist, of 52 bytes."""
    return _ros("geometry_msgs/msg/Twist", "/twist", [b"\0\1\0\0" + r.tobytes() for r in _walk(6)])


@cache
def datagrams() -> Load:
    """As large as a Velodyne's."""
    addresses = {"udp_source": "10.0.0.1:2368", "udp_destination": "10.0.0.2:2368"}
    rows = np.random.default_rng(0).integers(0, 255, (POOL // 10, 1206), np.uint8)
    return Load(Channel("lidar", "raw", metadata=addresses), [row.tobytes() for row in rows])


@cache
def can_frames() -> Load:
    records, chance = np.zeros(POOL, layouts.CAN), np.random.default_rng(0)
    records["id"], records["length"] = chance.integers(0, 0x800, POOL), chance.choice([4, 8], POOL)
    records["data"] = chance.integers(0, 256, (POOL, 8)) * (
        np.arange(8) < records["length"][:, None]
    )
    channel = Channel("can0", "struct", kind="can", dtype=layouts.CAN)
    return Load(channel, [record.tobytes() for record in records])


@cache
def signals() -> Load:
    """Eight doubles."""
    dtype = np.dtype([(f"signal{n}", "<f8") for n in range(8)])
    return Load(Channel("signals", "struct", dtype=dtype), [row.tobytes() for row in _walk(8)])


@cache
def fixes() -> Load:
    """UBX NAV-PVT, all of one epoch."""
    messages = (UBXMessage("NAV", "NAV-PVT", 0, lat=a, lon=b) for a, b in _walk(2)[:2000].tolist())
    return Load(Channel("gnss", "raw"), [message.serialize() for message in messages])


@cache
def truths() -> Load:
    """Ground truth of 50 vehicles, all at one time."""
    parsed = [GroundTruth.FromString(frame) for frame in frames(50, 200)]
    for frame in parsed:
        frame.timestamp.Clear()
    return Load(osi_channel("truth", GroundTruth), [frame.SerializeToString() for frame in parsed])


@cache
def jpegs() -> Load:
    pool = [to_jpeg(scene, 90) for scene in Clip.make((1280, 720)).scenes]
    return Load(Channel("camera", "jpeg"), pool)


@cache
def packets() -> Load:
    """H.264 of 1280x720 with a keyframe first, as it comes out of an MP4 file."""
    with tempfile.TemporaryDirectory() as folder:
        with av.open(path := f"{folder}/a.mp4", "w") as out:
            stream = out.add_stream("libx264", 30, {"bf": "0", "qp": "18", "preset": "ultrafast"})
            stream.codec_context.width, stream.codec_context.height = 1280, 720
            for scene in Clip.make((1280, 720)).scenes:
                out.mux(stream.encode(av.VideoFrame.from_ndarray(scene, "bgr24")))
            out.mux(stream.encode(None))
        with av.open(path) as video:
            some = (packet for packet in video.demux() if packet.size)
            pool = list(map(bytes, whole(video.streams.video[0], some)))
    return Load(Channel("camera", "h264", width=1280, height=720), pool)
