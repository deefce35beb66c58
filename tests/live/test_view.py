import base64
import json
import signal
import struct
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from sensorloop import Channel, Schema, Writer, layouts
from tests.messages.bags import samples_of
from tests.messages.packets import lidar_channel, packet
from tests.processes import COMMAND, PATIENCE, failure, started

MS = 1_000_000
MESSAGE, TIME, PLAYBACK_STATE = 1, 2, 5
PLAYBACK_REQUEST = 3


class Viewer:
    """Speaks the Foxglove WebSocket protocol."""

    def __init__(self, socket):
        self.socket, self.topics, self.time_ns, self.states = socket, {}, None, []
        self.info = json.loads(socket.recv(PATIENCE))

    def subscribe(self, *names):
        while not self.topics.keys() >= set(names):
            self._receive()
        wanted = [{"id": (n := self.topics[name]["id"]), "channelId": n} for name in names]
        self.socket.send(json.dumps({"op": "subscribe", "subscriptions": wanted}))

    def take(self):
        """The next message, as a sample that is decoded by what the server advertised."""
        while not (found := self._receive()):
            pass
        return found

    def control(self, play, seek_ns=None, speed=1.0):
        fields = PLAYBACK_REQUEST, not play, speed, seek_ns is not None, seek_ns or 0, 1
        self.socket.send(struct.pack("<BBfBQI", *fields) + b"r")

    def _receive(self):
        data = self.socket.recv(PATIENCE)
        if isinstance(data, str):
            offered = json.loads(data).get("channels", [])
            self.topics |= {topic["topic"]: topic for topic in offered}
        elif data[0] == TIME:
            (self.time_ns,) = struct.unpack_from("<Q", data, 1)
        elif data[0] == PLAYBACK_STATE:
            self.states.append(struct.unpack_from("<BQ", data, 1))
        elif data[0] == MESSAGE:
            number, time_ns = struct.unpack_from("<IQ", data, 1)
            (topic,) = (topic for topic in self.topics.values() if topic["id"] == number)
            definition = topic["schema"].encode()
            if topic["encoding"] == "protobuf":
                definition = base64.b64decode(definition)
            schema = Schema(topic["schemaName"], topic.get("schemaEncoding", ""), definition)
            channel = Channel(topic["topic"], topic["encoding"], schema=schema)
            return samples_of(channel, [data[13:]], time_ns)[0]
        return None


@contextmanager
def viewing(url, protocol="foxglove.sdk.v1", **options):
    with connect(
        url, subprotocols=[protocol], max_size=None, proxy=None, close_timeout=0.1, **options
    ) as socket:
        yield Viewer(socket)


@contextmanager
def view(*arguments):
    with started(COMMAND, "view", *arguments, "--port", 0) as process:
        process.url = process.stdout.readline().removeprefix("ready: ").strip()
        yield process
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0


@pytest.fixture(scope="module")
def live(bus):
    with view("--address", bus.address, "--allow-origin", "https://Viewer.example/") as process:
        yield process


def subscribed(loop, viewer, *names):
    """Returns when the subscriptions are in force, which a latched sample shows."""
    with loop.publisher("hello", encoding="json", latched=True) as hello:
        hello.send(b'{"a": 1}', 0)
        viewer.subscribe(*names, "hello")
        assert viewer.take().message() == {"a": 1}
        hello.close(unlatch=True)


def next_on(viewer, name):
    return next(sample for sample in iter(viewer.take, None) if sample.channel == name)


def test_live_pictures_signals_and_every_packet_of_a_turn_arrive(live, loop):
    dbc = Schema("", "dbc", b'VERSION ""\nBO_ 1 M: 1 E\n SG_ S : 0|8@1+ (2,0) [0|0] "" E\n')
    camera = loop.publisher("camera", encoding="bgr8", width=320, height=240)
    can = loop.publisher("can", encoding="struct", dtype=layouts.CAN, schema=dbc)
    lidar = loop.publisher(lidar_channel(packet(0)))
    picture = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    with viewing(live.url) as viewer:
        subscribed(loop, viewer, "camera", "can/M", "lidar/points")
        camera.send(picture, 70 * MS)
        shown = next_on(viewer, "camera")
        assert (shown.time_ns, np.array_equal(shown.array(), picture)) == (70 * MS, True)
        can.send_many(np.array([(1, 1, 0, [n] * 8) for n in range(200)], layouts.CAN), range(200))
        assert [viewer.take().message()["S"] for _ in range(200)] == list(range(0, 400, 2))
        for n in range(120):
            lidar.send(packet(n), n * MS)
        assert [len(viewer.take().array()) // 384 for _ in range(2)] == [38, 75]
        assert 70 * MS <= viewer.time_ns < 120 * MS


def test_neither_a_viewer_that_reads_nothing_nor_a_stopped_view_holds_a_publisher_back(live, loop):
    camera = loop.publisher("big", encoding="mono8", width=2048, height=2048)
    frame, process = np.zeros((2048, 2048), np.uint8), psutil.Process(live.pid)
    with viewing(live.url, max_queue=1) as viewer:
        subscribed(loop, viewer, "big")
        for n in range(150):
            camera.send(frame, n)
            time.sleep(0.01)
        memory = process.memory_info()
        assert memory.rss - memory.shared < 100 * frame.nbytes
    process.suspend()
    try:
        for n in range(100):
            camera.send(frame, n)
        camera.close()
    finally:
        process.resume()


def test_only_viewers_own_pages_get_in_and_only_over_loopback(live):
    for origin in (
        "https://app.foxglove.dev",
        "file://",
        "http://localhost:8080",
        "https://viewer.example",
    ):
        with viewing(live.url, "foxglove.websocket.v1", origin=origin) as viewer:
            assert (viewer.info["op"], viewer.info["capabilities"]) == ("serverInfo", ["time"])
    for origin in (
        "https://news.example",
        "null",
        "http://localhost.news.example",
        "https://app.foxglove.dev.example",
    ):
        with pytest.raises(InvalidStatus, match="403"), viewing(live.url, origin=origin):
            pass
    hosts = sorted(
        c.laddr.ip for c in psutil.Process(live.pid).net_connections() if c.status == "LISTEN"
    )
    assert (len(hosts), hosts[0], hosts[1][:4], hosts[1] != hosts[0]) == (
        2,
        "127.0.0.1",
        "127.",
        True,
    )


@pytest.fixture
def drive(tmp_path):
    with Writer(tmp_path / "drive.rec") as out:
        out.channel("calibration", encoding="json", latched=True).send(b'{"k": 1}', 0)
        out.channel("other", encoding="json").send(b"{}", 0)
        readings = np.zeros(300, layouts.IMU)
        readings["accel"][:, 0] = range(300)
        imu = out.channel("imu", encoding="struct", dtype=layouts.IMU)
        imu.send_many(readings, (100_000 + 100 * np.arange(300)) * MS)
    return out.path


def test_a_recording_waits_for_a_viewer_plays_on_time_and_can_be_steered(drive):
    def reading():
        return next_on(viewer, "imu").message()["accel"][0]

    with view(drive, "imu", "calibration") as process, viewing(process.url) as viewer:
        began = time.monotonic()
        viewer.subscribe("calibration", "imu")
        assert (viewer.take().message(), "other" in viewer.topics) == ({"k": 1}, False)
        assert [reading() for _ in range(4)] == [0, 1, 2, 3]
        assert time.monotonic() - began > 0.3
        viewer.control(play=False, seek_ns=120_000 * MS)
        assert (next(n for n in iter(reading, None) if n > 100), reading()) == (200, 201)
        viewer.control(play=True, speed=100)
        assert [reading() for _ in range(98)] == list(range(202, 300))
        viewer.control(play=True, seek_ns=0)
        assert reading() == 0


def test_what_cannot_be_viewed_is_refused(drive, live, bus):
    assert "no samples of radar" in failure("view", drive, "radar", "--port", 0)
    port = live.url.rpartition(":")[2]
    assert f"cannot listen on port {port}" in failure("view", drive, "--port", port)
