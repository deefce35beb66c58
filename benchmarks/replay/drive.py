"""One minute of a car's sensors and a 1080p camera, as ADAS-REC and as MCAP."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from numpy.typing import NDArray

import sensorloop
from sensorloop import layouts
from sensorloop.channel import Channel

SECONDS = 60
CAMERA = Channel("cam0", "bgr8", width=1920, height=1080)
DISTINCT_FRAMES = 4
# Without the real minute: samples a second, and numbers in each.
GENERATED = {"CAN/radar": (170, 7), "CAN/speed": (83, 1), "IMU/accelerometer": (104, 3)}


class Drive(NamedTuple):
    folder: Path
    zero_ns: int
    times_ns: NDArray[np.int64]
    """Of all samples that were written, in order."""
    checksums: NDArray[np.int64]


class Part(NamedTuple):
    """What one run plays."""

    start_s: float = 0
    seconds: float = SECONDS + 1
    camera: bool = True
    rate: float = 1.0
    lockstep: bool = False

    def has(self, since_zero_ns: int, channel: Channel) -> bool:
        within = 0 <= since_zero_ns / 1e9 - self.start_s < self.seconds
        return within and (self.camera or channel is not CAMERA)

    def span_ns(self, drive: Drive) -> tuple[int, int]:
        start_ns = drive.zero_ns + round(self.start_s * 1e9)
        return start_ns, start_ns + round(self.seconds * 1e9)

    def expected(self, drive: Drive) -> tuple[int, int]:
        """How many samples, and the sum of their payloads' CRC32C."""
        start_ns, end_ns = self.span_ns(drive)
        chosen = (start_ns <= drive.times_ns) & (drive.times_ns < end_ns)
        return int(chosen.sum()), int(drive.checksums[chosen].sum())


def write(folder: Path, parts: Sequence[Part]) -> Drive:
    """Writes what the parts play as drive.rec and drive.mcap: 7.5 GB each for all of it."""
    everything = sorted(_samples(), key=lambda sample: sample[0])
    zero_ns = everything[0][0]
    samples = [s for s in everything if any(part.has(s[0] - zero_ns, s[1]) for part in parts)]
    with sensorloop.Writer(folder / "drive.rec", seal=False) as out:
        senders = {c.name: out.channel(c) for c in {c.name: c for _, c, _ in samples}.values()}
        for time_ns, channel, payload in samples:
            senders[channel.name].send(payload, time_ns)
    with (folder / "drive.mcap").open("wb") as file:
        mcap = McapWriter(file, compression=CompressionType.NONE)
        mcap.start()
        ids = {topic: mcap.register_channel(topic, "raw", 0) for topic in senders}
        for time_ns, channel, payload in samples:
            mcap.add_message(ids[channel.name], time_ns, payload, time_ns)
        mcap.finish()  # type: ignore[no-untyped-call]
        os.fsync(file.fileno())
    # ADAS-REC is written past the page cache, and both sides are to read from there.
    with (folder / "drive.rec").open("rb", buffering=0) as file:
        while file.read(1 << 24):
            pass
    return Drive(
        folder,
        zero_ns,
        np.array([time_ns for time_ns, _, _ in samples]),
        np.array([crc32c(payload) for _, _, payload in samples]),
    )


def _samples() -> Iterator[tuple[int, Channel, bytes]]:
    random = np.random.default_rng(0)
    frames = [random.bytes(CAMERA.sample_bytes) for _ in range(DISTINCT_FRAMES)]
    real = Path(os.environ.get("SENSORLOOP_TEST_DATA", "")) / "comma2k19_rav4"
    frame_times, streams = _real(real) if real.is_dir() else _generated(random)
    for number, seconds in enumerate(frame_times):
        yield round(seconds * 1e9), CAMERA, frames[number % DISTINCT_FRAMES]
    for name, (times, values) in streams.items():
        records = {"dtype": values.dtype} if values.dtype.names else {}
        channel = Channel.of(name, encoding="struct" if records else "raw", **records)
        for seconds, value in zip(times, values, strict=True):
            yield round(seconds * 1e9), channel, value.tobytes()


Streams = dict[str, tuple[NDArray[np.float64], NDArray[Any]]]


def _real(folder: Path) -> tuple[NDArray[np.float64], Streams]:
    streams = {
        str(path.parent.relative_to(folder)): (np.load(path.with_name("t.npy")), np.load(path))
        for path in sorted(folder.glob("*/*/value.npy"))
    }
    times, ids, data = (np.load(folder / f"CAN/raw_can/{n}.npy") for n in ("t", "address", "data"))
    streams["CAN/raw_can"] = times, _can(ids, data.view(np.uint8).reshape(-1, 8))
    return np.load(folder / "global_pose/frame_times.npy"), streams


def _generated(random: np.random.Generator) -> tuple[NDArray[np.float64], Streams]:
    streams: Streams = {
        name: (np.arange(SECONDS * hz) / hz, random.random((SECONDS * hz, width)))
        for name, (hz, width) in GENERATED.items()
    }
    # A CAN adapter hands over a few frames at a time, with one stamp.
    times = np.sort(random.uniform(0, SECONDS, SECONDS * 560)).repeat(4)
    data = random.integers(0, 256, (len(times), 8), np.uint8)
    streams["CAN/raw_can"] = times, _can(random.integers(0, 0x800, len(times)), data)
    return np.arange(SECONDS * 20) / 20, streams


def _can(ids: NDArray[Any], data: NDArray[np.uint8]) -> NDArray[np.void]:
    frames = np.zeros(len(ids), layouts.CAN)
    frames["id"], frames["length"], frames["data"] = ids, 8, data
    return frames
