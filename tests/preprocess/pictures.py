"""Pictures to work on, and ways to compare them."""

import cv2
import numpy as np

from sensorloop import Calibration, Channel
from sensorloop_preprocess import Preprocessor

CPU = Preprocessor("cpu")
LENSES = {
    "brown-conrady": (-0.28, 0.09, 0.002, -0.001, 0.01),
    "rational": (0.4, -0.1, 0.001, 0.002, 0.01, 0.7, -0.05, 0.02),
    "fisheye": (0.05, -0.02, 0.01, -0.003),
}


def scene(width=200, height=120, seed=0):
    """Soft shading with sharp, coloured boxes."""
    random = np.random.default_rng(seed)
    shading = random.integers(60, 200, (5, 7, 3), np.uint8)
    picture = cv2.resize(shading, (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(width * height // 600):
        x, y = random.integers(width), random.integers(height)
        picture[y : y + random.integers(4, 24), x : x + random.integers(4, 24)] = random.integers(
            20, 235, 3
        )
    return picture


def static(*shape, seed=0):
    """The hardest picture for anything that rounds."""
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def noisy(picture, sigma, seed=0):
    noise = np.random.default_rng(seed).normal(0, sigma, picture.shape)
    return np.clip(np.rint(picture + noise), 0, 255).astype(np.uint8)


def exposed(picture, factor):
    return np.clip(np.rint(picture * factor), 0, 255).astype(np.uint8)


def camera(picture, model="brown-conrady", name="front", distortion=None, **fields):
    height, width = picture.shape[:2]
    intrinsics = (0.8 * width, 0.82 * width, width / 2 + 0.3, height / 2 - 0.4)
    lens = Calibration((1, 0, 2), (), intrinsics, model, distortion or LENSES[model])
    fields = {"encoding": "bgr8" if picture.ndim == 3 else "mono8"} | fields
    return Channel(name, width=width, height=height, calibration=lens, **fields)


def matrix_of(channel):
    fx, fy, cx, cy = channel.calibration.intrinsics
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def through(chain, *frames, channel=None, output="picture"):
    return CPU.stream(chain, channel).process(*frames)[output]


def worst(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).max()


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 1e-9))
