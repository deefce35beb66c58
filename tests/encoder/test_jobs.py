import av
import cv2
import grpc
import numpy as np
import pytest

import sensorloop
from sensorloop import Flag
from sensorloop.v1 import encoder_pb2 as pb
from sensorloop.v1.encoder_pb2_grpc import EncoderServiceStub
from tests.encoder.pictures import COLOURS, as_nv12, is_scene, scene
from tests.processes import PATIENCE, eventually, take


def encode(cluster, name, **settings):
    cluster.jobs.create({"name": "e", "encode": {"channels": [name], "settings": settings}})


def camera(make, name, width=320, height=180, encoding="bgr8", **fields):
    return make(name, encoding=encoding, width=width, height=height, **fields)


@pytest.fixture
def packets(cluster):
    """Forty H.264 packets, with a keyframe in every ten."""
    encode(cluster, "cam", gop=10)
    samples = cluster.subscribe("cam/encoded")
    with camera(cluster.publisher, "cam", clock="simulation") as publisher:
        for n in range(40):
            publisher.send(scene(n), time_ns=1000 * n, sequence=500 + n, exposure_ns=7)
    return take(samples, 40)


def test_one_session_gives_a_packet_a_frame_with_the_frames_own_stamps(packets):
    assert [(p.sequence, p.time_ns, p.exposure_ns) for p in packets] == [
        (500 + n, 1000 * n, 7) for n in range(40)
    ]
    assert [n for n, p in enumerate(packets) if p.flags & Flag.KEYFRAME] == [0, 10, 20, 30]
    assert (packets[0].info.source, packets[0].info.clock) == ("cam", "simulation")


def test_flat_colours_come_back_without_a_cast(packets):
    assert np.abs(packets[0].array()[150, 40:320:80].astype(int) - COLOURS).max() <= 2


def test_any_picture_is_right_whichever_are_skipped(packets):
    for n in 17, 19, 19, 3, 39, 0, 25, 24:
        assert is_scene(packets[n].array(), n)


def store(path, *runs):
    with sensorloop.Writer(path) as out:
        sender = out.channel(runs[0][0].info)
        for run in runs:
            for p in run:
                sender.send(p.payload, time_ns=p.time_ns, flags=p.flags, missed=p.missed)
    return sensorloop.Recording(path)


def test_reading_from_the_middle_of_a_group_gives_right_pictures(packets, tmp_path):
    samples = list(store(tmp_path / "v.rec", packets).samples(start_ns=14_500))
    assert [sample.time_ns for sample in samples] == [1000 * n for n in range(15, 40)]
    assert all(is_scene(sample.array(), n) for n, sample in enumerate(samples, 15))


def test_after_a_gap_there_is_no_picture_until_the_next_keyframe(packets, tmp_path):
    rec = store(tmp_path / "v.rec", packets[:13], [packets[15]._replace(missed=2)], packets[16:])
    for sample in rec.samples():
        if 15 <= (n := sample.time_ns // 1000) < 20:
            with pytest.raises(sensorloop.DecodeError, match="next keyframe"):
                sample.array()
        else:
            assert is_scene(sample.array(), n)


def test_two_runs_at_the_same_times_never_decode_against_each_other(packets, tmp_path):
    second = [p._replace(time_ns=p.time_ns - 19_500) for p in packets[20:]]
    decoded = 0
    for sample in store(tmp_path / "v.rec", packets[:20], second).samples():
        try:
            assert is_scene(sample.array(), sample.sequence)
            decoded += 1
        except sensorloop.DecodeError:
            assert not sample.flags & Flag.KEYFRAME
    assert decoded >= 4


def test_a_gap_in_the_frames_is_passed_on_with_a_keyframe(cluster):
    encode(cluster, "gappy")
    samples, publisher = cluster.subscribe("gappy/*"), camera(cluster.publisher, "gappy")
    for n in range(3):
        publisher.send(scene(n), time_ns=n, missed=4 * (n == 2), flags=Flag.INVALID)
    last = take(samples, 3)[-1]
    assert (last.missed, last.flags) == (4, Flag.KEYFRAME | Flag.INVALID)
    assert is_scene(last.array(), 2)


def test_a_camera_that_comes_back_in_another_form_gets_a_new_session(cluster):
    encode(cluster, "changing")
    samples = cluster.subscribe("changing/*")
    odd = {"width": 321, "height": 181}
    for encoding, size, frame in (
        ("bgr8", odd | {"stride": 1000}, scene(1, **odd)),
        ("rgb8", {}, scene(1)[..., ::-1]),
        ("bgra8", {}, cv2.cvtColor(scene(1), cv2.COLOR_BGR2BGRA)),
        ("nv12", {}, as_nv12(scene(1))),
    ):
        with camera(cluster.publisher, "changing", encoding=encoding, **size) as publisher:
            publisher.send(frame, time_ns=0)
        assert is_scene(take(samples, 1)[0].array(), 1, **(odd if size else {})), encoding


@pytest.mark.parametrize(
    ("encoding", "dtype", "shape"),
    [
        ("bgr8", np.uint8, (31, 33, 3)),
        ("mono16", np.uint16, (31, 33)),
        ("mono32f", np.float32, (31, 33)),
    ],
)
def test_labels_and_depth_are_exact(cluster, encoding, dtype, shape):
    encode(cluster, "exact", profile="labels")
    samples = cluster.subscribe("exact/encoded")
    noise = np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    camera(cluster.publisher, "exact", 33, 31, encoding).send(noise, time_ns=0)
    picture = take(samples, 1)[0].array()
    assert (picture.shape, picture.dtype, picture.tobytes()) == (shape, dtype, noise)


def test_a_channel_that_cannot_be_encoded_is_reported_and_the_others_go_on(cluster):
    encode(cluster, "mixed/*")
    samples = cluster.subscribe("mixed/*/encoded")
    camera(cluster.publisher, "mixed/depth", encoding="mono16").send(bytes(115_200), time_ns=0)
    cluster.publisher("mixed/imu", encoding="raw").send(b"", time_ns=0)
    camera(cluster.publisher, "mixed/image").send(scene(0), time_ns=0)
    assert take(samples, 1)[0].channel == "mixed/image/encoded"
    assert "mixed/depth is mono16" in eventually(lambda: cluster.jobs.status("e").message)


def test_bad_settings_are_refused_at_creation(cluster):
    with pytest.raises(sensorloop.InvalidError, match="1 to 51"):
        encode(cluster, "cam", qp=99)


def test_the_streaming_call_encodes_without_the_bus(cluster):
    description = sensorloop.Channel("direct", "bgr8", width=320, height=180).to_proto()
    requests = [
        pb.EncodeRequest(channel=description, batch={"time_ns": [n], "payload": scene(n).tobytes()})
        for n in range(3)
    ]
    requests.append(pb.EncodeRequest(batch={"time_ns": [3], "payload": b"short"}))
    decoder = av.CodecContext.create("h264", "r")
    with grpc.insecure_channel(f"127.0.0.1:{cluster.services()['encoder'].port}") as channel:
        responses = EncoderServiceStub(channel).Encode(iter(requests), timeout=PATIENCE)
        for n in range(3):
            (frame,) = decoder.decode(av.Packet(next(responses).batch.payload))
            assert is_scene(frame.to_ndarray(format="bgr24"), n)
        with pytest.raises(grpc.RpcError, match="172800 bytes, not 5") as refusal:
            next(responses)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_segments_that_overlap_in_time_never_decode_against_each_other(packets, tmp_path):
    store(tmp_path / "0.rec", packets[:10])
    store(tmp_path / "1.rec", [p._replace(time_ns=p.time_ns - 29_500) for p in packets[30:]])
    frames = [n + 30 * later for n in range(10) for later in (0, 1)]
    for n, sample in zip(frames, sensorloop.Recording(tmp_path).samples(), strict=True):
        if sample.flags & Flag.KEYFRAME:
            assert is_scene(sample.array(), n)
        else:
            with pytest.raises(sensorloop.DecodeError):
                sample.array()
