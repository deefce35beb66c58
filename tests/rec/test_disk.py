import errno
import os
import shutil
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec import disk, space
from sensorloop.rec.describe import describe
from sensorloop.rec.format import crc32c
from sensorloop.rec.verify import verify
from tests.processes import PATIENCE, eventually, python


def test_what_was_acknowledged_survives_kill_at_any_moment(path):
    code = """
        out = sensorloop.Writer(sys.argv[1], flush_seconds=0.01, segment_bytes=3e6)
        camera, imu = (out.channel(name, encoding="raw") for name in ("camera", "imu"))
        for n in range(3000):
            (imu if n % 3 else camera).send(b"%8d" % n * (1 if n % 3 else 9000), time_ns=n)
            print(out.durable, flush=True)
        input()
    """
    with python(code, path) as process:
        acknowledged = next(count for count in map(int, process.stdout) if count > 200)
    samples = {s.time_ns: bytes(s.payload[-8:]) for s in Recording(path).samples()}
    assert samples.keys() >= set(range(acknowledged))
    assert all(payload == b"%8d" % n for n, payload in samples.items())


def test_nothing_is_acknowledged_before_its_sync_has_returned(path, monkeypatch):
    entered, release, fdatasync = threading.Event(), threading.Event(), os.fdatasync
    monkeypatch.setattr(
        os, "fdatasync", lambda fd: (entered.set(), release.wait(PATIENCE), fdatasync(fd))
    )
    with Writer(path) as out:
        out.channel("a", encoding="raw").send(b"", time_ns=0)
        assert entered.wait(PATIENCE)
        assert out.durable == 0
        release.set()
        eventually(lambda: out.durable == 1)


def test_space_is_reserved_ahead_and_the_rest_given_back(path):
    with Writer(path) as out:
        out.channel("a", encoding="raw").send(bytes(100_000), time_ns=0)
        out.flush()
        size, taken = path.stat().st_size, path.stat().st_blocks * 512
    assert size < 200_000
    assert taken >= space.LEAST_STEP_BYTES
    assert path.stat().st_blocks * 512 < 1 << 20


def test_a_recording_ends_sealed_at_the_floor_and_says_why(path, monkeypatch):
    def spare_bytes(fd, floor):
        return 20_000_000 - os.fstat(fd).st_blocks * 512, floor

    monkeypatch.setattr(space, "spare_bytes", spare_bytes)
    out = Writer(path, min_free_bytes=3 * 10**9)
    camera, sent = out.channel("camera", encoding="raw"), []
    with pytest.raises(sensorloop.StorageError, match="full, down to the 3 GB that stay free"):  # noqa: PT012
        for n in range(100):
            camera.send(bytes(1_000_000), time_ns=n)
            sent.append(n)
    for later in lambda: camera.send(b"", time_ns=0), out.flush, out.close:
        with pytest.raises(sensorloop.StorageError, match="the disk is full"):
            later()
    report = verify(path)
    assert (report.samples, report.sealed, report.problems) == (len(sent), True, [])
    assert 15 <= len(sent) < 20
    assert "the disk is full" in describe(Recording(path)).problem


def test_no_recording_starts_below_the_floor(path):
    with pytest.raises(sensorloop.StorageError, match="the disk is full"):
        Writer(path, min_free_bytes=shutil.disk_usage(path.parent).total)
    assert not path.exists()


@pytest.mark.parametrize("floor", [0, None])
def test_a_disk_that_really_fills_up(tmp_path, floor):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("this user cannot have mounts of their own")
    code = f"""
        import shutil, sensorloop
        from sensorloop.rec.verify import verify
        try:
            with sensorloop.Writer("drive", segment_bytes=9e6, min_free_bytes={floor}) as out:
                camera = out.channel("camera", encoding="raw")
                for n in range(1000):
                    camera.send(bytes(500_000), time_ns=n)
        except sensorloop.StorageError as error:
            report, free = verify("drive"), shutil.disk_usage(".").free
            print("is full" in str(error), report.samples == n > 50, report.sealed, report.problems)
            print(free)
    """
    script = 'mount -t tmpfs -o size=40m none "$1" && cd "$1" && exec "$2" -c "$3"'
    command = [
        *own_mounts,
        "sh",
        "-c",
        script,
        "sh",
        tmp_path,
        sys.executable,
        textwrap.dedent(code),
    ]
    verdict, free = subprocess.check_output(command, text=True).splitlines()
    assert verdict == "True True True []"
    assert floor == 0 or int(free) >= 0.05 * (40 << 20)


@pytest.mark.parametrize("call", ["pwrite", "fdatasync"])
def test_an_error_of_the_disk_ends_the_recording_and_is_never_acknowledged(path, monkeypatch, call):
    def fail_once(*_):
        monkeypatch.undo()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    out = Writer(path, flush_seconds=0.01)
    sender = out.channel("a", encoding="raw")
    sender.send(b"kept", time_ns=0)
    out.flush()
    monkeypatch.setattr(os, call, fail_once)
    sender.send(b"in doubt", time_ns=1)
    eventually(lambda: sender.error)
    for later in lambda: sender.send(b"", time_ns=2), out.flush, out.close:
        with pytest.raises(sensorloop.StorageError, match="Input/output error"):
            later()
    assert out.durable == 1
    assert next(Recording(path).samples()).payload == b"kept"
    assert not verify(path).sealed


def test_the_seal_yields_to_writers_and_catches_up(path, monkeypatch):
    monkeypatch.setattr("sensorloop.rec.seal.MOST_YIELDS", 10**9)
    monkeypatch.setattr(disk, "busy", lambda: True)
    with Writer(path) as out:
        out.channel("a", encoding="raw").send(bytes(10_000_000), time_ns=0)
        out.flush()
        backlog = out.seal_backlog
        monkeypatch.undo()
        assert backlog == path.stat().st_size
        eventually(lambda: not out.seal_backlog)
    assert verify(path).sealed


def test_a_writer_leaves_no_thread_and_no_descriptor(path):
    def held():
        return set(threading.enumerate()), len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    threads, descriptors = held()
    with Writer(path, segment_bytes=1) as out:
        out.channel("a", encoding="raw").send_many([bytes(1 << 20)] * 5, range(5))
    eventually(lambda: held()[0] <= threads and held()[1] <= descriptors)


def test_a_buffer_is_free_once_it_is_sent_and_a_disk_may_take_a_part_at_a_time(path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[: 1 << 20], at))
    reused, sent = bytearray(os.urandom(5 << 20)), []
    with Writer(path) as out:
        sender = out.channel("camera", encoding="raw")
        for n in range(24):
            reused[-1] = n
            payload = memoryview(reused)[-100 if n % 2 else n :]
            sender.send(payload, time_ns=n)
            sent.append(crc32c(payload))
    assert [crc32c(sample.payload) for sample in Recording(path).samples()] == sent


def test_a_closed_writer_keeps_none_of_its_buffers(tmp_path):
    process, writers = psutil.Process(), []
    for number in range(9):
        if number == 1:
            before = process.memory_info().rss
        with sensorloop.Writer(tmp_path / f"{number}.rec") as out:
            out.channel("a", encoding="raw").send(bytes(9 << 20), 0)
        writers.append(out)
    assert process.memory_info().rss - before < 50e6
