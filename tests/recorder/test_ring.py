import time
from contextlib import closing, suppress

import pytest

from sensorloop import ConflictError, Flag, NotFoundError, Recording
from sensorloop.rec.verify import verify
from sensorloop.v1.recorder_pb2 import RecordJob
from sensorloop_recorder.recorder import Recorder
from sensorloop_runtime.config import RecorderConfig
from tests.processes import eventually
from tests.rec.drives import GOP, picture_number, video

RING = {"before_seconds": 0.5, "after_seconds": 0.2}


class Camera:
    """Sends the next picture whenever it is asked whether something has happened."""

    def __init__(self, client):
        self.publisher = client.publisher("camera", encoding="h264", width=32, height=32)
        self.times = []

    def until(self, condition):
        def step():
            packet, keyframe = video()[len(self.times) % 40]
            self.times.append(time.time_ns())
            self.publisher.send(packet, time_ns=self.times[-1], flags=Flag.KEYFRAME * keyframe)
            self.publisher.flush()
            return condition()

        return eventually(step)


def finished(client, name):
    return lambda: (info := client.recordings.describe(name)).sealed and not info.active


def test_a_ring_drops_the_old_and_a_mark_saves_the_recent_with_all_that_it_needs(client, service):
    calibration = client.publisher("calibration", encoding="raw", latched=True)
    calibration.send(b"K", time_ns=0)
    client.recordings.start("ring", "ca*", ring=RING, tags={"car": "7"})
    client.recordings.attach("ring", "car.dbc", b"BO_")
    camera, folder = Camera(client), service.recordings / "ring"
    camera.until(lambda: min(path.name for path in folder.iterdir()) > "000002.rec")
    marked_ns = time.time_ns()
    name = client.recordings.mark("ring", "near miss")
    answered_ns, sent = time.time_ns(), len(camera.times)
    assert name.startswith("ring-20")
    saved = {path.name for path in (service.recordings / name).iterdir()}
    camera.until(finished(client, name))
    camera.until(lambda: not saved & {path.name for path in folder.iterdir()})
    with Recording(service.recordings / name) as rec:
        pictures = list(rec.samples("camera"))
        first, last = pictures[0].sequence, pictures[-1].sequence
        assert (first > 0, first % GOP, last >= sent - 1) == (True, 0, True)
        assert list(map(picture_number, pictures)) == [n % 40 for n in range(first, last + 1)]
        assert camera.times[first - 1] < answered_ns - 0.5e9
        assert last + 1 == len(camera.times) or camera.times[last + 2] > marked_ns + 0.2e9
        assert [bytes(sample.payload) for sample in rec.samples("calibration")] == [b"K"]
        assert (rec.tags, len(rec.attachments), len(rec.marks)) == ({"car": "7"}, 1, 1)
    client.recordings.stop("ring")
    calibration.close(unlatch=True)
    for recording in name, "ring":
        report = verify(service.recordings / recording)
        assert (report.sealed, report.crashed, report.problems) == (True, False, [])


@pytest.mark.usefixtures("service")
def test_samples_of_a_channel_trigger_it_and_events_that_overlap_are_one(client):
    stale = client.publisher("button/old", encoding="raw", latched=True)
    stale.send(b"", time_ns=0)
    stale.flush()
    ring = {"before_seconds": 30, "after_seconds": 3600}
    client.recordings.start("auto", "speed", ring=ring, mark_on=["button/*"])
    speed, button = (client.publisher(name, encoding="raw") for name in ("speed", "button/red"))
    speed.send(b"", time_ns=1)
    button.send_many([b""] * 50, range(2, 52))
    button.flush()
    client.recordings.flush("auto")
    name = client.recordings.mark("auto", "spoken")
    speed.send(b"", time_ns=60)
    speed.flush()
    client.recordings.stop("auto")
    assert [i.name for i in client.recordings.list() if i.name.startswith("auto-")] == [name]
    info = client.recordings.describe(name)
    assert [mark.name for mark in info.marks] == ["button/red", "spoken"]
    assert (info.marks[0].time_ns, info.samples, info.sealed) == (2, 53, True)


@pytest.mark.usefixtures("service")
def test_with_no_time_after_it_an_event_still_has_all_that_was_published_before(client):
    client.recordings.start("now", "burst", ring={"before_seconds": 30})
    with client.publisher("burst", encoding="raw") as burst:
        burst.send_many([bytes(500_000)] * 100, range(100))
    name = client.recordings.mark("now", "event")
    eventually(finished(client, name))
    assert client.recordings.describe(name).samples == 100
    client.recordings.stop("now")


@pytest.fixture
def recorder(tmp_path):
    """In this process."""
    with closing(Recorder(tmp_path, RecorderConfig())) as running:
        yield running


def test_a_job_that_has_become_a_ring_does_not_drop_what_it_recorded_before(recorder):
    plain, ring = RecordJob(), RecordJob(ring={"before_seconds": 0.01})
    for settings in ring, ring, plain:
        recorder.finish(recorder.open("drive", settings, resume=True))
    with pytest.raises(ConflictError, match="'drive' already, which is no ring"):
        recorder.finish(recorder.open("drive", ring, resume=True))
    assert (recorder.library.folder("drive") / "000002.rec").exists()


def test_a_download_of_a_ring_gets_the_segments_that_it_drops_meanwhile(recorder):
    session = recorder.open("ring", RecordJob(ring={"before_seconds": 600}))
    try:
        for _ in range(2):
            session.writer.rotate()
        session.writer.flush()
        chunks = recorder.library.chunks("ring")
        first = next(chunks)
        (recorder.library.folder("ring") / "000001.rec").rename(away := recorder.library.root / "x")
        rest = list(chunks)
        away.rename(recorder.library.folder("ring") / "000001.rec")
    finally:
        with suppress(NotFoundError):
            recorder.finish(session)
    assert [chunk.file for chunk in (first, *rest)] == [f"00000{n}.rec" for n in range(3)]
    assert [path.name for path in recorder.library.root.iterdir()] == ["ring"]
