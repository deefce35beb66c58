import os
import socket
import sys
import time

import pytest
import serial

import sensorloop
from sensorloop import Recording
from sensorloop.batch import DUE
from sensorloop.v1.replay_pb2 import ReplayJob, Trigger
from sensorloop_replay.timeline import Timeline
from sensorloop_replay.triggers import Triggers
from tests.processes import PATIENCE, take
from tests.replay.playing import MS, on, played


@pytest.fixture
def marked(write):
    """200 ms at 100 Hz, with marks at 55 and 155 ms."""
    with write() as out:
        out.relate_clock("internal", 0, 10**18)
        out.channel("imu", encoding="raw").send_many([b""] * 20, [n * 10 * MS for n in range(20)])
        for name, at_ms in ("brake light", 55), ("brake", 155), ("horn", 100):
            out.mark(name, 10**18 + at_ms * MS)
    return out.path


@pytest.fixture
def listener():
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.settimeout(PATIENCE)
        yield udp


def triggers_of(path, **fields):
    recording = Recording(path)
    timeline = Timeline(recording, list(recording.channels.values()), ReplayJob())
    return Triggers([Trigger(**fields)], timeline)


def address(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_sample_is_published_at_a_time_and_at_marks_in_each_lap(cluster, marked):
    triggers = [
        {"mark": "brake*", "channel": "events"},
        {"at_s": 0.012, "channel": "events", "payload": "go"},
    ]
    samples = played(cluster, marked, triggers=triggers, laps=2)
    assert [(s.time_ns // MS, bytes(s.payload)) for s in on("events", samples)] == [
        (200 * lap + at_ms, text)
        for lap in range(2)
        for at_ms, text in ((12, b"go"), (55, b"brake light"), (155, b"brake"))
    ]
    assert [s.time_ns for s in samples] == sorted(s.time_ns for s in samples)
    assert cluster.replays.get().report().triggers == 6


def test_second_zero_is_there_though_the_chosen_channel_begins_later(cluster, drive):
    samples = cluster.subscribe("go")
    trigger = {"at_s": 0, "channel": "go"}
    replay = cluster.replays.start(drive, channels="lidar0", triggers=[trigger], paused=True)
    replay.seek(0)
    replay.step()
    assert take(samples, 1)[0].payload == b"trigger"


def test_a_datagram_leaves_at_its_moment_and_no_sooner(cluster, marked, listener):
    samples = cluster.subscribe("imu")
    replay = cluster.replays.start(marked, triggers=[{"mark": "horn", "udp": address(listener)}])
    assert listener.recv(99) == b"horn"
    assert time.monotonic_ns() >= take(samples, 1)[0].due_ns + 100 * MS
    samples.close()
    report = replay.wait(PATIENCE)
    assert (report.triggers, report.channels[1].name) == (1, f"udp {address(listener)}")


def test_a_seek_passes_triggers_by_and_can_go_to_a_mark(cluster, marked, listener):
    replay = cluster.replays.start(
        marked, paused=True, triggers=[{"mark": "*", "udp": address(listener)}]
    )
    assert replay.seek(to_mark="horn").position_s == 0.1
    replay.resume()
    assert [listener.recv(99) for _ in range(2)] == [b"horn", b"brake"]
    assert replay.wait(PATIENCE).triggers == 2


def test_rts_is_raised_at_its_moment_for_as_long_as_asked(marked, monkeypatch):
    """The port is a stand-in: no pseudo-terminal has an RTS line."""
    levels = []

    class Port(serial.SerialBase):
        def open(self):
            self.is_open = True

        def _update_rts_state(self):
            levels.append((self.rts, time.monotonic_ns()))

    monkeypatch.setattr(serial, "Serial", Port)
    triggers = triggers_of(marked, at_s=0.1, serial="/dev/ttyUSB99", pulse_us=5000)
    (batch,) = triggers.cues.batches()
    batch.rows[0, DUE] = due_ns = time.monotonic_ns() + 20 * MS
    assert triggers.takes(batch)
    triggers.close()
    assert [level for level, _ in levels] == [False, True, False]
    assert due_ns <= levels[1][1] <= levels[2][1] - 5 * MS


def test_a_missing_extra_is_named(marked, monkeypatch):
    monkeypatch.setitem(sys.modules, "serial", None)
    with pytest.raises(sensorloop.Error, match=r"sensorloop\[devices\]"):
        triggers_of(marked, at_s=0, serial="/dev/ttyUSB99")


def test_a_trigger_that_cannot_work_is_refused(cluster, marked, tmp_path):
    ours, port = os.openpty()
    for trigger, message in (
        ({"at_s": 0, "serial": os.ttyname(port)}, "cannot drive the RTS line"),
        ({"at_s": 0, "serial": str(tmp_path / "file")}, "no serial port"),
        ({"at_s": 0, "udp": "2368"}, "HOST:PORT"),
        ({"at_s": 0}, "one of channel, udp and serial"),
        ({"channel": "events"}, "one of at_s, at_ns and mark"),
        ({"at_s": 9, "channel": "events"}, "outside the recording"),
        ({"mark": "crash", "channel": "events"}, "it has brake, brake light, horn"),
        ({"at_s": 0, "channel": "imu"}, "called imu"),
    ):
        with pytest.raises(sensorloop.Error, match=message):
            cluster.replays.start(marked, triggers=[trigger])
    os.close(ours)
    os.close(port)
