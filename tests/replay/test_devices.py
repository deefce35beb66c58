import ctypes.util
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import reduce
from operator import xor

import can
import numpy as np
import pytest
import serial

import sensorloop
from sensorloop import layouts
from sensorloop.devices.can_bus import CanTarget
from sensorloop.devices.terminal import Terminal
from sensorloop.layouts import CanFlag
from tests.processes import COMMAND, PATIENCE, eventually, started
from tests.replay.playing import played

needs_fuse = pytest.mark.skipif(
    not (ctypes.util.find_library("fuse3") and os.access("/dev/fuse", os.W_OK)),
    reason="libfuse 3 or /dev/fuse is missing",
)


@contextmanager
def device(up, *arguments):
    with started(COMMAND, "device", *arguments, "--address", up.address) as process:
        assert process.stdout.readline().startswith("ready: ")
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            code = process.wait(PATIENCE)
        assert code == 0


@needs_fuse
def test_a_read_blocks_until_the_next_sample_is_due_and_gives_one(cluster, up, drive, tmp_path):
    with device(up, "folder", tmp_path):
        replay = cluster.replays.start(drive, wait_for_subscribers=1, end_s=0.2)
        names = {"adascalibration", "adascam0", "adasimu", "adaslidar0"}
        assert {path.name for path in tmp_path.iterdir()} == names
        opened = time.monotonic()
        with (tmp_path / "adascam0").open("rb", buffering=0) as camera:
            reads = [camera.read(size) for size in (99, 5, 99, 99, 99)]
            assert time.monotonic() - opened > 0.15
            assert camera.read(99) == b""
        assert reads == [b"\1" * 8, b"\2" * 5, b"\2" * 3, b"\3" * 8, b"\4" * 8]
        replay.wait(PATIENCE)
    assert not os.path.ismount(tmp_path)


@needs_fuse
def test_cat_reads_whole_frames_in_lockstep_and_a_blocked_reader_can_be_ended(
    cluster, up, write, tmp_path
):
    frames = np.random.default_rng(0).integers(0, 256, (3, 2_000_000), np.uint8)
    with write() as out:
        out.channel("front/image", encoding="raw").send_many(frames, [0, 1, 2])
    with device(up, "folder", tmp_path, "front/image"):
        (path,) = tmp_path.iterdir()
        cluster.replays.start(out.path, lockstep=True, wait_for_subscribers=1)
        assert subprocess.check_output(["cat", path], timeout=PATIENCE) == frames.tobytes()
        eventually(lambda: not cluster.channels().subscribers)
        with subprocess.Popen(["cat", path]) as blocked:
            eventually(lambda: cluster.channels().subscribers)
            blocked.terminate()
            assert blocked.wait(PATIENCE) == -signal.SIGTERM
        still_reading = subprocess.Popen(["cat", path], stderr=subprocess.DEVNULL)
        eventually(lambda: cluster.channels().subscribers)
    still_reading.wait(PATIENCE)


def test_lidar_packets_leave_as_datagrams(cluster, up, write):
    packets = np.random.default_rng(0).integers(0, 256, (20, 1206), np.uint8)
    with write() as out:
        out.channel("packets", encoding="raw").send_many(packets, np.arange(20) * 10**6)
    with socket.socket(type=socket.SOCK_DGRAM) as driver:
        driver.bind(("127.0.0.1", 0))
        driver.settimeout(PATIENCE)
        with device(up, "udp", "packets", f"127.0.0.1:{driver.getsockname()[1]}"):
            cluster.replays.start(out.path)
            assert [driver.recv(9000) for _ in packets] == [bytes(packet) for packet in packets]


def test_can_frames_reach_a_python_can_bus_with_their_kind(cluster, write, drive):
    frames = np.zeros(4, layouts.CAN_FD)
    frames["id"], frames["length"] = [0x123, 0x18FF0001, 0x5, 0x6], [2, 8, 12, 0]
    frames["flags"] = 0, 0, CanFlag.BITRATE_SWITCH | CanFlag.EXTENDED, CanFlag.REMOTE
    frames["data"] = np.arange(64)
    with write() as out:
        out.channel("can0", encoding="struct", dtype=layouts.CAN_FD).send(frames, time_ns=0)
    with can.Bus("test", "virtual") as ecu, CanTarget("virtual", "test", None) as target:
        target.forward(played(cluster, out.path))
        messages = [ecu.recv(0) for _ in frames]
        with pytest.raises(sensorloop.InvalidError, match="not CAN frames"):
            target.forward(played(cluster, drive, "lidar0"))
    assert [
        (m.arbitration_id, bytes(m.data), m.is_extended_id, m.is_fd, m.is_remote_frame)
        for m in messages
    ] == [
        (0x123, b"\0\1", False, False, False),
        (0x18FF0001, bytes(range(8)), True, False, False),
        (0x5, bytes(range(12)), True, True, False),
        (0x6, b"", False, False, True),
    ]


def test_a_serial_port_gives_fixes_as_nmea_and_raw_messages_unchanged(cluster, up, write, tmp_path):
    ubx = b"\xb5\x62\x01\x07\r\n\x03\x11\x13\n"
    with write() as out:
        fixes = out.channel("gnss/fix", encoding="struct", dtype=layouts.GNSS, clock="gps")
        # 2020-01-05 00:00:00 UTC, when GPS week 2087 was 18 s old.
        time_ns = (2087 * 604_800 + 18) * 10**9
        fixes.send(np.array([(37.5, -122.25, 33.4, 1852 / 360, 90)], layouts.GNSS), time_ns)
        out.channel("gnss/ubx", encoding="raw", clock="gps").send(ubx, time_ns + 1)
    link = tmp_path / "ttyGPS"
    with device(up, "serial", "gnss/*", "--link", link), serial.Serial(str(link)) as port:
        port.timeout = PATIENCE
        cluster.replays.start(out.path)
        lines, rest = [port.readline(), port.readline()], port.read(len(ubx))
    bodies = [
        b"GPGGA,000000.000,3730.000000,N,12215.000000,W,1,,,33.40,M,,M,,",
        b"GPRMC,000000.000,A,3730.000000,N,12215.000000,W,10.00,90.00,050120,,,A",
    ]
    assert lines == [b"$%s*%02X\r\n" % (body, reduce(xor, body)) for body in bodies]
    assert (rest, link.is_symlink()) == (ubx, False)


def test_a_port_that_nobody_reads_holds_nothing_up(cluster, write):
    with write() as out:
        lines = [b"%099d\n" % n for n in range(5000)]
        out.channel("nmea", encoding="raw").send_many(lines, range(5000))
    with Terminal() as terminal:
        terminal.forward(played(cluster, out.path))
        with terminal.path.open("rb") as port:
            first = int(line := port.readline())
    assert (line, first > 4000) == (lines[first], True)
