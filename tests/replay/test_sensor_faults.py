"""Faults of ROS messages and of lidars' packets, and what else a replayed bag feeds."""

import json

import cv2
import numpy as np
import pytest

import sensorloop
from sensorloop import layouts
from tests.messages import bags, packets
from tests.messages.packets import lidar_channel, packet
from tests.processes import COMMAND, eventually, started, take
from tests.replay.playing import MS, POINTS, flagged, on, played

GREY = np.full((48, 64, 3), 100, np.uint8)
JPEG = cv2.imencode(".jpg", GREY)[1]
PICTURES = {
    "rgb": bags.image(GREY, "rgb8", padding=4),
    "rgba": bags.image(np.dstack([GREY, GREY[..., 0]]), "rgba8"),
    "yuyv": bags.image(np.full((48, 64, 2), (102, 128), np.uint8), "yuv422_yuy2", padding=4),
    "jpeg": bags.make("CompressedImage", format="jpeg", data=JPEG),
}
PEDESTRIAN = {"type": "insert_points", "position": [0, -5, 0]}


def bag_of(write, count=4, **messages):
    with write() as out:
        for name, message in messages.items():
            topic = out.channel(bags.channel_for(message, name))
            topic.send_many([bags.serialized(message)] * count, np.arange(count) * MS)
    return out.path


def by_rosbags(sample):
    return bags.store().deserialize_cdr(bytes(sample.payload), sample.info.schema.name)


def test_picture_faults_reach_into_ros_images(cluster, write):
    faults = [
        {"channel": "*", "type": "blackout", "start_ns": MS, "end_ns": 2 * MS},
        {"channel": "*", "type": "noise", "start_ns": 3 * MS},
    ]
    samples = played(cluster, bag_of(write, **PICTURES), faults=faults)
    for name in PICTURES:
        clean, black, _, noisy = (sample.array() for sample in on(name, samples))
        assert (np.array_equal(clean, GREY), black.max(), flagged(on(name, samples))) == (
            1,
            0,
            [1, 3],
        )
        assert (noisy.mean(), noisy.std()) == pytest.approx((100, 8), abs=3)
        assert by_rosbags(on(name, samples)[3]).header.frame_id == "sensor"


def test_a_mosaic_goes_black_at_its_black_level_and_noise_stops_at_white(cluster, write):
    with write() as out:
        layout = {"width": 8, "height": 8, "black_level": 65, "white_level": 1000}
        camera = out.channel("raw", encoding="bayer_rggb10p", **layout)
        camera.send_many([bytes([249] * 4 + [0xFF]) * 16] * 2, [0, MS])
    faults = [{"type": "blackout", "end_ns": MS}, {"type": "noise", "start_ns": MS}]
    black, noisy = played(cluster, out.path, faults=[f | {"channel": "raw"} for f in faults])
    assert set(black.array().ravel()) == {65}
    assert 950 < noisy.array().min() < 995 < noisy.array().max() == 1000


def test_lidar_and_imu_faults_reach_into_ros_messages(cluster, write):
    bag = bag_of(write, cloud=bags.cloud(POINTS.reshape(2, 3)), imu=bags.imu((0, 0, 9.8)))
    with write() as trace:
        readings = [bags.imu((n, 0, 0)) for n in (1, -1)]
        trace.channel(bags.channel_for(readings[0])).send_many(
            list(map(bags.serialized, readings)), [0, MS]
        )
    faults = [
        {"channel": "cloud", "type": "z_zero", "start_ns": MS, "end_ns": 2 * MS},
        {"channel": "cloud", "start_ns": 3 * MS, **PEDESTRIAN},
        {"channel": "imu", "type": "imu_noise", "trace": trace.path.name},
    ]
    samples = played(cluster, bag, faults=faults)
    clouds = [
        (by_rosbags(s).height, by_rosbags(s).width, s.array()["z"].any())
        for s in on("cloud", samples)
    ]
    assert clouds == [(2, 3, True), (2, 3, False), (2, 3, True), (1, 206, True)]
    readings = [by_rosbags(sample) for sample in on("imu", samples)]
    assert [r.linear_acceleration.x for r in readings] == pytest.approx([1, -1, 1, -1])
    assert {(r.linear_acceleration.z, r.linear_acceleration_covariance[8]) for r in readings} == {
        (9.8, 8)
    }
    with pytest.raises(sensorloop.InvalidError, match="imu holds records of accel"):
        cluster.replays.start(bag, faults=[{"channel": "imu", "type": "z_zero"}])


@pytest.fixture(params=["datagrams", "scans"])
def velodyne(request, write):
    """Two turns in a round room of 20 m."""
    payloads = [packet(n) for n in range(150)]
    with write() as out:
        if request.param == "datagrams":
            times_ns = np.arange(150) * packets.PACKET_US * 1000
            out.channel(lidar_channel(payloads[0])).send_many(payloads, times_ns)
        else:
            stamp = bags.make("builtin_interfaces/Time", sec=0, nanosec=0)
            rows = np.frombuffer(b"".join(payloads), np.uint8).reshape(2, 75, -1)
            turns = [
                [bags.make("velodyne_msgs/VelodynePacket", stamp=stamp, data=p) for p in turn]
                for turn in rows
            ]
            scans = [bags.make("velodyne_msgs/VelodyneScan", packets=turn) for turn in turns]
            lidar = out.channel(bags.channel_for(scans[0], "lidar"))
            lidar.send_many(list(map(bags.serialized, scans)), [0, 99 * MS])
    return out.path


def test_a_pedestrian_stops_a_velodyne_s_beams_and_the_packets_stay_packets(cluster, velodyne):
    samples = played(cluster, velodyne, faults=[{"channel": "lidar", **PEDESTRIAN}])
    recorded = list(sensorloop.Recording(velodyne).samples())
    assert [len(s.payload) for s in samples] == [len(s.payload) for s in recorded]
    assert flagged(samples) == [
        a.sequence for a, b in zip(samples, recorded, strict=True) if a.payload != b.payload
    ]
    points = np.concatenate([sample.array() for sample in samples])
    near = points[np.hypot(points["x"], points["y"]) < 10]
    assert (len(points), len(near)) == (150 * 384, pytest.approx(2 * 10 * 23, rel=0.15))
    assert np.hypot(near["x"] / 0.2, (near["y"] + 5) / 0.3) == pytest.approx(1, abs=0.02)
    assert 0.7 < np.abs(near["z"]).max() <= 0.9


def test_z_zero_plays_packets_as_points_after_every_other_fault(cluster, velodyne):
    faults = [{"type": "z_zero", "start_ns": 99 * MS}, PEDESTRIAN, {"type": "z_zero", "end_ns": 1}]
    samples = played(cluster, velodyne, faults=[fault | {"channel": "lidar"} for fault in faults])
    assert {sample.info.dtype for sample in samples} == {layouts.TIMED_POINT}
    assert [s.array()["z"].any() for s in samples] == [0 < s.time_ns < 99 * MS for s in samples]
    points = np.concatenate([sample.array() for sample in samples])
    assert (len(points), np.hypot(points["x"], points["y"]).min() < 5) == (150 * 384, True)


def test_z_zero_that_comes_and_goes_during_a_replay_loses_no_packet(cluster, write):
    with write() as out:
        out.channel(lidar_channel(packet(0))).send_many([packet(n) for n in range(6)], range(6))
    with cluster.subscribe("lidar") as samples:
        replay = cluster.replays.start(out.path, paused=True)
        replay.step(2)
        replay.add_fault("lidar", "z_zero")
        replay.step(2)
        replay.remove_fault()
        replay.resume()
        found = [(s.info.encoding, s.missed, s.array()["z"].any()) for s in take(samples, 6)]
    assert found == [("raw", 0, True)] * 2 + [("struct", 0, False)] * 2 + [("struct", 0, True)] * 2


def test_a_replayed_bag_s_cameras_feed_the_encoder(cluster, write):
    with write() as out:
        for name in "rgb", "jpeg":
            topic = out.channel(bags.channel_for(PICTURES[name], name))
            payloads = [
                bags.serialized(PICTURES[name]),
                b"\0\1\0\0",
                bags.serialized(PICTURES[name]),
            ]
            topic.send_many(payloads, np.arange(3) * MS)
        topic = out.channel(bags.channel_for(PICTURES["rgb"], "zoom"))
        topic.send_many([bags.serialized(bags.image(GREY[:n], "bgr8")) for n in (48, 20)], [0, MS])
    cluster.jobs.create({"name": "e", "encode": {"channels": "*"}})
    with cluster.subscribe("*/encoded") as encoded:
        cluster.replays.start(out.path)
        samples = take(encoded, 6)
    assert {(s.info.encoding, s.info.schema) for s in samples} == {("h264", None)}
    assert all(np.abs(s.array() - 100.0).max() < 4 for s in samples)
    assert [(s.sequence, s.missed) for s in on("jpeg/encoded", samples)] == [(0, 0), (2, 1)]
    assert [len(s.array()) for s in on("zoom/encoded", samples)] == [48, 20]


def test_signals_have_their_names_during_a_replay(cluster, up, write):
    with write() as out:
        out.attach("car.dbc", b'VERSION ""\nBO_ 1 M: 1 E\n SG_ S : 0|8@1+ (2,0) [0|0] "" E\n')
        out.channel("can", encoding="struct", dtype=layouts.CAN).send(
            np.array([(1, 1, 0, [21] * 8)], layouts.CAN), 0
        )
        out.channel(bags.channel_for(PICTURES["rgb"], "rgb")).send(
            bags.serialized(PICTURES["rgb"]), 0
        )
    with started(COMMAND, "echo", "-n", 2, "--json", "--address", up.address) as echo:
        eventually(lambda: cluster.channels().subscribers)
        assert on("can", played(cluster, out.path))[0].values()["M.S"] == 42
        values = {line["channel"]: line["value"] for line in map(json.loads, echo.stdout)}
    assert values["can"] == {"id": 1, "length": 1, "flags": 0, "data": "15", "M.S": 42}
    assert (values["rgb"]["header.frame_id"], values["rgb"]["data"]) == ("sensor", "9408 items")
