"""The pictures around a run's first failure."""

from collections.abc import Iterator
from typing import Any

from sensorloop.errors import Error
from sensorloop_cli.check.evidence import Evidence
from sensorloop_cli.check.results import Frame, Run
from sensorloop_cli.check.scores import osi_channels, trace_of

AROUND_SECONDS = -1.0, -0.5, 0.0, 0.5
# How much earlier what is drawn on the first of them can have been measured.
LEAD_SECONDS = 1.0
MOST_CAMERAS, WIDTH, QUALITY = 4, 800, 80
ABOVE_METRES = 40.0

Picture = tuple[str, int, Any]


def illustrate(run: Run, evidence: Evidence) -> None:
    """The cameras with detections and points drawn in, or else the scene from above."""
    if not (seconds := [v.second for v in run.failures if v.second is not None]):
        return
    import cv2

    from sensorloop.media.encode import to_jpeg

    axis = evidence.drive.axis
    times = [axis.zero_ns + round((min(seconds) + offset) * 1e9) for offset in AROUND_SECONDS]
    try:
        pictures = list(_of_cameras(evidence, times)) or list(_from_above(evidence, times))
    except Error as error:
        run.notes.append(f"no pictures: {error}")
        return
    for (name, time_ns), pixels in {(n, t): pixels for n, t, pixels in pictures}.items():
        if (scale := WIDTH / pixels.shape[1]) < 1:
            size = WIDTH, max(1, round(pixels.shape[0] * scale))
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        run.frames.append(Frame(name, axis.seconds(time_ns), to_jpeg(pixels, QUALITY)))


def _of_cameras(evidence: Evidence, times: list[int]) -> Iterator[Picture]:
    from sensorloop.display.overlay import overlaid
    from sensorloop.formats.exporters.pictures import is_camera

    channels = {name: evidence.channel(name) for name in evidence.names}
    # Depth, labels and what is derived from a camera come last.
    cameras = sorted(
        (name for name, channel in channels.items() if is_camera(channel)),
        key=lambda name: (
            bool(channels[name].source),
            any(word in name for word in ("depth", "label")),
        ),
    )[:MOST_CAMERAS]
    if cameras:
        others = [name for name, channel in channels.items() if not is_camera(channel)]
        start_ns = times[0] - round(LEAD_SECONDS * 1e9)
        view = evidence.as_stamped([*cameras, *others], start_ns, times[-1] + 1, delivered=True)
        for name in cameras:
            yield from ((name, *frame) for frame in overlaid(view, name, times))


def _from_above(evidence: Evidence, times: list[int]) -> Iterator[Picture]:
    from osi3.osi_sensordata_pb2 import SensorData

    from sensorloop.formats.osi_messages import TRUTHS
    from sensorloop.v1.osi_pb2 import Rig
    from sensorloop_osi.pairing import Pair, Pairing
    from sensorloop_osi.plot import Plot

    truths = [name for name in osi_channels(evidence, TRUTHS) if name not in evidence.outputs]
    sensors = osi_channels(evidence, [SensorData])
    if not (truths and sensors):
        return
    view = evidence.as_stamped([truths[0], *sensors], evidence.drive.start_ns, times[-1] + 1)
    truth = trace_of(view, truths[0], TRUTHS)
    moments: dict[int, dict[str, Pair]] = {time_ns: {} for time_ns in times}
    for name in (s.channel.name for s in view.summary() if s.count and s.channel.name in sensors):
        for pair in Pairing(truth, trace_of(view, name, [SensorData]), Rig()):
            for time_ns in (t for t in times if pair.sighting.scene.world.time_ns <= t):
                moments[time_ns][name] = pair
    plot = Plot(ABOVE_METRES)
    for pairs in filter(None, moments.values()):
        scene = max((pair.sighting.scene for pair in pairs.values()), key=lambda s: s.world.time_ns)
        yield truths[0], scene.world.time_ns, plot.draw(scene, list(pairs.values()))
