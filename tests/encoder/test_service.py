import json
import threading
import urllib.request

import grpc
import numpy as np
import pytest

import sensorloop
from sensorloop import Flag
from sensorloop.v1 import encoder_pb2 as pb
from sensorloop.v1.encoder_pb2_grpc import EncoderServiceStub
from sensorloop.v1.job_pb2 import JOB_STATE_FAILED
from tests.encoder.pictures import camera, is_scene, scene
from tests.processes import PATIENCE, Up, eventually, run, take

WANTED = {
    f"{side}/{picture}": profile
    for side in ("left", "right")
    for picture, profile in (("image", "scene"), ("labels", "labels"), ("depth", "depth"))
}


@pytest.fixture
def send(cluster):
    """Sends frame n of some of the six channels."""
    publishers = {
        name: cluster.publisher(camera(name, "mono32f" if "depth" in name else "bgr8"))
        for name in WANTED
    }

    def send(n, names=WANTED):
        for name in names:
            publishers[name].send(
                np.full((180, 320), n, "f4") if "depth" in name else scene(n), time_ns=n
            )

    return send


def is_instant(pictures, n):
    return list(pictures) == list(WANTED) and all(
        sample.time_ns == n
        and {
            "scene": lambda picture: is_scene(picture, n),
            "labels": lambda picture: np.array_equal(picture, scene(n)),
            "depth": lambda picture: (picture == n).all(),
        }[WANTED[name]](sample.array())
        for name, sample in pictures.items()
    )


def watching(images):
    with pytest.raises(sensorloop.WaitError, match="no new instant"):
        images.get(0.2)
    return images


def test_get_images_gives_one_instant_and_never_a_mixture(cluster, send):
    with watching(cluster.images(WANTED)) as images:
        send(1)
        assert is_instant(images.get(), 1)
        send(2, list(WANTED)[:5])
        with pytest.raises(
            sensorloop.WaitError, match="right/depth is at 1 ns, right/image is at 2"
        ):
            images.get(0.3)
        send(2, list(WANTED)[5:])
        pictures = images.get()
        assert is_instant(pictures, 2)
        assert not pictures["left/image"].flags & Flag.KEYFRAME
        assert images.backends["left/labels"].reason == "cpu_codec"
        with cluster.images(WANTED) as other:
            assert is_instant(other.get(), 2)
        send(0)
        assert is_instant(images.get(), 0)


def test_get_images_follows_a_running_simulator_without_holding_it_back(cluster, send):
    with watching(cluster.images(WANTED)) as images:
        simulator = threading.Thread(target=lambda: [send(n) for n in range(3, 60)])
        simulator.start()
        for pictures in images:
            n = pictures["left/image"].time_ns
            assert is_instant(pictures, n)
            if n == 59:
                break
        simulator.join()


def test_a_caller_that_lost_a_response_gets_a_keyframe(cluster):
    publisher = cluster.publisher(camera("lossy-link"))
    with grpc.insecure_channel(f"127.0.0.1:{cluster.services()['encoder'].port}") as channel:
        watching(cluster.images({"lossy-link": "scene"})).close()

        def is_keyframe(n, **request):
            publisher.send(scene(n), time_ns=n)
            eventually(
                lambda: cluster.images({"lossy-link": "scene"}).get()["lossy-link"].time_ns == n
            )
            request = pb.GetImagesRequest(images=[{"channel": "lossy-link"}], **request)
            return EncoderServiceStub(channel).GetImages(request, timeout=PATIENCE).images[
                0
            ].batch.flags == [1]

        assert is_keyframe(1, stream="me")
        assert not is_keyframe(2, stream="me", last_ns=1)
        assert is_keyframe(3, stream="me", last_ns=1)
        assert is_keyframe(4, last_ns=3)


def test_get_images_refuses_what_has_no_instant(cluster):
    for requests, message in (
        ({}, "1 to 64"),
        ({"a*": "scene"}, "no channel name"),
        ({"a": "x"}, "profile"),
    ):
        with pytest.raises(sensorloop.InvalidError, match=message):
            cluster.images(requests).get()
    images = watching(cluster.images({"gps": "scene", "ptp": "scene"}))
    for clock in "gps", "ptp":
        cluster.publisher(camera(clock, clock=clock)).send(scene(0), time_ns=0)
    with pytest.raises(sensorloop.InvalidError, match="one clock"):
        images.get()


def test_a_late_subscriber_can_decode_from_its_first_sample(cluster):
    cluster.jobs.create({"name": "e", "encode": {"channels": "late", "suffix": "h264"}})
    early, publisher = cluster.subscribe("late/h264"), cluster.publisher(camera("late"))
    for n in range(35):
        publisher.send(scene(n), time_ns=n)
    take(early, 35)
    (first,) = take(cluster.subscribe("late/h264"), 1)
    assert first.flags & Flag.KEYFRAME
    assert is_scene(first.array(), 30)
    viewer = cluster.subscribe("late/h264", latest=True)
    assert is_scene(take(viewer, 1)[0].array(), 34)
    for n in range(35, 45):
        publisher.send(scene(n), time_ns=n)
    take(early, 10)
    assert is_scene(take(viewer, 1)[0].array(), 44)


def test_status_job_and_metrics_tell_of_a_fall_to_software(nvc, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", '[{"dies_at_frame": 6}]')
    with Up(tmp_path, "encoder: {gpus: [0]}") as up, sensorloop.connect(up.address) as loop:
        loop.jobs.create({"name": "auto", "encode": {"channels": "cam"}})
        strict = {"channels": "cam", "suffix": "strict", "settings": {"backend": "nvenc"}}
        loop.jobs.create({"name": "strict", "encode": strict})
        samples, publisher = loop.subscribe("cam/encoded"), loop.publisher(camera())
        for n in range(10):
            publisher.send(scene(n), time_ns=n)
        assert all(is_scene(s.array(), n) and not s.missed for n, s in enumerate(take(samples, 10)))

        assert "cam went to software: GPU 0" in loop.jobs.status("auto").message
        failed = loop.jobs.wait("strict", timeout=PATIENCE)
        assert (failed.state, "has to be encoded on NVENC" in failed.message) == (
            JOB_STATE_FAILED,
            True,
        )
        text = run("status", "--address", up.address).stdout
        assert "video is encoded on NVENC, GPU 0" in text
        assert "cam: h264 in software: GPU 0" in text
        assert json.loads(run("status", "--json", "--address", up.address).stdout)["encoder"][
            "gpus"
        ]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            up.metrics_url
        ) as page:
            metrics = page.read().decode()
    assert (
        'sensorloop_encoder_sessions{backend="software",reason="session_died",service="encoder"} 1'
        in metrics
    )
    assert (
        'sensorloop_encoder_fallbacks_total{reason="session_died",service="encoder"} 1' in metrics
    )
    assert 'sensorloop_encoder_mutex_wait_seconds_count{gpu="0"' in metrics
