"""Footage and recordings, passed through a chain."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sensorloop import Channel, Recording
from sensorloop.channel import as_patterns, matches
from sensorloop.display.overlay.placement import camera_info_of
from sensorloop.encodings import BAYER
from sensorloop.errors import DecodeError, InvalidError, NotFoundError
from sensorloop.formats.footage import Footage
from sensorloop.messages.cameras import calibration_in
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess import Preprocessor
from sensorloop_preprocess.lens import Lens
from sensorloop_preprocess.plan import LABEL_WORDS, Plan, names_labels
from sensorloop_preprocess.preprocessor import has_pictures
from sensorloop_preprocess.stream import Stream
from sensorloop_runtime.transform import derived_flags

Advance = Callable[[float], None]


class Product(NamedTuple):
    """One output for one frame."""

    channel: Channel
    array: NDArray[Any]
    output: str
    stem: str
    """What to call a file of the frame."""
    time_ns: int
    stamp: dict[str, int]
    """The rest of what `send` takes."""


class FootageSource:
    skipped = 0

    def __init__(self, path: Path) -> None:
        try:
            self._footage = Footage(path)
        except InvalidError as error:
            raise InvalidError(f"{error}; `import` makes recordings of other formats") from None
        # The chain tells labels by their channel's name.
        path = path.absolute()
        in_labels = path.is_file() and path.parent.name.lower() in LABEL_WORDS
        name = "labels" if in_labels or names_labels(path.stem) else "camera"
        self._camera = self._footage.channel(name)
        self.count = self._footage.count

    def through(
        self, preprocessor: Preprocessor, plan: Plan, advance: Advance
    ) -> Iterator[Product]:
        plan = _or_undistort(plan, self._camera)
        stream = preprocessor.stream(plan, self._camera, to_host=True)
        files, frames = self._footage.files, enumerate(self._footage)
        stems = Counter(file.stem for file in files)
        while taken := list(islice(frames, plan.exposures)):
            arrays = stream.process(*(_without_alpha(frame.pixels) for _, frame in taken))
            number, (time_ns, _) = taken[-1]
            stem = f"{number:06}"
            if files:
                stem = files[number].stem if stems[files[number].stem] == 1 else files[number].name
            for name, array in arrays.items():
                yield Product(
                    stream.channels[name], array, name, stem, time_ns, {"sequence": number}
                )
            advance(len(taken))


class RecordingSource:
    def __init__(self, recording: Recording, patterns: list[str]) -> None:
        self._recording, self._all = recording, [s for s in recording.summary() if s.count]
        chosen = [
            summary
            for summary in self._all
            if has_pictures(summary.channel)
            and matches(summary.channel.name, as_patterns(patterns))
        ]
        if not chosen:
            where = f" in {', '.join(patterns)}" if patterns else ""
            raise NotFoundError(f"{recording.path} has no pictures{where}")
        self._cameras = {summary.channel.name: summary.channel for summary in chosen}
        self.count, self.skipped = sum(summary.count for summary in chosen), 0

    def through(
        self, preprocessor: Preprocessor, plan: Plan, advance: Advance
    ) -> Iterator[Product]:
        streams: dict[str, Stream] = {
            name: preprocessor.stream(self._plan_for(camera, plan), to_host=True)
            for name, camera in self._cameras.items()
        }
        numbers: Counter[str] = Counter()
        missed: Counter[str] = Counter()
        for sample in self._recording.samples(*streams):
            camera, stream = sample.channel, streams[sample.channel]
            numbers[camera] += 1
            missed[camera] += sample.missed
            advance(1)
            try:
                made = stream.feed(sample)
            except DecodeError:
                # Video after a gap, above all.
                self.skipped, missed[camera] = self.skipped + 1, missed[camera] + 1
                if self.skipped == self.count:
                    raise
                continue
            if not made:
                continue
            prefix = f"{camera.strip('/').replace('/', '_')}-" if len(streams) > 1 else ""
            stamp = {
                "sequence": sample.sequence,
                "exposure_ns": sample.exposure_ns,
                "flags": derived_flags(made.source, 0),
                "missed": missed.pop(camera),
            }
            for name, array in made.arrays.items():
                stem = f"{prefix}{numbers[camera] - 1:06}"
                yield Product(stream.channels[name], array, name, stem, sample.time_ns, stamp)
        for stream in streams.values():
            stream.finish()

    def _plan_for(self, camera: Channel, plan: Plan) -> Plan:
        """With ROS's camera_info, where the camera has nothing else."""
        calibrated = bool(camera.calibration and camera.calibration.intrinsics)
        if not (plan.lens or calibrated) and (plan.has("undistort") or plan.is_empty):
            plan = plan._replace(lens=self._camera_info(camera.name))
        return _or_undistort(plan, camera)

    def _camera_info(self, camera: str) -> Lens | None:
        if not (info := camera_info_of(self._recording, camera)):
            return None
        calibration, width, height = calibration_in(info.message())
        return Lens.of(info.channel, calibration, (width, height))


def _or_undistort(plan: Plan, camera: Channel) -> Plan:
    """A chain without stages undistorts. A mosaic has its colours to gain even where it cannot."""
    if not plan.is_empty:
        return plan
    if plan.lens or (camera.calibration and camera.calibration.intrinsics):
        chain = PreprocessChain(undistort=PreprocessChain.Undistort(view="same"))
        chain.MergeFrom(plan.chain)
        return plan._replace(chain=chain)
    if camera.plain_format in BAYER:
        return plan
    raise InvalidError(f"{camera.name} has no calibration; give --calibration, or --config")


def _without_alpha(pixels: NDArray[Any]) -> NDArray[Any]:
    return pixels[..., :3] if pixels.ndim == 3 else pixels
