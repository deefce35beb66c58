"""Stages that move pixels: undistortion and resizing."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Calibration, Channel
from sensorloop.errors import InvalidError
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.pixels import OUTSIDE, Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.lens import Lens
from sensorloop_preprocess.stages.stage import Stage, reframed

Map = NDArray[Any]
"""For each pixel of a result, a row or a column of the source."""


class Picker:
    """Takes the pixels that are nearest to given places, and black for places outside."""

    def __init__(self, on: Processor, source: Channel, rows: Map, columns: Map) -> None:
        rows, columns = np.rint(rows).astype(np.int32), np.rint(columns).astype(np.int32)
        inside = (rows >= 0) & (rows < source.height) & (columns >= 0) & (columns < source.width)
        places = np.where(inside, rows * source.width + columns, OUTSIDE)
        self._on, self._places = on, on.constant(places)

    def __call__(self, picture: Array) -> Array:
        out = self._on.empty((*self._places.shape, *picture.shape[2:]), picture.dtype)
        return self._on.run(formulas.pick, out, picture, self._places)


class Undistort(Stage):
    def __init__(self, on: Processor, source: Channel, lens: Lens, view: str, exact: bool) -> None:
        matrix, columns, rows = _maps(lens, (source.width, source.height), view)
        pinhole = (source.calibration or Calibration())._replace(
            intrinsics=matrix[(0, 1, 0, 1), (0, 1, 2, 2)].tolist(),
            distortion_model="",
            distortion=(),
        )
        super().__init__(on, replace(source, calibration=pinhole))
        self._picker = Picker(on, source, rows, columns) if exact else None
        if not exact:
            (top, upright), (left, across) = (
                _steps(rows, source.height),
                _steps(columns, source.width),
            )
            shares = _in_255ths([row * column for row in upright for column in across])
            self._table = on.constant(top * source.width + left), on.constant(shares)

    def __call__(self, picture: Array) -> Array:
        if self._picker:
            return self._picker(picture)
        formula = formulas.remap if picture.dtype == np.uint8 else formulas.remap_deep
        return self._make(formula, picture, *self._table)


def _maps(lens: Lens, size: tuple[int, int], view: str) -> tuple[NDArray[Any], Map, Map]:
    """The new camera matrix, and the columns and rows that its pixels come from."""
    fx, fy, cx, cy = lens.intrinsics
    old = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    new: Any = old
    distortion, kept, level = (
        np.array(lens.distortion or [0.0] * 4),
        float(view == "all"),
        np.eye(3),
    )
    if lens.model == "fisheye":
        if view != "same":
            estimate = cv2.fisheye.estimateNewCameraMatrixForUndistortRectify
            new = estimate(old, distortion, size, level, balance=kept)
        maps = cv2.fisheye.initUndistortRectifyMap(old, distortion, level, new, size, cv2.CV_32FC1)
    else:
        if view != "same":
            new, _ = cv2.getOptimalNewCameraMatrix(old, distortion, size, kept)
        maps = cv2.initUndistortRectifyMap(old, distortion, level, new, size, cv2.CV_32FC1)
    if not (np.isfinite(new).all() and min(new[0, 0], new[1, 1]) > 0):
        raise InvalidError(f"{lens.origin} gives no camera matrix for the view {view!r}")
    columns, rows = (
        np.clip(np.nan_to_num(one, nan=-2), -2, side + 1)
        for one, side in zip(maps, size, strict=True)
    )
    return new, columns, rows


def _steps(places: Map, size: int) -> tuple[Map, list[Map]]:
    """The first of two pixels to blend, and their shares. What is left over is black."""
    first = np.clip(np.floor(places), 0, size - 2)
    return first.astype(np.int32), [np.maximum(1 - np.abs(places - first - n), 0) for n in (0, 1)]


def _in_255ths(shares: list[Map]) -> Map:
    """Four, as the bytes of a word. Those that lose most by rounding down make up the total."""
    exact = 255 * np.array(shares, np.float32)
    wholes = exact.astype(np.uint8)
    losses = exact - wholes
    short = np.rint(losses.sum(axis=0)).astype(np.uint8)
    for n, loss in enumerate(losses):
        ahead = (losses[:n] >= loss).sum(0, np.uint8) + (losses[n + 1 :] > loss).sum(0, np.uint8)
        wholes[n] += ahead < short
    return np.asarray(cv2.merge(list(wholes)).view("<u4")[..., 0])


class Resize(Stage):
    def __init__(
        self, on: Processor, source: Channel, settings: PreprocessChain.Resize, exact: bool
    ) -> None:
        width, height = size = settings.width, settings.height
        if settings.letterbox:
            factor = min(width / source.width, height / source.height)
            width, height = (max(round(side * factor), 1) for side in (source.width, source.height))
        top, left = (settings.height - height) // 2, (settings.width - width) // 2
        sx, sy = width / source.width, height / source.height
        dx, dy = left + (sx - 1) / 2, top + (sy - 1) / 2
        super().__init__(on, reframed(source, *size, (sx, sy), (dx, dy)))
        self._box, self._fill = (top, left, height, width), settings.fill
        self._picker = None
        if exact:
            rows = _nearest(np.arange(settings.height) - top, source.height, height)
            columns = _nearest(np.arange(settings.width) - left, source.width, width)
            self._picker = Picker(on, source, rows[:, None], columns)

    def __call__(self, picture: Array) -> Array:
        if self._picker:
            return self._picker(picture)
        return self._make(formulas.resize, picture, self._box, self._fill)


def _nearest(indices: Map, old: int, new: int) -> Map:
    return np.asarray((2 * indices + 1) * old // (2 * new))
