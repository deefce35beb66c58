"""Services with many recordings, jobs, cameras, subscribers and faults."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.scale.bench import Bench
from benchmarks.soak.vehicle import CHAIN, ENCODED, RIG, TENSOR, Load
from sensorloop import Writer, layouts
from sensorloop.services import SERVICES
from sensorloop_recorder.recorder import Recorder
from sensorloop_runtime.config import RecorderConfig, RetentionConfig

FRAMES, STEPS = 20, 1000


def _clip(bench: Bench, name: str, channels: int = 1) -> None:
    with Writer(bench.recordings / name, segment_bytes=1e12) as out:
        out.tag({"car": "7"})
        for number in range(channels):
            imu = out.channel(f"imu{number}", encoding="struct", kind="imu", dtype=layouts.IMU)
            imu.send_many(np.zeros((STEPS, 1), layouts.IMU), range(0, STEPS * 10**6, 10**6))


def library(bench: Bench, count: int) -> None:
    _clip(bench, "drive0", channels=10)
    for number in range(1, count):
        shutil.copytree(bench.recordings / "drive0", bench.recordings / f"drive{number}")
    with bench.timing("the services' start"):
        recordings = bench.loop.recordings
    with bench.timing("ListRecordings, at first"):
        assert len(recordings.list()) == count
    with bench.timing("ListRecordings, by tag and channel"):
        assert len(recordings.list({"car": "7"}, channels="imu*")) == count
    with bench.timing("a recording's start, stop and deletion"):
        recordings.start("new")
        recordings.stop("new")
        recordings.delete("new")
    bench.command("recordings")
    limits = RetentionConfig(max_gb=1e-9)
    recorder = Recorder(bench.settings.data, RecorderConfig(retention=limits))
    with bench.timing("retention of all"):
        recorder.retain()
    recorder.close()
    assert not recordings.list()


def jobs(bench: Bench, count: int) -> None:
    loop = bench.loop
    _clip(bench, "clip")

    def kinds(name: str) -> dict[str, Any]:
        return {
            "encode": {"channels": [name]},
            "preprocess": {"channels": [name], "chain": CHAIN},
            "sense": {"channel": name, "rig": RIG},
            "record": {"channels": [name]},
            "replay": {"recording": "clip", "prefix": name, "paused": True},
        }

    for kind in kinds(""):
        names = [f"{kind}{number}" for number in range(count)]
        with bench.timing(f"CreateJob, {kind}"):
            for name in names:
                loop.jobs.create({"name": name, kind: kinds(name)[kind]})
        if kind == "record":
            with bench.timing("ListJobs"):
                assert len(loop.jobs.list("recorder")) == count
            with bench.timing("GetMetrics"):
                assert all(map(loop.monitor.metrics, SERVICES))
            bench.command("jobs")
            bench.command("status")
        with bench.timing(f"StopJob, {kind}"), ThreadPoolExecutor(4) as threads:
            list(threads.map(loop.jobs.stop, names))


def cameras(bench: Bench, count: int) -> None:
    loop, load = bench.loop, Load(cameras=count, width=640, height=480)
    sensors = [load.sensors[name] for name in load.camera_names]
    senders = [loop.publisher(sensor.channel) for sensor in sensors]

    def send(numbers: range) -> None:
        for number in numbers:
            for sender, sensor in zip(senders, sensors, strict=True):
                sender.send(sensor.payload(number), sensor.time_ns(number))

    for kind, fields, end in ("encode", {}, ENCODED), ("preprocess", {"chain": CHAIN}, TENSOR):
        loop.jobs.create({"name": kind, kind: {"channels": load.camera_names, **fields}})
        with loop.subscribe(f"*{end}") as samples, ThreadPoolExecutor(1) as thread:
            for part, numbers in ("first frame", range(1)), ("further frames", range(1, FRAMES)):
                with bench.timing(f"a job to {kind}, {part}"):
                    sending = thread.submit(send, numbers)
                    for _ in range(count * len(numbers)):
                        samples.receive(TIMEOUT_SECONDS).array()
                    sending.result()
        loop.jobs.stop(kind)
    with bench.timing("a recording"):
        loop.recordings.start("raw", load.camera_names)
        send(range(FRAMES))
        for sender in senders:
            sender.flush()
        assert all(o.samples == FRAMES for o in loop.recordings.stop("raw").outputs.values())
    bench.command("channels")


def subscribers(bench: Bench, count: int) -> None:
    loop = bench.loop
    _clip(bench, "clip")

    def take(samples: Any) -> int:
        with samples:
            return sum(1 for _ in islice(samples, STEPS))

    ways: dict[str, Any] = {"unlimited": {"rate": "unlimited"}, "in lockstep": {"lockstep": True}}
    for way, fields in ways.items():
        subscriptions = [loop.subscribe("imu0") for _ in range(count)]
        with bench.timing(f"a replay, {way}"), ThreadPoolExecutor(count) as threads:
            replay = loop.replays.start("clip", **fields)
            assert set(threads.map(take, subscriptions)) == {STEPS}
            replay.wait()


def faults(bench: Bench, count: int) -> None:
    _clip(bench, "clip", channels=count)
    replay = bench.loop.replays.start("clip", paused=True, rate="unlimited")
    with bench.timing("AddFault"):
        for number in range(count):
            replay.add_fault(f"imu{number}", "delay", delay_us=1000 + number)
    with bench.timing("a replay with one on each channel"):
        replay.resume()
        assert sum(channel.samples for channel in replay.wait().channels) == count * STEPS
