"""Pictures to encode, and the way back from packets."""

import cv2
import numpy as np

from sensorloop import Channel
from sensorloop.batch import FLAGS, SIZE, Batch, new_rows
from sensorloop.sample import Unpacker
from sensorloop_encoder import Encoder
from sensorloop_runtime.config import EncoderConfig

COLOURS = np.array([(200, 30, 30), (30, 200, 30), (30, 30, 200), (128, 128, 128)], np.uint8)


def scene(n, width=320, height=180):
    """Four colour bars, and a square whose place says which frame this is."""
    picture = np.tile(COLOURS[np.arange(width) * 4 // width], (height, 1, 1))
    picture[40:80, 4 * n : 4 * n + 40] = 255
    return picture


def is_scene(picture, n, **size):
    errors = [np.abs(picture - scene(m, **size).astype(int)).mean() for m in (n, n + 1)]
    return errors[0] < min(4, errors[1])


def noise(shape, dtype=np.uint8, seed=0):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape)


def as_nv12(picture):
    height, width = picture.shape[:2]
    i420 = cv2.cvtColor(picture, cv2.COLOR_BGR2YUV_I420)
    return np.vstack([i420[:height], i420[height:].reshape(2, -1).T.reshape(-1, width)])


def camera(name="cam", encoding="bgr8", width=320, height=180, **fields):
    return Channel(name, encoding, width=width, height=height, **fields)


def samples_of(packets):
    """As a subscriber would have them."""
    unpacker = Unpacker()
    for packet in packets:
        rows = new_rows(1)
        rows[0, [SIZE, FLAGS]] = len(packet.payload), packet.keyframe
        yield from unpacker.samples(Batch(packet.channel, rows, memoryview(packet.payload)))


def decoded(packets):
    return [sample.array() for sample in samples_of(packets)]


def through(encoder, channel, frames, **settings):
    with encoder.stream(channel, settings) as stream:
        return [stream.encode(frame) for frame in frames]


def ramp(count):
    """Packets of grey H.264, of which each picture is 5 brighter than the last."""
    camera = Channel("video", encoding="mono8", width=64, height=64)
    with Encoder(EncoderConfig(backend="software")) as encoder:
        stream = encoder.stream(camera, {"codec": "h264", "gop": 40}, "v")
        return [stream.encode(np.full((64, 64), n * 5 % 250, np.uint8)) for n in range(count)]
