"""Sessions, the mutex and the fall to software, on the stand-in."""

import contextlib
import sys
import threading

import numpy as np
import pytest

import sensorloop
from sensorloop_encoder import Encoder, encoder, gpus, nvenc, probe, session
from sensorloop_runtime.config import EncoderConfig
from tests.encoder.pictures import camera, decoded, is_scene, scene, through
from tests.processes import eventually

LOSSLESS = {"profile": "labels", "codec": "hevc"}


def all_right(packets):
    return all(is_scene(picture, n) for n, picture in enumerate(decoded(packets)))


def backend_of(encoder, name="cam", **settings):
    (packet,) = through(encoder, camera(name), [scene(0)], **settings)
    assert all_right([packet])
    return packet.backend.name, packet.backend.reason


def stress(encoder):
    """Four threads that create, encode and destroy. Returns the back ends that they met."""
    met, start = set(), threading.Barrier(4)

    def work(number):
        start.wait()
        for round_ in range(4):
            packets = through(encoder, camera(f"{number}/{round_}"), map(scene, range(8)))
            met.update((packet.backend.name, all_right(packets)) for packet in packets[-1:])

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return met


def test_the_mutex_keeps_concurrent_sessions_alive(nvc, make_encoder):
    assert stress(make_encoder(max_sessions=5)) == {("nvenc", True)}
    assert not nvc.gpus[0].broken


def test_without_the_mutex_the_same_load_breaks_the_gpu(nvc, make_encoder):
    encoder = make_encoder(max_sessions=5)
    for gpu in encoder.gpus.findings:
        gpu.mutex = contextlib.nullcontext()
    assert ("software", True) in stress(encoder)
    assert nvc.gpus[0].broken


def test_every_call_is_under_the_mutex_and_conversion_is_not(nvc, make_encoder, monkeypatch):
    calls, conversions, to_planes = set(), set(), session.to_planes

    def locked():
        return nvenc._MUTEXES[0].locked()

    nvc.gpus[0].on_call = lambda what: calls.add((what, locked()))
    monkeypatch.setattr(session, "to_planes", lambda *a: conversions.add(locked()) or to_planes(*a))
    encoder = make_encoder()
    backend_of(encoder)
    nvc.gpus[0].dies_at_frame = 2
    through(encoder, camera("dying"), map(scene, range(4)))
    encoder.close()
    assert calls == {(what, True) for what in ("caps", "create", "encode", "destroy")}
    assert conversions == {False}


def test_a_session_persists_for_its_camera_size_format_and_settings(nvc, make_encoder):
    encoder, created = make_encoder(), nvc.gpus[0].created
    for _ in range(3):
        packets = through(encoder, camera(), map(scene, range(3)), preset="p7", qp=20)
        assert all_right(packets)
    assert [(c["preset"], c["constqp"]) for c in created] == [("P7", 20)]
    through(encoder, camera(), [scene(0)])
    through(encoder, camera("other"), [scene(0)])
    through(encoder, camera(encoding="rgb8"), [scene(0)])
    through(encoder, camera(width=400), [scene(0, width=400)])
    assert len(created) == len(encoder.status().sessions) == 5


def test_two_streams_of_one_camera_do_not_share_a_session(software):
    with software.stream(camera()) as first, software.stream(camera()) as second:
        pairs = [(first.encode(scene(n)), second.encode(scene(30 - n))) for n in range(5)]
    assert all_right([packet for packet, _ in pairs])


def test_an_idle_session_is_closed_and_its_stream_goes_on(nvc, make_encoder):
    with make_encoder(idle_seconds=0.05).stream(camera()) as stream:
        packets = [stream.encode(scene(0))]
        eventually(lambda: nvc.gpus[0].sessions == 0)
        packets.append(stream.encode(scene(1)))
    assert all_right(packets)


def test_at_the_cap_unused_sessions_go_and_busy_ones_stay(make_encoder, monkeypatch):
    capped = make_encoder(max_sessions=2)
    backend_of(capped, "done")
    streams = [capped.stream(camera(name)) for name in "abc"]
    for stream in streams[:2]:
        stream.encode(scene(0))
    with pytest.raises(sensorloop.LimitError, match="all 2 encoder sessions"):
        streams[2].encode(scene(0))
    monkeypatch.setattr(encoder, "TAKE_OVER_SECONDS", 0)
    streams[2].encode(scene(0))
    assert [s.camera for s in capped.status().sessions] == ["b", "c"]


def test_cameras_spread_over_the_gpus_that_can_encode(nvc, make_encoder):
    nvc.gpus[:] = nvc.Gpu(), nvc.Gpu(has_nvenc=False), nvc.Gpu()
    encoder = make_encoder()
    streams = [encoder.stream(camera(f"cam{n}")) for n in range(4)]
    assert [stream.encode(scene(0)).backend.gpu for stream in streams] == [0, 2, 0, 2]
    assert [gpu.backend.reason for gpu in encoder.status().gpus] == ["", "no_nvenc", ""]


def test_without_the_library_or_a_driver_software_says_why(nvc, monkeypatch):
    def reason(**config):
        with Encoder(EncoderConfig(gpus=[0], **config)) as made:
            assert backend_of(made) == ("software", made.status().backend.reason)
            return made.status().backend

    del sys.modules["PyNvVideoCodec"]
    monkeypatch.setenv("STAND_IN_GPUS", "[]")
    assert reason().reason == "no_driver"
    assert reason(backend="software").reason == "configured"
    with pytest.raises(sensorloop.CodecError, match=r"set to nvenc, but .*libnvidia-encode"):
        reason(backend="nvenc")
    monkeypatch.setattr(gpus, "LIBRARY", "not_installed")
    assert "the extra `gpu`" in reason().detail


def test_a_gpu_without_nvenc_or_a_size_that_it_cannot_do_means_software(nvc, make_encoder):
    (tiny,) = through(make_encoder(), camera(width=64, height=48), [scene(0, 64, 48)])
    assert tiny.backend.reason == "unsupported"
    nvc.gpus[0].has_nvenc = False
    assert backend_of(make_encoder()) == ("software", "no_nvenc")


def test_the_probe_catches_lossless_that_is_not_and_keeps_the_rest(nvc, make_encoder):
    nvc.gpus[0].lossless_is_lossy = True
    encoder = make_encoder()
    assert backend_of(encoder, **LOSSLESS) == ("software", "probe_failed")
    assert backend_of(encoder) == ("nvenc", "")
    assert not encoder.status().gpus[0].lossless


@pytest.mark.parametrize(("faster", "codec"), [(True, "hevc"), (False, "zstd")])
def test_labels_take_the_faster_codec(make_encoder, monkeypatch, faster, codec):
    monkeypatch.setattr(probe, "_lossless_is_faster", lambda _: faster)
    (packet,) = through(make_encoder(), camera(), [scene(0)], profile="labels")
    assert packet.channel.encoding == codec


def test_the_probe_finds_the_stand_ins_x265_slower_than_zstd(make_encoder):
    (gpu,) = make_encoder().status().gpus
    assert (gpu.lossless, gpu.lossless_is_faster) == (True, False)


def test_at_the_session_limit_unused_sessions_make_room_and_then_software_does(nvc, make_encoder):
    nvc.gpus[0].session_limit = 2
    encoder = make_encoder()
    backend_of(encoder, "done")
    streams = [encoder.stream(camera(name)) for name in "abc"]
    assert [s.encode(scene(0)).backend.reason for s in streams] == ["", "", "session_limit"]
    with pytest.raises(sensorloop.CodecError, match="has to be encoded on NVENC, but GPU 0 is at"):
        backend_of(encoder, "d", backend="nvenc")
    for stream in streams:
        stream.close()
    assert backend_of(encoder, "c") == ("nvenc", "")


def test_a_gpu_that_others_had_filled_at_the_start_is_used_later(nvc, make_encoder, monkeypatch):
    for module in nvenc, gpus:
        monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    nvc.gpus[0].session_limit = 0
    encoder = make_encoder()
    assert backend_of(encoder) == ("software", "session_limit")
    nvc.gpus[0].session_limit = 8
    assert backend_of(encoder) == ("nvenc", "")


@pytest.mark.parametrize("settings", [{}, {"codec": "hevc"}, LOSSLESS, {"profile": "labels"}])
def test_a_session_that_dies_goes_on_in_software_with_no_frame_lost(
    nvc, make_encoder, monkeypatch, settings
):
    monkeypatch.setattr(probe, "_lossless_is_faster", lambda _: True)
    encoder = make_encoder()
    nvc.gpus[0].dies_at_frame = 5
    frames = [scene(n) for n in range(9)]
    packets = through(encoder, camera(), frames, **settings)
    assert [packet.backend.reason for packet in packets] == [""] * 5 + ["session_died"] * 4
    assert packets[5].keyframe
    assert all_right(packets)
    if "profile" in settings:
        assert np.array_equal(decoded(packets), frames)
    with pytest.raises(sensorloop.CodecError, match="Error code : 8"):
        through(encoder, camera(), frames, **settings, backend="nvenc")
