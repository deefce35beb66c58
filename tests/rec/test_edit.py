import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec.copied import Packing
from sensorloop.rec.edit import cut, merge
from sensorloop.rec.recover import recover
from sensorloop.rec.verify import verify
from tests.rec import spec_reader
from tests.rec.drives import GOP, KEY, MS, drive, everything, flip, picture_number


@pytest.fixture
def source(tmp_path):
    with Writer(tmp_path / "source", segment_seconds=3600, compress=True) as out:
        out.relate_clock("internal", time_ns=0, host_ns=10**18)
        out.tag({"car": "7"})
        out.attach("car.dbc", b"BO_")
        for n in 5, 25:
            out.mark(f"event {n}", host_time_ns=10**18 + n * MS, n=n)
        drive(out, lambda n: out.rotate() if n in (13, 26) else n % 4 or out.flush())
    return tmp_path / "source"


@settings(max_examples=15)
@given(st.integers(0, 38), st.integers(1, 40))
def test_a_cut_has_its_span_the_calibration_and_its_keyframe(source, path, start, length):
    path.unlink(missing_ok=True)
    bounds = {"start_ns": start * MS, "end_ns": (end := min(start + length, 40)) * MS}
    cut(Recording(source), path, **bounds)
    assert everything(path, **bounds) == everything(source, **bounds)
    with Recording(path) as rec:
        assert list(map(picture_number, rec.samples("camera"))) == list(
            range(start // GOP * GOP, end)
        )
        assert [(c.count, c.missed) for c in rec.summary()][::2] == [
            (1, 0),
            (end - start, 2 * (start <= 17 < end)),
        ]
        assert [(m.time_ns, m.details) for m in rec.marks] == [
            (n * MS, {"n": n}) for n in (5, 25) if start <= n < end
        ]
        assert (rec.tags, rec.attachments[0].content, rec.span()[0]) == (
            {"car": "7"},
            b"BO_",
            start * MS,
        )
    assert (verify(path).sealed, verify(path).problems) == (True, [])


def test_cuts_merge_back_into_what_they_came_from(source, tmp_path, path):
    parts = [tmp_path / f"{n}.rec" for n in range(3)]
    cut(Recording(source), parts[0], start_ns=15 * MS)
    cut(Recording(source), parts[1], ["ca*"], end_ns=15 * MS)
    cut(Recording(source), parts[2], ["imu"], end_ns=15 * MS)
    merge([Recording(part) for part in parts], path)
    assert sorted(everything(path)) == sorted(everything(source))
    with Recording(path) as rec, Recording(source) as whole:
        assert list(map(picture_number, rec.samples("camera"))) == list(range(40))
        assert (rec.marks, rec.attachments) == (whole.marks, whole.attachments)
        origin = next(rec.notes("origin"))
    assert sorted(origin["source_seals"]) == sorted(p.read_bytes()[32:64].hex() for p in parts)


def test_segments_merge_into_one_file_in_their_order_of_arrival(source, path):
    assert merge([Recording(source)], path) == 81
    assert everything(path) == everything(source)


def test_what_makes_no_sense_is_refused_and_leaves_no_file(source, path):
    rec = Recording(source)
    for attempt, message in (
        (lambda: merge([rec, rec], path), "both have camera at 0 ns"),
        (lambda: cut(rec, path, ["lidar"]), "no channel that matches lidar"),
        (lambda: cut(rec, path, start_ns=5, end_ns=5), "not before the end"),
        (lambda: cut(rec, path, start_ns=10**12), "no such samples"),
    ):
        with pytest.raises(sensorloop.Error, match=message):
            attempt()
        assert not path.exists()


def test_a_copy_of_an_encrypted_recording_is_encrypted_unless_told_otherwise(source, tmp_path):
    secret, again, plain = (tmp_path / f"{n}.rec" for n in range(3))
    cut(Recording(source), secret, packing=Packing(compress=False, encrypt=True, key=KEY))
    cut(Recording(secret, KEY), again, packing=Packing(key=KEY))
    cut(Recording(again, KEY), plain, packing=Packing(encrypt=False))
    assert [b"reading" in file.read_bytes() for file in (secret, again, plain)] == [
        False,
        False,
        True,
    ]
    assert everything(plain) == everything(source)
    with pytest.raises(sensorloop.WrongKeyError, match="wrong key"):
        recover(secret, tmp_path / "none.rec", Packing(key=bytes(32)))


def test_recover_tells_what_was_lost_and_never_gives_a_wrong_picture(source, path):
    file = source / "000001.rec"
    blocks = [b for b in spec_reader.blocks(file.read_bytes()) if b[1:3] == (1, 1) and not b[3] & 8]
    flip(file, blocks[0][0] + 20)
    with pytest.raises(sensorloop.DamagedError, match="sensorloop recover"):
        everything(source)
    report = recover(source, path)
    assert [(x.channel, x.count, x.start_ns, x.end_ns) for x in report.lost] == [
        ("camera", 3, 13 * MS, 15 * MS)
    ]
    assert (report.samples, report.counted) == (78, True)
    with Recording(path) as rec:
        for sample in rec.samples("camera"):
            assert sample.missed == 3 * (sample.sequence == 16)
            if 16 <= sample.sequence < 20:
                with pytest.raises(sensorloop.DecodeError):
                    sample.array()
            else:
                assert picture_number(sample) == sample.sequence
        assert (len(rec.marks), rec.tags, rec.interruptions()) == (2, {"car": "7"}, [])


@pytest.mark.parametrize("junk", [None, b"", b"\xff" * 9000], ids=["gone", "empty", "overwritten"])
def test_recover_notes_a_segment_that_is_missing(source, path, junk):
    (source / "000001.rec").unlink()
    if junk is not None:
        (source / "000001.rec").write_bytes(junk)
    report = recover(source, path)
    assert not report.counted
    with Recording(path) as rec:
        assert [s.sequence for s in rec.samples("imu")] == [*range(13), *range(26, 40)]
        assert list(map(picture_number, rec.samples("camera"))) == [*range(13), *range(20, 40)]
        assert len(list(rec.samples("calibration"))) == len(rec.attachments) == 1
        assert rec.interruptions()


def test_recover_takes_what_is_damaged_from_the_next_segment_that_repeats_it(source, path):
    whole, attachments = everything(source), Recording(source).attachments
    file = source / "000000.rec"
    for offset, channel, kind, *_ in spec_reader.blocks(file.read_bytes()):
        # The calibration, the attachment and the tags.
        if (channel, kind) == (0, 1) or kind in (6, 7):
            flip(file, offset + 16)
    report = recover(source, path)
    assert (everything(path), [loss.what for loss in report.lost]) == (whole, ["note"])
    with Recording(path) as rec:
        assert (rec.attachments, rec.tags) == (attachments, {"car": "7"})
        assert [channel.missed for channel in rec.summary()] == [0, 0, 2]


def test_recover_finds_the_sound_blocks_between_a_ruined_header_and_the_next_marker(tmp_path, path):
    with Writer(source := tmp_path / "a.rec") as out:
        sender = out.channel("lidar", encoding="raw")
        for n in range(20):
            sender.send(bytes([n]) * 70_000, time_ns=n)
    data = bytearray(source.read_bytes())
    third = [block[0] for block in spec_reader.blocks(bytes(data)) if block[2] == 1][2]
    data[third : third + 512] = bytes(512)
    source.write_bytes(data)
    report = recover(source, path)
    assert [(loss.count, loss.start_ns) for loss in report.lost] == [(1, 2)]
    assert [(s.payload[0], s.missed) for s in Recording(path).samples()] == [
        (n, n == 3) for n in range(20) if n != 2
    ]


def test_recover_keeps_a_channels_first_description_first(tmp_path, path):
    with Writer(source := tmp_path / "a.rec") as out:
        for rate in 10, 20:
            with out.channel("imu", encoding="raw", rate_hz=rate) as sender:
                sender.send(b"", time_ns=rate)
    recover(source, path)
    with Recording(path) as rec:
        assert [rec.channels["imu"].rate_hz, *(s.info.rate_hz for s in rec.samples())] == [
            10,
            10,
            20,
        ]
