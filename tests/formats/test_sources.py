"""Several sources, the commands, GNSS and OSI, and the real files."""

import bz2
import json
import re
import tracemalloc
from functools import partial

import pytest
import zstandard
from pynmeagps import NMEAMessage
from pyubx2 import GET, UBXMessage

import sensorloop
from sensorloop import Source
from sensorloop.formats.osi_messages import GroundTruth, timestamp
from sensorloop.formats.osi_trace import write_trace
from tests.formats.contents import cut, messages_in, samples_in, skipped
from tests.formats.test_mcap import write_mcap
from tests.processes import failure, run

MIDNIGHT = 1_707_868_800 * 10**9  # at the start of Wednesday, 14 February 2024


def sentence(kind, fields):
    return NMEAMessage("GN", kind, GET, payload=fields.split(",")).serialize()


def candump(path, *seconds):
    path.write_text("".join(f"({s}.0) can0 123#00\n" for s in seconds))
    return path


def test_gnss_messages_get_the_time_of_their_epoch(tmp_path, imported):
    of_week = 3 * 86_400_000 + 18_000
    valid = {"validDate": 1, "validTime": 1, "year": 2024, "month": 2, "day": 14}
    parts = [
        (-1000, sentence("TXT", "01,01,02,hello")),
        (-1000, sentence("GGA", "235959.00,,,,,0,00,,,,,,,")),
        (0, sentence("GGA", "000000.00,,,,,0,00,,,,,,,")),
        (0, sentence("RMC", "000000.00,V,,,,,,,140224,,,N")),
        (200, UBXMessage("NAV", "NAV-HPPOSLLH", GET, iTOW=of_week + 200).serialize()),
        (
            1000,
            UBXMessage("NAV", "NAV-PVT", GET, iTOW=of_week + 1000, second=1, **valid).serialize(),
        ),
    ]
    command = UBXMessage.config_set(1, 0, [("CFG_RATE_MEAS", 100)]).serialize()
    stream = b"# a drive\n" + b"".join(data for _, data in parts) + command + parts[-1][1][:40]
    (tmp_path / "COM3.log").write_bytes(stream)
    recording, report = imported(tmp_path / "COM3.log")
    expected = [(MIDNIGHT + ms * 10**6, data) for ms, data in parts]
    assert [sample[1:] for sample in samples_in(recording)] == expected
    assert (report.channels, sorted(skipped(report).values())) == (
        {"gnss/nmea": 4, "gnss/ubx": 2},
        [1, 1, 40],
    )
    assert [attachment.content for attachment in recording.attachments] == [command]


def test_an_osi_trace_comes_back_byte_for_byte(tmp_path, imported):
    with write_trace(source := tmp_path / "drive.osi") as add:
        for number in range(5):
            frame = GroundTruth(timestamp=timestamp(number * 10**8), moving_object=[{"id": {}}])
            add("", GroundTruth, frame.SerializeToString())
    recording, _ = imported(source)
    assert [(s.time_ns, s.info.kind) for s in recording.samples("drive")][4] == (4 * 10**8, "osi")
    sensorloop.export(recording, tmp_path / "b.osi")
    assert (tmp_path / "b.osi").read_bytes() == source.read_bytes()
    sensorloop.export(recording, tmp_path / "c.osi.xz")
    assert imported(tmp_path / "c.osi.xz")[1].channels == {"c": 5}
    for count, size in (4, -3), (1, len(source.read_bytes()) // 5 + 6), (0, 6):
        report = imported(cut(source, size))[1]
        assert (report.samples, "cut off" in report.notes[0]) == (count, True)


def test_parts_of_one_log_join_and_logs_of_one_time_stay_apart(tmp_path, imported):
    first, second = candump(tmp_path / "a.log", 1, 2), candump(tmp_path / "b.log", 2, 3)
    assert imported(first, second)[1].channels == {"can0": 4}
    assert imported(first, Source(second, offset_ns=-1))[1].channels == {"can0": 2, "can0#2": 2}


def test_the_commands(tmp_path):
    log, table, rec = candump(tmp_path / "a.log", 1, 2), tmp_path / "b.csv", tmp_path / "a.rec"
    table.write_text("A title\nms,x\n100,1\n")
    options = "--offset", "b.csv=-0.05", "--offset", "10", "--name", f"{log}=car"
    result = run("import", log, table, "-o", rec, *options, "--time-column", "ms")
    assert f"skipped in {table}: lines above the values" in result.stdout, result
    times = [sample[:2] for sample in samples_in(sensorloop.Recording(rec))]
    assert times == [("b", 50_000_000), ("car/can0", 11 * 10**9), ("car/can0", 12 * 10**9)]
    assert json.loads(run("export", rec, "-o", tmp_path / "c.log", "--json").stdout) == {
        "files": [str(tmp_path / "c.log")],
        "samples": 2,
        "channels": [{"name": "car/can0", "count": 2}],
        "skipped": [{"source": "b", "what": "samples that are no CAN frames", "count": 1}],
        "notes": [],
    }
    assert "not among the sources" in failure("import", log, "-o", rec, "--offset", "x.log=1")


@pytest.mark.parametrize("suffix", [".mcap", ".bag", ".db3", ".pcap", ".blf", ".mf4"])
def test_a_failed_download_is_no_empty_drive(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_text("404: Not Found")
    with pytest.raises(sensorloop.InvalidError, match="in no format"):
        sensorloop.import_files(path, tmp_path / "a.rec")


@pytest.mark.parametrize("suffix", [".asc", ".ubx", ".nmea"])
def test_junk_in_a_format_without_a_magic_number_is_counted(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_text("404: Not Found")
    assert sensorloop.import_files(path, tmp_path / "a.rec").skipped.total() == 14


def test_a_failure_names_its_cause_and_leaves_all_as_it_was(tmp_path):
    log, junk, rec = candump(tmp_path / "a.log", 1), tmp_path / "junk.mcap", tmp_path / "a.rec"
    junk.write_bytes(bytes(range(99)))
    sensorloop.import_files(log, rec)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for cause, attempt in {
        "exists already": lambda: sensorloop.import_files(log, rec),
        "in no format": lambda: sensorloop.import_files([log, junk], rec, overwrite=True),
        "no such file": lambda: sensorloop.import_files(tmp_path / "b", rec, overwrite=True),
        "64 bits": lambda: sensorloop.import_files(Source(log, 2**63 - 1), rec, overwrite=True),
        "recording already": lambda: sensorloop.import_files(rec, tmp_path / "b.rec"),
        "--force": lambda: sensorloop.export(rec, log),
        "no OSI messages among can0": lambda: sensorloop.export(rec, tmp_path / "new" / "a.osi"),
        "no channel x; it has can0": lambda: sensorloop.export(rec, tmp_path / "b.mcap", "x"),
        "export writes .mcap": lambda: sensorloop.export(rec, tmp_path / "a.xls"),
    }.items():
        with pytest.raises(sensorloop.Error, match=cause):
            attempt()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(count):
        messages = ((n % 2, n, 0, n.to_bytes(4) * 500) for n in range(count))
        source = write_mcap(tmp_path / f"{count}.mcap", messages)
        tracemalloc.start()
        sensorloop.import_files(source, source.with_suffix(".rec"))
        sensorloop.export(source.with_suffix(".rec"), source, overwrite=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(100_000) < 1.5 * peak(20_000)


@pytest.mark.slow
def test_each_real_file_imports_with_the_count_of_its_own_library(real_data, imported):
    counted = re.compile(
        r"(?:python-can|dpkt|rosbags|mcap|pyubx2): (\d+)|(\d+) frames|numpy \((\d+)"
    )
    checked = 0
    for line in (real_data / "SOURCES.tsv").read_text().splitlines():
        name, *_, holds = line.split("\t")
        if (count := counted.search(holds)) and not re.search(r"datagrams|\.dbc|\.mp4|pmsf", name):
            assert imported(real_data / name)[1].samples == int(count[count.lastindex]), name
            checked += 1
    assert checked > 50
    assert imported(real_data / "ros2" / "rosbag2_split_mcap")[1].samples == 6074
    assert imported(real_data / "driving")[1].channels["highway"] == 221
    assert imported(real_data / "raw")[1].samples == 2


@pytest.mark.slow
def test_real_mcap_files_and_captures_come_back(real_data, imported, tmp_path):
    for source in sorted(real_data.rglob("*.mcap")):
        sensorloop.export(imported(source)[0], out := tmp_path / source.name)
        assert messages_in(out) == messages_in(source)
    for source in sorted(real_data.rglob("*.pcap*")):
        recording, _ = imported(source)
        sensorloop.export(recording, out := tmp_path / f"{source.stem}.pcap")
        again, _ = imported(out)
        assert (samples_in(again), again.channels) == (samples_in(recording), recording.channels)
        assert sensorloop.export(recording, out.with_suffix(".mcap")).samples == len(
            samples_in(again)
        )
    velodyne = messages_in(tmp_path / "sample_velodyne_vlp16_gps.mcap")
    assert (
        sum(bool(schema) and schema[0] == "foxglove.PointCloud" for _, schema, _ in velodyne) >= 4
    )


def test_a_channel_whose_description_changes_leaves_whole(tmp_path):
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        for number, port in enumerate([1, 2, 3, 2]):
            addresses = {"udp_destination": f"10.0.0.1:{port}"}
            with out.channel("udp", encoding="raw", metadata=addresses) as sender:
                sender.send(b"x", number)
    for name in "a.pcap", "a.db3", "a.mcap":
        sensorloop.export(tmp_path / "a.rec", tmp_path / name)
        assert sensorloop.import_files(tmp_path / name, tmp_path / f"{name}.rec").samples == 4


@pytest.mark.parametrize("compress", [zstandard.compress, partial(bz2.compress, compresslevel=1)])
def test_compression_in_several_frames_is_read_and_a_cut_is_told(tmp_path, imported, compress):
    packed = compress(b"time_s,x\n1,2\n") + compress(b"2,3\n")
    (tmp_path / "a.csv").write_bytes(packed)
    _, report = imported(tmp_path / "a.csv")
    assert (report.samples, report.notes) == (2, [])
    assert "compression is cut off" in imported(cut(tmp_path / "a.csv", -6))[1].notes[0]
