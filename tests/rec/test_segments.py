import os
import resource
import threading
from pathlib import Path

import pytest

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec import merge, segment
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
