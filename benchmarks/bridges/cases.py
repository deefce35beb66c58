"""A bridge's cost runs from the simulator's state to the sample's being published."""

import struct
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth

from benchmarks.bridges import canned_airsim
from benchmarks.bridges.trial import Stopwatch, checked_feed
from benchmarks.processes import TIMEOUT_SECONDS, hear, started
from benchmarks.rows import Case, Row, against_best
from sensorloop.bridges.simulators.feed import Feed, Reading
from sensorloop.bridges.simulators.fragments import Reassembly
from sensorloop.bridges.simulators.osi_udp import Messages
from sensorloop.bridges.simulators.stepped import Step
from sensorloop.channel import Channel
from sensorloop.formats.osi_tables import STATIC
from sensorloop_sim.highway import Highway

FRAGMENT_BYTES = 8192


def _published(steps: Iterator[Step], feed: Feed) -> Any:
    """Gives the payload of the first reading."""
    for reading in (step := next(steps)).readings:
        feed.publish(reading)
    return step.readings[0].payload


def _milliseconds(work: Callable[[], object], own: Stopwatch | None = None) -> tuple[float, float]:
    """Outside the simulator, and inside."""
    own = own or Stopwatch()
    own.seconds, start = 0.0, time.perf_counter()
    work()
    return (time.perf_counter() - start - own.seconds) * 1e3, own.seconds * 1e3


def sumo(case: str) -> Iterator[Row]:
    for name, vehicles in (case, 40), (f"{case}-300", 300):
        with checked_feed() as feed:
            ours, step, by_field = _sumo_steps(feed, vehicles)
        yield against_best(name, "ms a step", ours, {"SUMO's own step": step})
        yield against_best(f"{name}-plain", "ms a step", ours, {"field by field": by_field})


def _sumo_steps(feed: Feed, vehicles: int) -> list[float]:
    from benchmarks.bridges.plain_sumo import PlainTruth
    from sensorloop.bridges.simulators.sumo.bridge import Sumo
    from sensorloop.bridges.simulators.sumo.library import libsumo

    own, numbers = Stopwatch(), count()
    truths, updates = Channel("plain/truth", "raw"), Channel("plain/update", "raw")
    with (
        patch.object(libsumo, "simulationStep", own.around(libsumo.simulationStep)),
        Sumo(vehicles=vehicles, options=["--no-warnings"]) as simulator,
    ):
        ours = partial(_published, simulator.steps(), feed)
        first = GroundTruth.FromString(ours())
        road = GroundTruth(lane=first.lane, lane_boundary=first.lane_boundary).SerializeToString()
        plain = PlainTruth(first)

        def theirs() -> None:
            feed.publish(Reading(truths, now := next(numbers), plain.frame(0.05, road)))
            feed.publish(Reading(updates, now, plain.truth.moving_object[0].SerializeToString()))

        def paced(work: Callable[[], object]) -> tuple[float, float]:
            """Neither side is to pay for the sending of the other's samples."""
            feed.loop.settle(TIMEOUT_SECONDS)
            return _milliseconds(work, own)

        times = [(*paced(ours), paced(theirs)[0]) for _ in range(600)]
        last = GroundTruth.FromString(ours())
        theirs()
    for a, b in zip(last.moving_object, plain.truth.moving_object, strict=True):
        assert abs(a.base.position.x - b.base.position.x) < 1e-6, "the positions differ"
    return [median(column) for column in zip(*times, strict=True)]


def metadrive(case: str) -> Iterator[Row]:
    """The pictures are placeholders, made beforehand: converted and published, not rendered."""
    from sensorloop.bridges.simulators.metadrive import pictures
    from sensorloop.bridges.simulators.metadrive.bridge import MetaDrive
    from sensorloop.bridges.simulators.metadrive.engine import Engine
    from sensorloop.bridges.simulators.metadrive.presets import PRESETS

    own, grey = Stopwatch(), pictures.placeholder(PRESETS["openpilot"].cameras[0], 0)
    timed: Any = {n: own.around(getattr(Engine, n)) for n in ("decide", "step_physics", "conclude")}
    with (
        checked_feed() as feed,
        patch.multiple(Engine, **timed),
        patch.object(pictures, "placeholder", lambda *_: grey),
    ):
        for name, preset in (case, "state"), (f"{case}-openpilot", "openpilot"):
            with MetaDrive(PRESETS[preset], placeholders=True) as simulator:
                work = partial(_published, simulator.steps(), feed)
                ours, step = np.median([_milliseconds(work, own) for _ in range(200)], 0).tolist()
            yield against_best(name, "ms a step", ours, {"MetaDrive's own step, no drawing": step})


def esmini(case: str) -> Iterator[Row]:
    """The built-in highway, sent as esmini would. Its step stands in for esmini's."""
    reassembly, messages, frames = Reassembly(), Messages("truth", print), iter(Highway(0))
    ours, theirs, lanes = [], [], 0
    with checked_feed() as feed:

        def receive(datagrams: list[bytes]) -> bytes:
            (message,) = (done for datagram in datagrams for done in reassembly.add(datagram, 0))
            (reading,) = messages.read(message)
            feed.publish(reading)
            return bytes(reading.payload)

        for number in range(2000):
            start = time.perf_counter()
            truth = next(frames)
            theirs.append((time.perf_counter() - start) * 1e3)
            lanes = lanes or len(truth.lane)
            for name in (*STATIC, "host_vehicle_id") if number else ():
                truth.ClearField(name)
            datagrams, start = _fragments(truth.SerializeToString()), time.perf_counter()
            published = receive(datagrams)
            ours.append((time.perf_counter() - start) * 1e3)
            assert len(GroundTruth.FromString(published).lane) == lanes, "the road is lost"
    yield against_best(
        case, "ms a step", median(ours), {"the built-in highway's step": median(theirs)}
    )


def _fragments(message: bytes) -> list[bytes]:
    parts = [message[at : at + FRAGMENT_BYTES] for at in range(0, len(message), FRAGMENT_BYTES)]
    counters = [*range(1, len(parts)), -len(parts)]
    return [struct.pack("<iI", n, len(p)) + p for n, p in zip(counters, parts, strict=True)]


def airsim(case: str) -> Iterator[Row]:
    """1080p plain pictures from a server that renders nothing."""
    import cosysairsim

    from sensorloop.bridges.simulators.airsim.cameras import IMAGE_TYPES, CameraCalls
    from sensorloop.bridges.simulators.airsim.rig import Camera, Rig
    from sensorloop.bridges.simulators.airsim.rpc import Rpc

    with checked_feed() as feed, started(canned_airsim.serve) as (server, _):
        port = hear(server)
        client = cosysairsim.VehicleClient("127.0.0.1", port)

        def ours(calls: CameraCalls) -> Any:
            for reading in calls.take().values():
                feed.publish(reading)
            return reading.payload

        def theirs(kinds: list[int]) -> Any:
            requests = [
                cosysairsim.ImageRequest("0", k, k == canned_airsim.DEPTH, False) for k in kinds
            ]
            for kind, answer in zip(kinds, client.simGetImages(requests), strict=True):
                payload = answer.image_data_uint8 or np.array(answer.image_data_float, np.float32)
                feed.publish(Reading(Channel(f"peer/{kind}", "raw"), answer.time_stamp, payload))
            return payload

        for name, pictures in (case, ("scene", "labels")), (f"{case}-depth", ("depth",)):
            camera, kinds = Camera(name="0", pictures=pictures), [IMAGE_TYPES[p] for p in pictures]  # type: ignore[arg-type]
            with Rpc(f"127.0.0.1:{port}", threading.Event()) as rpc:
                calls = CameraCalls(rpc, Rig(cameras=(camera,)), camera, lambda _: None)
                works = partial(ours, calls), partial(theirs, kinds)
                expected = canned_airsim.picture(kinds[-1]).tobytes()
                assert all(bytes(work()) == expected for work in works), "a picture differs"
                times = [[_milliseconds(work)[0] for work in works] for _ in range(15)]
            own, peer = np.median(times, axis=0).tolist()
            yield against_best(name, "ms a step", own, {"cosysairsim": peer})


CASES: dict[str, Case] = {"sumo": sumo, "esmini": esmini, "airsim": airsim, "metadrive": metadrive}
