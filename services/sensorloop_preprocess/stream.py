"""One camera's frames through a chain, in order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import BAYER, PICTURES
from sensorloop.errors import Error, InvalidError
from sensorloop.sample import Sample
from sensorloop_preprocess import metrics
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.pipeline import Pipeline
from sensorloop_preprocess.plan import Plan
from sensorloop_preprocess.sequence import Brackets, Break, Continuity


class Outputs(NamedTuple):
    arrays: dict[str, Any]
    source: Sample
    """Whose time they have. Of several exposures it is the last, with the flags of all."""


class Stream:
    """For one thread at a time. Outputs stay intact for as long as anything refers to them."""

    def __init__(
        self,
        new_processor: Callable[[], Processor],
        plan: Plan,
        camera: Channel | None,
        suffix: str,
        lend: bool,
    ) -> None:
        self._new_processor, self._on = new_processor, new_processor()
        self._plan, self._suffix, self._lend = plan, suffix, lend
        self._camera = camera or Channel("camera", "png")
        self._pipeline: Pipeline | None = None
        self._layout: object = None
        self._continuity, self._brackets = Continuity(), Brackets(plan.exposures)
        self.channels: dict[str, Channel] = {}
        """What each output is, with its camera matrix. The first frame fills it."""

    @property
    def seconds(self) -> dict[str, float]:
        """What each stage took for the last frame."""
        return self._on.seconds

    def process(self, *frames: NDArray[Any]) -> dict[str, Any]:
        """The outputs by name, for a frame as `Sample.array()` gives it, or for all exposures."""
        if len(frames) != self._plan.exposures:
            takes = (
                "one frame" if self._plan.exposures == 1 else f"{self._plan.exposures} exposures"
            )
            cause = "an exposure is missing: " if 0 < len(frames) < self._plan.exposures else ""
            raise InvalidError(f"{cause}the chain takes {takes}, not {len(frames)}")
        pipeline = self._pipeline_for(frames)
        try:
            outputs = pipeline(frames, self._lend)
        except BaseException:
            pipeline.forget(new_scene=False)
            raise
        metrics.observe(self._on.name, self._on.seconds)
        return outputs

    def feed(self, sample: Sample, after_gap: bool | None = None) -> Outputs | None:
        """Takes a channel's next sample, and sees gaps and seeks. None while exposures are due."""
        native = sample.native()
        if native.info.encoding not in PICTURES:
            raise InvalidError(f"{sample.channel} holds {native.info.encoding}, not pictures")
        self._camera = native.info
        step = self._continuity.step(sample, sample.missed > 0 if after_gap is None else after_gap)
        if step and self._pipeline:
            self._pipeline.forget(new_scene=step is Break.SEEK)
        try:
            bracket = self._brackets.add(native)
        except Error:
            if self._pipeline:
                self._pipeline.forget(new_scene=False)
            raise
        if not bracket:
            return None
        arrays = self.process(*bracket.frames)
        return Outputs(arrays, bracket.source)

    def finish(self) -> None:
        """Raises if the last set of exposures is not complete."""
        self._brackets.finish()

    def reset(self) -> None:
        """The next frame has nothing to do with the last. `feed` sees that by itself."""
        if self._pipeline:
            self._pipeline.forget(new_scene=True)

    def _pipeline_for(self, frames: tuple[NDArray[Any], ...]) -> Pipeline:
        camera, first = self._camera, frames[0]
        for frame in frames:
            if not isinstance(frame, np.ndarray):
                raise InvalidError(f"a frame is a NumPy array, not {type(frame).__name__}")
            if (frame.shape, frame.dtype) != (first.shape, first.dtype):
                raise InvalidError(f"exposures of the shapes {first.shape} and {frame.shape}")
        if not self._pipeline or self._layout != (camera, first.shape, first.dtype):
            _check_declared(camera, first)
            # A processor keeps spare memory for each size that it has seen.
            on = self._new_processor() if self._pipeline else self._on
            self._on, self._pipeline = on, Pipeline(on, self._plan, camera, first)
            self._layout = camera, first.shape, first.dtype
            name = f"{camera.name}/{self._suffix}" if self._suffix else camera.name
            self.channels = {
                output: replace(channel, name=name if output == "picture" else f"{name}/{output}")
                for output, channel in self._pipeline.outputs.items()
            }
        return self._pipeline


def _check_declared(camera: Channel, frame: NDArray[Any]) -> None:
    if not frame.dtype.isnative:
        raise InvalidError(f"{camera.name}: a frame has the host's byte order, not {frame.dtype}")
    if camera.plain_format in BAYER and frame.dtype not in (np.uint8, np.uint16):
        raise InvalidError(f"{camera.name}: a mosaic is uint8 or uint16, not {frame.dtype}")
    size = camera.height, camera.width
    if (
        camera.plain_format
        and (frame.shape if camera.plain_format in BAYER else frame.shape[:2]) != size
    ):
        raise InvalidError(
            f"{camera.name}: an array of shape {frame.shape} is no {camera.frame_name}"
        )
