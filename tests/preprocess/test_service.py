"""The service: jobs on the bus, and the streaming call."""

import os
import signal
import urllib.request

import cv2
import grpc
import numpy as np
import psutil
import pytest

import sensorloop
from sensorloop import Channel, Flag, InvalidError, NotFoundError
from sensorloop.v1 import preprocess_pb2 as pb
from sensorloop.v1.preprocess_pb2_grpc import PreprocessServiceStub
from sensorloop.v1.sample_pb2 import SampleBatch
from tests.preprocess.pictures import CPU, camera, exposed, matrix_of, scene, through
from tests.preprocess.test_files import ROS
from tests.processes import PATIENCE, eventually, take

PICTURE = scene(64, 48)
FRAME_NS = 33_000_000


def start(cluster, name, chain, *channels):
    return cluster.jobs.create(
        {"name": name, "preprocess": {"channels": list(channels), "chain": chain}}
    )


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(f"127.0.0.1:{cluster.services()['preprocess'].port}") as channel:
        yield PreprocessServiceStub(channel)


def call(stub, channel, chain, frames):
    first = pb.PreprocessRequest(channel=channel.to_proto(), chain=chain)
    batches = (SampleBatch(time_ns=[n], payload=frame.tobytes()) for n, frame in enumerate(frames))
    requests = [first, *(pb.PreprocessRequest(batch=batch) for batch in batches)]
    return list(stub.Preprocess(iter(requests), timeout=3 * PATIENCE))


def test_an_idle_service_has_loaded_neither_numba_nor_opencv(cluster, stub):
    status = stub.GetPreprocessStatus(pb.GetPreprocessStatusRequest())
    if status.reason != "no_driver":
        pytest.skip("there is a GPU, whose self-test needs them")
    maps = psutil.Process(cluster.services()["preprocess"].pid).memory_maps()
    assert not [m.path for m in maps if "llvmlite" in m.path or "cv2" in m.path]


def test_a_job_publishes_each_output_and_leaves_the_raw_channels_as_they_are(up, cluster):
    resize = {"width": 32, "height": 32, "letterbox": True}
    chain = {"undistort": None, "temporal": None, "resize": resize, "tensor": None, "picture": True}
    start(cluster, "two", chain, "a/*")
    raw, made = cluster.subscribe("a/left"), cluster.subscribe("a/*/preprocessed*")
    cluster.publisher("a/imu", encoding="raw").send(b"no picture", time_ns=1)
    cameras = [camera(PICTURE, name="a/left"), camera(PICTURE, "fisheye", name="a/right")]
    for channel in cameras:
        cluster.publisher(channel).send(PICTURE, time_ns=5, sequence=7, flags=Flag.INJECTED)
    samples = {sample.channel: sample for sample in take(made, 4)}
    for channel in cameras:
        stream = CPU.stream(chain, channel)
        for output, expected in stream.process(PICTURE).items():
            sample = samples[stream.channels[output].name]
            assert (sample.sequence, sample.time_ns, sample.flags) == (7, 5, Flag.INJECTED)
            assert sample.info == stream.channels[output]
            assert np.allclose(sample.array(), expected, atol=2 / 255 if output == "tensor" else 2)
    assert np.array_equal(raw.receive(PATIENCE).array(), PICTURE)
    metrics = urllib.request.urlopen(up.metrics_url).read().decode()
    lines = [line for line in metrics.splitlines() if "preprocess_stage_seconds_count" in line]
    assert all(any(f'stage="{name}"' in line for line in lines) for name in ("undistort", "tensor"))


def test_the_temporal_filter_starts_anew_at_a_gap_and_at_a_seek(cluster):
    start(cluster, "gaps", {"temporal": {"alpha": 0.5}}, "b")
    made = cluster.subscribe("b/preprocessed")
    source = cluster.publisher("b", encoding="mono8", width=4, height=4, rate_hz=30)
    # Level, frame number, samples lost before it, and the level that is to come out.
    steps = [(100, 0, 0, 100), (108, 1, 0, 104), (110, 2, 1, 110), (114, 3, 0, 112)]
    steps += [(120, 90, 0, 120), (124, 91, 0, 122), (130, 5, 0, 130), (134, 6, 0, 132)]
    for level, number, missed, _ in steps:
        source.send(np.full((4, 4), level, np.uint8), number * FRAME_NS, missed=missed)
    got = [(sample.missed, sample.array()[0, 0]) for sample in take(made, len(steps))]
    assert got == [step[2:] for step in steps]


def test_a_missing_exposure_costs_its_own_set_only(cluster):
    chain = {"hdr": {"levels": 0}}
    start(cluster, "hdr", chain, "c")
    made, source = (
        cluster.subscribe("c/preprocessed"),
        cluster.publisher(camera(PICTURE, name="c", rate_hz=90)),
    )
    shots = [exposed(PICTURE, factor) for factor in (0.5, 1, 2)]
    for number in 1, 2, 3, 4, 6, 7, 8, 9:
        source.send(shots[(number - 1) % 3], time_ns=number, sequence=number)
    first, second = take(made, 2)
    assert [(s.sequence, s.missed, s.info.rate_hz) for s in (first, second)] == [
        (3, 0, 30),
        (9, 1, 30),
    ]
    assert np.allclose(second.array(), through(chain, *shots), atol=1)
    assert (
        "an exposure is missing: of the 3 frames from 4 on, there are only 4, 6"
        in cluster.jobs.status("hdr").message
    )
    for number, length in (10, 1), (11, 4), (12, 4):
        source.send(PICTURE, time_ns=number, sequence=number, exposure_ns=length * 10**6)
    eventually(
        lambda: "missing: frames 10 to 12 took 1, 4, 4 ms" in cluster.jobs.status("hdr").message
    )


def test_a_job_takes_calibrations_from_the_data_folder_only(up, cluster, tmp_path):
    def undistort(name):
        return start(cluster, "lens", {"undistort": {"calibration": name}}, "d", "e")

    (up.data / "calibrations").mkdir(exist_ok=True)
    for folder in tmp_path, up.data, up.data / "calibrations":
        (folder / "front.yaml").write_text(ROS)
    for name in str(tmp_path / "front.yaml"), "../front.yaml":
        with pytest.raises(InvalidError, match="names a file in"):
            undistort(name)
    with pytest.raises(NotFoundError, match=r"rear\.yaml"):
        undistort("rear.yaml")
    undistort("front.yaml")
    made = cluster.subscribe("*/preprocessed")
    cluster.publisher("d", encoding="bgr8", width=32, height=48).send(PICTURE[:, :32], time_ns=0)
    cluster.publisher("e", encoding="bgr8", width=64, height=48).send(PICTURE, time_ns=0)
    assert matrix_of(made.receive(PATIENCE).info)[0].tolist() == [50, 0, 31.5]
    eventually(
        lambda: "is for 64x48 pictures, and these are 32x48" in cluster.jobs.status("lens").message
    )


def test_the_call_turns_packed_raw_into_one_response_for_each_output(stub):
    channel = Channel("raw", "bayer_rggb10p", width=8, height=4, black_level=64)
    rows = np.tile(np.uint8([[255, 16, 255, 16, 0b110011], [16, 16, 16, 16, 0]]), (2, 2))
    responses = call(stub, channel, {"tensor": {}, "nv12": True}, [rows, rows])
    assert [(r.output, *r.batch.sequence) for r in responses] == [
        ("nv12", 0),
        ("tensor", 0),
        ("nv12", 1),
        ("tensor", 1),
    ]
    layout = sensorloop.Channel.from_proto(responses[1].channel).tensor
    tensor = np.frombuffer(responses[1].batch.payload, layout.type).reshape(layout.shape)
    assert tensor.mean(axis=(0, 2, 3)) == pytest.approx([1, 0, 0])


@pytest.mark.parametrize(
    ("channel", "chain", "message"),
    [
        (camera(PICTURE), {"hdr": {}}, "an exposure is missing"),
        (camera(PICTURE), {"bilateral": {"radius": 40}}, "bilateral.radius is from 1 to 8, not 40"),
        (Channel("c", "bgr8", width=64, height=48), {"undistort": {}}, "c has no calibration"),
        (Channel("c", "raw"), {}, "c holds raw, not pictures"),
    ],
)
def test_the_call_names_what_is_wrong(stub, channel, chain, message):
    with pytest.raises(grpc.RpcError, match=message) as caught:
        call(stub, channel, chain, [PICTURE])
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.slow
def test_a_job_goes_on_after_its_service_is_killed(cluster):
    start(cluster, "lasting", {"undistort": {}}, "f")
    made, source = cluster.subscribe("f/preprocessed"), cluster.publisher(camera(PICTURE, name="f"))
    source.send(PICTURE, time_ns=0)
    before, pid = made.receive(PATIENCE).array(), cluster.services()["preprocess"].pid
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: getattr(cluster.services().get("preprocess"), "pid", pid) != pid)
    source.send(PICTURE, time_ns=1)
    assert np.array_equal(made.receive(PATIENCE).array(), before)


def test_a_frame_that_cannot_be_decoded_is_a_gap_and_the_job_goes_on(cluster):
    start(cluster, "stills", {"pyramid": {"levels": 1}, "picture": False}, "g")
    made, source = cluster.subscribe("g/*"), cluster.publisher("g", encoding="png")
    for number, payload in enumerate([b"junk", cv2.imencode(".png", PICTURE)[1]]):
        source.send(payload, time_ns=number)
    sample = made.receive(PATIENCE)
    assert (sample.channel, sample.sequence, sample.missed) == ("g/preprocessed/gaussian1", 1, 1)
    assert np.allclose(sample.array(), cv2.pyrDown(PICTURE), atol=1)
