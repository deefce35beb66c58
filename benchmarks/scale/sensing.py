"""OSI with many objects, sensors and frames."""

import json
from collections.abc import Sequence
from typing import Any

from osi3.osi_groundtruth_pb2 import GroundTruth

from benchmarks.osi import traffic
from benchmarks.osi.cases import FRONT, ROOF, in_process
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.scale.bench import Bench
from sensorloop.formats.osi_messages import osi_channel
from sensorloop.formats.osi_trace import write_trace
from sensorloop.v1 import osi_pb2 as pb
from sensorloop.v1.osi_pb2_grpc import OsiServiceStub
from sensorloop_osi.rig import as_rig

FRAMES = 20


def objects(bench: Bench, count: int) -> None:
    for name, make in ("a car park", traffic.car_park), ("a queue", traffic.queue):
        scene, rig = make(count, FRAMES), {"sensors": [ROOF | {"range": 10_000}]}
        with bench.timing(f"Session, {name}"):
            assert len(list(in_process(rig, scene))) == FRAMES
    _use(bench, [ROOF], traffic.frames(count, FRAMES, seed=1))


def sensors(bench: Bench, count: int) -> None:
    around = [
        FRONT | {"name": f"s{n}", "orientation_deg": [0, 0, 360 * n / count]} for n in range(count)
    ]
    _use(bench, around, traffic.frames(100, FRAMES, seed=1))


def frames(bench: Bench, count: int) -> None:
    _use(bench, [FRONT], traffic.frames(30, count, seed=1))


def _use(bench: Bench, listed: list[dict[str, Any]], scene: Sequence[bytes]) -> None:
    rig, count, loop = {"sensors": listed}, len(listed) * len(scene), bench.loop
    with bench.timing("Session"):
        assert len(list(in_process(rig, scene))) == count
    with bench.timing("loop.sense"):
        assert len(list(loop.sense(scene, rig))) == count
    with bench.timing("loop.sense, with views"):
        assert all(measurement.sensor_view for measurement in loop.sense(scene, rig, views=True))
    stub, messages = OsiServiceStub(bench.dial("osi")), [pb.Frame(ground_truth=f) for f in scene]
    with bench.timing("SenseBatch"):
        answer = stub.SenseBatch(pb.SenseBatchRequest(rig=as_rig(rig), frames=messages))
        assert len(answer.measurements) == count
    with bench.timing("SenseFrame"):
        for frame in messages:
            assert stub.SenseFrame(pb.SenseFrameRequest(rig=as_rig(rig), frame=frame)).measurements
    loop.jobs.create({"name": "sense", "sense": {"channel": "truth", "rig": rig}})
    samples, truth = loop.subscribe("truth/*"), loop.publisher(osi_channel("truth", GroundTruth))
    with bench.timing("a job"):
        truth.send_many(scene, range(0, len(scene) * traffic.STEP_NS, traffic.STEP_NS))
        assert not any(samples.receive(TIMEOUT_SECONDS).missed for _ in range(count))
    (bench.folder / "rig.yaml").write_text(json.dumps(rig))
    with write_trace(bench.folder / "truth.osi") as write:
        for serialized in scene:
            write("truth", GroundTruth, serialized)
    bench.command("osi sense", "truth.osi", "--rig", "rig.yaml", "-o", "seen.mcap")
    bench.command("osi validate", "truth.osi", statuses=(0, 1))
    bench.command("osi evaluate", "truth.osi", "seen.mcap", "--rig", "rig.yaml")
    bench.command("osi dump", "truth.osi")
    bench.command("osi plot", "truth.osi", "--rig", "rig.yaml", "-o", "plot.png")
