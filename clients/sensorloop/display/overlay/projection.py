"""Where a camera's picture shows what is around the camera."""

import math

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Calibration
from sensorloop.errors import InvalidError
from sensorloop.geometry import Floats, rotation_of

# How many coefficients each model can have, in OpenCV's order.
_COEFFICIENTS = {"": 14, "brown-conrady": 14, "rational": 14, "fisheye": 4}
_ANGLES, _DIRECTIONS = 2048, 64
_CURVE_POINTS = 24


class Projection:
    """Points are in the camera's frame: x along its axis, y to the left and z up."""

    def __init__(self, lens: Calibration, width: int, height: int) -> None:
        model, count = lens.distortion_model, len(lens.distortion)
        if count > _COEFFICIENTS.get(model, -1):
            raise InvalidError(f"no distortion model {model!r:.60} has {count} coefficients")
        if not np.isfinite([*lens.intrinsics, *lens.distortion]).all() or (
            min(lens.intrinsics[:2]) <= 0
        ):
            raise InvalidError("a lens needs finite numbers, and positive focal lengths")
        self.size = width, height
        self._focal, self._centre = np.reshape(lens.intrinsics, (2, 2, 1))
        self._fisheye, self._terms = model == "fisheye", np.zeros(14)
        self._terms[:count] = lens.distortion
        self._straight = not self._fisheye and not self._terms.any()
        self.field = self._field()
        """The angle from the axis beyond which nothing shows, in radians."""

    def pixels(self, points: Floats) -> tuple[Floats, NDArray[np.intp]]:
        """Of (N, 3) points: (M, 2) places of those that the picture shows, and which they are."""
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.einsum("ij,ij->i", points, points))
            (seen,) = np.nonzero(points[:, 0] / lengths > math.cos(self.field))
        places = self._projected(points[seen])
        inside = self._inside(places)
        return places[inside], seen[inside]

    def curves(self, starts: Floats, ends: Floats) -> tuple[Floats, NDArray[np.intp]]:
        """Of N straight lines: (M, K, 2) points along their parts in the field, and whose they are.

        Seen from the camera a line is an arc of a great circle, which the field cuts at two angles.
        """
        with np.errstate(all="ignore"):
            first, last = _unit(starts), _unit(ends)
            along = np.einsum("ij,ij->i", first, last)
            onward = np.nan_to_num(_unit(last - along[:, None] * first))
            arc = np.arccos(np.clip(along, -1, 1))
            nearest, peak = (f(onward[:, 0], first[:, 0]) for f in (np.arctan2, np.hypot))
            half = np.arccos(np.maximum(math.cos(self.field) / peak, -1))
            # In a field of over 180 degrees, a line can leave and come back.
            middles = nearest + np.array([[0], [2 * math.pi]])
            since, until = np.maximum(middles - half, 0), np.minimum(middles + half, arc)
            shown = since <= until
        whose, count = np.nonzero(shown)[1], 2 if self._straight else _CURVE_POINTS
        angles = np.linspace(since[shown], until[shown], count, axis=1)[..., None]
        points = first[whose, None] * np.cos(angles) + onward[whose, None] * np.sin(angles)
        return self._projected(points.reshape(-1, 3)).reshape(-1, count, 2), whose

    def _field(self) -> float:
        """Up to where the picture ends or the model folds back, whichever comes first.

        A polynomial is fitted within the picture. Far outside it turns round, and would put what
        is beside the camera into the middle of the frame.
        """
        angles = np.linspace(0, math.radians(179 if self._fisheye else 89), _ANGLES)[:, None]
        around = np.linspace(0, 2 * math.pi, _DIRECTIONS, endpoint=False)
        parts = np.cos(angles), np.sin(angles) * np.cos(around), np.sin(angles) * np.sin(around)
        rays = np.stack(np.broadcast_arrays(*parts), axis=-1).reshape(-1, 3)
        places = self._projected(rays).reshape(_ANGLES, _DIRECTIONS, 2)
        outward = -np.stack([np.cos(around), np.sin(around)], axis=1) / self._focal.T
        growing = (np.diff(((places - self._centre.T) * outward).sum(axis=2), axis=0) > 0).all(1)
        # A corner may lie between two of the directions.
        corners = np.array([(0, 0), (self.size[0], 0), (0, self.size[1]), self.size])
        reach = np.linalg.norm((corners - self._centre.T) / self._focal.T, axis=1).max()
        radii = np.linalg.norm((places - self._centre.T) / self._focal.T, axis=2)
        within = radii[:-1].min(axis=1) < 1.05 * reach
        return float(angles[np.argmin([*(growing & within), False]), 0])

    def _inside(self, places: Floats) -> NDArray[np.bool_]:
        (x, y), (width, height) = places.T, self.size
        return np.asarray((x >= -0.5) & (x < width - 0.5) & (y >= -0.5) & (y < height - 0.5))

    def _projected(self, points: Floats) -> Floats:
        ahead, aside = points[:, 0], -points[:, 1:].T
        with np.errstate(all="ignore"):
            if self._fisheye:
                radius = np.hypot(*aside)
                angle = np.arctan2(radius, ahead)
                bent = angle * _series(self._terms[:4], angle * angle)
                plane = aside * np.where(radius > 0, bent / radius, 0)
            else:
                plane = aside / ahead if self._straight else self._distorted(*(aside / ahead))
        return np.asarray(plane * self._focal + self._centre).T

    def _distorted(self, x: Floats, y: Floats) -> Floats:
        k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, tilt_x, tilt_y = self._terms
        square = x * x + y * y
        radial = _series([k1, k2, k3], square) / _series([k4, k5, k6], square)
        x, y = (
            x * radial + 2 * p1 * x * y + p2 * (square + 2 * x * x) + square * (s1 + s2 * square),
            y * radial + 2 * p2 * x * y + p1 * (square + 2 * y * y) + square * (s3 + s4 * square),
        )
        if not (tilt_x or tilt_y):
            return np.array([x, y])
        tilt = rotation_of([-tilt_x, -tilt_y, 0])
        (a, b, c), tilted = tilt[:, 2], tilt @ np.array([x, y, np.ones_like(x)])
        return np.asarray(c * tilted[:2] / tilted[2] - np.array([[a], [b]]))


def _series(terms: Floats | list[float], square: Floats) -> Floats:
    """1 + k1 r² + k2 r⁴ + ..."""
    return np.asarray(np.polyval([*terms[::-1], 1], square))


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
