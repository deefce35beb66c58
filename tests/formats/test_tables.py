import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop import InvalidError, Source, layouts
from sensorloop.formats.importers import csv as csv_importer
from sensorloop.formats.spreadsheet import guarded, unguarded
from tests.formats.contents import cut, samples_in, skipped

CLEAN = [(500_000_000, {"speed": 1234.5, "yaw": -1}), (10**9, {"speed": 2, "yaw": 0.25})]
NOON = 1_707_825_600 * 10**9  # on 13 February 2024


@pytest.fixture
def rows(tmp_path, imported):
    def read(text, **settings):
        (tmp_path / "a.csv").write_bytes(text.encode())
        recording, read.report = imported(Source(tmp_path / "a.csv", **settings))
        return [(sample.time_ns, sample.values()) for sample in recording.samples("a")]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "time,speed,yaw\n0.5,1234.5,-1\n1,2,0.25\n",
        "\ufeffTime;speed;yaw\r\n0,5;1.234,5;-1\r\n;;\r\n\r\n1;2;0,25",
        "sep=;\nDrive 7, time: noon\nTime;12:00\n\nt;speed;yaw\n0,5;1 234,5;\u22121\n1;2;,25\n",
        'speed,Timestamp [ms],yaw,,\r"1,234.5",500,-1,,\r2,1000,0.25,,\r',
        "# t speed yaw\n  0.5  1234.5 -1\n  1 2   0.25\n",
        "TIME\tspeed\tyaw\nus\tkm/h\trad\n5e5\t1234.5\t-1\n1000000\t2\t0.25\nTotal\t1236.5\t\n",
        '"timeNs" | "speed" | "yaw"\n500000000 | 1234.5 | -1\n1000000000 | 2 | 0.25\n',
        "time;speed;yaw\n0.5;1.234,5;(1)\n1;\uff12;0,25\n",
        "time,speed,yaw\n1,2,0.25\ntime,speed,yaw\n00:00:00.5,0,0\n0.5,1234.5,-1\n2,3",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_samples(rows, text):
    assert rows(text) == CLEAN


@pytest.mark.parametrize(
    ("header", "cell", "time_ns"),
    [
        ("stamp", "1707825600.123456789", NOON + 123456789),
        ("%time", "1707825600123456789", NOON + 123456789),
        ("timestamp", "1707825600123", NOON + 123_000_000),
        ("time", "2024-02-13T13:00:00.000000001+01:00", NOON + 1),
        ("time", "13.02.2024 12:00", NOON),
        ("time", "2/13/24 12:00:00 PM", NOON),
        ("time", "13 Feb 2024 12:00:00Z", NOON),
        ("Date;Time", "13/02/2024;12:00:00,5", NOON + 500_000_000),
        ("gps_time", "00:01:02", 62 * 10**9),
        ("Date", "45335,500011574", NOON + 10**9),
        ("Date;Time", "45335;0,5", NOON),
        ("Date;Time", "45335;12:00:00", NOON),
        ("Date;Time", "20240213;12:00:00", NOON),
        ("date", "20240213", NOON - 12 * 3600 * 10**9),
        ("Time (UTC+2)", "2024-02-13 14:00", NOON),
        ("time", "2024-02-13 6:30 GMT-5:30", NOON),
        ("time (days)", "2", 2 * 86400 * 10**9),
    ],
)
def test_times_are_exact_in_every_spelling(rows, header, cell, time_ns):
    assert rows(f"{header};x\n{cell};1\n") == [(time_ns, {"x": 1})]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,x\n01/02/2024 10:00,1\n", "01/02/2024 may have its day or its month first"),
        ('time,x\n1,"1,234"\n', "1,234 may mark decimals or thousands"),
        ("a,b\n1,2\n", "choose with --time-column from: a, b"),
        ("gps_time,cpu_time,x\n1,2,3\n", "from: gps_time, cpu_time$"),
        ("time,x\n1,2\n2,3,5\n", "line 3 has 3 cells"),
        ("time_s,x\n1e30,1\n", "too large for a time"),
        ("time,x\n45335.5,1\n45335.75,2\n", "may be seconds or a spreadsheet's date"),
        ("time,x\n45335.500012,1\n45336.500023,2\n", "may be seconds or a spreadsheet's date"),
        ("time,x\n45335,1\n45336,2\n", "may be seconds or a spreadsheet's date"),
        ("time,x\n45335.5,1\n45337.25,2\n", "may be seconds or a spreadsheet's date"),
        ("time,x\n20240213120000,1\n", "unit of time is not clear"),
        ("time,x\n50000000000,1\n", "unit of time is not clear"),
        ("date,time,x\n2024-02-13,120000,1\n", "what time of 2024-02-13 is meant by 120000"),
        ("time,x\n12:61:00,1\n", "line 2 has no time"),
        ('time,x\n1,a\n2,"b\n3,c\n', "line 3 opens a quote that is not closed"),
        ("Dear reader\n", "no table"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(rows, tmp_path, text, cause):
    with pytest.raises(InvalidError, match=cause):
        rows(text)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_options_say_what_the_file_does_not(rows):
    assert rows("a,b\n1,2\n", time_column="B", time_format="ms") == [(2_000_000, {"a": 1})]
    assert rows("time,x\n01/02/1970,1\n", time_format="%m/%d/%Y") == [(86400 * 10**9, {"x": 1})]
    assert rows("time,x\n45335.5,1\n", time_format="excel") == [(NOON, {"x": 1})]
    assert rows("1,2\n3,4\n") == [(10**9, {"column1": 2}), (3 * 10**9, {"column1": 4})]
    assert rows("time,x\n") == rows("") == []


@pytest.mark.parametrize(
    ("text", "times_ms"),
    [
        ("time,x\n23:59:59,1\n00:00:01,2\n00:00:00,3\n", [86_399_000, 86_400_000, 86_401_000]),
        ("stamp.sec,stamp.nanosec\n1,500000000\n2,0\n", [1500, 2000]),
        ("time_s,time_ms\n1,1000\n2,2000\n", [1000, 2000]),
        ("t,x\n46408.584,1\n46410.01,2\n", [46_408_584, 46_410_010]),
        ('time,x\n1,a\n2,"cut', [1000]),
    ],
)
def test_times_follow_from_the_rows_and_columns_around_them(rows, text, times_ms):
    assert [time_ns / 10**6 for time_ns, _ in rows(text)] == times_ms


def test_text_large_integers_and_gaps_are_kept(rows):
    text = 'time,note,stamp2,x\n1,"two\nlines",1707825600123456789,\n2,\'=1,7,#DIV/0!\n'
    assert rows(text) == [
        (10**9, {"note": "two\nlines", "stamp2": 1707825600123456789, "x": None}),
        (2 * 10**9, {"note": "=1", "stamp2": 7, "x": None}),
    ]


def test_later_pieces_are_read_like_the_first(rows, monkeypatch):
    monkeypatch.setattr(csv_importer, "PIECE_CHARACTERS", 200)
    cells = [f"{1707825600 + n}.000000001,{n}" for n in range(100)]
    cells[70] = cells[70].replace(",70", ",overflow")
    found = rows("\n".join(["time,x", *cells]))
    assert [time_ns for time_ns, _ in found] == [NOON + n * 10**9 + 1 for n in range(100)]
    assert np.nansum([values["x"] for _, values in found]) == sum(range(100)) - 70
    assert rows.report.channels == {"a": 100, "a/text": 1}


@given(st.text("'=+-@ \t\r1.ea", max_size=5))
def test_guarded_text_is_no_formula_and_comes_back(text):
    assert unguarded(guarded(text)) == text
    assert not guarded(text).lstrip().startswith(tuple("=+-@"))


def test_csv_keeps_text_as_text_and_columns_that_come_late(tmp_path, imported):
    texts = ["=1+1", "@SUM(A1)", "007", 'a;=b,"c"\r\n', "plain"]
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        log = out.channel("log", encoding="json")
        for number, text in enumerate(texts):
            log.send(json.dumps({"text": text, "n": -number}).encode(), number)
        log.send(b"{broken", 5)
        log.send(json.dumps({"=late": [1, 2], "text": "x" * 70_000}).encode(), 6)
        imu = np.array([((0.1, 0, np.nan), (1, 2, 3))], layouts.IMU)
        out.channel("/car/imu", encoding="struct", dtype=layouts.IMU).send(imu, 7)
        out.channel("blob", encoding="raw").send(b"", 8)
    report = sensorloop.export(tmp_path / "a.rec", tmp_path / "out" / "a.csv")
    assert skipped(report) == {
        "samples that are no named values": 1,
        "samples that cannot be decoded": 1,
    }
    with (tmp_path / "out" / "a-log.csv").open(newline="") as file:
        header, *found = csv.reader(file)
    assert header == ["time_ns", "text", "n", "'=late"]
    assert found[:3] == [
        ["0", "'=1+1", "0", ""],
        ["1", "'@SUM(A1)", "-1", ""],
        ["2", "'007", "-2", ""],
    ]
    assert (found[3][1], found[5][2:]) == (texts[3], ["", "[1,2]"])
    assert (tmp_path / "out" / "a-car_imu.csv").read_text().split()[1] == "7,0.1,0.0,,1.0,2.0,3.0"
    again, _ = imported(tmp_path / "out" / "a-log.csv")
    assert [s.values()["text"] for s in again.samples()][:3] == texts[:3]


@pytest.mark.parametrize("order", ["little", "big"])
def test_csv_gives_every_number_back(tmp_path, order):
    kinds = "f4", "f8", "i1", "i8", "u8"
    dtype = np.dtype([(kind, kind) for kind in kinds]).newbyteorder(order)
    records = np.frombuffer(np.random.default_rng(0).bytes(500 * dtype.itemsize), dtype).copy()
    records["f4"][:3] = records["f8"][:3] = np.inf, -np.inf, np.nan
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        out.channel("a", encoding="struct", dtype=dtype, byte_order=order).send(records, 0)
    sensorloop.export(tmp_path / "a.rec", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        found = list(csv.DictReader(file))
    for kind in kinds:
        column = np.array([np.dtype(kind).type(row[kind] or "nan") for row in found])
        assert np.array_equal(column, records[kind], equal_nan=True)


def test_csv_holds_lists_with_anything_in_them(tmp_path):
    lists = [[2**70], ["\ud800"], [{"é": 0.1}]]
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        payloads = [json.dumps({"list": each}).encode() for each in [*lists, [float("nan")]]]
        out.channel("a", encoding="json").send_many(payloads, range(4))
    sensorloop.export(tmp_path / "a.rec", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        assert [json.loads(row["list"]) for row in csv.DictReader(file)] == [*lists, [None]]


def test_numpy_tables_in_each_shape(tmp_path, imported):
    times, values = np.array([0.5, 1.0]), np.array([[1, 2], [3, 4]], ">i2")
    np.save(
        tmp_path / "records.npy", np.rec.fromarrays([values, times], [("v", ">i2", 2), ("t", "f8")])
    )
    np.savez_compressed(tmp_path / "zipped.npz", time_ms=[500, 1000], v=values, scale=3)
    (tmp_path / "folder").mkdir()
    np.save(tmp_path / "folder" / "t.npy", times.astype("f4"))
    np.save(tmp_path / "folder" / "v.npy", np.asfortranarray(values))
    for name in "records.npy", "zipped.npz", "folder", "folder/v.npy":
        recording, _ = imported(tmp_path / name)
        found = [(s.time_ns, s.array()["v"].tolist()) for s in recording.samples()]
        assert found == [(500_000_000, [[1, 2]]), (10**9, [[3, 4]])]
    np.save(tmp_path / "plain.npy", [[1.0, 9], [2.0, 8], [3.0, 7]])
    recording, report = imported(cut(tmp_path / "plain.npy", -1))
    assert [(s.time_ns, s.values()) for s in recording.samples()][1] == (2 * 10**9, {"column1": 8})
    assert skipped(report) == {"rows that are cut off": 1}
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(InvalidError, match="Python objects"):
        imported(tmp_path / "objects.npy")


def test_a_numpy_table_beyond_the_limits_is_refused(tmp_path, imported):
    for columns, cause in (10**11, "a row has"), (10**6, "columns; the limit"):
        with (tmp_path / "a.npy").open("wb") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": (2, columns)}
            np.lib.format.write_array_header_1_0(file, header)
        with pytest.raises(InvalidError, match=cause):
            imported(tmp_path / "a.npy")
    np.savez(tmp_path / "a.npz", t=np.array(["2500-01-01"], "M8[D]"), x=[1])
    with pytest.raises(InvalidError, match="64 bits"):
        imported(tmp_path / "a.npz")
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[data.index(b"PK\1\2") + 10] = 9  # Deflate64, as Windows packs large files
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(InvalidError, match="compression method"):
        imported(tmp_path / "a.npz")


def test_columns_of_can_frames_become_buses(tmp_path, imported):
    data = np.array([b"\1\0\0", b"\2"], "S8")
    np.savez(tmp_path / "a.npz", t=[1, 2], address=[5, 6], data=data, src=[0, 128])
    assert [(name, data[:7]) for name, _, data in samples_in(imported(tmp_path / "a.npz")[0])] == [
        ("can0", b"\5\0\0\0\x08\0\1"),
        ("can128", b"\6\0\0\0\x08\0\2"),
    ]
