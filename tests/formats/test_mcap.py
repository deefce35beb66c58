import json
import random

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcap.reader import make_reader
from mcap.stream_reader import StreamReader, get_chunk_data_stream
from mcap.writer import CompressionType, IndexType, Writer
from mcap_protobuf.decoder import DecoderFactory

import sensorloop
from sensorloop import layouts
from sensorloop.formats.osi_messages import GroundTruth, osi_channel
from sensorloop.query import diff
from tests.formats.contents import cut, messages_in, samples_in, skipped

LATCHED = "- history: 3\n  depth: 0\n  reliability: 1\n  durability: 1"


def write_mcap(path, messages, **options):
    """`messages` are (topic's number, log time, sequence, payload)."""
    with path.open("wb") as file:
        out = Writer(file, **options)
        out.start()
        custom = out.register_schema("acme/msg/Wheel", "ros2msg", b"float32 speed")
        imu = out.register_schema("sensor_msgs/Imu", "ros1msg", b"")
        topics = [
            out.register_channel("/wheel", "cdr", custom, {"offered_qos_profiles": LATCHED}),
            out.register_channel("/imu", "ros1", imu),
            out.register_channel("odd[0]*", "cbor", 0, {"a": "b"}),
            out.register_channel("/wheel", "json", 0),
        ]
        for topic, time_ns, sequence, data in messages:
            out.add_message(topics[topic], time_ns, data, time_ns // 2, sequence)
        out.add_attachment(1, 2, "car.yaml", "text/yaml", b"wheels: 4")
        out.add_metadata("drive", {"driver": "A"})
        out.finish()
    return path


def many(count):
    rng = random.Random(1)
    return [(n % 4, n, n + 1, rng.randbytes(rng.choice([0, 8, 300]))) for n in range(count)]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), st.binary(max_size=3)), max_size=60),
    st.sampled_from(list(CompressionType)),
    st.booleans(),
    st.booleans(),
)
def test_import_then_export_gives_the_same_messages(
    tmp_path_factory, messages, compression, chunked, numbered
):
    """Times are equal or go backward."""
    folder = tmp_path_factory.mktemp("mcap")
    messages = [(t, ns, numbered * (7 + n), data) for n, (t, ns, data) in enumerate(messages)]
    options = {"compression": compression, "use_chunking": chunked, "chunk_size": 200}
    source = write_mcap(folder / "a.mcap", messages, **options)
    sensorloop.import_files(source, folder / "a.rec", seal=False)
    sensorloop.export(folder / "a.rec", folder / "b.mcap")
    assert messages_in(folder / "b.mcap") == messages_in(source)


def test_large_and_small_payloads_keep_their_order_and_the_index_is_right(tmp_path, imported):
    rng = random.Random(2)
    sizes = [
        rng.choice([16] * 400 + [rng.randrange(999)] * 9 + [70_000, 600_000]) for _ in range(3000)
    ]
    messages = [(rng.randrange(4), n // 50, 0, rng.randbytes(s)) for n, s in enumerate(sizes)]
    recording, _ = imported(write_mcap(tmp_path / "a.mcap", messages))
    assert [s.sequence for s in recording.samples("/imu")][:3] == [0, 1, 2]
    sensorloop.export(recording, out := tmp_path / "b.mcap")
    assert messages_in(out) == messages_in(tmp_path / "a.mcap")
    with out.open("rb") as file:
        reader = make_reader(file)
        summary = reader.get_summary()
        assert (summary.statistics.message_count, len(summary.chunk_indexes) > 1) == (3000, True)
        assert [(a.name, a.data) for a in reader.iter_attachments()] == [("car.yaml", b"wheels: 4")]
        assert [(m.name, m.metadata) for m in reader.iter_metadata()] == [
            ("drive", {"driver": "A"})
        ]

    with out.open("rb") as file:
        records = list(StreamReader(file, emit_chunks=True, validate_crcs=True).records)

    for record in records:
        if type(record).__name__ == "Chunk":
            stream, size = get_chunk_data_stream(record)
            content = stream.read(size)
        elif type(record).__name__ == "MessageIndex":
            for time_ns, at in record.records:
                assert content[at + 9 : at + 11] == record.channel_id.to_bytes(2, "little")
                assert content[at + 15 : at + 23] == time_ns.to_bytes(8, "little")


def test_names_schemas_kinds_and_latching_are_kept(tmp_path, imported):
    channels = imported(write_mcap(tmp_path / "a.mcap", many(4)))[0].channels
    assert [(c.name, c.encoding, c.kind, c.latched) for c in channels.values()] == [
        ("/wheel", "cdr", "other", True),
        ("/imu", "ros1", "imu", False),
        ("odd_0]_", "raw", "other", False),
        ("/wheel#2", "json", "other", False),
    ]
    assert channels["/wheel"].schema == ("acme/msg/Wheel", "ros2msg", b"float32 speed")


@pytest.mark.parametrize("compression", list(CompressionType))
def test_a_file_that_is_cut_off_gives_its_start(tmp_path, imported, compression):
    options = {"compression": compression, "chunk_size": 3000, "index_types": IndexType.NONE}
    source = write_mcap(tmp_path / "a.mcap", many(200), **options)
    whole, size, counts = samples_in(imported(source)[0]), source.stat().st_size, []
    for length in [0, 5, 8, 30, *range(100, size, size // 12), size - 1]:
        recording, report = imported(cut(source, length))
        found = samples_in(recording)
        assert found == whole[: len(found)]
        assert report.notes or report.skipped
        counts.append(len(found))
    assert (counts[0], counts[-1], counts) == (0, 200, sorted(counts))


def test_a_damaged_chunk_is_skipped_and_counted(tmp_path, imported):
    options = {"compression": CompressionType.NONE, "chunk_size": 3000}
    source = write_mcap(tmp_path / "a.mcap", messages := many(200), **options)
    whole = samples_in(imported(source)[0])
    victim = next(data for *_, data in messages[100:] if len(data) == 300)
    source.write_bytes(source.read_bytes().replace(victim, bytes(300)))
    recording, report = imported(source)
    assert set(samples_in(recording)) < set(whole)
    assert (report.samples > 150, list(skipped(report))) == (True, ["bytes that are damaged"])


def test_our_own_channels_leave_in_the_types_that_viewers_display(tmp_path, imported):
    picture = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    points, imu = np.ones(5, layouts.POINT), np.ones(1, layouts.IMU)
    truth = GroundTruth(moving_object=[{"id": {"value": 1}, "base": {"dimension": {"length": 4}}}])
    truth.host_vehicle_id.value = 1
    jpeg = cv2.imencode(".jpg", picture)[1].tobytes()
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        for clock in "internal", "simulation":
            out.relate_clock(clock, 0, 0)
        out.channel("raw", encoding="bgr8", width=4, height=2).send(picture, -5)
        out.channel("jpeg", encoding="jpeg").send(jpeg, 1)
        out.channel("lidar", encoding="struct", dtype=layouts.POINT, kind="lidar").send(points, 2)
        out.channel("imu", encoding="struct", dtype=layouts.IMU, kind="imu").send(imu, 3)
        out.channel(osi_channel("osi", GroundTruth)).send(truth.SerializeToString(), 4)
    report = sensorloop.export(tmp_path / "a.rec", tmp_path / "a.mcap")
    assert report.notes == ["times start before 0, so they are 5 ns later"]
    with (tmp_path / "a.mcap").open("rb") as file:
        reader = make_reader(file, decoder_factories=[DecoderFactory()])
        topics = ["raw", "jpeg", "lidar", "osi", "osi/scene"]
        found = {c.topic: (s.name, m) for s, c, _, m in reader.iter_decoded_messages(topics)}
    assert [found[topic][0] for topic in topics] == [
        *("foxglove.RawImage", "foxglove.CompressedImage", "foxglove.PointCloud"),
        *("osi3.GroundTruth", "foxglove.SceneUpdate"),
    ]
    assert [found[t][1].data for t in topics[:3]] == [picture.tobytes(), jpeg, points.tobytes()]
    back, _ = imported(tmp_path / "a.mcap")
    assert back.channels["imu"] == sensorloop.Recording(tmp_path / "a.rec").channels["imu"]
    assert json.loads(samples_in(back, "imu/view")[0][2]) == {"accel": [1] * 3, "gyro": [1] * 3}
    assert np.array_equal(next(back.samples("raw")).array(), picture)
    sensorloop.export(tmp_path / "a.rec", tmp_path / "b.mcap", extra_topics=False)
    assert len(messages_in(tmp_path / "b.mcap")) == 5


def test_all_topics_come_back_on_their_channels_clock(tmp_path, imported):
    timing = {"clock": "simulation", "simulated": True, "rate_hz": 20}
    timing["calibration"] = mounting = sensorloop.Calibration(position=(1.0, 2.0, 3.0))
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        out.channel("camera", encoding="mono8", width=2, height=2, **timing).send(bytes(4), 1)
        for name, dtype in ("radar", layouts.POINT), ("imu", layouts.IMU):
            channel = out.channel(name, encoding="struct", kind=name, dtype=dtype, **timing)
            channel.send(np.ones(1, dtype), 1)
    sensorloop.export(tmp_path / "a.rec", tmp_path / "a.mcap")
    back, _ = imported(tmp_path / "a.mcap")
    assert {(c.clock, c.simulated) for c in back.channels.values()} == {("simulation", True)}
    assert {name: (c.kind, c.rate_hz) for name, c in back.channels.items()} == {
        **{name: (name, 20) for name in ("camera", "radar", "imu")},
        **{f"{name}/mounting": ("other", 0) for name in ("camera", "radar", "imu")},
        "imu/view": ("imu", 0),
    }
    assert [back.channels[name].calibration for name in ("camera", "radar")] == [mounting] * 2
    assert diff(tmp_path / "a.rec", back, common=True).first is None


def test_each_record_is_shown_at_its_samples_time(tmp_path):
    records = np.array([(1, 0.5), (2, np.nan), (3, -1)], [("n", "i4"), ("x", "f8")])
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        payloads = [records[:2].tobytes(), b"", records[2:].tobytes()]
        out.channel("a", encoding="struct", dtype=records.dtype).send_many(payloads, [10, 20, 30])
    sensorloop.export(tmp_path / "a.rec", tmp_path / "a.mcap")
    with (tmp_path / "a.mcap").open("rb") as file:
        found = [m for _, _, m in make_reader(file).iter_messages(["a/view"])]
    assert [(m.log_time, json.loads(m.data)) for m in found] == [
        (10, {"n": 1, "x": 0.5}),
        (10, {"n": 2, "x": None}),
        (30, {"n": 3, "x": -1}),
    ]


def test_odd_topics_stay_apart_and_get_their_names_back(tmp_path, imported):
    topics = [("a#1", "json"), ("", "json"), ("b*", "json"), ("b?", "json")]
    with (source := tmp_path / "a.mcap").open("wb") as file:
        out = Writer(file)
        out.start()
        for number, topic in enumerate([*topics, ("c", "cbor"), ("c", "msgpack")]):
            out.add_message(out.register_channel(*topic, 0), number, b"1", number)
        out.finish()
    sensorloop.export(imported(source)[0], tmp_path / "b.mcap")
    assert messages_in(tmp_path / "b.mcap") == messages_in(source)


def test_what_follows_the_end_is_counted_and_an_unknown_compression_refused(tmp_path, imported):
    data = (source := write_mcap(tmp_path / "a.mcap", many(4))).read_bytes()
    source.write_bytes(data * 2)
    assert skipped(imported(source)[1]) == {"bytes after the file's end": len(data)}
    source.write_bytes(data.replace(b"zstd", b"lzma"))
    with pytest.raises(sensorloop.InvalidError, match="compressed with lzma"):
        imported(source)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([[0, 1, 3], [0, 1], [0], [0, 2]], [0, 1, 3, 4, 5, 6, 7, 9]),
        ([[1, 2], [1, 2]], [1, 2, 3, 4]),
        ([[7, 8], [20, 21], [0, 0]], [7, 8, 20, 21, 22, 23]),
    ],
)
def test_sequence_numbers_go_on_through_the_parts_of_a_file(tmp_path, imported, parts, expected):
    (folder := tmp_path / "split").mkdir()
    for n, numbers in enumerate(parts):
        write_mcap(folder / f"{n}.mcap", [(1, n, number, b"") for number in numbers])
    assert [sample.sequence for sample in imported(folder)[0].samples()] == expected
