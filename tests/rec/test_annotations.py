import numpy as np
import pytest

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec.verify import verify


def test_marks_and_attachments_come_back(path):
    with Writer(path) as out:
        out.relate_clock("gps", time_ns=100, host_ns=5000)
        out.attach("car.dbc", b"BO_ 1", media_type="text/plain")
        out.channel("gnss", encoding="raw", clock="gps").send(b"", time_ns=100)
        out.mark("brake", host_time_ns=5070, g=np.float32(0.5), who=["a"])
        out.mark("cut-in", host_time_ns=5020)
    with Recording(path) as rec:
        assert rec.marks == [
            ("cut-in", 5020, 120, {}),
            ("brake", 5070, 170, {"g": 0.5, "who": ["a"]}),
        ]
        assert [(a.name, a.media_type, a.content) for a in rec.attachments] == [
            ("car.dbc", "text/plain", b"BO_ 1")
        ]
    assert not verify(path).problems


def test_what_cannot_be_stored_is_refused_and_costs_nothing(path):
    with Writer(path) as out:
        for bad, message in (
            (lambda: out.mark(""), "a mark's name"),
            (lambda: out.mark("a", host_time_ns=1.5), "64-bit integer"),
            (lambda: out.mark("a", what=object()), "JSON"),
            (lambda: out.mark("a", what="x" * 70_000), "the limit is"),
            (lambda: out.attach("a", "text"), "is bytes"),
        ):
            with pytest.raises(sensorloop.Error, match=message):
                bad()
        out.mark("fine")
    assert [mark.name for mark in Recording(path).marks] == ["fine"]


@pytest.mark.parametrize("clock", ["simulation", "internal"])
def test_a_mark_of_now_stands_by_the_latest_sample_however_fast_its_clock_runs(path, clock):
    with Writer(path) as out:
        sender = out.channel("a", encoding="raw", clock=clock)
        for hour in range(3):
            sender.send(b"", time_ns=hour * 3600 * 10**9)
            out.mark("hour")
    assert [mark.time_ns // (60 * 10**9) for mark in Recording(path).marks] == [0, 60, 120]


def test_tags_are_as_they_were_last_set(path):
    with Writer(path) as out:
        out.tag({"car": "7", "weather": "rain", "keep": ""})
        out.tag({"weather": None, "car": "8"})
        for bad in {"lap": 3}, {"": "x"}, ["a"], {str(n): "" for n in range(300)}:
            with pytest.raises(sensorloop.Error):
                out.tag(bad)
    assert Recording(path).tags == {"car": "8", "keep": ""}
