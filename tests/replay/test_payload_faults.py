import av
import cantools
import cv2
import numpy as np
import pytest
import zstandard
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_object_pb2 import MovingObject
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

import sensorloop
from sensorloop import Schema, layouts
from sensorloop.media.encode import to_exr
from sensorloop.media.video_encoder import SoftwareEncoder, tagged
from tests.processes import take
from tests.replay.playing import MS, POINTS, essence, flagged, on, played, to_the_end

DBC = """VERSION ""
BU_: ECU
BO_ 256 MOTION: 8 ECU
 SG_ SPEED : 7|12@0+ (0.1,0) [0|409.5] "km/h" ECU
 SG_ YAW : 18|10@1- (0.5,0) [0|0] "°/s" ECU
 SG_ COUNT : 56|8@1+ (1,0) [0|255] "" ECU
BO_ 2147483904 MUXED: 8 ECU
 SG_ PAGE M : 0|8@1+ (1,0) [0|0] "" ECU
 SG_ FRONT m1 : 8|8@1+ (1,0) [0|0] "" ECU
 SG_ REAR m2 : 8|8@1+ (1,0) [0|0] "" ECU
 SG_ COUNT : 56|8@1+ (1,0) [0|255] "" ECU
"""
GREY = np.full((120, 160, 3), 100, np.uint8)
SIZE = {"width": 160, "height": 120}
PICTURES = {
    "bgr8": ({**SIZE, "stride": 500}, GREY),
    "bgra8": (SIZE, np.dstack([GREY, GREY[..., 0]])),
    "nv12": (SIZE, np.vstack([GREY[..., 0], np.full((60, 160), 128, np.uint8)])),
    "mono16": ({**SIZE, "byte_order": "big"}, GREY[..., 0].astype(np.uint16)),
    "mono32f": (SIZE, GREY[..., 0].astype(np.float32)),
    "zstd": ({**SIZE, "pixel_format": "rgb8"}, zstandard.compress(GREY.tobytes())),
    "png": ({}, cv2.imencode(".png", GREY)[1].tobytes()),
    "jpeg": ({}, cv2.imencode(".jpg", GREY)[1].tobytes()),
    "exr": ({}, to_exr(GREY[..., 0].astype(np.float32))),
}


def with_fault(cluster, recording, channel, kind, **fields):
    return played(
        cluster, recording, channel, faults=[{"channel": channel, "type": kind, **fields}]
    )


def test_z_zero_flattens_the_cloud_and_changes_nothing_else(cluster, drive):
    samples = with_fault(cluster, drive, "lidar0", "z_zero", start_s=0.5)
    flat = POINTS.copy()
    flat["z"] = 0
    assert [s.array().tolist() for s in samples] == [POINTS.tolist()] * 5 + [flat.tolist()] * 5
    assert flagged(samples) == [5, 6, 7, 8, 9]


def test_a_pedestrian_appears_and_walks_with_the_side_that_faces_the_lidar(cluster, drive):
    fields = {"position": [12, -3, -0.7], "velocity": [0, 1.5, 0], "start_s": 0.402}
    samples = with_fault(cluster, drive, "lidar0", "insert_points", **fields)
    assert [len(s.array()) for s in samples] == [6] * 4 + [206] * 6
    for n, sample in enumerate(samples[4:]):
        old, new = np.split(sample.array(), [6])
        x, y = new["x"] - 12, new["y"] + 3 - 0.15 * n
        assert old.tolist() == POINTS.tolist()
        assert np.hypot(x / 0.2, y / 0.3) == pytest.approx(1, abs=1e-4)
        assert (x.mean() < -0.1, set(new["intensity"])) == (True, {0.5})
        assert (new["z"].min(), new["z"].max()) == pytest.approx((-1.6, 0.2), abs=0.06)


def test_blackout_and_noise_work_on_every_picture_that_stands_alone(cluster, write):
    with write() as out:
        for encoding, (layout, picture) in PICTURES.items():
            camera = out.channel(encoding, encoding=encoding, **layout)
            for n in range(4):
                camera.send(picture, time_ns=n * MS)
    faults = [
        {"channel": "*", "type": "blackout", "start_ns": MS, "end_ns": 2 * MS},
        {"channel": "*", "type": "noise", "start_ns": 2 * MS, "sigma": 8},
    ]
    samples = played(cluster, out.path, faults=faults)
    for encoding in PICTURES:
        clean, black, noisy, other = (s.array().astype(float) for s in on(encoding, samples))
        assert (np.ptp(clean), black.max(), flagged(on(encoding, samples))) == (0, 0, [1, 2, 3])
        assert (noisy - clean).mean() == pytest.approx(0, abs=1)
        assert noisy.std() == pytest.approx(8, rel=1.3 if encoding in ("jpeg", "nv12") else 0.05)
        assert abs(np.corrcoef(noisy.ravel(), other.ravel())[0, 1]) < 0.1 < noisy.std()
    assert {bytes(s.payload[3::4]) for s in on("bgra8", samples)} == {b"d" * 160 * 120}


@pytest.mark.parametrize("kind", ["duplicate", "reorder"])
def test_video_refuses_what_would_spoil_the_pictures_after_it(cluster, write, kind):
    with write() as out:
        out.channel("film", encoding="h264").send(b"", time_ns=0)
    with pytest.raises(sensorloop.InvalidError, match="film holds h264"):
        cluster.replays.start(out.path, faults=[{"channel": "film", "type": kind}])


@pytest.fixture(params=["h264", "hevc"])
def video(request, cluster, write):
    """From the encoder: 30 pictures of an odd size, each of one colour, a keyframe every ten."""
    settings = {"profile": "scene", "codec": request.param, "gop": 10}
    cluster.jobs.create({"name": "e", "encode": {"channels": "camera", "settings": settings}})
    with write() as out, cluster.subscribe("camera/encoded") as encoded:
        camera = cluster.publisher("camera", encoding="bgr8", width=65, height=47)
        for n in range(30):
            camera.send(np.full((47, 65, 3), (60 + 5 * n, 90, 120), np.uint8), time_ns=n * MS)
        samples = take(encoded, 30)
        film = out.channel(samples[0].info, name="film")
        for sample in samples:
            film.send(sample.payload, sample.time_ns, flags=sample.flags)
    cluster.jobs.stop("e")
    return out.path


def test_video_is_encoded_anew_from_a_fault_to_the_next_keyframe(cluster, video):
    faults = [
        {"channel": "film", "type": kind, "start_ns": start * MS, "end_ns": end * MS}
        for kind, start, end in (("blackout", 3, 5), ("noise", 7, 9), ("freeze", 9, 13))
    ]
    samples = played(cluster, video, "film", faults=faults)
    assert flagged(samples) == list(range(3, 20))
    shown = [*range(9), *[8] * 4, *range(13, 30)]
    for n, sample in enumerate(samples):
        colour = (0, 0, 0) if n in (3, 4) else (60 + 5 * shown[n], 90, 120)
        assert sample.array().shape == (47, 65, 3)
        assert sample.array().mean(axis=(0, 1)) == pytest.approx(colour, abs=7)
        assert (sample.array()[..., 1].std() > 3) == (7 <= n < 13)
    assert essence(played(cluster, video, "film", faults=faults, rate=1)) == essence(samples)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize(
    ("matrix", "levels", "tags"),
    [("bt709", "limited", (1, 1)), ("bt601", "full", (6, 2)), ("bt709", "full", (1, 2))],
)
def test_altered_video_keeps_the_colours_that_its_channel_declares(
    cluster, write, codec, matrix, levels, tags
):
    yuv = (90, 100, 180)
    planes = np.repeat(np.array(yuv, np.uint8), [64 * 48, 32 * 24, 32 * 24]).reshape(-1, 64)
    encoder = SoftwareEncoder(codec, 64, 48, ["qp=10"])
    with write() as out:
        film = out.channel("film", encoding=codec, color_matrix=matrix, color_range=levels)
        bare = out.channel(film.channel, name="bare")
        for n in range(4):
            packet, keyframe = encoder.encode(planes, keyframe=not n)
            film.send(
                packet if n else tagged(packet, codec, matrix, levels), n * MS, flags=keyframe
            )
            bare.send(packet, n * MS, flags=keyframe)
    samples = with_fault(cluster, out.path, "film", "freeze", start_ns=2 * MS)
    untagged = next(sensorloop.Recording(out.path).samples("bare"))
    assert np.array_equal(untagged.array(), samples[0].array())
    assert flagged(samples) == [2, 3]
    decoder = av.CodecContext.create(codec, "r")
    frames = [f for s in samples for f in decoder.decode(av.Packet(bytes(s.payload)))]
    for frame in frames + decoder.decode(None):
        assert [bytes(plane)[0] for plane in frame.planes] == pytest.approx(yuv, abs=2)
        assert (frame.colorspace, frame.color_range) == tags
    assert samples[3].array()[0, 0] == pytest.approx(samples[0].array()[0, 0].tolist(), abs=3)


def test_a_blackout_between_two_keyframes_begins_at_once(cluster, video):
    samples = cluster.subscribe("film")
    replay = cluster.replays.start(video, paused=True)
    replay.step(2)
    replay.add_fault("film", "blackout")
    replay.step(2)
    replay.remove_fault()
    replay.resume()
    assert [n for n, s in enumerate(to_the_end(samples)) if not s.array().any()] == [*range(2, 10)]


@pytest.fixture
def can_drive(write):
    frames = np.zeros(40, layouts.CAN)
    frames["id"], frames["length"] = [256, 256, 256, 257] * 10, 8
    frames["flags"] = [0, layouts.CanFlag.EXTENDED, layouts.CanFlag.EXTENDED, 0] * 10
    frames["data"] = np.random.default_rng(0).integers(0, 256, (40, 8))
    frames["data"][1::4, 0], frames["data"][2::4, 0] = 1, 2
    with write() as out:
        out.attach("car.dbc", DBC.encode("cp1252"))
        can = out.channel("can", encoding="struct", dtype=layouts.CAN)
        can.send_many(frames, np.arange(40))
    return out.path, frames


@pytest.mark.parametrize(
    ("signal", "value", "first"), [("SPEED", 88.8, 0), ("MOTION.YAW", -3.5, 0), ("REAR", 7, 2)]
)
def test_a_can_signal_is_forced_and_every_other_keeps_its_value(
    cluster, can_drive, signal, value, first
):
    path, frames = can_drive
    samples = with_fault(cluster, path, "can", "can_signal", signal=signal, value=value)
    assert flagged(samples) == list(range(first, 40, 4))
    message = cantools.database.load_string(DBC, "dbc").messages[bool(first)]
    for sample, frame in zip(samples, frames, strict=True):
        before, after = frame["data"].tobytes(), sample.array()["data"].tobytes()
        if sample.flags:
            forced = {signal.rpartition(".")[2]: pytest.approx(value)}
            assert message.decode(after) == message.decode(before) | forced
            assert after[4:] == before[4:]
        else:
            assert after == before


def test_a_can_fault_names_what_is_wrong(cluster, up, can_drive, tmp_path):
    (up.data / "junk.dbc").write_text("BO_ what")
    (tmp_path / "outside.dbc").write_text(DBC)
    replay = cluster.replays.start(can_drive[0], paused=True)
    for fields, message in (
        ({"signal": "COUNT"}, "one of MOTION.COUNT, MUXED.COUNT"),
        ({"signal": "RPM"}, "no signal 'RPM'"),
        ({"signal": "YAW", "value": 256}, "from -256 to 255.5"),
        ({"dbc": "junk.dbc"}, "junk.dbc is no DBC"),
        ({"dbc": "none.dbc"}, "no DBC 'none.dbc'"),
        ({"dbc": str(tmp_path / "outside.dbc")}, "outside the data folder"),
    ):
        with pytest.raises(sensorloop.Error, match=message):
            replay.add_fault("can", "can_signal", **{"signal": "SPEED", "value": 1, **fields})


def test_a_wheel_speed_is_forced_in_a_real_cars_frames(cluster, up, write, real_data):
    folder, dbc = real_data / "comma2k19_rav4/CAN/raw_can", real_data / "can/dbc/_toyota_2017.dbc"
    times, ids, data = (np.load(folder / f"{name}.npy")[:9000] for name in ("t", "address", "data"))
    frames = np.zeros(len(ids), layouts.CAN)
    frames["id"], frames["length"], frames["data"] = ids, 8, data.view(np.uint8).reshape(-1, 8)
    with write() as out:
        can = out.channel("can", encoding="struct", dtype=layouts.CAN)
        can.send_many(frames, np.rint(times * 1e9).astype(np.int64))
    (up.data / "toyota.dbc").write_bytes(dbc.read_bytes())
    fields = {"dbc": "toyota.dbc", "signal": "WHEEL_SPEED_FL", "value": 0}
    samples = with_fault(cluster, out.path, "can", "can_signal", **fields)
    wheels = cantools.database.load_file(dbc, strict=False).get_message_by_name("WHEEL_SPEEDS")
    assert sorted(flagged(samples)) == np.flatnonzero(ids == wheels.frame_id).tolist() != []
    for sample in samples:
        if sample.flags:
            before = wheels.decode(frames["data"][sample.sequence].tobytes())
            after = wheels.decode(sample.array()["data"].tobytes())
            assert before["WHEEL_SPEED_FL"] > 20
            assert after == before | {"WHEEL_SPEED_FL": pytest.approx(0, abs=1e-9)}


def test_an_osi_object_is_removed_and_another_added(cluster, write):
    objects = {"moving_object": [{"id": {"value": n}} for n in (0, 7)]}
    detections = [{"header": {"ground_truth_id": [{"value": n}]}} for n in (0, 7)]
    messages = {
        "truth": GroundTruth(**objects),
        "view": SensorView(global_ground_truth=objects),
        "data": SensorData(moving_object=detections),
    }
    with write() as out:
        for name, message in messages.items():
            osi = out.channel(
                name, encoding="protobuf", schema=Schema(message.DESCRIPTOR.full_name)
            )
            osi.send_many([message.SerializeToString()] * 2 + [b"\xff"], [0, 500 * MS, 600 * MS])
    car = {"object_type": "vehicle", "object_id": 9, "position": [30, 0, 1], "velocity": [0, 2, 0]}
    faults = [
        {"channel": "*", "type": "remove_object", "object_id": 0},
        {"channel": "*", "type": "add_object", **car},
    ]
    samples = played(cluster, out.path, faults=faults)
    for name, message in messages.items():
        assert flagged(on(name, samples)) == [0, 1]
        scene = type(message).FromString(on(name, samples)[1].payload)
        kept, added = (scene.global_ground_truth if name == "view" else scene).moving_object
        base = added.base
        assert (base.position.x, base.position.y, base.dimension.length) == (30, 1, 4.5)
        if name == "data":
            ids = kept.header.ground_truth_id[0].value, added.header.tracking_id.value
            assert (*ids, added.candidate[0].type) == (7, 9, MovingObject.TYPE_VEHICLE)
        else:
            assert (kept.id.value, added.id.value, added.type) == (7, 9, MovingObject.TYPE_VEHICLE)


def imu_recording(write, accel, period_ns):
    readings = np.zeros(len(accel), layouts.IMU)
    readings["accel"] = accel
    with write() as out:
        imu = out.channel("imu", encoding="struct", dtype=layouts.IMU)
        imu.send_many(readings, np.arange(len(accel)) * period_ns)
    return out.path


def test_a_noise_trace_is_laid_over_an_imu_without_its_mean_and_repeats(cluster, write):
    trace = imu_recording(write, [[1, 0, 9.75], [-1, 0, 10.25]], 10 * MS)
    calm = imu_recording(write, [[0, 0, 5]] * 8, 5 * MS)
    samples = with_fault(cluster, calm, "imu", "imu_noise", trace=trace.name, gain=2)
    readings = np.concatenate([sample.array() for sample in samples])
    expected = [[2, 0, 4.5], [0, 0, 5], [-2, 0, 5.5], [0, 0, 5]] * 2
    assert readings["accel"] == pytest.approx(np.array(expected), abs=1e-5)
    assert not readings["gyro"].any()


def test_a_spectrum_gives_noise_of_that_density_in_that_band(cluster, write):
    calm = imu_recording(write, np.zeros((4000, 3)), MS)
    band = [{"hz": 50, "density": 0.02}, {"hz": 150, "density": 0.02}]
    samples = with_fault(cluster, calm, "imu", "imu_noise", spectrum=band, field="gyro")
    noise = np.concatenate([sample.array()["gyro"] for sample in samples])
    assert noise.std(axis=0) == pytest.approx([0.02 * 100**0.5] * 3, rel=0.1)
    power, hz = np.abs(np.fft.rfft(noise, axis=0)) ** 2, np.fft.rfftfreq(4000, 1e-3)
    assert power[(hz > 48) & (hz < 152)].sum() > 0.99 * power.sum()
    assert abs(np.corrcoef(noise.T)[0, 1]) < 0.15
