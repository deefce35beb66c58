"""A subscriber that checks what the demo's jobs deliver, and that each loss comes as a gap."""

import time
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop import DecodeError, Sample
from sensorloop.formats.osi_messages import nanoseconds

SOURCES = "front/image", "front/labels", "front/depth"
OUTPUTS = (
    *(f"{name}/encoded" for name in SOURCES),
    "truth/front",
    "front/image/preprocessed/tensor",
)
REPLAYED = "replay/front/image/encoded", "replay/imu"
LIVE = tuple(name.removeprefix("replay/") for name in REPLAYED)
KEPT_PICTURES = 600
# Pictures are compared at every eighth pixel of each eighth row.
STEP, LEAST_PSNR_DB = 8, 30


def check_gaps(last: dict[str, int], sample: Sample) -> None:
    """Sequence numbers are dense on all these channels."""
    before, last[sample.channel] = last.get(sample.channel), sample.sequence
    if before is not None and sample.sequence - before - 1 != sample.missed:
        raise AssertionError(
            f"{sample.channel}: {sample.sequence} follows {before}, with a gap of {sample.missed}"
        )


def numbered(sample: Sample) -> Sample:
    """The feed loops a part of its clip: sequence numbers jump at each lap, and times do not."""
    if sample.channel not in REPLAYED:
        return sample
    return sample._replace(sequence=round(sample.time_ns * sample.info.rate_hz / 1e9))


def _fingerprint(sample: Sample) -> int:
    """Of what a replay leaves as it is: the feed's fault shakes the IMU's accelerations."""
    imu = sample.info.kind == "imu"
    return zlib.crc32(sample.array()["gyro"].tobytes() if imu else sample.payload)


class Witness:
    def __init__(self) -> None:
        self.sound: dict[str, tuple[int, float]] = {}
        """By channel: when its last correct sample was published, and when it came."""
        self.missed: defaultdict[str, int] = defaultdict(int)
        self._payloads: set[int] = set()
        self._last: dict[str, int] = {}
        self._pictures: OrderedDict[tuple[str, int], NDArray[Any]] = OrderedDict()

    def watch(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            check_gaps(self._last, numbered(sample))
            self.missed[sample.channel] += sample.missed
            try:
                self._check(sample)
            except DecodeError:
                # Video after a gap, until its next keyframe.
                if not self.missed[sample.channel]:
                    raise
            else:
                self.sound[sample.channel] = sample.publish_ns, time.monotonic()

    def _check(self, sample: Sample) -> None:
        name = sample.channel
        if name in SOURCES:
            self._pictures[name, sample.sequence] = sample.array()[::STEP, ::STEP].copy()
            if len(self._pictures) > KEPT_PICTURES:
                self._pictures.popitem(last=False)
        elif name in LIVE:
            self._payloads.add(_fingerprint(sample))
        if name in (*OUTPUTS, *REPLAYED) and not self._is_right(sample):
            raise AssertionError(f"{name}: sample {sample.sequence} is wrong")

    def _is_right(self, sample: Sample) -> bool:
        if sample.channel == "truth/front":
            measured = SensorData.FromString(bytes(sample.payload)).last_measurement_time
            return nanoseconds(measured) == sample.time_ns
        got = sample.array()
        if sample.channel in REPLAYED:
            return _fingerprint(sample) in self._payloads
        # The picture itself may have been lost with the bus.
        if (sent := self._pictures.get((sample.info.source, sample.sequence))) is None:
            return self.missed[sample.info.source] > 0
        if sample.channel.endswith("/tensor"):
            return bool(
                np.allclose(got.mean(axis=(0, 2, 3))[::-1] * 255, sent.mean((0, 1)), atol=3)
            )
        if sample.info.source.endswith("/image"):
            return cv2.PSNR(got[::STEP, ::STEP].copy(), sent) >= LEAST_PSNR_DB
        return np.array_equal(got[::STEP, ::STEP], sent)
