import can
import numpy as np
import pytest
from asammdf import MDF, Signal
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop import layouts
from sensorloop.devices.can_bus import flags_of
from sensorloop.formats.importers import candump
from sensorloop.layouts import CanFlag
from tests.formats.contents import cut, samples_in, skipped

START = 1_700_000_000
MESSAGES = [
    {"arbitration_id": 0x123, "is_extended_id": False, "data": b"\1\2\0"},
    {"arbitration_id": 0x12, "data": bytes(range(8)), "is_rx": False},
    {"arbitration_id": 0x7FF, "is_extended_id": False, "is_remote_frame": True},
    {"arbitration_id": 0x1ABCDEF0, "is_fd": True, "bitrate_switch": True, "data": bytes(range(48))},
    {"is_error_frame": True},
    {"arbitration_id": 1, "is_extended_id": False},
]
DBC = """VERSION ""
BO_ 291 WHEELS: 3 X
 SG_ LEFT : 0|8@1+ (0.5,0) [0|0] "km/h" X
 SG_ RIGHT : 8|8@1+ (1,0) [0|0] "km/h" X
"""


def messages():
    return [
        can.Message(timestamp=START + 0.005 + n / 8, channel=0, **fields)
        for n, fields in enumerate(MESSAGES)
    ]


def frames_in(recording):
    frames = [(s, s.array()[0]) for s in recording.samples()]
    return [
        (s.channel, s.time_ns, f["id"], f["flags"], f["length"], f["data"][: f["length"]].tobytes())
        for s, f in frames
    ]


def essence(message):
    names = "arbitration_id", "is_extended_id", "is_remote_frame", "is_fd", "bitrate_switch", "data"
    fields = [] if message.is_error_frame else [getattr(message, name) for name in names]
    return round(message.timestamp, 6), message.is_error_frame, message.is_rx, fields


@pytest.fixture
def log(tmp_path):
    with can.Logger(tmp_path / "a.log") as out:
        for message in messages():
            out(message)
    return tmp_path / "a.log"


@pytest.mark.parametrize("suffix", [".log", ".asc", ".blf", ".mf4"])
def test_every_sort_of_frame_leaves_and_comes_back(tmp_path, imported, log, suffix):
    recording, _ = imported(log)
    assert frames_in(recording)[3] == (
        *("can0", START * 10**9 + 380_000_000, 0x1ABCDEF0),
        *(CanFlag.EXTENDED | CanFlag.FD | CanFlag.BITRATE_SWITCH, 48, bytes(range(48))),
    )
    sensorloop.export(recording, out := tmp_path / f"b{suffix}")
    with can.LogReader(out, relative_timestamp=False) as reader:
        assert list(map(essence, reader)) == list(map(essence, messages()))
    again, report = imported(out)
    ours, theirs = frames_in(recording), frames_in(again)
    if suffix in (".asc", ".blf"):
        # They do not keep SocketCAN's cause of an error.
        assert theirs.pop(4)[3] & ours.pop(4)[3] & CanFlag.ERROR
    assert (theirs, skipped(report)) == (ours, {})


@pytest.mark.parametrize("suffix", [".asc", ".blf", ".mf4"])
def test_logs_that_python_can_wrote(tmp_path, imported, log, suffix):
    with can.Logger(source := tmp_path / f"b{suffix}") as out:
        for message in messages():
            out(message)
    ours, theirs = frames_in(imported(log)[0]), frames_in(imported(source)[0])
    assert [f[2:] for f in theirs[:4] + theirs[5:]] == [f[2:] for f in ours[:4] + ours[5:]]
    assert np.diff([f[1] for f in theirs]).tolist() == pytest.approx([125e6] * 5, abs=1000)
    if suffix != ".mf4":
        report = imported(cut(source, source.stat().st_size - 50))[1]
        assert report.skipped or report.samples == 5


def test_candump_as_it_is_logged_printed_and_cut_off(tmp_path, imported):
    lines = [
        "# my drive",
        "(1700000000.123456789) vcan0 20000004#0004000000000000",
        "",
        " (002.500000)  can1  1F334455   [2]  aa BB   '..'",
        "(1.5) can1 123#R5\r",
        "(1.5) can1 124#112",
        "(3.0) can1 124#11",
    ]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    recording, report = imported(tmp_path / "a.txt")
    assert frames_in(recording) == [
        ("can1", 1_500_000_000, 0x123, CanFlag.REMOTE, 5, bytes(5)),
        ("can1", 2_500_000_000, 0x1F334455, CanFlag.EXTENDED, 2, b"\xaa\xbb"),
        ("vcan0", 1700000000123456789, 4, CanFlag.ERROR, 8, b"\0\4" + bytes(6)),
    ]
    assert skipped(report) == {"lines that are no whole CAN frames": 3}


def test_asc_with_relative_times_an_odd_date_and_a_broken_line(tmp_path, imported):
    lines = ["date mar. 3 févr. 2026", "base dec timestamps relative", "0.5 1 100 Rx d 1 255"]
    lines += ["0.25 1 101 Rx d 1 zz", "0.25 2 102 Rx d 0", "0.5 1 103 Rx d 8 1 2"]
    (tmp_path / "a.asc").write_bytes("\r\n".join(lines).encode("cp1252"))
    recording, report = imported(tmp_path / "a.asc")
    assert frames_in(recording) == [
        ("can0", 500_000_000, 100, 0, 1, b"\xff"),
        ("can1", 1_000_000_000, 102, 0, 0, b""),
    ]
    assert list(skipped(report).values()) == [2]


def test_a_bus_gets_long_records_when_can_fd_comes_late(imported, log, monkeypatch):
    expected = frames_in(imported(log)[0])
    monkeypatch.setattr(candump, "STEP_BYTES", 1)
    recording, _ = imported(log)
    assert frames_in(recording) == expected
    assert [s.info.dtype for s in recording.samples()] == [layouts.CAN] * 3 + [layouts.CAN_FD] * 3


def test_a_dbc_gives_named_signals_in_csv_and_travels_with_mdf(tmp_path, imported, log):
    (tmp_path / "car.dbc").write_text(DBC)
    recording, _ = imported(log, tmp_path / "car.dbc")
    sensorloop.export(recording, tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[:3] == [
        "time_ns,id,length,flags,data,WHEELS.LEFT,WHEELS.RIGHT",
        f"{START}005000000,291,3,0,0x010200,0.5,2",
        f"{START}130000000,18,8,65,0x0001020304050607,,",
    ]
    sensorloop.export(recording, tmp_path / "a.mf4")
    with MDF(tmp_path / "a.mf4") as mdf:
        signals = mdf.extract_bus_logging({"CAN": [(tmp_path / "car.dbc", 0)]})
        assert signals.get("LEFT").samples.tolist() == [0.5]
    assert next(imported(tmp_path / "a.mf4")[0].samples()).values()["WHEELS.RIGHT"] == 2


@pytest.mark.parametrize("version", ["3.30", "4.10"])
def test_mdf_signals_come_in_physical_values(tmp_path, imported, version):
    times, four = np.arange(5000) / 100, version > "4"
    raw = np.arange(5000, dtype=np.uint16)
    gears = {"val_0": 0, "text_0": b"P", "val_1": 1, "text_1": b"D"}
    with MDF(version=version) as mdf:
        invalid = {"invalidation_bits": raw == 2} if four else {}
        speed = Signal(raw, times, "km/h", "speed", conversion={"a": 0.5, "b": 1}, **invalid)
        mdf.append([speed, Signal(raw % 2, times, name="gear", conversion=gears)], acq_name="car")
        mdf.append([Signal(np.array([b"go", b"halt"]), times[:2], name="say", encoding="latin-1")])
        source = mdf.save(tmp_path / "a.mf4")
    recording, report = imported(source)
    car, words = report.channels
    assert list(report.channels.values()) == [5000, 2]
    samples = list(recording.samples(car))
    assert samples[4999].values() == {"speed": 2500.5, "gear": 1}
    assert samples[4999].time_ns - samples[0].time_ns == 49_990_000_000
    assert np.isnan(samples[2].values()["speed"]) == four
    assert [s.message() for s in recording.samples(words)] == [{"say": "go"}, {"say": "halt"}]

    sensorloop.export(recording, tmp_path / "b.mf4")
    with MDF(tmp_path / "b.mf4") as mdf:
        assert (mdf.get("speed").unit, mdf.get("speed").samples[-1]) == ("km/h", 2500.5)
    assert samples_in(imported(tmp_path / "b.mf4")[0]) == samples_in(recording)
    with pytest.raises(sensorloop.InvalidError, match="cut off"):
        imported(cut(source, 300))


def test_mdf_takes_text_that_grows_and_groups_that_come_in_pieces(tmp_path, imported):
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        log = out.channel("log", encoding="json")
        for number in range(3):
            log.send(b'{"n": %d, "text": "%s"}' % (number, b"x" * 70_000 * (number + 1)), number)
    sensorloop.export(tmp_path / "a.rec", tmp_path / "a.mf4")
    again, _ = imported(tmp_path / "a.mf4")
    assert samples_in(again) == samples_in(sensorloop.Recording(tmp_path / "a.rec"))


def test_an_mdf_file_that_its_logger_did_not_finalise_is_read_and_left_alone(
    tmp_path, imported, log
):
    recording, _ = imported(log)
    sensorloop.export(recording, source := tmp_path / "a.mf4")
    data = bytearray(source.read_bytes())
    data[:8], data[60] = b"UnFinMF ", 0b101
    source.write_bytes(data)
    assert frames_in(imported(source)[0]) == frames_in(recording)
    assert source.read_bytes() == data


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["can0", "can01", "a"]),
            st.integers(0, 2**29 - 1),
            st.binary(max_size=8),
            st.booleans(),
        ),
        min_size=1,
    )
)
def test_candump_is_read_as_python_can_reads_it(tmp_path_factory, frames):
    path = tmp_path_factory.mktemp("log") / "a.log"
    with can.Logger(path) as out:
        for n, (bus, id_, data, rx) in enumerate(frames):
            out(can.Message(n / 4, id_, id_ > 0x7FF, channel=bus, data=data, is_rx=rx))
    sensorloop.import_files(path, path.with_suffix(".rec"), seal=False)
    assert frames_in(sensorloop.Recording(path.with_suffix(".rec"))) == [
        (m.channel, m.timestamp * 1e9, m.arbitration_id, flags_of(m), m.dlc, m.data)
        for m in can.LogReader(path)
    ]


@pytest.mark.parametrize("finalised", [True, False])
def test_mdf_whose_records_are_cut_off_gives_the_whole_ones(tmp_path, imported, finalised):
    """Loggers write their records last."""
    with MDF(version="4.10") as mdf:
        mdf.append([Signal(np.arange(100.0), np.arange(100.0), name="x")])
        data = bytearray(mdf.save(tmp_path / "a.mf4").read_bytes())
    records, link = data[data.index(b"##DT") :][: 24 + 1600], data.index(b"##DG") + 40
    data += bytes(-len(data) % 8)
    data[link : link + 8] = len(data).to_bytes(8, "little")
    if not finalised:
        data[:8], data[60], records[8:16] = b"UnFinMF ", 0b101, (24).to_bytes(8, "little")
    (tmp_path / "a.mf4").write_bytes(data + records[:-810])
    recording, report = imported(tmp_path / "a.mf4")
    assert [sample.values()["x"] for sample in recording.samples()] == list(range(49))
    assert len(report.notes) == finalised


def test_candump_with_times_between_frames_and_with_extra_columns(tmp_path, imported):
    lines = "(000.000000) can0 RX - - 123 [0]", "(000.500000) can0 TX B - 123 [00]"
    (tmp_path / "a.txt").write_text("\n".join([*lines, "(000.250000) can0 RX - - 123 [0]\n"]))
    sent = CanFlag.TRANSMITTED | CanFlag.FD | CanFlag.BITRATE_SWITCH
    found = [(s.time_ns, s.values()["flags"]) for s in imported(tmp_path / "a.txt")[0].samples()]
    assert found == [(0, 0), (500_000_000, sent), (750_000_000, 0)]
    (tmp_path / "a.txt").write_text("  can0  123   [1]  11\n" * 2)
    with pytest.raises(sensorloop.InvalidError, match="use candump -l"):
        imported(tmp_path / "a.txt")


def test_a_remote_frame_without_a_line_end_is_whole(tmp_path, imported):
    (tmp_path / "a.log").write_text("(1.0) can0 123#1122\n(2.0) can0 123#R")
    assert imported(tmp_path / "a.log")[1].samples == 2


def test_parts_of_a_log_are_one_bus_whichever_has_can_fd(tmp_path, imported):
    for number, frame in enumerate(["123#00", "123##100", "123#00"]):
        (tmp_path / f"{number}.log").write_text(f"({number}.0) can0 {frame}\n")
    assert imported(*sorted(tmp_path.glob("*.log")))[1].channels == {"can0": 3}


def test_an_invalid_integer_late_in_an_mdf_file_becomes_nan(tmp_path, imported, monkeypatch):
    monkeypatch.setattr("sensorloop.formats.importers.mdf.STEP_BYTES", 1)
    numbers = np.arange(5000, dtype="i2")
    with MDF() as mdf:
        mdf.append([Signal(numbers, numbers / 10, name="n", invalidation_bits=numbers == 4999)])
        mdf.save(tmp_path / "a.mf4")
    found = [sample.values()["n"] for sample in imported(tmp_path / "a.mf4")[0].samples()]
    assert np.array_equal(found, [*range(4999), np.nan], equal_nan=True)
