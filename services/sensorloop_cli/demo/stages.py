"""The demo's two passes over the bus: live into a recording, and the recording back."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sensorloop import Connection, Error, Sample
from sensorloop.bridges.simulators.traffic import TRUTH
from sensorloop.digest import Digest
from sensorloop.media.color import to_bgr
from sensorloop.payload import as_bytes
from sensorloop.v1.job_pb2 import JOB_STATE_FAILED, JOB_STATE_RUNNING, JobStatus
from sensorloop_cli.demo.iou import mean_iou
from sensorloop_cli.demo.source import Drive, Source

RECORDING = "demo"
SENSORS: list[dict[str, Any]] = [
    {"name": "front", "position": [3.7, 0, 0.2], "range": 120, "fov_deg": [70, 30]},
    {
        "name": "rear",
        "position": [-0.9, 0, 0.2],
        "orientation_deg": [0, 0, 180],
        "range": 60,
        "fov_deg": [120, 30],
    },
]
ENCODED = "*/encoded"
QUIET_SECONDS = 0.1


class Fingerprint(NamedTuple):
    samples: int
    sha256: str


@dataclass
class Arrivals:
    """What a live subscriber saw of one encoded channel; times are monotonic seconds."""

    times: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    payload_bytes: int = 0


class Live(NamedTuple):
    published: dict[str, Fingerprint]
    arrivals: dict[str, Arrivals]


class Replayed(NamedTuple):
    received: dict[str, Fingerprint]
    labels: dict[tuple[str, int], Sample]
    """By source channel and sequence number."""
    last: dict[str, Sample]


def derivations(cameras: Sequence[str], rig: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The jobs that encode the cameras' pictures and sense the ground truth, by name."""
    jobs: dict[str, dict[str, Any]] = {"sense": {"sense": {"channel": TRUTH, "rig": rig}}}
    for profile, picture in ("scene", "image"), ("labels", "labels"), ("depth", "depth"):
        channels = [f"{camera}/{picture}" for camera in cameras]
        jobs[profile] = {"encode": {"channels": channels, "settings": {"profile": profile}}}
    return jobs


def run_live(
    loop: Connection, source: Source, drive: Drive, advance: Callable[[float], None]
) -> Live:
    """Publishes the drive in real time. Plain pictures are recorded once they are encoded."""
    plain = {name for name, channel in source.channels.items() if channel.sample_bytes}
    rig = {"sensors": SENSORS} | ({} if drive.host_id is None else {"host_id": drive.host_id})
    work = derivations(["*"], rig)
    for name, job in work.items():
        loop.jobs.create({"name": name, "digest": True, **job})
    recorded = [ENCODED, f"{TRUTH}/*", *(source.channels.keys() - plain)]
    loop.jobs.create({"name": RECORDING, "record": {"channels": recorded}})

    digests: dict[str, Digest] = {name: Digest() for name in source.channels if name not in plain}
    sent_at: dict[tuple[str, int], float] = {}
    publishers = {name: loop.publisher(channel) for name, channel in source.channels.items()}
    counts = dict.fromkeys(publishers, 0)
    with ThreadPoolExecutor(1) as thread, loop.subscribe(ENCODED) as encoded:
        watching = thread.submit(_watch, encoded, sent_at)
        origin = last_ns = None
        for step in source:
            origin = origin or time.monotonic() - step.time_ns / 1e9
            time.sleep(max(0, origin + step.time_ns / 1e9 - time.monotonic()))
            for name, time_ns, payload in step.readings:
                if name in plain:
                    sent_at[name, counts[name]] = time.monotonic()
                else:
                    digests[name].add(
                        counts[name], time_ns, as_bytes(source.channels[name], payload)
                    )
                publishers[name].send(payload, time_ns)
                counts[name] += 1
            advance(0 if last_ns is None else (step.time_ns - last_ns) / 1e9)
            last_ns = step.time_ns
        for publisher in publishers.values():
            publisher.close()
        published = fingerprints(digests)
        statuses = [_succeeded(loop.jobs.stop(name)) for name in work]
        derived = {name: output for s in statuses for name, output in s.outputs.items()}
        inputs = sum(counts[name] for name in plain) + len(SENSORS) * counts[TRUTH]
        if (outputs := sum(output.samples for output in derived.values())) != inputs:
            why = "; ".join(status.message for status in statuses if status.message)
            raise Error(f"the jobs made {outputs} samples of {inputs}: {why}")
        published |= {name: Fingerprint(o.samples, o.sha256) for name, o in derived.items()}
        _succeeded(loop.jobs.stop(RECORDING))
    return Live(published, watching.result())


def run_replay(loop: Connection, advance: Callable[[float], None]) -> Replayed:
    digests: defaultdict[str, Digest] = defaultdict(Digest)
    labels, last = {}, {}
    with loop.subscribe() as samples:
        loop.jobs.create({"name": "play", "replay": {"recording": RECORDING}})
        shown, ended = time.monotonic(), False
        while True:
            while samples.wait(QUIET_SECONDS):
                sample = next(samples)
                digests[sample.channel].add(sample.sequence, sample.time_ns, sample.payload)
                last[sample.channel] = sample
                if sample.info.source.endswith("/labels"):
                    labels[sample.info.source, sample.sequence] = sample
                elif sample.info.source.endswith("/image"):
                    sample.array()
                advance(-shown + (shown := time.monotonic()))
            if ended:
                return Replayed(fingerprints(digests), labels, last)
            ended = _succeeded(loop.jobs.status("play")).state != JOB_STATE_RUNNING


def label_iou(source: Source, replayed: dict[tuple[str, int], Sample]) -> float:
    """The mean over all label images, made again to compare; one that is lost counts as 0."""
    scores = []
    for sequence, step in enumerate(source):
        for name, _, original in step.readings:
            if name.endswith("/labels"):
                sample = replayed.get((name, sequence))
                sent = to_bgr(source.channels[name], np.asarray(original))
                scores.append(mean_iou(sent, sample.array()) if sample else 0.0)
    return float(np.mean(scores))


def fingerprints(digests: dict[str, Digest]) -> dict[str, Fingerprint]:
    return {name: Fingerprint(d.samples, d.hexdigest()) for name, d in digests.items() if d.samples}


def _watch(samples: Iterable[Sample], sent_at: dict[tuple[str, int], float]) -> dict[str, Arrivals]:
    arrivals: defaultdict[str, Arrivals] = defaultdict(Arrivals)
    for sample in samples:
        seen, now = arrivals[sample.channel], time.monotonic()
        seen.times.append(now)
        seen.latencies.append(now - sent_at.pop((sample.info.source, sample.sequence)))
        seen.payload_bytes += len(sample.payload)
    return arrivals


def _succeeded(status: JobStatus) -> JobStatus:
    if status.state == JOB_STATE_FAILED:
        raise Error(f"the job {status.job.name!r}: {status.message}")
    return status
