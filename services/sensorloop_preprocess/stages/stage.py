"""What the stages share."""

from dataclasses import replace

from sensorloop.channel import Channel
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Formula, Processor


class Stage:
    def __init__(self, on: Processor, result: Channel) -> None:
        self._on = on
        self.result = result
        """What its pictures are."""

    def __call__(self, picture: Array) -> Array:
        raise NotImplementedError

    def forget(self, new_scene: bool) -> None:
        """The next frame does not follow the last: some were lost, or time has jumped."""

    def _make(self, formula: Formula, *arguments: object) -> Array:
        out = self._on.empty(self.result.pixel_shape, self.result.pixel_dtype)
        return self._on.run(formula, out, *arguments)


def reframed(
    picture: Channel,
    width: int,
    height: int,
    scale: tuple[float, float],
    offset: tuple[float, float],
) -> Channel:
    """Another size, in which the pixel (x, y) has gone to (x, y) * scale + offset."""
    calibration = picture.calibration
    if calibration and calibration.intrinsics:
        (fx, fy, cx, cy), (sx, sy) = calibration.intrinsics, scale
        intrinsics = fx * sx, fy * sy, cx * sx + offset[0], cy * sy + offset[1]
        calibration = calibration._replace(intrinsics=intrinsics)
    return replace(picture, width=width, height=height, calibration=calibration)
