"""`osi plot`."""

import heapq
import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, dropwhile, groupby, takewhile
from pathlib import Path

import cv2

from sensorloop.channel import Channel
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import InvalidError, file_errors
from sensorloop.formats.mp4 import Packet, write_mp4
from sensorloop.formats.osi_messages import JITTER_NS
from sensorloop_cli.osi.setup import Setup
from sensorloop_cli.output import printable, progress
from sensorloop_osi.pairing import Pair, pairings
from sensorloop_osi.plot import HEIGHT, WIDTH, Plot
from sensorloop_osi.rig import MAX_SENSORS
from sensorloop_osi.sighting import Scene

Moment = tuple[Scene, list[Pair]]


def plot(
    setup: Setup,
    detections: Path | None,
    out: Path,
    time: float | None,
    seconds: float | None,
    radius: float | None,
    force: bool,
) -> None:
    if (suffix := out.suffix.lower()) not in (".png", ".mp4"):
        raise InvalidError(f"{out} has to end in .png or .mp4")
    refuse_to_overwrite(out, force)
    start_ns = -math.inf if time is None else time * 1e9 - JITTER_NS
    moments = _moments(_read(setup, detections) if detections else _sensed(setup))
    moments = dropwhile(lambda moment: not moment[0].world.time_ns >= start_ns, moments)
    if not (first := next(moments, None)):
        when = "at all" if time is None else f"at {time:g} s or later"
        raise InvalidError(f"{detections or setup.path} has no measurement {when}")
    with drafted(out.parent, force) as scratch, file_errors(out):
        if suffix == ".png":
            (scratch / out.name).write_bytes(
                cv2.imencode(".png", Plot(radius).draw(*first))[1].data
            )
        else:
            end_ns = first[0].world.time_ns + (math.inf if seconds is None else seconds * 1e9)
            rest = takewhile(lambda moment: moment[0].world.time_ns < end_ns - JITTER_NS, moments)
            write_mp4(scratch / out.name, _packets(Plot(radius), chain([first], rest)))
    print(printable(str(out)))


def _sensed(setup: Setup) -> Iterator[Pair]:
    trace, session = setup.truth(), setup.session(latency=False)
    for ready in trace.map(partial(session.sense, kind=trace.type)):
        yield from (Pair(each.sighting, each.sensor, each.data) for each in ready)


def _read(setup: Setup, detections: Path) -> Iterator[Pair]:
    return iter(heapq.merge(*pairings(setup.truth(), detections, setup.rig()), key=_time_ns))


def _time_ns(pair: Pair) -> int:
    return pair.sighting.scene.world.time_ns


def _moments(pairs: Iterator[Pair]) -> Iterator[Moment]:
    """Each frame that was measured, with each sensor's latest measurement."""
    latest: dict[str, Pair] = {}
    for _, measured in groupby(pairs, _time_ns):
        for pair in measured:
            latest[pair.sensor] = pair
        yield pair.sighting.scene, list(latest.values())[-MAX_SENSORS:]


def _packets(plot: Plot, moments: Iterable[Moment]) -> Iterator[Packet]:
    from sensorloop_encoder import Encoder

    channel = Channel("plot", "bgr8", width=WIDTH, height=HEIGHT)
    with (
        Encoder() as encoder,
        encoder.stream(channel, {"profile": "scene"}, channel.name) as stream,
        progress("frames", None) as advance,
    ):
        for scene, pairs in moments:
            packet = stream.encode(plot.draw(scene, pairs))
            yield Packet(packet.channel, scene.world.time_ns, packet.payload, packet.keyframe)
            advance(1)
