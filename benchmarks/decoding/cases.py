"""Both sides start from payloads in memory. Ours also makes the `Sample`s that it needs."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

import cantools.database
import numpy as np

import sensorloop
from benchmarks.decoding import inputs
from benchmarks.rows import Case, Row, against_best
from sensorloop import Channel, Sample, Schema, layouts
from sensorloop.batch import SIZE, TIME, Batch, new_rows
from sensorloop.lidar.streams import udp_channel
from sensorloop.messages.tables import tables
from sensorloop.sample import Unpacker

ROUNDS = 5
BATCH_SAMPLES = 4096
Run = Callable[[], Iterable[Any]]


def ros_messages(name: str) -> Iterator[Row]:
    for label, encoding, count in (
        ("Imu", "cdr", 20_000),
        ("Odometry", "ros1", 20_000),
        ("TFMessage", "cdr", 4000),
    ):
        channel, payloads, theirs = inputs.ros(label, encoding, count)
        samples = partial(_samples, _batches(channel, payloads))
        path = {"Imu": "linear_acceleration.z", "Odometry": "pose.pose.position.x"}.get(label)
        read = attrgetter(path) if path else lambda tf: tf.transforms[-1].transform.rotation.w
        yield _compare(
            f"{name}, {label} as {encoding}",
            count,
            lambda: map(read, map(Sample.message, samples())),  # noqa: B023
            lambda: map(read, map(theirs, payloads)),  # noqa: B023
            "rosbags",
        )


def ros_columns(name: str) -> Iterator[Row]:
    channel, payloads, theirs = inputs.ros("Imu", "cdr", 50_000)
    batches, paths = _batches(channel, payloads), [f"angular_velocity.{axis}" for axis in "xyz"]

    def ours(names: list[str] | None) -> Iterator[Any]:
        found = [table.columns for batch in batches for table in tables(batch, names)]
        return (np.concatenate([columns[path] for columns in found]) for path in paths)

    def peer() -> Any:
        return np.array(list(map(attrgetter(*paths), map(theirs, payloads)))).T

    yield _compare(name, len(payloads), partial(ours, None), peer, "rosbags")
    yield _compare(f"{name}, three fields", len(payloads), partial(ours, paths), peer, "rosbags")


def ros_arrays(name: str) -> Iterator[Row]:
    def picture(image: Any) -> Any:
        return image.data.reshape(image.height, image.width, 3)

    def points(cloud: Any) -> Any:
        names, offsets = zip(*((field.name, field.offset) for field in cloud.fields), strict=True)
        layout = {"names": names, "offsets": offsets, "formats": ["<f4"] * len(names)}
        return cloud.data.view(np.dtype(layout | {"itemsize": cloud.point_step}))  # type: ignore[call-overload]

    for label, view in ("Image", picture), ("PointCloud2", points):
        channel, (payload,), theirs = inputs.ros(label, "cdr", 1)
        samples, payloads = (
            list(_samples(_batches(channel, [payload]))) * 5000,
            [memoryview(payload)] * 5000,
        )
        yield _compare(
            f"{name}, {label}",
            5000,
            partial(map, Sample.array, samples),
            lambda: map(view, map(theirs, payloads)),  # noqa: B023
            "rosbags and NumPy",
            same=lambda ours, peer: np.array_equal(next(iter(ours)), next(iter(peer))),
        )


def can_signals(name: str) -> Iterator[Row]:
    text, frames = inputs.can()
    channel = Channel("can", "struct", dtype=layouts.CAN, schema=Schema("car", "dbc", text))
    batches = _batches(channel, frames.view(f"V{frames.itemsize}").tolist())
    database: Any = cantools.database.load_string(text.decode(), "dbc", strict=False)
    decoders = {message.frame_id: message.decode for message in database.messages}
    pairs = list(zip(frames["id"].tolist(), map(bytes, frames["data"]), strict=True))

    def peer() -> Iterator[Any]:
        return (decoders[n](data, False, allow_truncated=True) for n, data in pairs)

    def one_by_one() -> Iterator[Any]:
        return map(Sample.values, _samples(batches))

    def whole() -> Iterator[Any]:
        return (table.columns for batch in batches for table in tables(batch))

    def same(ours: Any, theirs: Any) -> bool:
        totals = [
            math.fsum(
                float(np.sum(values, dtype=float))
                for part in side
                for signal, values in part.items()
                if signal not in (layouts.CAN.names or ())
            )
            for side in (ours, theirs)
        ]
        return math.isclose(*totals)

    yield _compare(name, len(frames), whole, peer, "cantools", same)
    yield _compare(f"{name}, one by one", len(frames), one_by_one, peer, "cantools", same)


def velodyne(name: str) -> Iterator[Row]:
    library: Any = import_module("velodyne_decoder")
    packets = inputs.velodyne()
    batches = _batches(udp_channel("lidar", packets[0], "a:1", "b:2368"), packets, 1_327_000)

    def turns() -> Iterator[Any]:
        decoder = library.StreamDecoder()
        scans = (decoder.decode(n * 0.001327, packet, True) for n, packet in enumerate(packets))
        yield from (scan[1] for scan in scans if scan)
        yield from (scan[1] for scan in [decoder.finish(True)] if scan)

    def each() -> Iterator[Any]:
        decode = library.ScanDecoder().decode
        return (
            decode(library.PacketVector([library.VelodynePacket(0, p)]), True)[1] for p in packets
        )

    def same(ours: Any, theirs: Any) -> bool:
        mine, other = (np.concatenate([c["x"] for c in side]) for side in (ours, theirs))
        return np.array_equal(mine, other)

    peer = "velodyne-decoder"
    yield _compare(name, len(packets), partial(_turns, batches), turns, peer, same)
    yield _compare(
        f"{name}, one by one",
        len(packets),
        lambda: map(Sample.array, _samples(batches)),
        each,
        peer,
        same,
    )


def ouster(name: str) -> Iterator[Row]:
    if not (find_spec("ouster") and (found := inputs.ouster())):
        return
    core: Any = import_module("ouster.sdk.core")
    metadata, packets = found
    info = core.SensorInfo(metadata)
    batches = _batches(
        udp_channel("lidar", packets[0], "a:1", "b:7502", metadata), packets, 1_562_500
    )
    table, layout = core.XYZLutFloat(info, False), core.PacketFormat(info)

    def frames() -> Iterator[Any]:
        frame, batcher, packet = (
            core.LidarFrame(info),
            core.FrameBatcher(info),
            core.LidarPacket(layout),
        )
        packet.host_timestamp = 1
        for data in packets:
            packet.buf[:] = np.frombuffer(data, np.uint8)
            if batcher.batch(packet, frame):
                for ranges in map(frame.field, ("RANGE", "RANGE2")):
                    yield table(ranges)[ranges != 0]

    def same(ours: Any, theirs: Any) -> bool:
        mine, other = np.concatenate([c["x"] for c in ours]), np.concatenate(list(theirs))[:, 0]
        return len(mine) == len(other) and np.allclose(np.sort(mine), np.sort(other), atol=1e-4)

    yield _compare(name, len(packets), partial(_turns, batches), frames, "ouster-sdk", same)


def _batches(channel: Channel, payloads: Sequence[bytes], step_ns: int = 0) -> list[Batch]:
    rows = new_rows(len(payloads))
    rows[:, SIZE], rows[:, TIME] = list(map(len, payloads)), np.arange(len(payloads)) * step_ns
    whole = Batch.packed(channel, rows, memoryview(b"".join(payloads)))
    return [whole.take(slice(n, n + BATCH_SAMPLES)) for n in range(0, len(rows), BATCH_SAMPLES)]


def _samples(batches: list[Batch]) -> Iterator[Sample]:
    return Unpacker().merged(batches, None)


def _turns(batches: list[Batch]) -> Iterator[Any]:
    return map(Sample.array, sensorloop.sweeps(_samples(batches)))


def _equal(ours: Any, peer: Any) -> bool:
    return np.array_equal(list(ours), list(peer))


def _compare(
    case: str,
    count: int,
    ours: Run,
    peer: Run,
    peer_name: str,
    same: Callable[[Any, Any], bool] = _equal,
) -> Row:
    if not same(ours(), peer()):
        raise RuntimeError(f"{case}: the two sides disagree")
    seconds: dict[Run, list[float]] = {ours: [], peer: []}
    for _ in range(ROUNDS):
        for run, times in seconds.items():
            began = time.perf_counter()
            deque(run(), maxlen=0)
            times.append(time.perf_counter() - began)
    mine, theirs = (count / statistics.median(times) for times in seconds.values())
    return against_best(case, "samples/s", mine, {peer_name: theirs})


CASES: dict[str, Case] = {
    "ros-messages": ros_messages,
    "ros-columns": ros_columns,
    "ros-arrays": ros_arrays,
    "can-signals": can_signals,
    "velodyne": velodyne,
    "ouster": ouster,
}
