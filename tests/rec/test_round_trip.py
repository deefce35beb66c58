import contextlib
import fcntl
import os
import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.batch import PUBLISH, TIME, Batch, new_rows
from sensorloop.rec import blocks as structure
from sensorloop.rec import format, merge, scratch
from sensorloop.rec.verify import verify
from sensorloop.v1.channel_pb2 import Channel
from tests.processes import eventually, python
from tests.rec import spec_reader

INT64 = st.integers(-(2**63), 2**63 - 1)
sends = st.lists(
    st.tuples(
        st.sampled_from("abc"),
        st.integers(0, 12) | INT64,
        st.binary(max_size=20) | st.just(bytes(70_000)),
        st.integers(0, 9),
    ),
    max_size=80,
)


@pytest.fixture
def small_steps(monkeypatch):
    """Makes a small file have many index blocks, and be merged in many steps."""
    monkeypatch.setattr(structure, "INDEX_EVERY_BLOCKS", 3)
    monkeypatch.setattr(merge, "STEP_BYTES", 300)
    monkeypatch.setattr(merge, "STEP_SAMPLES", 1)
    monkeypatch.setattr(scratch, "MAX_HELD_BYTES", 1000)


def write(path, sent):
    with Writer(path, overwrite=True) as out:
        senders = {}
        for number, (name, time_ns, payload, dice) in enumerate(sent):
            if name not in senders:
                senders[name] = out.channel(name, encoding="raw")
            senders[name].send(payload, time_ns=time_ns, sequence=number, exposure_ns=dice)
            if not dice:
                out.flush()


@given(
    sends,
    st.none() | st.integers(0, 12),
    st.none() | st.integers(0, 12),
    st.sampled_from(["*", "[ab]"]),
)
def test_samples_come_back_by_time_and_then_by_arrival(
    path, small_steps, sent, start, end, pattern
):
    write(path, sent)
    expected = sorted(
        (time_ns, number, name, payload, dice)
        for number, (name, time_ns, payload, dice) in enumerate(sent)
        if (start is None or time_ns >= start) and (end is None or time_ns < end)
        if pattern == "*" or name != "c"
    )
    with Recording(path) as rec:
        samples = list(rec.samples(pattern, start_ns=start, end_ns=end))
        assert sum(channel.count for channel in rec.summary()) == len(sent)
    assert [
        (s.time_ns, s.sequence, s.channel, s.payload, s.exposure_ns) for s in samples
    ] == expected
    assert not verify(path).problems


@given(sends)
def test_a_reader_written_from_the_specification_agrees(path, sent):
    write(path, sent)
    data = path.read_bytes()
    blocks = list(spec_reader.blocks(data))
    names = {b[1]: Channel.FromString(b[5]).name for b in blocks if b[2] == 2}
    rows = [
        (r[7], names[b[1]], r[1], r[8], r[3])
        for b in blocks
        if b[2] == 1
        for r in spec_reader.samples_of(b[5])
    ]
    assert sorted(rows) == [(arrival, *sample) for arrival, sample in enumerate(sent)]
    assert spec_reader.seal_is_right(data)
    assert len(data) % 4096 == 0
    assert blocks[-1][:3] == (len(data) - 64, 0xFFFF, 12)


def test_the_header_describes_the_channels_that_were_there_at_the_start(path):
    with Writer(path, seal=False, sync_source="ptp") as out:
        out.channel("front/image", encoding="mono8", width=4, height=2, rate_hz=30)
        out.channel("imu", encoding="raw", kind="imu", byte_order="big").send(b"", time_ns=0)
        out.channel("late", encoding="raw")
    data = path.read_bytes()
    assert struct.unpack_from("<I8xI", data, 12) == (2, 2)
    assert data[32:64] == bytes(32)
    assert [struct.unpack_from("<HBBId16s32s", data, at) for at in (512, 576)] == [
        (0, 1, 1, 8, 30.0, b"mono8".ljust(16, b"\0"), b"front/image".ljust(32, b"\0")),
        (1, 4, 2, 0, 0.0, b"raw".ljust(16, b"\0"), b"imu".ljust(32, b"\0")),
    ]
    assert list(Recording(path).channels) == ["front/image", "imu", "late"]


def test_frames_and_many_small_samples_cross_buffers_intact(path):
    random = np.random.default_rng(0)
    frames = random.integers(0, 256, (12, 1080, 1920, 3), np.uint8)
    rows = random.integers(0, 256, (300_000, 16), np.uint8)
    with Writer(path) as out:
        camera = out.channel("camera", encoding="bgr8", width=1920, height=1080)
        out.channel("can", encoding="raw").send_many(rows, times_ns=np.arange(len(rows)))
        camera.send_many(frames[:-1], times_ns=np.arange(11) * 25_000)
        with camera.lend(time_ns=275_000) as frame:
            frame[:] = frames[-1]
    with Recording(path) as rec:
        pictures = [sample.array() for sample in rec.samples("camera")]
        assert b"".join(sample.payload for sample in rec.samples("can")) == rows.tobytes()
        assert (np.diff([sample.time_ns for sample in rec.samples()]) >= 0).all()
    assert np.array_equal(pictures, frames)
    assert spec_reader.seal_is_right(path.read_bytes())
    assert path.stat().st_size < frames.nbytes + len(rows) * (16 + 10)


def test_clocks_are_merged_by_their_offsets(path):
    gps = 1_400_000_000 * 10**9
    with Writer(path) as out:
        out.relate_clock("simulation", time_ns=0, host_ns=1000)
        out.relate_clock("gps", time_ns=gps, host_ns=1005)
        out.channel("gnss", encoding="raw", clock="gps").send_many([b""] * 2, [gps, gps + 10])
        out.channel("camera", encoding="raw", clock="simulation").send_many([b""] * 3, [0, 10, 20])
    with Recording(path) as rec:
        assert [s.time_ns for s in rec.samples()] == [0, gps, 10, gps + 10, 20]
        assert [s.time_ns for s in rec.samples(start_ns=6, end_ns=20)] == [10, gps + 10]
        assert [s.time_ns for s in rec.samples("gnss", start_ns=gps + 1)] == [gps + 10]


def test_gaps_and_a_change_of_layout_are_kept(path):
    with Writer(path) as out:
        with out.channel("camera", encoding="mono8", width=2, height=1) as camera:
            camera.send(b"ab", time_ns=1, missed=4)
        with out.channel("camera", encoding="mono8", width=1, height=3) as camera:
            camera.send(b"cde", time_ns=2)
        out.gap(camera.channel, 5)
    with Recording(path) as rec:
        assert [(s.array().shape, s.missed) for s in rec.samples()] == [((1, 2), 4), ((3, 1), 0)]
        assert [(c.count, c.missed, c.start_ns, c.end_ns) for c in rec.summary()] == [(2, 9, 1, 2)]


def test_a_folder_of_segments_reads_as_one_and_a_missing_one_is_noticed(tmp_path):
    for segment in range(3):
        with Writer(tmp_path, segment_seconds=60, append=True) as out:
            out.channel("imu", encoding="raw").send_many([bytes([segment])] * 2, [segment, 5])
    read = [(s.time_ns, s.payload[0]) for s in Recording(tmp_path).samples()]
    assert read == [(0, 0), (1, 1), (2, 2), (5, 0), (5, 1), (5, 2)]
    assert not verify(tmp_path).problems
    (tmp_path / "000001.rec").unlink()
    assert "is segment 2, where 1 should be" in verify(tmp_path).problems[0].message


def test_a_file_is_never_overwritten_unasked_nor_under_a_reader(path):
    write(path, [("a", 0, b"first", 1)])
    with pytest.raises(sensorloop.ConflictError, match="exists"):
        Writer(path)
    (sample,) = Recording(path).samples()
    write(path, [("a", 0, b"other", 1)])
    assert sample.payload == b"first"


def test_a_closed_writer_and_a_second_sender_are_refused(path):
    with Writer(path) as out:
        sender = out.channel("a", encoding="raw")
        with pytest.raises(sensorloop.ConflictError):
            out.channel("a", encoding="raw")
    for payload in b"", bytes(1 << 20):
        with pytest.raises(sensorloop.InvalidError, match="closed"):
            sender.send(payload, time_ns=0)


def test_it_writes_past_the_page_cache_where_the_file_system_allows(path):
    try:
        os.close(os.open(path.with_name("probe"), os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    with Writer(path, seal=False):
        (fd,) = (int(p.name) for p in Path("/proc/self/fd").iterdir() if p.resolve() == path)
        assert fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT


def test_samples_reach_the_disk_unasked_and_survive_kill(path):
    code = """
        sender = sensorloop.Writer(sys.argv[1]).channel("imu", encoding="raw")
        for n in range(1000):
            sender.send(b"%d" % n, time_ns=n)
        input()
    """
    with python(code, path) as process:
        eventually(
            lambda: (
                path.exists()
                and path.stat().st_size
                and len(list(Recording(path).samples())) == 1000
            )
        )
        process.kill()
    assert [int(bytes(s.payload)) for s in Recording(path).samples()] == list(range(1000))
    assert "never closed" in verify(path).problems[0].message


def test_a_write_that_fails_is_reported_and_what_was_flushed_stays(path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            with sensorloop.Writer(sys.argv[1]) as out:
                sender = out.channel("imu", encoding="raw")
                sender.send(b"kept", time_ns=0)
                out.flush()
                for n in range(10_000):
                    sender.send(bytes(2 << 20), time_ns=n)
        except sensorloop.StorageError as error:
            print(n < 9999, error)
    """
    with python(code, path) as process:
        assert process.stdout.read() == f"True {path}: File too large\n"
    assert [s.payload for s in Recording(path).samples()] == [b"kept"]


@pytest.mark.parametrize("seed", range(3))
def test_an_interrupt_at_any_moment_leaves_a_sound_file_with_all_that_was_sent(path, seed):
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sent, offset = 0, int(sys.argv[2]) * 31e-6
        with sensorloop.Writer(sys.argv[1], seal=False) as out:
            camera, imu = (out.channel(name, encoding="raw") for name in ("camera", "imu"))
            frame = bytes(1_000_003)
            for round_ in range(25):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.0005 + round_ * 97e-6 + offset)
                    while True:
                        camera.send(frame, time_ns=sent)
                        imu.send(b"%d" % sent, time_ns=sent)
                        sent += 1
                except KeyboardInterrupt:
                    pass
        print(sent)
    """
    with python(code, path, seed) as process:
        sent = int(process.stdout.read())
    assert not verify(path).problems
    assert {int(bytes(s.payload)) for s in Recording(path).samples("imu")} >= set(range(sent))


def test_an_old_latched_sample_does_not_set_its_clocks_offset(path):
    def batch(name, time_ns, publish_ns, **fields):
        rows = new_rows(1)
        rows[0, [TIME, PUBLISH]] = time_ns, publish_ns
        return Batch(sensorloop.Channel(name, "raw", **fields), rows, memoryview(b""))

    with Writer(path) as out:
        out.write([batch("calibration", 0, 1000, latched=True)])
        for n in range(3):
            out.write([batch("camera", 10 * n, 9000 + 10 * n)])
            out.write([batch("gnss", 700 + 10 * n, 9005 + 10 * n, clock="gps")])
    assert [s.channel for s in Recording(path).samples("camera", "gnss")] == ["camera", "gnss"] * 3


def test_a_stray_time_in_each_block_does_not_multiply_the_work(path, monkeypatch):
    with Writer(path, seal=False) as out:
        sender = out.channel("imu", encoding="raw")
        for start in range(1, 300_000, 1000):
            sender.send_many(np.zeros((1000, 1), np.uint8), np.r_[0, start : start + 999])
    looks, count_before = [], merge.Run.count_before
    monkeypatch.setattr(merge.Run, "count_before", lambda *a: looks.append(1) or count_before(*a))
    times = [sample.time_ns for sample in Recording(path).samples()]
    assert (len(times), times == sorted(times)) == (300_000, True)
    assert len(looks) < 10 * 300


@pytest.mark.parametrize("compress", [False, True])
def test_memory_is_bounded_whatever_the_order_of_time(path, monkeypatch, compress):
    count = 120_000
    times = np.random.default_rng(0).permutation(count)
    with Writer(path, seal=False, compress=compress) as out:
        rows = np.repeat(times[:, None], 8, axis=1)
        out.channel("imu", encoding="raw").send_many(rows, times_ns=times)
    monkeypatch.setattr(scratch, "MAX_HELD_BYTES", 1)
    monkeypatch.setattr(merge, "STEP_SAMPLES", 4096)
    seen = 0
    tracemalloc.start()
    try:
        for group in Recording(path).groups():
            for batch in group.batches:
                expected = np.arange(seen, seen := seen + len(batch.rows))
                assert (batch.rows[:, TIME] == expected).all()
                assert (np.frombuffer(batch.payloads(), np.int64)[::8] == expected).all()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The columns alone are 80 bytes a sample.
    assert (seen, peak < count * 40) == (count, True)


def test_a_seek_reads_only_the_index_blocks_that_it_needs(path, monkeypatch):
    monkeypatch.setattr(structure, "INDEX_EVERY_BLOCKS", 4)
    with Writer(path, seal=False) as out:
        sender = out.channel("camera", encoding="raw")
        for n in range(400):
            sender.send(bytes(300_000), time_ns=n)
    rec, read, read_block = Recording(path), [], format.read_block
    monkeypatch.setattr(format, "read_block", lambda *a: read.append(a[1]) or read_block(*a))
    assert next(rec.samples(start_ns=200)).time_ns == 200
    assert len(read) < 10


def test_sequence_numbers_go_on_from_whichever_was_given_last(path):
    with Writer(path) as out:
        sender = out.channel("a", encoding="raw")
        for payload, sequence in (
            (b"", None),
            (b"", None),
            (b"", 10),
            (b"", None),
            (bytes(1 << 17), None),
            (b"", None),
            (b"", 3),
        ):
            sender.send(payload, time_ns=0, sequence=sequence)
        sender.send_many([b""] * 2, times_ns=[0, 0])
        sender.send(bytearray(1), time_ns=0, flags=2)
    assert [s.sequence for s in Recording(path).samples()] == [0, 1, 10, 11, 12, 13, 3, 4, 5, 6]


def test_threads_that_share_a_sender_lose_nothing_up_to_the_close(path):
    sent = [0] * 3

    def send(number):
        with contextlib.suppress(sensorloop.InvalidError):
            while True:
                sender.send(b"%d" % number * (sent[number] % 5 + 1), time_ns=sent[number])
                sent[number] += 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads, Writer(path, flush_seconds=0.01) as out:
            sender = out.channel("a", encoding="raw")
            threads.map(send, range(3))
            eventually(lambda: min(sent) > 10_000)
    finally:
        sys.setswitchinterval(interval)
    samples = list(Recording(path).samples())
    assert sorted(s.sequence for s in samples) == list(range(len(samples)))
    assert {(s.time_ns, bytes(s.payload)) for s in samples} == {
        (n, b"%d" % number * (n % 5 + 1)) for number in range(3) for n in range(sent[number])
    }


def test_the_declared_byte_order_is_honoured_and_the_bytes_stay_as_sent(path):
    big = {"byte_order": "big"}
    with Writer(path) as out:
        out.channel("raw", encoding="mono16", width=2, height=1, **big).send(b"\1\2\0\3", 0)
        out.channel("can", encoding="struct", dtype=[("id", "u4")], **big).send(b"\0\0\1\2", 1)
    picture, frame = Recording(path).samples()
    assert (picture.payload, picture.array().tolist()) == (b"\1\2\0\3", [[258, 3]])
    assert picture.array().dtype == np.uint16
    assert frame.array()["id"].tolist() == [258]


@pytest.mark.parametrize(
    "options",
    [
        {"path": None},
        {"path": "a\0b"},
        {"key": "secret"},
        {"flush_seconds": 1.5},
        {"segment_bytes": 0},
        {"segment_seconds": float("nan")},
        {"min_free_bytes": "1"},
        {"append": True},
        {"sync_source": "ntp"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_a_file_is_made(path, options):
    with pytest.raises(sensorloop.InvalidError):
        Writer(**{"path": path} | options)
    assert not path.exists()
