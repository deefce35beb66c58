import json

import cv2
import numpy as np
import pytest
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop import Calibration, Channel, Flag, Schema, layouts
from sensorloop.display.displays import displays_of
from sensorloop.formats.gnss import gnss_channel
from sensorloop.formats.osi_messages import osi_channel
from sensorloop.geometry import quaternion_to_angles, rotation_of
from sensorloop.media.video_encoder import SoftwareEncoder
from tests.messages import bags
from tests.messages.bags import samples_of
from tests.messages.packets import lidar_channel, packet

BGR = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
SIZE = {"width": 6, "height": 4}
TIME_NS = 7_000_000_009


def shown(channel, payloads, change=lambda samples: samples):
    """By topic, as samples that are decoded by the topic's schema alone."""
    displays, found = list(displays_of(channel)), {}
    samples = change(samples_of(channel, payloads))
    for display, (topic, _, data) in [
        *((d, m) for s in samples for d in displays for m in d.show(s, TIME_NS)),
        *((d, m) for d in displays for m in d.finish()),
    ]:
        assert topic in display.topics
        described = Channel(topic.name, topic.encoding, schema=topic.schema)
        found.setdefault(topic.name, []).extend(samples_of(described, [data]))
    return found


def turn(q):
    return rotation_of(quaternion_to_angles(w=q.w, x=q.x, y=q.y, z=q.z))


@pytest.mark.parametrize(
    ("fields", "payload", "schema"),
    [
        ({"encoding": "rgb8", "stride": 20, **SIZE}, bytes(range(80)), "RawImage"),
        ({"encoding": "mono16", "byte_order": "big", **SIZE}, bytes(range(48)), "RawImage"),
        ({"encoding": "mono32f", **SIZE}, np.arange(24, dtype="f4").tobytes(), "RawImage"),
        ({"encoding": "nv12", **SIZE}, bytes(range(100, 136)), "RawImage"),
        ({"encoding": "png"}, cv2.imencode(".png", BGR)[1].tobytes(), "CompressedImage"),
    ],
    ids=range(5),
)
def test_a_picture_is_shown_as_it_decodes(fields, payload, schema):
    channel = Channel("camera", **fields)
    (picture,) = shown(channel, [payload])["camera"]
    assert picture.info.schema.name == f"foxglove.{schema}"
    assert picture.message().timestamp.ToNanoseconds() == TIME_NS
    assert np.array_equal(picture.array(), samples_of(channel, [payload])[0].array())


def test_a_camera_has_its_lens_and_looks_along_its_mounting():
    lens = Calibration((1, 2, 3), (0, 0, 90), (5, 6, 3, 2), "brown-conrady", (0.1, 0.2, 0, 0))
    found = shown(
        Channel("cam", "bayer_rggb8", calibration=lens, **SIZE), [(b"\xff\0" * 3 + bytes(6)) * 2]
    )
    assert found["cam"][0].array()[1, 2].tolist() == [0, 0, 255]
    calibration, mounting = (found[f"cam/{n}"][0].message() for n in ("calibration", "mounting"))
    assert (calibration.K[:6], calibration.D) == ([5, 0, 3, 0, 6, 2], [0.1, 0.2, 0, 0, 0])
    assert (mounting.parent_frame_id, mounting.child_frame_id) == ("vehicle", calibration.frame_id)
    assert turn(mounting.rotation) == pytest.approx(np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]))


def test_video_is_held_back_from_a_gap_to_the_next_keyframe():
    encoder, planes = SoftwareEncoder("h264", 16, 16, ["qp=20"]), np.zeros((24, 16), np.uint8)
    payloads = [encoder.encode(planes, n in (0, 4))[0] for n in range(6)]

    def with_a_gap(samples):
        return [
            s._replace(flags=Flag.KEYFRAME * (n in (0, 4)), missed=n == 2)
            for n, s in enumerate(samples)
        ]

    video = [s.message() for s in shown(Channel("film", "h264"), payloads, with_a_gap)["film"]]
    assert [message.data for message in video] == payloads[:2] + payloads[4:]
    assert video[0].format == "h264"


def test_points_are_a_cloud_and_packets_one_for_each_turn():
    dtype = np.dtype([*((axis, ">f2") for axis in "xyz"), ("id", ">i8")])
    points = np.array([(1, 2, 3, 4)], dtype)
    (cloud,) = shown(Channel("odd", "struct", dtype=dtype, byte_order="big"), [points.tobytes()])[
        "odd"
    ]
    assert cloud.array().tolist() == points.tolist()
    turns = shown(lidar_channel(packet(0)), [packet(n) for n in range(120)])["lidar/points"]
    assert [len(cloud.array()) // 384 for cloud in turns] == [38, 75, 7]
    assert np.hypot(turns[1].array()["x"], turns[1].array()["y"]).max() == pytest.approx(
        20, abs=0.01
    )


def test_messages_go_as_they_are_with_a_definition():
    payload = bags.serialized(bags.imu((1, 2, 3)))
    (imu,) = shown(Channel("imu", "cdr", schema=Schema("sensor_msgs/msg/Imu")), [payload])["imu"]
    assert (imu.payload, imu.info.schema.encoding) == (payload, "ros2msg")
    assert b"MSG: geometry_msgs/Vector3" in imu.info.schema.data
    assert list(displays_of(Channel("bytes", "raw"))) == []


def test_signals_and_readings_are_json_and_fixes_are_on_the_map():
    dbc = Schema("", "dbc", b'VERSION ""\nBO_ 1 M: 1 E\n SG_ S : 0|8@1+ (2,0) [0|0] "" E\n')
    frame = np.array([(1, 1, 0, [21] * 8)], layouts.CAN).tobytes()
    found = shown(Channel("can", "struct", dtype=layouts.CAN, schema=dbc), [frame])
    assert (found["can/M"][0].message(), found["can"][0].message()["id"]) == ({"S": 42}, 1)
    assert json.loads(found["can/M"][0].info.schema.data)["properties"] == {"S": {"type": "number"}}
    fixes = np.array([(48, 11, 500, np.nan, 0), (np.nan,) * 5], layouts.GNSS).tobytes()
    found = shown(Channel("gnss", "struct", dtype=layouts.GNSS), [fixes])
    assert [s.message()["speed"] for s in found["gnss"]] == [None, None]
    body = b"GPGGA,123519,4800.000,N,01100.000,E,1,08,0.9,500.0,M,46.9,M,,"
    sentence = b"$%s*%02X\r\n" % (body, np.bitwise_xor.reduce(list(body)))
    for (fix,) in found["gnss/fix"], shown(gnss_channel("g", "nmea"), [sentence])["g/nmea/fix"]:
        assert [fix.values()[n] for n in ("latitude", "longitude", "altitude")] == [48, 11, 500]


def test_osi_s_objects_are_boxes_and_the_vehicle_moves_among_them():
    base = {
        "position": {"x": 5},
        "orientation": {"yaw": 0.5, "roll": 0.1},
        "dimension": {"length": 4},
    }
    line = {"boundary_line": [{"position": {"y": y}} for y in (1, 2)]}
    objects = {"moving_object": [{"id": {"value": 1}, "base": base}]}
    truth = GroundTruth(host_vehicle_id={"value": 1}, lane_boundary=[line] * 2, **objects)
    found = shown(osi_channel("gt", GroundTruth), [truth.SerializeToString()] * 2)
    (moving, static), (_,) = (update.message().entities for update in found["gt/scene"])
    assert (found["gt"][0].message(), moving.cubes[0].size.x) == (truth, 4)
    assert turn(moving.cubes[0].pose.orientation) == pytest.approx(rotation_of([0.1, 0, 0.5]))
    assert [[point.y for point in line.points] for line in static.lines] == [[1, 2]] * 2
    assert found["gt/vehicle"][0].message().translation.x == 5
    hostless = shown(osi_channel("gt", GroundTruth), [GroundTruth(**objects).SerializeToString()])
    assert (list(hostless), len(hostless["gt/scene"][0].message().entities[0].cubes)) == (
        ["gt", "gt/scene"],
        1,
    )
    data = SensorData(moving_object=[{"base": base}], mounting_position={"position": {"z": 2}})
    found = shown(osi_channel("radar", SensorData), [data.SerializeToString()])
    assert found["radar/scene"][0].message().entities[0].cubes[0].pose.position.x == 5
    assert found["radar/mounting"][0].message().translation.z == 2
