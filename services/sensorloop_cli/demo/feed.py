"""`feed`: the demo's load for services that are running, with work for each of them."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import sensorloop
from sensorloop.errors import ConflictError, NotFoundError, UnavailableError
from sensorloop.job import as_job, service_of
from sensorloop_cli.demo.stages import SENSORS, derivations
from sensorloop_cli.inspection import await_ready
from sensorloop_cli.signals import stop_signal
from sensorloop_cli.simulate import simulate

CAMERAS = "front", "rear"
RING, CLIP, REPLAY = "demo-ring", "demo-clip", "demo-replay"
RING_SECONDS, CLIP_SECONDS = 60, 3.5
# From keyframe to keyframe, where all channels have begun and none has ended: a lap has no seam.
LAP = {"start_s": 1.5, "end_s": 3}
VIBRATION = [{"hz": 1, "density": 0.01}, {"hz": 80, "density": 0.01}]
RETRY_SECONDS = 0.2
# By this tag it knows the recordings that are its own to delete.
TAGS = {"made-by": "sensorloop feed"}
RECORDED = [*(f"{camera}/*/encoded" for camera in CAMERAS), "truth*", "lidar", "imu", "gnss", "can"]
TENSOR = {"resize": {"width": 320, "height": 180}, "tensor": {}}
LIVE_JOBS: dict[str, dict[str, Any]] = {
    **{f"demo-{name}": job for name, job in derivations(CAMERAS, {"sensors": SENSORS}).items()},
    "demo-tensor": {"preprocess": {"channels": ["front/image"], "chain": TENSOR}},
    RING: {
        "record": {"channels": RECORDED, "tags": TAGS, "ring": {"before_seconds": RING_SECONDS}}
    },
    CLIP: {"record": {"channels": RECORDED, "tags": TAGS}},
}
REPLAY_JOB = {
    "replay": {
        "recording": CLIP,
        "channels": ["front/image/encoded", "imu"],
        "prefix": "replay",
        "loop": True,
        **LAP,
        "faults": [{"channel": "imu", "type": "imu_noise", "spectrum": VIBRATION}],
    }
}


def feed(address: str | None, seconds: float | None, wait: float) -> None:
    stop = stop_signal()
    await_ready(address, (), wait, stop)
    if stop.is_set():
        return
    with sensorloop.connect(address) as loop, ThreadPoolExecutor(1) as thread:
        _clear(loop)
        try:
            for name, job in LIVE_JOBS.items():
                loop.jobs.create({"name": name, **job})
            replaying = thread.submit(_replay_clip, loop, stop)
            replaying.add_done_callback(lambda done: stop.set() if done.exception() else None)
            simulate(address, seconds, seed=0, truth_only=False, lockstep=False, stopping=stop)
        finally:
            stop.set()
            thread.shutdown()
            # What is left now goes at the next start.
            with suppress(UnavailableError):
                _clear(loop)
    replaying.result()


def _replay_clip(loop: sensorloop.Connection, stop: threading.Event) -> None:
    def insist(call: Callable[[], Any]) -> None:
        while not stop.is_set():
            with suppress(UnavailableError):
                if call():
                    return
            stop.wait(RETRY_SECONDS)

    insist(lambda: loop.recordings.describe(CLIP).seconds >= CLIP_SECONDS)
    insist(partial(loop.recordings.stop, CLIP))
    insist(partial(loop.jobs.create, {"name": REPLAY, **REPLAY_JOB}))


def _clear(loop: sensorloop.Connection) -> None:
    """Removes its jobs and recordings, also those of a run that was killed."""
    for info in loop.recordings.list():
        if info.name in (RING, CLIP) and info.size and not TAGS.items() <= info.tags.items():
            raise ConflictError(f"the recording {info.name!r} is in the way; rename its folder")
    for name, job in {REPLAY: REPLAY_JOB, **LIVE_JOBS}.items():
        with suppress(NotFoundError):
            loop.jobs.stop(name, service_of(as_job({"name": name, **job})))
    for name in RING, CLIP:
        with suppress(NotFoundError):
            loop.recordings.delete(name)
