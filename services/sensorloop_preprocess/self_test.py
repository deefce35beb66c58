"""Small chains that between them use every formula, and a comparison of two processors by them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Calibration, Channel
from sensorloop.encodings import BAYER
from sensorloop.errors import CodecError
from sensorloop_preprocess.kernels.formulas import shift
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.pipeline import Pipeline
from sensorloop_preprocess.plan import Plan

# More than a block's height, and not a whole number of lanes.
WIDTH, HEIGHT = 22, 10
# In levels. Each stage may round the other way, and what follows magnifies that a little.
MAX_ERROR, MAX_MEAN_ERROR = 4, 0.75
_LENS = Calibration((), (), (20, 20, 10.5, 4.5), "brown-conrady", (0.2, -0.1, 0.01, 0.01, 0))
_RESIZE = {"width": 12, "height": 8, "letterbox": True}
_FILTERS = dict.fromkeys(("undistort", "bilateral", "temporal", "white_balance"))
_OUTPUTS = {
    "pyramid": {"levels": 1, "laplacian": True},
    "resize": _RESIZE,
    "nv12": True,
    "tensor": {"std": 1 / 255},
    "picture": True,
}
Trial = tuple[str, dict[str, Any]]
TRIALS: list[Trial] = [
    ("bgr8", _FILTERS | _OUTPUTS),
    ("bayer_grbg16", {"demosaic": {"gamma": 2.2}, "hdr": {"exposures": 3, "levels": 2}}),
    ("bgr8", {"hdr": {"exposures": 3, "levels": 0, "align": False}}),
    ("bgr8", {"labels": True, "undistort": {}, "resize": _RESIZE}),
    ("bgr8", {"white_balance": {"color_matrix": [1.2, -0.2, 0, 0, 1, 0, 0.1, -0.3, 1.2]}}),
    ("mono16", {"labels": False, "undistort": {}}),
]


def results(on: Processor, trial: Trial) -> Iterator[tuple[str, NDArray[Any]]]:
    """The outputs for a slope with noise."""
    encoding, chain = trial
    camera = Channel("test", encoding, width=WIDTH, height=HEIGHT, calibration=_LENS)
    plan, random, shape = Plan.of(chain), np.random.default_rng(0), camera.pixel_shape
    slope = np.indices(shape).sum(axis=0) * 5 + 30
    unit = 257 if camera.pixel_dtype == np.uint16 else 1
    pipeline = None
    for _ in range(1 + plan.has("temporal")):
        frames = [
            (unit * (slope + random.integers(0, 40, shape))).astype(camera.pixel_dtype)
            for _ in range(plan.exposures)
        ]
        pipeline = pipeline or Pipeline(on, plan, camera, frames[0])
        yield from pipeline(frames, lend=False).items()
    if plan.has("hdr") and camera.plain_format not in BAYER:
        # So small a picture is never found to have moved.
        with on.frame():
            shifted = on.download(on.run(shift, on.empty(shape), on.upload(frames[0]), (1, -2)))
        yield "shift", shifted


def compare(
    tested: Callable[[], Processor], trusted: Callable[[], Processor], trials: list[Trial] = TRIALS
) -> None:
    """Raises unless the two agree."""
    for trial in trials:
        pairs = zip(results(tested(), trial), results(trusted(), trial), strict=True)
        for (output, got), (_, expected) in pairs:
            errors = np.abs(got.astype(np.float32) - expected)
            if not (errors.max() <= MAX_ERROR and errors.mean() <= MAX_MEAN_ERROR):
                raise CodecError(
                    f"the output {output} of {', '.join(trial[1])} is off by up to "
                    f"{errors.max():g} levels, and by {errors.mean():.2f} on average"
                )
