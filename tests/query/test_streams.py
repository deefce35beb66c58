"""Several channels on one timeline, however their samples are cut into blocks."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sensorloop
from sensorloop import Channel, LimitError, Recording, Writer, layouts
from sensorloop.query import Event, Expression, Values, events, levels
from sensorloop.query.spans import spans
from sensorloop.rec import merge
from tests.query.recordings import MS, documents, record, records, values
from tests.rec.drives import drive

numbers = itertools.count()
tracks = st.lists(
    st.tuples(st.integers(0, 12), st.lists(st.integers(0, 9), max_size=3)), max_size=12
)


@settings(max_examples=40)
@given(tracks, tracks, st.integers(1, 4), st.none() | st.integers(0, 12))
def test_two_channels_give_what_plain_python_does(tmp_path_factory, a, b, block, start):
    a, b = (sorted(track, key=lambda sample: sample[0]) for track in (a, b))
    rec = record(
        tmp_path_factory.getbasetemp() / f"two-{next(numbers)}.rec",
        *(
            documents(n, [{"v": v} for _, v in t], [at * 10**9 for at, _ in t])
            for n, t in (("a", a), ("b", b))
        ),
        flush_every=block,
    )
    expected = []
    for at, own, value in sorted(
        [(t, n, i) for n, s in enumerate((a, b)) for i, (t, _) in enumerate(s)]
    ):
        held = [[v for t, v in track if t <= at] for track in (a, b)]
        if not all(held) and at >= (start or 0):
            expected.append(None)
        elif at >= (start or 0):
            x, y = (track[value][1] if n == own else held[n][-1] for n, track in enumerate((a, b)))
            pairs = sum(p * q for p in x if p != 3 for q in y if q < p)
            expected.append(pairs + 1000 * sum(any(q > p + len(x) for q in y) for p in x))
    text = (
        "sum(p * q for p in a.v if p != 3 for q in b.v if q < p)"
        " + 1000 * count(any(b.v > p + len(a.v)) for p in a.v)"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge, "STEP_BYTES", 128)
        assert values(rec, text, start_ns=start and start * 10**9) == expected


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=5), max_size=6), st.integers(0, 4))
def test_events_are_runs_of_true_samples_across_chunks(chunks, merge_ns):
    clock, expected = itertools.count(), []
    for true, run in itertools.groupby(enumerate(itertools.chain(*chunks)), lambda row: row[1]):
        times = [at for at, _ in run]
        if true and expected and times[0] - expected[-1].end_ns < merge_ns:
            expected[-1] = Event(
                expected[-1].start_ns, times[-1], expected[-1].samples + len(times)
            )
        elif true:
            expected.append(Event(times[0], times[-1], len(times)))
    given_ = [Values(np.array([next(clock) for _ in c]), np.array(c), None) for c in chunks]
    assert list(spans(given_, merge_ns)) == expected
    assert list(spans(given_, merge_ns, 2)) == [e for e in expected if e.end_ns - e.start_ns >= 2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.value > 1 or late.value > 8", [None, True, None, False, True]),
        ("not (late.value > 8 and a.value > 1)", [True, None, True, True, True]),
        ("a.value + (late.value if has(late) else 10)", [11, 12, 10, 7, 9]),
        ("a.value + max(late.value)", [None, None, None, 7, 9]),
        ("a.value > 1 or silent.value > 0", [None, True, None]),
    ],
)
def test_a_channel_is_missing_until_its_first_sample(tmp_path, text, expected):
    late = documents("late", [7, 9], [5 * MS, 6 * MS])
    rec = record(tmp_path / "x.rec", documents("a", [1, 2, 0]), late, documents("silent", []))
    assert values(rec, text) == expected


def test_an_age_that_could_only_be_zero_is_refused(tmp_path):
    with pytest.raises(sensorloop.InvalidError, match="interval"):
        values(record(tmp_path / "x.rec", documents("a", [1])), "age(a) < 0.1")


def test_clocks_are_merged_onto_the_timeline(tmp_path):
    with Writer(tmp_path / "x.rec") as out:
        out.channel("first", encoding="raw", clock="gps").send(b"", time_ns=10**15)
        out.channel("second", encoding="raw", clock="ptp").send(b"", time_ns=7)
    rec = Recording(tmp_path / "x.rec")
    (event,) = events(rec, "second")
    assert event.start_ns == 7 + rec.offsets["ptp"] - rec.offsets["gps"]


def test_a_window_has_what_is_latched_and_none_of_what_leads_up_to_it(tmp_path):
    with Writer(tmp_path / "x.rec") as out:
        drive(out)
    rec, text = Recording(tmp_path / "x.rec"), "sequence(camera) * size(calibration)"
    assert values(rec, text, start_ns=15 * MS, end_ns=18 * MS) == [15, 16, 17]
    with pytest.raises(sensorloop.InvalidError, match="after the end"):
        values(rec, text, start_ns=2, end_ns=1)
    assert list(events(rec, "missed(imu) == 2")) == [(17 * MS, 17 * MS, 1)]


def test_a_channel_whose_layout_changes_is_read_by_each(tmp_path):
    with Writer(tmp_path / "x.rec") as out:
        for n, kind in enumerate(([("v", "u1")], [("pad", "u1"), ("v", ">f8")])):
            table = np.zeros(1, kind)
            table["v"] = n + 1.5
            order = "big" if n else "little"
            with out.channel("a", encoding="struct", dtype=table.dtype, byte_order=order) as sender:
                sender.send(table, time_ns=n)
    assert values(Recording(tmp_path / "x.rec"), "a.v") == [1, 2.5]


def test_lists_that_multiply_are_taken_a_few_samples_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(levels, "MAX_ITEMS", 100)
    cloud = np.zeros(20, layouts.POINT)
    cloud["x"] = range(20)
    rec = record(tmp_path / "x.rec", records("lidar", [cloud], [-1]), documents("limit", range(30)))
    assert values(rec, "count(lidar.x < limit.value)") == [None, *range(20), *[20] * 10]
    with pytest.raises(LimitError, match="400 combinations"):
        values(rec, "any(a.x < b.x for a in lidar for b in lidar)")


def test_gnss_sentences_go_by_their_type(tmp_path):
    lines = [b"$GPGLL,4916.45,N,12311.12,W,225444,A*31\r\n", b"$GPHDT,274.07,T*03\r\n"]
    rec = record(tmp_path / "x.rec", (Channel("gnss", "raw", metadata={"protocol": "nmea"}), lines))
    assert values(rec, "gnss.GPGLL.lat") == [pytest.approx(49 + 16.45 / 60)]
    with pytest.raises(sensorloop.NotFoundError, match=r"GPGLL\.lat"):
        values(rec, "gnss.GPGLL.lad")


def test_a_real_minute_gives_the_events_that_numpy_finds_in_its_source(real_data, tmp_path):
    folder, path = real_data / "comma2k19_rav4", tmp_path / "real.rec"
    sensorloop.import_files([folder, real_data / "can/dbc/_toyota_2017.dbc"], path, seal=False)

    def load(name, *parts):
        return [np.load(folder / name / f"{part}.npy") for part in parts or ("t", "value")]

    def agrees(text, seconds, true):
        edges = np.flatnonzero(np.diff(true, prepend=False, append=False))
        starts, ends = edges[::2], edges[1::2]
        found = np.array(list(events(Recording(path), Expression(text))))
        assert len(found) == len(starts) > 1
        assert found[:, 2].tolist() == (ends - starts).tolist()
        assert np.abs(found[:, :2] - np.c_[seconds[starts], seconds[ends - 1]] * 1e9).max() <= 1

    t, accel = load("IMU/accelerometer")
    agrees("IMU/accelerometer.value.x < -1.5", t, accel[:, 0] < -1.5)
    agrees("norm(IMU/accelerometer.value) > 11", t, np.linalg.norm(accel, axis=1) > 11)

    speed_t, speed = load("CAN/speed")
    rows = np.sort(np.r_[t, speed_t])
    rows = rows[rows >= max(t[0], speed_t[0])]
    x, v = (
        accel[t.searchsorted(rows, "right") - 1, 0],
        speed[speed_t.searchsorted(rows, "right") - 1, 0],
    )
    agrees(
        "CAN/speed.value > 15 and abs(IMU/accelerometer.value.x) > 1", rows, (v > 15) & (abs(x) > 1)
    )

    t, address, data, bus = load("CAN/raw_can", "t", "address", "data", "src")
    wheels = (address == 170) & (bus == 0)
    raw = data[wheels].view(np.uint8).reshape(-1, 8).astype(int)
    left, right = (((raw[:, n] & 127) * 256 + raw[:, n + 1]) * 0.01 - 67.67 for n in (2, 0))
    signal = "CAN/raw_can/can0.WHEEL_SPEEDS.WHEEL_SPEED_F"
    agrees(f"{signal}L - {signal}R > 0.255", t[wheels], left - right > 0.255)
    assert math.isclose(left.mean() / 3.6, speed.mean(), rel_tol=0.02)
