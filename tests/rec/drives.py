"""What several tests write and compare."""

from fractions import Fraction
from functools import cache

import av
import numpy as np

from sensorloop import Flag, Recording

KEY = bytes(range(32))
MS = 10**6
GOP = 10


@cache
def video():
    """40 H.264 packets, and whether each is a keyframe. Picture `n` is grey at level `5 * n`."""
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 32, 32, "yuv420p", Fraction(1, 10)
    codec.options = {"tune": "zerolatency", "qp": "5", "x264-params": f"keyint={GOP}:scenecut=0"}
    pictures = (np.full((32, 32, 3), 5 * n, np.uint8) for n in range(40))
    frames = (av.VideoFrame.from_ndarray(picture, "bgr24") for picture in pictures)
    return [(bytes(p), p.is_keyframe) for frame in frames for p in codec.encode(frame)]


def picture_number(sample):
    return round(sample.array().mean() / 5)


def drive(out, between=lambda n: None):
    """A calibration that is sent once, and then a picture and an IMU reading each millisecond."""
    out.channel("calibration", encoding="raw", latched=True).send(b"K", time_ns=-5 * MS)
    camera = out.channel("camera", encoding="h264", width=32, height=32)
    imu = out.channel("imu", encoding="raw")
    for n, (packet, keyframe) in enumerate(video()):
        between(n)
        camera.send(packet, time_ns=n * MS, flags=Flag.KEYFRAME * keyframe)
        imu.send(b"reading %d" % n * 8, time_ns=n * MS, missed=2 * (n == 17))


def everything(path, key=None, **bounds):
    """All that is stored of each sample."""
    return [(*s[:7], bytes(s.payload)) for s in Recording(path, key).samples(**bounds)]


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << offset % 8]))
