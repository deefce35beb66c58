import os
import resource
import threading
from pathlib import Path

import pytest

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.batch import PUBLISH, SIZE, TIME, Batch, new_rows
from sensorloop.rec import edit, merge, segment
from sensorloop.rec.copied import Packing
from sensorloop.rec.recover import recover
from sensorloop.rec.verify import verify
from tests.processes import PATIENCE, eventually
from tests.rec.drives import GOP, KEY, MS, drive, everything, picture_number


@pytest.fixture(params=[None, KEY], ids=["plain", "encrypted"])
def key(request):
    return request.param


@pytest.fixture
def split(path, key):
    """A new segment at every seventh picture, which is hardly ever a keyframe."""
    with Writer(path, segment_seconds=3600, key=key) as out:
        out.tag({"car": "7"})
        out.attach("car.dbc", b"BO_")
        drive(out, lambda n: n and not n % 7 and out.rotate())
    return sorted(path.iterdir())


def test_segments_read_as_one_recording_with_nothing_twice(path, key, split):
    with Writer(whole := path.with_name("whole.rec")) as out:
        drive(out)
    assert len(split) == 6
    assert [s[:3] + s[4:] for s in everything(path, key)] == [
        s[:3] + s[4:] for s in everything(whole)
    ]
    with Recording(path, key) as rec:
        assert list(map(picture_number, rec.samples("camera"))) == list(range(40))
        assert [(c.count, c.missed) for c in rec.summary()] == [(1, 0), (40, 0), (40, 2)]
        assert len(rec.attachments) == 1
    report = verify(path)
    assert (report.samples, report.sealed, report.problems) == (81, True, [])


def test_each_segment_alone_has_the_calibration_the_keyframe_the_tags_and_the_files(key, split):
    for number, file in enumerate(split):
        with Recording(file, key) as rec:
            assert [bytes(s.payload) for s in rec.samples("calibration")] == [b"K"]
            pictures = range(number * 7 // GOP * GOP, min(number * 7 + 7, 40))
            assert list(map(picture_number, rec.samples("camera"))) == list(pictures)
            assert (rec.tags, rec.attachments[0].content) == ({"car": "7"}, b"BO_")
            assert (
                rec.summary()[1].count
                == len(pictures)
                == verify(file).samples - 1 - rec.summary()[2].count
            )


def test_a_seek_starts_with_the_calibration_and_a_picture_that_decodes(path, key, split):
    with Recording(path, key) as rec:
        calibration, picture, *_ = rec.samples(start_ns=29 * MS)
        assert (calibration.payload, picture_number(picture)) == (b"K", 29)
        assert next(rec.samples(start_ns=29 * MS, latched=False)).channel == "camera"


def test_recover_tells_of_a_wrong_seal(path):
    with Writer(path) as out:
        drive(out)
    assert recover(path, path.with_name("a.rec")).damage == []
    with path.open("r+b") as file:
        file.seek(40)
        file.write(bytes(8))
    (problem,) = recover(path, path.with_name("b.rec")).damage
    assert "seal is not" in problem.message


def test_segments_end_at_their_size(path):
    with Writer(path, segment_bytes=1_000_000) as out:
        camera, imu = (out.channel(name, encoding="raw") for name in ("camera", "imu"))
        for n in range(20):
            camera.send(bytes([n]) * 300_000, time_ns=n)
            imu.send(b"x", time_ns=n)
    sizes = [file.stat().st_size for file in sorted(path.iterdir())]
    assert (len(sizes), max(sizes) < 1_000_000) == (7, True)
    assert [(s.channel, s.time_ns) for s in Recording(path).samples()] == [
        (name, n) for n in range(20) for name in ("camera", "imu")
    ]


def test_segments_end_at_their_age(path):
    with Writer(path, segment_seconds=0.05, flush_seconds=0.01) as out:
        sender, sent = out.channel("imu", encoding="raw"), []

        def send():
            sent.append(len(sent))
            sender.send(b"", time_ns=sent[-1])
            return len(list(path.iterdir())) >= 4

        eventually(send)
    assert [sample.time_ns for sample in Recording(path).samples()] == sent
    starts = [header.start_time_ns for header in Recording(path).headers]
    assert starts[-1] - starts[0] >= 3 * 49 * MS


def test_a_slow_close_never_holds_the_writer_up_and_nothing_is_acknowledged_early(
    path, monkeypatch
):
    release, fdatasync = threading.Event(), os.fdatasync

    def slow(fd):
        if Path(f"/proc/self/fd/{fd}").readlink().name == "000000.rec":
            assert release.wait(PATIENCE)
        fdatasync(fd)

    monkeypatch.setattr(os, "fdatasync", slow)
    with Writer(path, segment_bytes=30_000_000, flush_seconds=0.01) as out:
        camera = out.channel("camera", encoding="raw")
        # More than all its buffers hold.
        for n in range(100):
            camera.send(bytes([n]) * 1_000_000, time_ns=n)
        eventually(lambda: sum(channel.count for channel in Recording(path).summary()) == 100)
        assert out.durable == 0
        release.set()
        out.flush()
        assert out.durable == 100
    assert [sample.payload[-1] for sample in Recording(path).samples()] == list(range(100))


def test_more_segments_than_descriptors_can_be_read(path, monkeypatch):
    with Writer(path, seal=False, segment_bytes=1) as out:
        sender = out.channel("a", encoding="raw")
        for n in range(60):
            sender.send_many([b"%d" % n], [n])
    monkeypatch.setattr(segment, "MAX_MAPPED", 4)
    monkeypatch.setattr(merge, "STEP_BLOCKS", 4)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 30, limits[1])
    )
    try:
        assert [int(bytes(s.payload)) for s in Recording(path).samples()] == list(range(60))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_folder_is_added_to_or_overwritten_only_when_asked(path, key, split):
    with pytest.raises(sensorloop.ConflictError, match="holds a recording"):
        Writer(path, segment_seconds=1)
    with Writer(path, segment_seconds=1, append=True, key=key) as out:
        out.tag({"lap": "2"})
    with Recording(path / "000006.rec", key) as last:
        assert (last.tags, len(last.attachments)) == ({"car": "7", "lap": "2"}, 1)
    assert (len(Recording(path, key).attachments), verify(path).problems) == (1, [])
    Writer(path, segment_seconds=1, overwrite=True).close()
    assert [file.name for file in path.iterdir()] == ["000000.rec"]


def test_overwriting_deletes_nothing_where_it_is_refused(path, split):
    Writer(path / "other.rec").close()
    with pytest.raises(sensorloop.ConflictError, match="holds a recording"):
        Writer(path, segment_seconds=1, overwrite=True)
    assert all(file.exists() for file in split)


def test_a_folder_that_is_being_written_is_not_added_to(path):
    with Writer(path, segment_seconds=3600) as out:
        out.flush()
        with pytest.raises(sensorloop.ConflictError, match="is being written"):
            Writer(path, segment_seconds=3600, append=True)


def test_what_was_encrypted_is_not_repeated_in_the_clear(path, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_KEY", KEY.hex())
    with Writer(path, segment_seconds=3600, key=KEY) as out:
        out.tag({"car": "7"})
        out.attach("plans", b"confidential")
    Writer(path, segment_seconds=3600, append=True).close()
    assert b"confidential" not in (path / "000001.rec").read_bytes()
    assert Recording(path / "000001.rec").tags == {"car": "7"}


def test_samples_that_find_no_next_segment_end_the_recording_and_say_so(path):
    out = Writer(path, segment_bytes=1, flush_seconds=0.01)
    sender = out.channel("imu", encoding="raw")
    sender.send(b"kept", time_ns=0)
    out.flush()
    moved = path.rename(path.with_name("moved"))
    sender.send(b"lost in the background", time_ns=1)
    eventually(lambda: sender.error)
    with pytest.raises(sensorloop.StorageError, match=r"000001\.rec: no such file"):
        out.close()
    assert "no such file" in next(Recording(moved).notes("ending"))["reason"]


def test_a_writer_stays_in_its_folder_when_the_program_leaves_it(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with Writer(path.name, segment_seconds=3600) as out:
        monkeypatch.chdir(path)
        drive(out, lambda n: n == 20 and out.rotate())
    assert verify(path).samples == 81


@pytest.mark.parametrize(("lost", "message"), [(0, "before it are missing"), (-1, "is followed")])
def test_a_copy_that_lacks_its_first_or_last_segment_fails_verify(path, split, lost, message):
    split.pop(lost).unlink()
    (problem,) = verify(path).problems
    assert message in problem.message
    assert [verify(file).problems for file in split] == [[]] * 5


def test_hidden_files_are_no_segments(path, key, split):
    (path / "._000000.rec").write_bytes(b"\0\5\26\7 as macOS leaves on a USB disk")
    assert (len(everything(path, key)), verify(path).problems) == (81, [])


@pytest.mark.parametrize("left", [None, 1024], ids=["gone", "cut off"])
def test_a_hole_between_segments_is_an_interruption_that_copies_keep(path, key, split, left):
    assert Recording(path, key).interruptions() == []
    split[2].unlink() if left is None else os.truncate(split[2], left)
    after = Recording(split[3], key).headers[0].start_time_ns
    edit.merge([Recording(path, key)], whole := path.with_name("m.rec"), packing=Packing(key=key))
    assert Recording(path, key).interruptions() == Recording(whole).interruptions() == [after]


def published(name, time_ns, publish_ns, payload=b"", **fields):
    rows = new_rows(1)
    rows[0, [TIME, PUBLISH, SIZE]] = time_ns, publish_ns, len(payload)
    return [Batch(sensorloop.Channel(name, "raw", **fields), rows, memoryview(payload))]


def test_a_latched_sample_in_an_earlier_segment_does_not_set_its_clocks_offset(path):
    with Writer(path, segment_seconds=3600) as out:
        out.write(published("calibration", 0, 1000, latched=True))
        out.mark("ready", host_time_ns=8000)
        out.rotate()
        for n in range(3):
            out.write(published("camera", 10 * n, 9000 + 10 * n))
            out.write(published("gnss", 700 + 10 * n, 9005 + 10 * n, clock="gps"))
    edit.cut(Recording(path), part := path.with_name("cut.rec"))
    recover(path, recovered := path.with_name("recovered.rec"))
    for rec in map(Recording, (path, part, recovered)):
        assert [s.channel for s in rec.samples("camera", "gnss")] == ["camera", "gnss"] * 3
        assert rec.marks[0].time_ns == -1000


def test_a_latched_sample_that_the_next_writer_is_given_again_is_there_once(path, key):
    for payload in b"K", b"K", b"K", b"new":
        with Writer(path, segment_seconds=3600, append=True, key=key) as out:
            out.write(published("calibration", 0, 1000, payload, latched=True))
    recover(path, recovered := path.with_name("recovered.rec"), Packing(key=key))
    for source in path, recovered:
        assert [sample[-1] for sample in everything(source, key)] == [b"K", b"new"]
    assert [sample[-1] for sample in everything(path / "000002.rec", key)] == [b"K"]


def test_a_new_segment_shows_at_once_that_the_recording_goes_on(path, monkeypatch):
    monkeypatch.setattr(Writer, "_keep_flushing", lambda _: None)
    with Writer(path, segment_seconds=3600) as out:
        out.rotate()
        eventually(lambda: (path / "000001.rec").stat().st_size)
        assert not Recording(path).segments[-1].closed
