"""Files that an earlier version wrote. What they are expected to hold must never change."""

import pytest

from sensorloop import Recording
from sensorloop.rec.verify import verify
from tests.rec.conformance.make import FILES, HERE

KEY = bytes.fromhex("000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f")
SAMPLES = [
    ("calibration", 0, 0, 0, 0, 0, b'{"fx":2}'),
    ("video", 0, 10, 3, 1, 0, b"key" * 40),
    ("can", 6, 12, 0, 0, 0, b"\1\2"),
    ("can", 5, 15, 0, 0, 0, b"\1\2"),
    ("video", 1, 20, 0, 0, 0, b"delta"),
    ("can", 7, 25, 0, 0, 2, b"\1\3"),
]


def samples(rec):
    return [(*s[:3], s.exposure_ns, s.flags, s.missed, bytes(s.payload)) for s in rec.samples()]


@pytest.mark.parametrize("name", FILES)
def test_each_file_of_version_2_opens_whole(name):
    with Recording(HERE / name, KEY) as rec:
        assert samples(rec) == SAMPLES
        assert [s.array()["id"].item() for s in rec.samples("can")] == [258, 258, 259]
        assert rec.marks == [("brake", 1_800_000_000_000_000_018, 18, {"g": 0.5})]
        assert [(a.name, a.media_type, a.content) for a in rec.attachments] == [
            ("car.dbc", "text/plain", b"BO_ 258 SPEED\n" * 9)
        ]
        assert rec.tags == {"car": "7"}
    report, whole = verify(HERE / name), "cut-off" not in name
    assert (report.samples, report.sealed, not report.problems) == (6, whole, whole)
    assert report.crashed == ("crashed" in name)


def test_a_later_segment_alone_begins_with_what_it_carries():
    assert samples(Recording(HERE / "v2-segments" / "000001.rec")) == SAMPLES[:2] + SAMPLES[4:]


def test_the_plain_file_with_two_clocks_opens():
    path = HERE / "v2-plain.rec"
    assert (verify(path).sealed, verify(path).problems) == (True, [])
    with Recording(path) as rec:
        assert [
            (s.channel, s.sequence, s.time_ns, s.missed, s.array().tolist()) for s in rec.samples()
        ] == [
            ("camera", 0, 100, 0, [[1, 2], [3, 4]]),
            ("gnss", 7, 5_000_000_050, 0, [(48.5, 258)]),
            ("camera", 1, 200, 2, [[5, 6], [7, 8]]),
        ]
        assert rec.channels["camera"].calibration.intrinsics == (2, 2, 0.5, 0.5)
