import sqlite3
from contextlib import closing

import numpy as np
import pytest
import velodyne_decoder

import sensorloop
from sensorloop import Channel, DecodeError, InvalidError, Schema
from sensorloop.lidar.packets import lidar_of
from sensorloop.lidar.streams import udp_channel
from tests.messages import packets
from tests.messages.bags import samples_of, store
from tests.messages.packets import datagrams, lidar_channel, packet

HOUR_NS = 3600 * 10**9
OUSTER = "pcap/ouster/OS-0-32-U1_v2.2.0_1024x10"


def xyz(points):
    return np.column_stack([points[axis] for axis in "xyz"])


def wall(origins, directions):
    """At x = 1.5 m."""
    with np.errstate(divide="ignore"):
        return np.where(directions[:, 0] > 0.2, (1.5 - origins[:, 0]) / directions[:, 0], np.nan)


@pytest.fixture
def ouster(real_data):
    pytest.importorskip("ouster.sdk.core", reason="pip install --no-deps ouster-sdk")
    payloads, times_ns = datagrams(real_data / f"{OUSTER}.pcap", 7502)
    metadata = (real_data / f"{OUSTER}.json").read_text()
    return samples_of(lidar_channel(payloads[0], ouster=metadata), payloads, times_ns)


def test_a_stream_is_described_by_its_first_datagram():
    def described(first, port, ouster=""):
        channel = udp_channel("udp", first, "127.0.0.1:1", f"127.0.0.1:{port}", ouster)
        return channel.kind, channel.metadata.get("packets"), "ouster" in channel.metadata

    json = (
        '{"beam_intrinsics": {"beam_altitude_angles": []}, "config_params": {"udp_port_lidar": 9}}'
    )
    assert described(packet(0), 5) == ("lidar", "velodyne", False)
    assert described(bytes(1206), 2368) == described(bytes(48), 9, json) == ("other", None, False)
    assert described(bytes(8448), 9, json) == ("lidar", "ouster", True)
    assert described(bytes(8448), 7502) == ("lidar", "ouster", False)
    with pytest.raises(InvalidError, match="not an Ouster sensor's metadata"):
        described(bytes(8448), 9, "[]")


def test_a_real_capture_has_the_library_s_points_with_the_packets_own_times(real_data):
    path = real_data / "pcap/velodyne/sample_velodyne_vlp16_gps.pcap"
    scans = list(velodyne_decoder.read_pcap(str(path), as_pcl_structs=True))
    payloads, times_ns = datagrams(path, 2368)
    samples = samples_of(lidar_channel(payloads[0]), payloads, times_ns)
    sweeps = list(sensorloop.sweeps(samples))
    assert 4 <= len(sweeps) <= 5
    seconds = np.concatenate([stamp.device + scan["time"].astype(float) for stamp, scan in scans])
    for clouds in samples, sweeps:
        points = np.concatenate([cloud.array() for cloud in clouds])
        assert len(points) == 73486
        assert np.array_equal(xyz(points), np.concatenate([xyz(scan) for _, scan in scans]))
        assert np.abs(points["time_ns"] / 1e9 - seconds).max() < 1e-6
        assert 0.3 < points["intensity"].max() <= 1


def test_packets_in_a_real_bag_without_definitions_decode(real_data):
    (path,) = (real_data / "ros2/nebula_vlp16").glob("*.db3")
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as bag:
        time_ns, payload = bag.execute("select timestamp, data from messages").fetchone()
    name = "velodyne_msgs/msg/VelodyneScan"
    (sample,) = samples_of(
        Channel("scan", "cdr", schema=Schema(name, "ros2msg")), [payload], time_ns
    )
    sent = [
        velodyne_decoder.VelodynePacket(0, p.data)
        for p in store().deserialize_cdr(payload, name).packets
    ]
    _, expected = velodyne_decoder.ScanDecoder().decode(velodyne_decoder.PacketVector(sent), True)
    assert np.array_equal(xyz(sample.array()), xyz(expected))
    assert np.ptp(sample.array()["time_ns"]) == pytest.approx(1e8, rel=0.02)


def test_times_go_on_across_the_top_of_the_hour():
    payloads = [packet(n, start_us=3_599_999_000) for n in range(3)]
    samples = samples_of(lidar_channel(payloads[0]), payloads, 500_000 * HOUR_NS + 9)
    expected = [500_000 * HOUR_NS + 1000 * (n * packets.PACKET_US - 1000) for n in range(3)]
    assert [sample.array()["time_ns"][0] for sample in samples] == expected
    (sweep,) = sensorloop.sweeps(samples)
    assert np.abs(sweep.array()["time_ns"][::384] - expected).max() <= 1


def test_an_alpha_prime_s_packet_decodes_the_same_whichever_came_before():
    payloads = [packet(n, 60_000, model=packets.ALPHA_PRIME) for n in range(40)]
    samples = samples_of(lidar_channel(payloads[0]), payloads)
    vector = velodyne_decoder.PacketVector(
        [velodyne_decoder.VelodynePacket(0, p) for p in payloads]
    )
    config = velodyne_decoder.Config(max_range=300)
    expected = xyz(velodyne_decoder.ScanDecoder(config).decode(vector, True)[1]).reshape(40, -1, 3)
    for n in 3, 39, 39, 20, 21:
        assert np.array_equal(xyz(samples[n].array()), expected[n])


@pytest.mark.parametrize(
    ("mode", "model"),
    [
        (packets.STRONGEST, packets.VLP16),
        (packets.DUAL, packets.VLP16),
        (packets.STRONGEST, packets.ALPHA_PRIME),
    ],
)
@pytest.mark.parametrize("units", [0, 10_000])
def test_an_obstacle_stops_the_beams_of_a_velodyne(mode, model, units):
    lidar = lidar_of(lidar_channel(packet(0)), "velodyne")
    points = lidar.points([lidar.obstructed(memoryview(packet(2, units, mode, model)), wall)], 0)
    assert len(points) == (192 if mode == packets.DUAL else 384)
    assert np.abs(points["x"] - 1.5).max() < 0.003
    assert lidar.obstructed(memoryview(packet(2, 200, mode, model)), wall) is None


@pytest.mark.parametrize(
    ("payload", "cause"),
    [(packet(0)[:-1], "1205 bytes are no Velodyne"), (packet(0, model=0x23), "metadata `model`")],
    ids=["short", "ambiguous"],
)
def test_what_is_no_known_packet_is_refused(payload, cause):
    with pytest.raises(DecodeError, match=f"lidar: .*{cause}"):
        samples_of(lidar_channel(packet(0)), [payload])[0].array()


def test_a_model_can_be_named():
    channel = lidar_channel(packet(0), metadata={"model": "VLP32B"})
    assert len(samples_of(channel, [packet(0, model=0x23)])[0].array()) == 384


def test_ouster_s_packets_have_the_points_of_its_own_frames(ouster):
    from ouster.sdk import core

    info = core.SensorInfo(ouster[0].info.metadata["ouster"])
    frame, batcher = core.LidarFrame(info), core.FrameBatcher(info)
    for sample in ouster:
        (one := core.LidarPacket(core.PacketFormat(info))).buf[:] = sample.payload
        batcher.batch(one, frame)
    (sweep,) = sensorloop.sweeps(ouster)
    points = sweep.array()
    assert np.array_equal(xyz(points), np.concatenate([xyz(sample.array()) for sample in ouster]))
    for number, name in (1, "RANGE"), (2, "RANGE2"):
        ours, seen = points[points["return_type"] == number], frame.field(name).T != 0
        expected = core.XYZLut(info)(frame.field(name)).transpose(1, 0, 2)[seen]
        assert np.abs(xyz(ours) - expected).max() < 1e-4
        assert np.array_equal(ours["time_ns"], frame.timestamp[np.nonzero(seen)[0]])


def test_an_obstacle_stops_the_beams_of_an_ouster(ouster):
    lidar = lidar_of(ouster[0].info, "ouster")
    altered = [lidar.obstructed(sample.payload, wall) or sample.payload for sample in ouster]
    before, after = (lidar.points(each, 0) for each in ([s.payload for s in ouster], altered))

    def ahead(points):
        return points["x"][points["x"] > 0.3 * np.linalg.norm(xyz(points), axis=1)]

    assert ahead(after).max() == pytest.approx(1.5, abs=0.005)
    assert ahead(before).max() > 3
    assert after[after["x"] < 0].tolist() == before[before["x"] < 0].tolist()
    with pytest.raises(DecodeError, match="without the sensor's JSON"):
        samples_of(lidar_channel(ouster[0].payload), [ouster[0].payload])[0].array()
