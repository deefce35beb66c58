import threading
import time

import numpy as np
import pytest

import sensorloop
from sensorloop import Channel, InvalidError, NotFoundError, Recording, layouts
from sensorloop.batch import PUBLISH
from sensorloop.rec.annotations import Attachment
from sensorloop_recorder import triggers
from sensorloop_recorder.triggers import Triggers
from tests.messages.bags import batch_of
from tests.processes import eventually, run
from tests.query.recordings import DBC, frames
from tests.recorder.service import Service

SPEED, LIMIT = Channel("speed", "json"), Channel("limit", "json", latched=True)


def batch(channel, payloads, times, publish_ns=None):
    made = batch_of(channel, [p if isinstance(p, bytes) else b"%d" % p for p in payloads], times)
    made.rows[:, PUBLISH] = publish_ns or time.time_ns()
    return made


def watching(*texts):
    marks = []
    made = Triggers(
        texts, lambda name, _, place: marks.append(place[1]), lambda: marks.append("on")
    )
    made.start()
    return made, marks


def test_a_trigger_marks_when_it_becomes_true_and_prolongs_while_it_stays_so(monkeypatch):
    monkeypatch.setattr(triggers, "MARK_EVERY_SECONDS", 0)
    watch, marks = watching("speed.value > limit.value")
    # What is held counts although its time is later.
    watch.add([batch(LIMIT, [5], [1000], publish_ns=1), batch(SPEED, [4, 6, 7], [1, 2, 3])])
    for count, speeds, times in (1, [8], [4]), (2, [1, 9], [5, 6]):
        eventually(lambda count=count: len(marks) == count)
        watch.add([batch(SPEED, speeds, times)])
    watch.close()
    assert (marks, watch.concerns()) == ([2, "on", 6], [])


def test_one_side_of_an_or_marks_while_the_other_channel_is_silent():
    watch, marks = watching("speed.value > 5 or limit.value > 5")
    watch.add([batch(SPEED, [4, 6], [1, 2])])
    watch.close()
    assert marks == [2]
    assert "no sample of limit" in watch.concerns()[0]


def test_an_old_latched_sample_is_no_event():
    watch, marks = watching("limit.value > 0")
    watch.add([batch(LIMIT, [5], [0], publish_ns=1)])
    watch.close()
    assert marks == []


def test_a_trigger_that_cannot_work_says_why_and_goes_on_when_it_can():
    watch, marks = watching("can.WHEELS.SPEED > 1", "absent.x", "speed.valeu")
    can = Channel("can", "struct", dtype=layouts.CAN), [frames((256, b"\7\0")).tobytes()]
    watch.add([batch(*can, [1]), batch(SPEED, [1], [1])])
    causes = "no field WHEELS", "no sample of absent", "no field valeu"
    eventually(lambda: all(cause in "".join(watch.concerns()) for cause in causes))
    watch.attach([Attachment("car.dbc", "", 0, DBC)])
    watch.add([batch(*can, [2])])
    watch.close()
    assert (marks, len(watch.concerns())) == ([2], 2)


def test_the_writer_never_waits_and_what_is_skipped_is_counted(monkeypatch):
    monkeypatch.setattr(triggers, "QUEUE_BYTES", 0)
    stuck, free = threading.Event(), threading.Event()
    watch = Triggers(["speed"], lambda *_: (stuck.set(), free.wait()), lambda: None)
    watch.start()
    watch.add([batch(SPEED, [1], [0])])
    assert stuck.wait(20)
    watch.add([batch(SPEED, [1, 2], [n, n]) for n in range(1, 4)])
    assert watch.concerns() == ["the triggers are too slow, and skipped 4 samples"]
    free.set()
    watch.close()


@pytest.mark.slow
def test_hard_braking_saves_the_ring(bus, tmp_path):
    with Service(bus, tmp_path) as service, sensorloop.connect(bus.address) as loop:
        imu = loop.publisher("imu", encoding="struct", dtype=layouts.IMU)
        with pytest.raises(InvalidError, match="write == for ="):
            loop.recordings.start("ring", mark_when=["imu.accel.x = 4"])
        with pytest.raises(NotFoundError, match="it has accel, gyro"):
            loop.recordings.start("ring", mark_when=["imu.acel.x < -4"])
        options = "--ring", 30, "--mark-when", "imu.accel.x < -4", "--address", bus.address
        assert run("record", "camera", "--name", "ring", "--detach", *options).returncode == 0
        table = np.zeros(1000, layouts.IMU)
        table["accel"][700:710, 0] = -5
        imu.send_many(table, times_ns=np.arange(1000))
        (name,) = eventually(lambda: {r.name for r in loop.recordings.list()} - {"ring"})
        loop.recordings.stop("ring")
    saved = Recording(service.recordings / name)
    assert [(mark.name, mark.time_ns) for mark in saved.marks] == [("imu.accel.x < -4", 700)]
    assert len(list(saved.samples("imu"))) == 1000
