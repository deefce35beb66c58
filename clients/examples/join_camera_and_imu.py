"""Prints each of 30 frames with the IMU reading that goes with it, live or from a replay."""

from itertools import islice

import sensorloop

with sensorloop.connect() as loop:
    for frame, others in islice(loop.join("front/image", ["imu"], max_age_ns=20_000_000), 30):
        reading = others["imu"]
        up = f"{reading.array()['accel'][0, 2]:.2f} m/s²" if reading else "no recent reading"
        print(frame.sequence, frame.array().shape, up)
