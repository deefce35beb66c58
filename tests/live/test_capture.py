import json
import os
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import reduce
from operator import xor

import av
import can
import numpy as np
import pytest
from can.interfaces.socketcan import socketcan
from pyubx2 import POLL, UBXMessage

import sensorloop
from sensorloop import layouts
from sensorloop.bridges import udp
from sensorloop.bridges.can_bus import CanSensor
from sensorloop.bridges.capture import Outlet, enlarge_buffer
from sensorloop.bridges.serial_port import SerialSensor
from sensorloop.bridges.udp import UdpSensor
from sensorloop.bridges.video import VideoSensor, without_secrets
from sensorloop.devices.can_bus import messages_of
from sensorloop.rec.annotations import Attachment
from sensorloop_runtime.host import free_port
from tests.messages.packets import packet
from tests.processes import COMMAND, PATIENCE, eventually, run, started, take

DBC = b'VERSION ""\nBO_ 1 M: 1 E\n SG_ S : 0|8@1+ (2,0) [0|0] "" E\n'


@contextmanager
def command(bus, *arguments):
    """What it yields holds the counts afterwards."""
    counts = {}
    with started(COMMAND, "capture", *arguments, "--address", bus.address) as process:
        assert process.stdout.readline().startswith("ready: ")
        yield counts
        process.send_signal(signal.SIGINT)
        counts |= dict(line.strip().split(": ") for line in process.stdout)
        assert process.wait(PATIENCE) == 0


@contextmanager
def capturing(loop, sensor):
    outlet, stop = Outlet(loop, print), threading.Event()
    with sensor, ThreadPoolExecutor(1) as thread:
        running = thread.submit(sensor.capture, outlet, stop)
        try:
            yield outlet
        finally:
            stop.set()
        running.result()


@contextmanager
def sender(port, host="127.0.0.1"):
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        link.bind((host, 0))
        link.connect(("127.0.0.1", port))
        yield link


def test_each_lidar_on_a_port_has_a_channel_of_its_packets(bus, loop):
    port, samples = free_port(), loop.subscribe("roof*")
    with command(bus, "udp", port, "--channel", "roof") as counts:
        for host in "127.0.0.1", "127.0.0.2":
            with sender(port, host) as lidar:
                for n in range(50):
                    lidar.send(packet(n))
        taken = take(samples, 100)
    assert counts == dict.fromkeys(["roof", "roof-127.0.0.2"], "50 samples, 60.3 kB, 0 dropped")
    first = [sample for sample in taken if sample.channel == "roof"]
    assert [bytes(sample.payload) for sample in first] == [packet(n) for n in range(50)]
    assert (first[0].info.kind, len(first[0].array())) == ("lidar", 384)
    assert first[0].info.metadata["udp_destination"] == f"127.0.0.1:{port}"


def test_datagrams_have_the_kernel_s_times_and_its_drops_are_gaps(loop):
    port, samples = free_port(), loop.subscribe("small")
    sensor = UdpSensor(f"127.0.0.1:{port}", "small", buffer_bytes=8192)
    with sender(port) as link:
        # The kernel takes a moment to begin stamping; until then it stamps at the read.
        time.sleep(0.05)
        before_ns = time.time_ns()
        for n in range(100):
            link.send(b"%d" % n)
        after_ns, outlet, stop = time.time_ns(), Outlet(loop, print), threading.Event()
        with sensor:
            stop.set()
            sensor.capture(outlet, stop)
    count = outlet.counts["small"]
    kept = take(samples, count.samples)
    assert (count.samples + count.dropped, count.dropped > 50) == (100, True)
    assert all(before_ns <= sample.time_ns <= after_ns for sample in kept)
    assert eventually(lambda: samples.wait(0) or samples.missed["small"]) == count.dropped


def test_a_drop_is_a_gap_just_where_it_was(loop):
    port, samples = free_port(), loop.subscribe("gaps")
    sensor = UdpSensor(f"127.0.0.1:{port}", "gaps", buffer_bytes=8192, sender="127.0.0.1")
    with sender(port) as link, sender(port, "127.0.0.2") as stranger:
        stranger.send(b"?")
        for n in range(100):
            link.send(b"%d" % n)
        with capturing(loop, sensor) as outlet:
            taken = take(samples, 2)
            while samples.wait(0.1):
                taken += take(samples, 1)
            link.send(b"100")
            taken += take(samples, 1)
    assert [int(sample.payload) for sample in taken] == [sample.sequence for sample in taken]
    assert (taken[-1].missed, list(outlet.counts)) == (101 - len(taken), ["gaps"])


def test_a_card_s_time_is_taken_where_there_is_one(loop):
    real, stamps = socket.socket.recvmsg, iter([(5, 7), None])

    def stamped(self, *sizes):
        data, ancillary, *rest = real(self, *sizes)
        if stamp := next(stamps):
            ancillary.append((socket.SOL_SOCKET, udp.SO_TIMESTAMPING, struct.pack("32x2q", *stamp)))
        return data, ancillary, *rest

    port, samples = free_port(), loop.subscribe("card")
    sensor = UdpSensor(f"127.0.0.1:{port}", "card")
    sensor._socket.__class__ = type("Card", (socket.socket,), {"recvmsg": stamped, "__slots__": ()})
    with capturing(loop, sensor), sender(port) as link:
        link.send(b"a")
        link.send(b"b")
        first, unstamped = take(samples, 2)
    assert (first.time_ns, first.info.clock, first.info.metadata["timestamps"]) == (
        5_000_000_007,
        "ptp",
        "hardware",
    )
    assert 0 <= unstamped.time_ns - first.time_ns < PATIENCE * 10**9


def test_can_frames_of_every_sort_come_back_with_their_signals(loop):
    sent = [
        can.Message(arbitration_id=1, is_extended_id=False, data=[21]),
        can.Message(arbitration_id=0x1234, is_remote_frame=True, dlc=4),
        can.Message(is_error_frame=True),
        can.Message(arbitration_id=2, is_fd=True, bitrate_switch=True, data=range(48)),
    ]
    samples, dbcs = loop.subscribe("car"), [Attachment("car.dbc", "", 0, DBC)]
    sensor = CanSensor("captured", "car", interface="virtual", dbcs=dbcs)
    with capturing(loop, sensor), can.Bus("captured", "virtual", preserve_timestamps=True) as ecu:
        for n, message in enumerate(sent):
            message.timestamp = 1 + n / 100
            ecu.send(message)
        taken = take(samples, 4)
    for sample, message in zip(taken, sent, strict=True):
        assert next(messages_of(sample)).equals(message, timestamp_delta=None)
    assert (taken[0].values()["M.S"], taken[3].info.dtype) == (42, layouts.CAN_FD)
    assert np.diff([sample.time_ns for sample in taken]).tolist() == [10_000_000] * 3
    assert abs(taken[0].time_ns - time.time_ns()) < PATIENCE * 10**9


def test_socketcan_s_drops_are_counted(loop, monkeypatch):
    """Against a stand-in: a UDP socket that carries the kernel's CAN frames."""

    class StandIn(socket.socket):
        def setsockopt(self, level, *option):
            if level == socket.SOL_SOCKET:
                super().setsockopt(level, *option)

    port, receiver = free_port(), StandIn(type=socket.SOCK_DGRAM)
    monkeypatch.setattr(socketcan, "create_socket", lambda: receiver)
    monkeypatch.setattr(socketcan, "bind_socket", lambda s, _: s.bind(("127.0.0.1", port)))
    samples, sensor = loop.subscribe("can0"), CanSensor("can0", "can0")
    enlarge_buffer(receiver, 8192)
    with sender(port) as ecu:
        for n in range(100):
            ecu.send(socketcan.build_can_frame(can.Message(arbitration_id=n)))
    with capturing(loop, sensor) as outlet:
        pass
    count = outlet.counts["can0"]
    taken = take(samples, count.samples)
    assert (count.samples + count.dropped, count.dropped > 50) == (100, True)
    assert [sample.values()["id"] for sample in taken] == list(range(count.samples))
    assert sum(sample.missed for sample in taken) == count.dropped


@pytest.fixture
def terminal():
    ours, port = os.openpty()
    with os.fdopen(ours, "wb", buffering=0) as receiver:
        yield receiver, os.ttyname(port)
    os.close(port)


def test_a_receiver_s_messages_are_split_and_damage_is_a_gap(bus, loop, terminal):
    body = b"GPGGA,123519,4800.000,N,01100.000,E,1,08,0.9,500.0,M,46.9,M,,"
    nmea = b"$%s*%02X\r\n" % (body, reduce(xor, body))
    ubx = UBXMessage("NAV", "NAV-PVT", POLL).serialize()
    (receiver, path), samples = terminal, loop.subscribe("gnss/*")
    with command(bus, "serial", path) as counts:
        for byte in b"noise" + nmea + ubx + nmea.replace(b"48", b"49") + nmea:
            receiver.write(bytes([byte]))
        taken = take(samples, 3)
    assert sorted((s.channel, bytes(s.payload)) for s in taken) == [("gnss/nmea", nmea)] * 2 + [
        ("gnss/ubx", ubx)
    ]
    assert sum(sample.missed for sample in taken) == 1
    assert (taken[0].values()["GPGGA.lat"], counts["gnss/ubx"][:9]) == (48, "1 samples")


def test_a_port_that_goes_away_ends_the_capture_with_all_that_came(loop, terminal):
    (receiver, path), samples = terminal, loop.subscribe("port")
    with pytest.raises(sensorloop.Error, match=f"cannot read {path}"):  # noqa: PT012, SIM117
        with (
            SerialSensor(path, "port", baud=9600, raw=True) as sensor,
            ThreadPoolExecutor() as thread,
        ):
            running = thread.submit(sensor.capture, Outlet(loop, print), threading.Event())
            receiver.write(b"\0")
            assert take(samples, 1)[0].payload == b"\0"
            receiver.close()
            running.result(PATIENCE)


def film(path, codec, layout, **options):
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, 100, options, width=64, height=48, pix_fmt=layout)
        for n in range(8):
            frame = av.VideoFrame.from_ndarray(
                np.full((48, 64, 3), (20 * n, 90, 160), np.uint8), "bgr24"
            )
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
    return str(path)


@pytest.mark.parametrize(
    ("file", "codec", "layout", "options", "encoding"),
    [
        ("a.mp4", "libx264", "yuv420p", {"bf": "0", "qp": "5"}, "h264"),
        ("a.ts", "libx264", "yuv420p", {"bf": "0", "qp": "5"}, "h264"),
        ("a.mkv", "libx264", "yuv420p", {"bf": "2", "qp": "5"}, "bgr8"),
        ("a.avi", "mjpeg", "yuvj420p", {}, "jpeg"),
        ("a.nut", "rawvideo", "yuyv422", {}, "bgr8"),
        ("a.nut", "rawvideo", "rgb24", {}, "rgb8"),
        ("a.nut", "rawvideo", "nv12", {}, "nv12"),
    ],
)
def test_frames_go_as_they_come_where_a_channel_can_hold_them(
    loop, tmp_path, file, codec, layout, options, encoding
):
    source, samples = film(tmp_path / file, codec, layout, **options), loop.subscribe("camera")
    with capturing(loop, VideoSensor(source, "camera")):
        taken = take(samples, 8)
    assert taken[0].info.encoding == encoding
    assert np.diff([sample.time_ns for sample in taken]).tolist() == [10_000_000] * 7
    assert all(sample.publish_ns >= sample.time_ns - 1_000_000 for sample in taken)
    for n, sample in enumerate(taken):
        assert sample.array()[20, 30].tolist() == pytest.approx([20 * n, 90, 160], abs=5)


def test_a_live_stream_s_times_are_not_put_off_by_the_wait_for_its_first_frames(loop):
    def camera(server):
        with (
            server.accept()[0] as link,
            link.makefile("wb", 0) as file,
            av.open(file, "w", "nut", {"flush_packets": "1"}) as out,
        ):
            stream = out.add_stream("mjpeg", 50, width=32, height=32, pix_fmt="yuvj420p")
            for n in range(40):
                out.mux(stream.encode(av.VideoFrame(32, 32, "yuvj420p")))
                time.sleep(max(0, began + n / 50 - time.time()))

    samples, began = loop.subscribe("remote"), time.time()
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as thread:
        thread.submit(camera, server)
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        sensor = VideoSensor(url, "remote", options={"fpsprobesize": "0"})
        time.sleep(0.4)
        with capturing(loop, sensor):
            taken = take(samples, 40)
    assert np.diff([sample.time_ns for sample in taken]).tolist() == [20_000_000] * 39
    assert max(sample.time_ns - sample.publish_ns for sample in taken) < 200_000_000


def test_a_source_that_ends_ends_the_command_with_its_counts(bus):
    source = "testsrc=size=32x32:rate=100:duration=0.1"
    result = run(
        "capture", "video", source, "--format", "lavfi", "--json", "--address", bus.address
    )
    expected = {"samples": 10, "payload_bytes": 10 * 32 * 32 * 3, "dropped": 0}
    assert (result.returncode, json.loads(result.stdout)) == (0, {"channels": {"camera": expected}})


def test_an_option_that_nothing_takes_is_refused(tmp_path):
    path = str(film(tmp_path / "a.mp4", "libx264", "yuv420p"))
    with VideoSensor(path, "a", options={"probesize": "5000", "ignore_editlist": "1"}):
        pass
    with VideoSensor(f"file://{path}", "a", options={"rw_timeout": "1000000"}):
        pass
    for name in "video_sise", "video_size", "user_agent":
        with pytest.raises(sensorloop.InvalidError, match=f"no use for the option '{name}'"):
            VideoSensor(path, "a", options={name: "64x48"})


def test_what_cannot_be_opened_is_refused_and_a_password_stays_unsaid(tmp_path):
    url = f"rtsp://admin:se/c@ret@127.0.0.1:{(port := free_port())}/key?token=secret"
    assert without_secrets(url) == without_secrets("rtsp://camera/?key=a@b") == "rtsp://"
    url = url.replace("se/c@ret", "secret")
    with sender(port) as taken:
        for opening, cause in (
            (
                lambda: VideoSensor(url, "camera"),
                f"^cannot open rtsp://127.0.0.1:{port}: Connection refused$",
            ),
            (lambda: VideoSensor(str(tmp_path / "none"), "camera", format="v4l2"), "No such file"),
            (lambda: VideoSensor("a", "camera", format="none"), "no input format 'none'"),
            (lambda: SerialSensor(str(tmp_path), "gnss", baud=9600), "cannot open"),
            (lambda: UdpSensor(f"127.0.0.1:{taken.getsockname()[1]}", "udp"), "already in use"),
            (lambda: UdpSensor("127.0.0.1:0", "udp", metadata={"model": "X"}), "no model 'X'"),
            (lambda: UdpSensor("127.0.0.1:0", "udp"), "HOST:PORT"),
            (
                lambda: CanSensor(
                    "a", "can", interface="virtual", dbcs=[Attachment("a.dbc", "", 0, b"?")]
                ),
                "no DBC",
            ),
        ):
            with pytest.raises(sensorloop.Error, match=cause):
                opening()
