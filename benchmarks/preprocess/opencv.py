"""The peer: the same chains in OpenCV, with the quickest calls that give the same result.

Calls that OpenCV runs on one core are spread over all, in bands. Tables are made once. White
balance and alignment are estimated from the same few pixels as ours, by the same code.
"""

import os
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop import Channel
from sensorloop_preprocess.kernels.cpu import Cpu
from sensorloop_preprocess.plan import Plan
from sensorloop_preprocess.stages.alignment import Aligner
from sensorloop_preprocess.stages.colour import Light

Picture = NDArray[Any]

CORES = len(os.sched_getaffinity(0))
# Small enough for a band's intermediate results to stay in the cache.
BAND_ROWS = 60
_THREADS = ThreadPoolExecutor(CORES)


def in_bands(work: Callable[[slice], object], height: int) -> None:
    def share(first: int) -> None:
        for top in range(first * BAND_ROWS, height, CORES * BAND_ROWS):
            work(slice(top, top + BAND_ROWS))

    others = [_THREADS.submit(share, n) for n in range(1, CORES)]
    share(0)
    for other in others:
        other.result()


def undistortion_maps(camera: Channel, kind: int = cv2.CV_32FC1) -> Any:
    assert camera.calibration
    fx, fy, cx, cy = camera.calibration.intrinsics
    matrix, size = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), (camera.width, camera.height)
    distortion = np.array(camera.calibration.distortion)
    return cv2.initUndistortRectifyMap(matrix, distortion, np.eye(3), matrix, size, kind)


class Chain:
    """Undistortion, perhaps the bilateral filter, temporal, white balance, pyramid and tensor."""

    def __init__(self, camera: Channel, plan: Plan) -> None:
        self._plan, self._chain = plan, plan.chain
        self._light = Light(camera, plan.chain.white_balance)
        blank = np.zeros(camera.pixel_shape, np.uint8)
        # Which of the two is quicker depends on the CPU and on OpenCV's version.
        self._maps = min(
            (undistortion_maps(camera, kind) for kind in (cv2.CV_32FC1, cv2.CV_16SC2)),
            key=lambda maps: timeit.timeit(
                lambda: cv2.remap(blank, maps[0], maps[1], cv2.INTER_LINEAR), number=3
            ),
        )
        alpha, start = plan.chain.temporal.alpha, 3 * plan.chain.temporal.motion_threshold
        self._new = np.interp(np.arange(256), (start, 2 * start), (alpha, 1)).astype(np.float32)
        self._old, self._adapts = 1 - self._new, start < 255
        self._previous: Picture | None = None

    def __call__(self, frame: Picture) -> dict[str, Picture]:
        chain = self._chain
        picture = cv2.remap(frame, self._maps[0], self._maps[1], cv2.INTER_LINEAR)
        if self._plan.has("bilateral"):
            smooth = chain.bilateral
            picture = cv2.bilateralFilter(
                picture, 2 * smooth.radius + 1, smooth.sigma_range, smooth.sigma_space
            )
        picture = self._previous = self._temporal(picture)
        level = picture = self._balanced(picture)
        outputs = {}
        for number in range(chain.pyramid.levels):
            level = outputs[f"gaussian{number + 1}"] = cv2.pyrDown(level)
        if self._plan.has("resize"):
            size = chain.resize
            height = len(picture) * size.width // picture.shape[1]
            picture, bar = cv2.resize(picture, (size.width, height)), (size.height - height) // 2
            picture = cv2.copyMakeBorder(
                picture, bar, bar, 0, 0, cv2.BORDER_CONSTANT, value=[size.fill] * 3
            )
        return outputs | {"tensor": self._tensor(picture)}

    def _temporal(self, picture: Picture) -> Picture:
        if (previous := self._previous) is None:
            return picture
        alpha = self._chain.temporal.alpha

        def blend(rows: slice) -> None:
            now, before = picture[rows], previous[rows]
            if not self._adapts:
                cv2.addWeighted(now, alpha, before, 1 - alpha, 0, now)
                return
            blue, green, red = cv2.split(cv2.absdiff(now, before))
            apart = cv2.add(cv2.add(blue, green), red)
            cv2.blendLinear(now, before, cv2.LUT(apart, self._new), cv2.LUT(apart, self._old), now)

        in_bands(blend, len(picture))
        return picture

    def _balanced(self, picture: Picture) -> Picture:
        gains = self._light.gains(picture[:: self._light.step, :: self._light.step])
        table = np.clip(np.rint(np.arange(256)[None, :, None] * gains), 0, 255).astype(np.uint8)
        out = np.empty_like(picture)
        in_bands(lambda rows: cv2.LUT(picture[rows], table, out[rows]), len(out))
        return out

    def _tensor(self, picture: Picture) -> Picture:
        settings, out = self._chain.tensor, np.empty((1, 3, *picture.shape[:2]), np.float32)

        def normalise(rows: slice) -> None:
            for n, plane in enumerate(cv2.split(picture[rows])[::-1]):
                mean, std = settings.mean[n], settings.std[n]
                cv2.addWeighted(
                    plane, 1 / (255 * std), plane, 0, -mean / std, out[0, n, rows], cv2.CV_32F
                )

        in_bands(normalise, len(picture))
        return out


class Hdr:
    def __init__(self, camera: Channel, plan: Plan) -> None:
        self._levels, self._aligner = plan.chain.hdr.levels, Aligner(Cpu(), camera)
        weights = np.maximum(1 - 2 * np.abs(np.arange(256) / 255 - 0.5), 1 / 255)
        self._weights = weights.astype(np.float32)

    def __call__(self, *exposures: Picture) -> dict[str, Picture]:
        steps = [
            self._aligner.offset(*pair) for pair in pairwise(map(self._aligner.spectra, exposures))
        ]
        places = np.cumsum([np.zeros(2), *steps], axis=0)
        pictures = list(map(self._aligner.shifted, exposures, places - places[-1]))
        shares = np.empty((len(pictures), *pictures[0].shape[:2]), np.float32)

        def weigh(rows: slice) -> None:
            for picture, share in zip(pictures, shares, strict=True):
                cv2.LUT(cv2.cvtColor(picture[rows], cv2.COLOR_BGR2GRAY), self._weights, share[rows])
            shares[:, rows] *= 1 / shares[:, rows].sum(axis=0)

        in_bands(weigh, shares.shape[1])
        return {"picture": self._fused(pictures, list(shares), 0)}

    def _fused(
        self, pictures: Sequence[Picture], shares: Sequence[Picture], number: int
    ) -> Picture:
        out = np.empty(pictures[0].shape, np.float32 if number else np.uint8)
        base, blurred = None, []
        if number < self._levels:
            coarser = [cv2.pyrDown(picture) for picture in pictures]
            fused = self._fused(coarser, [cv2.pyrDown(share) for share in shares], number + 1)
            size = out.shape[1::-1]
            base, *blurred = _THREADS.map(lambda p: cv2.pyrUp(p, dstsize=size), [fused, *coarser])

        def blend(rows: slice) -> None:
            total = np.zeros(out[rows].shape, np.float32) if base is None else base[rows]
            for n, (picture, share) in enumerate(zip(pictures, shares, strict=True)):
                detail = (
                    cv2.subtract(picture[rows], blurred[n][rows], dtype=cv2.CV_16S)
                    if blurred
                    else picture[rows]
                )
                cv2.accumulateProduct(
                    detail.astype(np.float32), cv2.cvtColor(share[rows], cv2.COLOR_GRAY2BGR), total
                )
            if number:
                out[rows] = total
            else:
                cv2.convertScaleAbs(
                    cv2.threshold(total, 0, 0, cv2.THRESH_TOZERO, total)[1], out[rows]
                )

        in_bands(blend, len(out))
        return out
