"""A plan's stages, set up for pictures of one layout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Calibration, Channel
from sensorloop.encodings import BAYER
from sensorloop.errors import InvalidError
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.lens import Lens
from sensorloop_preprocess.plan import Plan
from sensorloop_preprocess.stages.colour import Demosaic, WhiteBalance
from sensorloop_preprocess.stages.denoising import Bilateral, NonLocalMeans, Temporal
from sensorloop_preprocess.stages.geometry import Resize, Undistort
from sensorloop_preprocess.stages.hdr import Hdr
from sensorloop_preprocess.stages.layouts import Normalise, Nv12
from sensorloop_preprocess.stages.pyramid import Pyramid
from sensorloop_preprocess.stages.stage import Stage

_ENCODINGS = {
    ("uint8", (3,)): "bgr8",
    ("uint8", ()): "mono8",
    ("uint16", ()): "mono16",
    ("float32", ()): "mono32f",
}
_FILTERS: dict[str, Any] = {
    "bilateral": Bilateral,
    "non_local_means": NonLocalMeans,
    "temporal": Temporal,
    "white_balance": WhiteBalance,
}


class Pipeline:
    def __init__(self, on: Processor, plan: Plan, camera: Channel, like: NDArray[Any]) -> None:
        """`like` is a decoded frame, which tells what a compressed channel does not."""
        chain, raw = plan.chain, camera.plain_format in BAYER
        picture = _decoded(camera, like)
        deep = picture.encoding not in ("bgr8", "mono8")
        exact = not raw and plan.takes_for_labels(camera, deep)
        if deep and not exact and (chain.nv12 or any(map(plan.has, ("hdr", *_FILTERS)))):
            raise InvalidError(f"{camera.name} is {picture.encoding}; filters and nv12 take 8 bits")
        picture = replace(picture, palette=_with_black(camera.palette) if exact else b"")
        if lens := _lens(plan, camera, picture):
            lens.check_size(picture.width, picture.height)

        self._on = on
        self._demosaic = Demosaic(on, camera, picture, chain.demosaic) if raw else None
        self._hdr = Hdr(on, picture, chain.hdr) if plan.has("hdr") and not exact else None
        picture = replace(picture, rate_hz=picture.rate_hz / plan.exposures)
        self._stages: dict[str, Stage] = {}
        if lens:
            self._stages["undistort"] = Undistort(on, picture, lens, chain.undistort.view, exact)
            picture = self._stages["undistort"].result
        for name, kind in _FILTERS.items():
            if (
                plan.has(name)
                and not exact
                and (kind is not WhiteBalance or picture.encoding == "bgr8")
            ):
                self._stages[name] = kind(on, picture, getattr(chain, name))
        self._pyramid = Pyramid(on, picture, chain.pyramid, exact) if plan.has("pyramid") else None
        self._resize = Resize(on, picture, chain.resize, exact) if plan.has("resize") else None
        picture = self._resize.result if self._resize else picture
        self._nv12 = Nv12(on, picture) if chain.nv12 and not exact else None
        self._tensor = Normalise(on, picture, chain.tensor, exact) if plan.has("tensor") else None

        self.outputs = {"picture": picture} if chain.picture or (chain.nv12 and exact) else {}
        """What each output is. They all have the camera's name."""
        self.outputs |= self._pyramid.results if self._pyramid else {}
        self.outputs |= {
            n: s.result for n, s in (("nv12", self._nv12), ("tensor", self._tensor)) if s
        }

    def __call__(self, frames: Sequence[NDArray[Any]], lend: bool) -> dict[str, Any]:
        """With `lend`, the tensor stays on the processor."""
        on = self._on
        with on.frame():
            made = dict(self._outputs(self._filtered(frames), lend))
            if "picture" in self.outputs and made["picture"] is frames[-1]:
                # No stage has applied, and the caller may write to its frame again.
                made["picture"] = frames[-1].copy()
            with on.stage("download"):
                return {
                    name: made[name] if lend and name == "tensor" else on.download(made[name])
                    for name in self.outputs
                }

    def forget(self, new_scene: bool) -> None:
        for stage in self._stages.values():
            stage.forget(new_scene)

    def _filtered(self, frames: Sequence[NDArray[Any]]) -> Array:
        on = self._on
        with on.stage("upload"):
            pictures = list(map(on.upload, frames))
        if self._demosaic:
            with on.stage("demosaic"):
                pictures = list(map(self._demosaic, pictures))
        picture = pictures[-1]
        if self._hdr:
            with on.stage("hdr"):
                picture = self._hdr(pictures)
        for name, stage in self._stages.items():
            with on.stage(name):
                picture = stage(picture)
        return picture

    def _outputs(self, picture: Array, lend: bool) -> Iterator[tuple[str, Any]]:
        on = self._on
        if self._pyramid:
            with on.stage("pyramid"):
                yield from self._pyramid(picture).items()
        if self._resize:
            with on.stage("resize"):
                picture = self._resize(picture)
        yield "picture", picture
        if self._nv12:
            with on.stage("nv12"):
                yield "nv12", self._nv12(picture)
        if self._tensor:
            with on.stage("tensor"):
                yield "tensor", self._tensor(picture, lend)


def _decoded(camera: Channel, like: NDArray[Any]) -> Channel:
    """The camera's channel, had it plain pictures as the stages take them."""
    encoding = _ENCODINGS.get((like.dtype.name, like.shape[2:]))
    if not encoding or like.ndim < 2 or min(like.shape[:2]) < 2:
        raise InvalidError(
            f"{camera.name}: a frame is 8-bit BGR, or grey of uint8, uint16 or float32, and at "
            f"least 2x2; not {like.dtype} of shape {like.shape}"
        )
    kept = (
        "clock",
        "clock_accuracy_ns",
        "rate_hz",
        "simulated",
        "latched",
        "calibration",
        "metadata",
    )
    return Channel(
        camera.name,
        "bgr8" if camera.plain_format in BAYER else encoding,
        width=like.shape[1],
        height=like.shape[0],
        source=camera.name,
        **{name: getattr(camera, name) for name in kept},
    )


def _lens(plan: Plan, camera: Channel, picture: Channel) -> Lens | None:
    if plan.lens or not plan.has("undistort"):
        return plan.lens
    if not (given := camera.calibration or Calibration()).intrinsics:
        raise InvalidError(f"{camera.name} has no calibration, and undistort names no file")
    size = camera.width or picture.width, camera.height or picture.height
    return Lens.of(f"the calibration of {camera.name}", given, size, plan.chain.undistort.model)


def _with_black(palette: bytes) -> bytes:
    """Black is what lies outside the source."""
    colours = np.frombuffer(palette, np.uint8).reshape(-1, 3)
    return palette + bytes(3) if palette and colours.any(axis=1).all() else palette
