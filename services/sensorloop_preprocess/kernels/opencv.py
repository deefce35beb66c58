"""The formulas that are faster on a CPU for a whole picture, most of them in OpenCV."""

from collections.abc import Callable

import cv2

from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.expansion import expand_colour
from sensorloop_preprocess.kernels.pixels import Array

_BAYER_CODES = {
    (0, 0): cv2.COLOR_BayerRGGB2BGR,
    (0, 1): cv2.COLOR_BayerGRBG2BGR,
    (1, 0): cv2.COLOR_BayerGBRG2BGR,
    (1, 1): cv2.COLOR_BayerBGGR2BGR,
}


def _shift(out: Array, picture: Array, by: tuple[int, int]) -> None:
    (down, right), (height, width) = by, picture.shape[:2]
    kept = picture[max(down, 0) : height + min(down, 0), max(right, 0) : width + min(right, 0)]
    borders = max(-down, 0), max(down, 0), max(-right, 0), max(right, 0)
    cv2.copyMakeBorder(kept, *borders, cv2.BORDER_REFLECT_101, out)


def _resize(out: Array, picture: Array, box: tuple[int, ...], fill: int) -> None:
    top, left, height, width = box
    out[:top] = out[top + height :] = out[:, :left] = out[:, left + width :] = fill
    cv2.resize(picture, (width, height), out[top : top + height, left : left + width])


def _expand(out: Array, picture: Array) -> None:
    if picture.ndim == 3:
        expand_colour(out, picture)
    else:
        cv2.pyrUp(picture, out, out.shape[::-1])


def _nv12(out: Array, picture: Array) -> None:
    height, width = picture.shape[:2]
    colour = picture if picture.ndim == 3 else cv2.cvtColor(picture, cv2.COLOR_GRAY2BGR)
    cv2.cvtColor(colour, cv2.COLOR_BGR2YUV_I420, out)
    u, v = out[height:].reshape(2, height // 2, width // 2).copy()
    cv2.merge([u, v], out[height:].reshape(height // 2, width // 2, 2))


INSTEAD_OF: dict[Callable[..., None], Callable[..., object]] = {
    formulas.demosaic: lambda out, mosaic, red_at: cv2.cvtColor(mosaic, _BAYER_CODES[red_at], out),
    formulas.shift: _shift,
    formulas.resize: _resize,
    formulas.reduce: lambda out, picture: cv2.pyrDown(picture, out),
    formulas.expand: _expand,
    formulas.subtract: lambda out, a, b: cv2.subtract(a, b, out, dtype=cv2.CV_16S),
    formulas.nv12: _nv12,
}
