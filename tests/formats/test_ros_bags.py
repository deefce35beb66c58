import json
import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.interfaces import QosDurability
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import sensorloop
from sensorloop import layouts
from tests.formats.contents import cut, samples_in, skipped

WHEEL = "acme/msg/Wheel"
TIMES = [*range(100), 50, 50, 3]


def types(store):
    known = get_typestore(store)
    known.register(get_types_from_msg("std_msgs/Header header\nfloat32[] speeds", WHEEL))
    return known


ROS1, ROS2 = types(Stores.ROS1_NOETIC), types(Stores.ROS2_HUMBLE)


def wheel(number, ros1):
    known = (ROS1 if ros1 else ROS2).types
    stamp = known["builtin_interfaces/msg/Time"](number, 5)
    header = known["std_msgs/msg/Header"](*[9] * ros1, stamp, "axle")
    message = known[WHEEL](header, np.arange(number, dtype=np.float32))
    return bytes((ROS1.serialize_ros1 if ros1 else ROS2.serialize_cdr)(message, WHEEL))


def expected(ros1):
    return sorted([("/wheel0", t, wheel(n, ros1)) for n, t in enumerate(TIMES)], key=lambda m: m[1])


def write_ros1(path, compression=None):
    bag = rosbag1.Writer(path)
    if compression:
        bag.set_compression(bag.CompressionFormat[compression])
    bag.chunk_threshold = 2000
    with bag:
        # A name of seven letters makes its header as long as a message's.
        nodes = [
            bag.add_connection("/wheel0", WHEEL, typestore=ROS1, callerid=node, latching=1)
            for node in "ab"
        ]
        for number, time_ns in enumerate(TIMES):
            bag.write(nodes[number % 2], time_ns, wheel(number, True))
    return path


def write_ros2(path, storage="SQLITE3", mode="NONE"):
    bag = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    bag.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
    with bag:
        topic = bag.add_connection("/wheel0", WHEEL, typestore=ROS2)
        for number, time_ns in enumerate(TIMES):
            bag.write(topic, time_ns, wheel(number, False))
    return path


def decoded(path):
    with AnyReader([path]) as bag:
        found = {}
        for topic, time_ns, data in bag.messages():
            message = bag.deserialize(data, topic.msgtype)
            found.setdefault(topic.topic, []).append((topic, time_ns, message))
        return found


@pytest.mark.parametrize("compression", [None, "BZ2", "LZ4"])
def test_a_ros1_bag_whole_and_cut_off(tmp_path, imported, compression):
    source = write_ros1(tmp_path / "a.bag", compression)
    recording, report = imported(source)
    assert (samples_in(recording), report.notes, skipped(report)) == (expected(True), [], {})
    channel = recording.channels["/wheel0"]
    assert (channel.latched, channel.schema[:2]) == (True, ("acme/Wheel", "ros1msg"))
    size, counts = source.stat().st_size, []
    for length in 20, *range(4000, size, size // 8):
        recording, report = imported(cut(source, length))
        assert set(samples_in(recording)) <= set(expected(True))
        assert "cut off" in report.notes[0]
        counts.append(report.samples)
    assert (counts, counts[-1] > 50) == (sorted(counts), True)


def test_the_open_chunk_of_a_recorder_that_died_is_read(tmp_path, imported):
    data = write_ros1(tmp_path / "a.bag").read_bytes()
    at = data.index(b"size=") + 5
    (size,) = struct.unpack_from("<I", data, at)
    body = data.index(struct.pack("<I", size), at + 4) + 4
    active = (
        data[:at] + bytes(4) + data[at + 4 : body - 4] + bytes(4) + data[body : body + size - 3]
    )
    (tmp_path / "a.bag.active").write_bytes(active)
    found = samples_in(imported(tmp_path / "a.bag.active")[0])
    assert len(found) > 5
    assert [data for *_, data in found] == [wheel(n, True) for n in range(len(found))]


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
@pytest.mark.parametrize("mode", ["NONE", "FILE", "MESSAGE"])
def test_a_ros2_bag_however_it_is_stored(tmp_path, imported, storage, mode):
    recording, report = imported(
        write_ros2(tmp_path / "bag", storage, mode).rename(tmp_path / "bag #1?")
    )
    assert (samples_in(recording), skipped(report)) == (expected(False), {})
    assert next(recording.samples()).message().header.frame_id == "axle"


def test_a_ros2_bag_that_is_cut_off_and_has_no_metadata(tmp_path, imported):
    bag = write_ros2(tmp_path / "bag")
    (bag / "metadata.yaml").unlink()
    (bag / "bag.db3").write_bytes((bag / "bag.db3").read_bytes()[:-9000])
    recording, report = imported(bag)
    assert set() < set(samples_in(recording)) < set(expected(False))
    assert "cut off" in report.notes[0]


def test_a_missing_part_of_a_split_bag_is_reported(tmp_path, imported):
    bag = write_ros2(tmp_path / "bag")
    text = (bag / "metadata.yaml").read_text()
    (bag / "metadata.yaml").write_text(text.replace("- bag.db3", "- bag.db3\n  - b.db3\n  - c.db3"))
    shutil.copy(bag / "bag.db3", bag / "b.db3")
    _, report = imported(bag)
    assert report.channels == {"/wheel0": 2 * len(TIMES)}
    assert skipped(report) == {"files of the bag that are missing or damaged": 1}


@pytest.mark.parametrize("write", [write_ros1, write_ros2])
def test_bags_of_either_ros_leave_as_ros2(tmp_path, imported, write):
    recording, _ = imported(write(tmp_path / ("a.bag" if write is write_ros1 else "a")))
    sensorloop.export(recording, tmp_path / "odd #?" / "out")
    out = (tmp_path / "odd #?" / "out").rename(tmp_path / "out")
    with rosbag2.Reader(out) as bag:
        (topic,) = bag.connections
        assert [(c.topic, t, bytes(data)) for c, t, data in bag.messages()] == expected(False)
    assert topic.digest == ROS2.hash_rihs01(WHEEL)
    durable = [qos.durability for qos in topic.ext.offered_qos_profiles]
    assert durable == [QosDurability.TRANSIENT_LOCAL] * (write is write_ros1)
    assert imported(out)[0].channels["/wheel0"].latched == (write is write_ros1)


def test_our_own_channels_become_standard_messages(tmp_path):
    picture = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    odd = np.dtype([("Wheel Speed", "<f2", (2, 2)), ("header", "?"), ("2nd", "<i8")])
    structs = {
        "lidar": np.array([(1, 2, 3, 0.5)] * 2, layouts.POINT),
        "imu": np.array([((0, 0, 9.5), (1, 2, 3))], layouts.IMU),
        "gnss": np.array([(48, 11, 500, 7, 90)], layouts.GNSS),
        "can": np.array([(0x800, 2, 0, [1, 2, 0, 0, 0, 0, 0, 0])], layouts.CAN),
        "other": np.array([([[1, 2], [3, 4]], True, -7)], odd),
    }
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        out.channel("1st cam", encoding="rgb8", width=4, height=2).send(picture, 1_000_000_002)
        out.channel("log", encoding="json").send(b'{"a": 1}', 3)
        out.channel("bytes", encoding="raw").send(b"abc", 3)
        for kind, records in structs.items():
            out.channel(kind, encoding="struct", dtype=records.dtype, kind=kind).send(records, 2)
    assert sensorloop.export(tmp_path / "a.rec", tmp_path / "bag", format="ros2").samples == 8
    found = {topic: some[0][2] for topic, some in decoded(tmp_path / "bag").items()}
    image = found["/n1st_cam"]
    assert (image.encoding, image.step, image.header.stamp.nanosec) == ("bgr8", 12, 2)
    assert image.data.tobytes() == picture[..., ::-1].tobytes()
    assert [(f.name, f.offset, f.datatype) for f in found["/lidar"].fields][3] == (
        "intensity",
        12,
        7,
    )
    assert (found["/lidar"].width, found["/imu"].linear_acceleration.z) == (2, 9.5)
    assert (found["/gnss"].speed, found["/gnss/fix"].altitude) == (7, 500)
    assert (found["/can"].id, found["/can"].is_extended, found["/can"].dlc) == (0x800, True, 2)
    other = found["/other"]
    assert (other.wheel_speed.tolist(), other.header_2, other.field_2nd) == ([1, 2, 3, 4], True, -7)
    assert (found["/log"].data, found["/bytes"].data.tobytes()) == ('{"a": 1}', b"abc")


def test_ouster_packets_get_the_metadata_from_its_own_topic(tmp_path, imported):
    text, string = json.dumps({"beam_altitude_angles": [0]}), "std_msgs/msg/String"
    with rosbag2.Writer(tmp_path / "bag", version=9) as bag:
        for name in "/ouster/metadata", "/ouster/lidar_packets":
            data = ROS2.serialize_cdr(ROS2.types[string](text), string)
            bag.write(bag.add_connection(name, string, typestore=ROS2), 1, data)
    assert (
        imported(tmp_path / "bag")[0].channels["/ouster/lidar_packets"].metadata["ouster"] == text
    )


def test_a_message_whose_own_compression_is_damaged_is_skipped(tmp_path, imported):
    write_ros2(bag := tmp_path / "bag", mode="MESSAGE")
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as file, file:
        file.execute("UPDATE messages SET data = substr(data, 1, 12) WHERE id = 1")
    recording, report = imported(bag)
    assert samples_in(recording) == expected(False)[1:]
    assert skipped(report) == {"messages whose compression is damaged": 1}
