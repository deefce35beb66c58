"""Overlays, against OpenCV's projection and the simulator's own pictures."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from osi3.osi_sensordata_pb2 import SensorData

import sensorloop
from sensorloop import Calibration, Flag, Recording, Writer, layouts
from sensorloop.display.overlay import Overlay, overlaid
from sensorloop.display.overlay.projection import Projection
from sensorloop.formats.osi_messages import osi_channel
from sensorloop_osi.session import Session
from sensorloop_sim.highway import Highway
from sensorloop_sim.scene import Label
from sensorloop_sim.simulator import Simulator
from tests.messages import bags, packets
from tests.processes import failure, run

MS = 10**6
WIDTH, HEIGHT = 320, 240
INTRINSICS = (200, 210, 161.3, 118.6)
MATRIX = np.array([[200, 0, 161.3], [0, 210, 118.6], [0, 0, 1]])
LENSES = [
    ("", ()),
    ("brown-conrady", (-0.28, 0.09, 0.002, -0.001, -0.005)),
    ("rational", (0.4, -0.1, 0.002, 0.001, 0.01, 0.7, -0.05, 0.02)),
    ("rational", (0.1, 0, 0, 0, 0, 0, 0, 0, 0.01, -0.002, 0.005, 0.001, 0.03, -0.02)),
    ("fisheye", (0.05, -0.01, 0.003, -0.001)),
]
AT_THE_ORIGIN = Calibration((0, 0, 0))


def projection(model="", distortion=(), intrinsics=INTRINSICS):
    return Projection(Calibration((), (), intrinsics, model, distortion), WIDTH, HEIGHT)


def by_opencv(points, model="", distortion=()):
    optical = (points[:, [1, 2, 0]] * (-1, -1, 1)).reshape(-1, 1, 3).copy()
    project = cv2.fisheye.projectPoints if model == "fisheye" else cv2.projectPoints
    terms = np.array(distortion or [0] * 4, float)
    return project(optical, np.zeros(3), np.zeros(3), MATRIX, terms)[0][:, 0]


def points(*rows):
    return np.array([(*row, 0) for row in rows], layouts.POINT)


def camera(out, times_ms=(0,), **fields):
    fields = {"calibration": Calibration((0, 0, 0), (), INTRINSICS), **fields}
    sender = out.channel("camera", encoding="bgr8", width=WIDTH, height=HEIGHT, **fields)
    for ms in times_ms:
        sender.send(np.zeros((HEIGHT, WIDTH, 3), np.uint8), time_ns=ms * MS)


def lidar(out, name="lidar", calibration=AT_THE_ORIGIN, **fields):
    layout = {"encoding": "struct", "dtype": layouts.POINT}
    return out.channel(name, calibration=calibration, **layout, **fields)


def centre(picture):
    """Of all that is drawn on a black picture; None if nothing is."""
    rows, columns = np.nonzero(picture.any(axis=2))
    return pytest.approx((columns.mean(), rows.mean()), abs=0.6) if len(rows) else None


def pictures(path, times_ms=(0,), name="camera", patterns="*"):
    with Recording(path) as rec:
        return [p for _, p in overlaid(rec, name, [ms * MS for ms in times_ms], patterns)]


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """The simulator's sensors, and an ideal OSI sensor that is mounted askew."""
    path, simulator = tmp_path_factory.mktemp("overlay") / "drive.rec", Simulator(seed=1)
    mount = {"position": [3.5, 0.4, 0.3], "orientation_deg": [5, -3, 20]}
    session = Session({"sensors": [{"name": "all", "range": 250, "fov_deg": [180, 90], **mount}]})
    with Writer(path, seal=False) as out:
        senders = {name: out.channel(channel) for name, channel in simulator.channels.items()}
        found = out.channel(osi_channel("found", SensorData))
        for step in simulator.run(islice(Highway(1), 3)):
            for name, time_ns, payload in step.readings:
                senders[name].send(payload, time_ns=time_ns)
                for measurement in session.sense(payload) if name == "truth" else ():
                    found.send(measurement.data, time_ns=time_ns)
    return path


def drawn_on(path, name, pattern):
    """The first frame, and where the overlay changes it."""
    with Recording(path) as rec:
        frame = next(rec.samples(name))
        return frame.array(), (Overlay(rec, pattern).picture(frame) != frame.array()).any(axis=2)


@pytest.mark.parametrize(("model", "distortion"), LENSES)
def test_points_land_where_opencv_projects_them(model, distortion):
    around = np.random.default_rng(0).uniform((1, -1.1, -0.8), (1, 1.1, 0.8), (2000, 3)) * 7
    expected = by_opencv(around, model, distortion)
    inside = ((expected >= -0.5) & (expected < (WIDTH - 0.5, HEIGHT - 0.5))).all(axis=1)
    places, seen = projection(model, distortion).pixels(around)
    assert seen.tolist() == np.flatnonzero(inside).tolist()
    np.testing.assert_allclose(places, expected[inside], atol=1e-8)


def test_what_a_polynomial_folds_back_into_the_picture_is_left_out():
    lens = "brown-conrady", (-0.3, 0, 0, 0)
    beside = np.array([[1, 1.8, 0], [-5, 0.1, 0], [0, 0, 0], [np.nan, 0, 0], [np.inf, 0, 0]])
    assert abs(by_opencv(beside[:2], *lens)[:, 0] - WIDTH / 2).max() < 20
    assert not len(projection(*lens).pixels(beside)[1])


def test_a_fisheye_sees_behind_itself():
    lens = projection("fisheye", (0, 0, 0, 0), (80, 80, 160, 120))
    angle = np.radians(100)
    places, _ = lens.pixels(np.array([[np.cos(angle), -np.sin(angle), 0]]))
    np.testing.assert_allclose(places, [[160 + 80 * angle, 120]])


@pytest.mark.parametrize(
    "lens", [projection(), projection(*LENSES[1]), projection("fisheye", (), (70, 70, 160, 120))]
)
@given(seed=st.integers(0, 10**6))
def test_a_line_is_cut_where_its_points_leave_the_field(lens, seed):
    start, end = np.random.default_rng(seed).normal(size=(2, 1, 3))
    places, _ = lens.pixels(np.linspace(start[0], end[0], 60))
    curves, _ = lens.curves(start, end)
    for place in places.tolist():
        there_and_back = (np.concatenate([c, c[::-1]]).astype(np.float32) for c in curves)
        assert min(abs(cv2.pointPolygonTest(c, place, True)) for c in there_and_back) < 1.5
    # Nor does it go on beyond its ends.
    dense, _ = lens.pixels(np.linspace(start[0], end[0], 20_000))
    for place in curves.reshape(-1, 2):
        if (place > 0).all() and (place < (WIDTH - 1, HEIGHT - 1)).all():
            assert np.linalg.norm(dense - place, axis=1).min() < 2


@pytest.mark.parametrize("side", ["front", "rear"])
def test_lidar_points_on_objects_fall_on_the_simulators_objects(drive, side, tmp_path):
    with Recording(drive) as rec, Writer(tmp_path / "objects.rec") as out:
        labels, sweep = (next(rec.samples(name)) for name in (f"{side}/labels", "lidar"))
        out.channel(labels.info).send(labels.payload, time_ns=0)
        out.channel(sweep.info).send(sweep.array()[sweep.array()["intensity"] > 0.5], time_ns=0)
    picture, drawn = drawn_on(tmp_path / "objects.rec", labels.channel, "*")
    objects = sum((picture == label.value).all(axis=2) for label in (Label.VEHICLE, Label.OBJECT))
    assert drawn.sum() > 100
    assert cv2.dilate(objects.astype(np.uint8), np.ones((3, 3)))[drawn].all()


@pytest.mark.parametrize("pattern", ["found", "truth"])
def test_boxes_trace_the_outlines_of_the_simulators_vehicles(drive, pattern):
    picture, drawn = drawn_on(drive, "front/labels", pattern)
    vehicles = (picture == Label.VEHICLE.value).all(axis=2).astype(np.uint8)
    outline = vehicles > cv2.erode(vehicles, np.ones((3, 3)))
    assert outline.sum() > 200
    assert drawn[outline].mean() > 0.97
    assert drawn.mean() < 0.03


def test_ground_truth_is_drawn_only_when_it_is_named(drive):
    with Recording(drive) as rec:
        assert Overlay(rec).legend == {"lidar": "points", "found": "green"}
        assert Overlay(rec, ["*", "tr*"]).legend["truth"] == "white"


def test_a_frame_gets_what_was_measured_nearest_to_it_and_nothing_stale(tmp_path):
    frames = [0, 40, 60, 400, 9000, 9100]
    with Writer(tmp_path / "a.rec") as out:
        out.relate_clock("gps", 0, 10**18)
        out.relate_clock("ptp", 10**12, 10**18)
        camera(out, frames, clock="gps")
        sweeps = lidar(out, clock="ptp")
        for ms, y in (0, 0), (100, 1), (400, 3), (9090, 2):
            flags = Flag.INVALID if ms == 400 else 0
            sweeps.send(points((10, y, 0)), time_ns=10**12 + ms * MS, flags=flags)
    places = [None if y is None else (161.3 - 20 * y, 118.6) for y in (0, 0, 1, None, 2, 2)]
    assert [centre(picture) for picture in pictures(tmp_path / "a.rec", frames)] == places
    with Recording(tmp_path / "a.rec") as rec:
        asked = [-1, 39 * MS, 8999 * MS, 10**15, 61 * MS]
        assert [t // MS for t, _ in overlaid(rec, "camera", asked)] == [0, 400, 9100, 60]


def test_near_points_cover_far_ones(tmp_path):
    for name, rows in ("near", [(4, 0, 0)]), ("both", [(60, 0, 0), (4, 0, 0), (70, 0, 0)]):
        with Writer(tmp_path / name) as out:
            camera(out)
            lidar(out).send(points(*rows), time_ns=0)
    assert (pictures(tmp_path / "near")[0] == pictures(tmp_path / "both")[0]).all()


def test_a_detection_without_a_size_is_marked_and_one_that_is_no_number_is_not(tmp_path):
    data = SensorData()
    data.moving_object.add(base={"position": {"x": 10, "y": 2, "z": 0}})
    data.moving_object.add(base={"position": {"x": np.nan}, "dimension": {"length": np.inf}})
    with Writer(tmp_path / "a.rec") as out:
        camera(out)
        channel = osi_channel("radar", SensorData, clock="internal")
        mounted = replace(channel, calibration=Calibration((0, 0, 1)))
        out.channel(mounted).send(data.SerializeToString(), time_ns=0)
    (picture,) = pictures(tmp_path / "a.rec")
    assert picture[98, 117:119].any()
    assert not picture[110:].any()


def test_a_lidars_packets_are_drawn_as_a_whole_turn(tmp_path):
    with Writer(tmp_path / "a.rec") as out:
        camera(out, [150])
        sender = out.channel(packets.lidar_channel(packets.packet(0), calibration=AT_THE_ORIGIN))
        for n in range(225):
            data = packets.packet(n) if n != 100 else b"cut off"
            sender.send(data, time_ns=n * packets.PACKET_US * 1000)
    (picture,) = pictures(tmp_path / "a.rec", [150])
    assert picture.any(axis=(0, 2)).all()


def test_a_ros_bag_is_drawn_from_camera_info_and_tf_static(tmp_path):
    def link(parent, child, at, turn):
        pose = bags.make(
            "geometry_msgs/Transform",
            translation=bags.make("geometry_msgs/Vector3", **dict(zip("xyz", at, strict=True))),
            rotation=bags.make("geometry_msgs/Quaternion", **dict(zip("xyzw", turn, strict=True))),
        )
        stamped = bags.make("geometry_msgs/TransformStamped", child_frame_id=child, transform=pose)
        return within(parent, stamped)

    def within(frame, message):
        message.header.frame_id = frame
        return message

    model, distortion = LENSES[1]
    whole = {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False}
    info = bags.make(
        "CameraInfo",
        width=WIDTH,
        height=HEIGHT,
        binning_x=0,
        binning_y=0,
        k=MATRIX.ravel(),
        d=np.array(distortion),
        distortion_model="plumb_bob",
        r=np.eye(3).ravel(),
        p=np.array([100, 0, 150, -50, 0, 100, 110, 0, 0, 0, 1, 0.0]),
        roi=bags.make("RegionOfInterest", **whole),
    )
    links = [
        link("base", "mast", (1, 0, 1), (0, 0, 0, 1)),
        link("mast", "optical", (0, 0, 0.5), (-0.5, 0.5, -0.5, 0.5)),
        link("/base", "laser", (0, 0, 2), (0, 0, 0.5**0.5, 0.5**0.5)),
    ]
    black = within("optical", bags.image(np.zeros((HEIGHT, WIDTH), np.uint8), "mono8"))
    topics = {
        "/tf_static": bags.make("tf2_msgs/TFMessage", transforms=links),
        "/cam/camera_info": info,
        "/cam/image_raw": black,
        "/cam/image_rect": black,
        "/points": within("laser", bags.cloud(points((3, -6, 1)))),
        "/adrift": within("elsewhere", bags.cloud(points((5, 0, 0)))),
    }
    with Writer(tmp_path / "a.rec") as out:
        for name, message in topics.items():
            out.channel(bags.channel_for(message, name)).send(bags.serialized(message), time_ns=0)
    (raw,), (rectified,) = (
        pictures(tmp_path / "a.rec", name=f"/cam/image_{kind}") for kind in ("raw", "rect")
    )
    assert centre(raw) == tuple(by_opencv(np.array([[5, 3, 1.5]]), model, distortion)[0])
    assert centre(rectified) == (150 + (100 * -3 - 50) / 5, 110 + 100 * -1.5 / 5)


def test_a_camera_without_a_calibration_gives_plain_frames_and_no_export(tmp_path):
    with Writer(tmp_path / "a.rec") as out:
        camera(out, calibration=None)
        lidar(out).send(points((10, 0, 0)), time_ns=0)
    assert centre(pictures(tmp_path / "a.rec")[0]) is None
    for name, pattern, cause in (
        ("a.mp4", "*", "nothing can be drawn: camera: it has no intrinsics"),
        ("a.mp4", "radar", "no points or OSI objects in radar"),
        ("a.mcap", "*", "an overlay is for MP4"),
    ):
        with pytest.raises(sensorloop.Error, match=cause):
            sensorloop.export(tmp_path / "a.rec", tmp_path / name, overlay=pattern)
    assert [path.name for path in tmp_path.iterdir()] == ["a.rec"]


def test_an_export_says_what_it_drew_and_what_it_could_not(tmp_path):
    with Writer(tmp_path / "a.rec") as out:
        camera(out)
        lidar(out).send(points((10, 0, 0)), time_ns=0)
        lidar(out, "loose", None).send(points((10, 0, 0)), time_ns=0)
        lidar(out, "late").send(points((10, 0, 0)), time_ns=10**9)
        out.channel(osi_channel("bad", SensorData, clock="internal")).send(b"\xff", time_ns=0)
    assert sensorloop.export(tmp_path / "a.rec", tmp_path / "a.mp4", overlay="*").notes == [
        "drawn: lidar (points)",
        "left out of the overlay: loose: it has no mounting pose",
        "left out of the overlay: bad: the bytes are no osi3.SensorData",
        "left out of the overlay: late: nothing was measured near a frame's time",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("cameras", ["front/image", "*/image"])
def test_the_command_draws_on_one_camera_and_on_a_mosaic(drive, tmp_path, cameras):
    out = tmp_path / "a.mp4"
    result = run("export", drive, "-o", out, "--channel", cameras, "--overlay", "*", "--json")
    assert "drawn: lidar (points), found (green)" in json.loads(result.stdout)["notes"]
    with av.open(out) as video:
        frames = [frame.to_ndarray(format="bgr24") for frame in video.decode()]
    assert len(frames) == 3
    for tile, side in zip(
        np.hsplit(frames[2], frames[2].shape[1] // 960), ("front", "rear"), strict=False
    ):
        (wanted,) = pictures(drive, [100], f"{side}/image")
        (plain,) = pictures(drive, [100], f"{side}/image", "nothing")
        assert cv2.PSNR(tile, wanted) > cv2.PSNR(tile, plain) + 3
    assert "in imu" in failure("export", drive, "-o", tmp_path / "b.mp4", "--overlay", "imu")


@pytest.mark.slow
def test_only_foxgloves_types_need_the_extra(drive, tmp_path):
    code = "import sys; sys.modules['foxglove'] = None; import sensorloop_cli.__main__"
    command = [sys.executable, "-c", code, "export", drive, "-o"]
    subprocess.run([*command, tmp_path / "a.mp4", "--overlay", "*"], check=True)
    refused = subprocess.run([*command, tmp_path / "a.mcap"], capture_output=True, text=True)
    assert "pip install 'sensorloop[view]'" in refused.stderr
