"""Checking samples: each is what was sent, and each loss is counted in a gap."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
from osi3.osi_sensordata_pb2 import SensorData

from benchmarks.recovery.witness import LEAST_PSNR_DB, STEP, check_gaps
from benchmarks.soak.member import Failure
from benchmarks.soak.vehicle import ENCODED, RADAR, TENSOR, TRUTH, Load
from sensorloop import DecodeError, Recording, Sample
from sensorloop.formats.osi_messages import nanoseconds
from sensorloop.rec.format import crc32c
from sensorloop.rec.verify import verify
from sensorloop_sim.highway import STEP_NS

# Of 255. The temporal filter trails behind the picture.
TENSOR_TOLERANCE = 6


class Ledger:
    """One reader's account of its channels."""

    def __init__(self, load: Load, lossless: bool, decoding: bool = True) -> None:
        self._load, self._lossless, self._decoding = load, lossless, decoding
        self.first: dict[str, int] = {}
        self.last: dict[str, int] = {}
        self._checksums: dict[tuple[str, int], int] = {}

    def note(self, sample: Sample) -> None:
        if sample.missed and self._lossless:
            raise Failure(f"{sample.channel}: {sample.missed} missed before {sample.sequence}")
        self.first.setdefault(sample.channel, sample.sequence)
        check_gaps(self.last, sample)
        self.check(sample)

    def check(self, sample: Sample) -> None:
        try:
            right = self._is_right(sample)
        except DecodeError:
            # Video after a gap, until its next keyframe.
            right = not self._lossless
        if not right:
            raise Failure(f"{sample.channel}: sample {sample.sequence} is not what was sent")

    def _is_right(self, sample: Sample) -> bool:
        name, number = sample.channel, sample.sequence
        if name == RADAR:
            measured = SensorData.FromString(bytes(sample.payload)).last_measurement_time
            return nanoseconds(measured) == sample.time_ns == number * STEP_NS
        if name == TRUTH:
            return nanoseconds(sample.message().timestamp) == sample.time_ns == number * STEP_NS
        # A replay puts a prefix before a sensor's name, and the guest's camera is the first again.
        source = name.removesuffix(ENCODED).removesuffix(TENSOR).rpartition("/")[2]
        sensor = self._load.sensors.get(source) or self._load.sensors["cam0"]
        if name.startswith(source) and sample.time_ns != sensor.time_ns(number):
            return False
        if name.endswith(source):
            if (key := (source, number % sensor.cycle)) not in self._checksums:
                self._checksums[key] = crc32c(sensor.payload(number).tobytes())
            return crc32c(sample.payload) == self._checksums[key]
        if not self._decoding:
            return True
        sent = sensor.payload(number)[::STEP, ::STEP].copy()
        if name.endswith(ENCODED):
            return cv2.PSNR(sample.array()[::STEP, ::STEP].copy(), sent) >= LEAST_PSNR_DB
        colour = sample.array().mean(axis=(0, 2, 3))[::-1] * 255
        return np.allclose(colour, cv2.mean(sent)[:3], rtol=0, atol=TENSOR_TOLERANCE)


def unaccounted(
    sent: Mapping[str, int], received: Counter[str], missed: Counter[str]
) -> dict[str, int]:
    """By channel, how many samples have neither come nor been counted as lost."""
    open_counts = {name: count - received[name] - missed[name] for name, count in sent.items()}
    return {name: count for name, count in open_counts.items() if count}


def audit(path: Path, load: Load) -> Ledger:
    """Reads a recording, which has to be whole, sealed and without a gap."""
    report, ledger = verify(path), Ledger(load, lossless=True, decoding=False)
    if report.problems or not report.sealed:
        raise Failure(report.problems[0].message if report.problems else f"{path} has no seal")
    try:
        with Recording(path) as recording:
            for sample in recording.samples():
                ledger.note(sample)
            if recording.interruptions() or any(total.missed for total in recording.summary()):
                raise Failure("it has a gap")
        if not ledger.last:
            raise Failure("it is empty")
    except AssertionError as error:
        raise Failure(f"the recording {path.name}: {error}") from None
    return ledger
