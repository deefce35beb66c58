"""What a trigger costs a recorder that writes as fast as it can, beside the same without one."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.query import inputs
from sensorloop import Channel, Recording
from sensorloop.batch import SIZE, TIME, Batch, new_rows
from sensorloop.v1.recorder_pb2 import RecordJob
from sensorloop_recorder.recorder import Recorder
from sensorloop_runtime.config import RecorderConfig

FRAMES, READINGS = 300, 50
CAMERA = Channel("camera", "bgr8", width=1920, height=1080)
TRIGGERS = ["imu.accel.x < -4", "any(truth.objects.distance < 10)"]


def _batch(channel: Channel, payloads: list[bytes], first_ms: int) -> Batch:
    rows = new_rows(len(payloads))
    rows[:, SIZE], rows[:, TIME] = (
        list(map(len, payloads)),
        (first_ms + np.arange(len(rows))) * 10**6,
    )
    return Batch.packed(channel, rows, memoryview(b"".join(payloads)))


def frames_a_second(folder: Path, triggers: list[str]) -> float:
    """Each frame comes with ground truth and with IMU readings."""
    imu, truth, picture = (
        inputs.imu(FRAMES * READINGS),
        inputs.osi(FRAMES),
        bytes(CAMERA.sample_bytes),
    )
    readings = imu.payloads.reshape(FRAMES, READINGS)
    steps = [
        [
            _batch(CAMERA, [picture], n * READINGS),
            _batch(truth.channel, [truth.payloads[n]], n * READINGS),
            _batch(imu.channel, [reading.tobytes() for reading in readings[n]], n * READINGS),
        ]
        for n in range(FRAMES)
    ]
    with closing(Recorder(folder, RecorderConfig())) as recorder:
        session = recorder.open("drive", RecordJob(mark_when=triggers))
        started = time.perf_counter()
        for batches in steps:
            session.write(batches)
        session.writer.flush()
        seconds = time.perf_counter() - started
        recorder.finish(session)
        if {mark.name for mark in Recording(recorder.library.folder("drive")).marks} != set(
            triggers
        ):
            raise AssertionError("a trigger has set no mark")
    return FRAMES / seconds
