"""Publishes a second of a moving bar, drawn straight into the bus's memory, and an IMU."""

import time

import numpy as np

import sensorloop

READING = np.dtype([("accel", "f4", 3), ("gyro", "f4", 3)])
FRAME_NS = 33_333_333

with sensorloop.connect() as loop:
    camera = loop.publisher("front/image", encoding="bgr8", width=640, height=480, rate_hz=30)
    imu = loop.publisher("imu", encoding="struct", kind="imu", dtype=READING, rate_hz=120)
    at_rest = np.zeros(4, READING)
    at_rest["accel"] = 0, 0, 9.81
    for n in range(30):
        imu.send_many(at_rest, times_ns=n * FRAME_NS + np.arange(-3, 1) * (FRAME_NS // 4))
        with camera.lend(time_ns=n * FRAME_NS) as frame:
            frame[:] = 40
            frame[:, 20 * n : 20 * n + 40] = 0, 200, 255
        time.sleep(FRAME_NS / 1e9)
