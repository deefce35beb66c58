"""Chains and calibrations as people write them, and the command."""

import json

import av
import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import sensorloop
from sensorloop import Channel, InvalidError
from sensorloop_cli.main import app
from sensorloop_preprocess.lens import load_lens
from sensorloop_preprocess.plan import Plan
from tests.messages.bags import channel_for, image, make, serialized
from tests.preprocess.pictures import camera, exposed, psnr, scene, through, worst
from tests.processes import failure

MATRIX, DISTORTION = (
    np.array([[50, 0, 31.5], [0, 52, 24], [0, 0, 1]]),
    np.array([-0.2, 0.05, 1e-3, 0, 0]),
)
ROS = """\
image_width: 64
image_height: 48
camera_matrix: {rows: 3, cols: 3, data: [50, 0, 31.5, 0, 52, 24, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.2, 0.05, 1e-3, 0, 0]}
"""
ECHOED = """\
height: 48
width: 64
distortion_model: "plumb_bob"
D: [-0.2, 0.05, 0.001, 0.0, 0.0]
K: [50.0, 0.0, 31.5, 0.0, 52.0, 24.0, 0.0, 0.0, 1.0]
---
"""
PICTURE = scene(64, 48)


def by_opencv(suffix):
    storage = cv2.FileStorage(suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    fields = {
        "image_width": 64,
        "image_height": 48,
        "cameraMatrix": MATRIX,
        "distCoeffs": DISTORTION[None],
    }
    for name, value in fields.items():
        storage.write(name, value)
    return storage.releaseAndGetString()


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lens.yaml").write_text(ROS)
    cv2.imwrite("one.png", PICTURE)
    return tmp_path


def preprocess(*arguments):
    result = CliRunner().invoke(
        app, ["preprocess", *map(str, arguments), "--json"], catch_exceptions=False
    )
    return json.loads(result.stdout)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        ROS,
        ECHOED,
        by_opencv(".yml"),
        by_opencv(".json"),
        f"%YAML:1.0\n{ROS}",
        ROS.upper().replace("\n", "\r\n"),
    ],
    ids=["ros", "echo", "opencv", "json", "old", "capitals"],
)
def test_each_way_to_save_a_calibration_gives_the_same_lens(tmp_path, text, encoding):
    (tmp_path / "c").write_text(text, encoding)
    lens = load_lens(tmp_path / "c")
    assert (lens.intrinsics, lens.model, lens.size) == (
        [50, 52, 31.5, 24],
        "brown-conrady",
        (64, 48),
    )
    assert lens.distortion == DISTORTION.tolist()


def test_a_real_camera_info_file_is_read(real_data):
    lens = load_lens(real_data / "calib/ros/test_calibration.yaml")
    assert (lens.intrinsics[0], lens.distortion[1], lens.size) == (1168.68, 1.59252, (640, 480))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no calibration file"),
        ("a: [", "is not YAML"),
        (
            ROS.replace("31.5, 0, 52, 24, 0, 0", "0, 0, 52, 0, 31.5, 24"),
            "needs a camera_matrix of fx",
        ),
        (ROS.replace("[50, 0", "[50, 9"), "skew of 9"),
        (ROS.replace("[50", "[-50"), "positive focal lengths"),
        (ROS.replace("0.05", "nan"), "finite"),
        (ROS.replace("0.05", "much"), "has to hold numbers"),
        (ROS.replace("plumb_bob", "omni"), "unknown distortion model 'omni'"),
        (ROS.replace("plumb_bob", "equidistant"), "5 distortion coefficients, unlike fisheye"),
        (
            ROS.replace("distortion_model", "x").replace(", 0]", "]"),
            "add distortion_model: brown-conrady or fisheye",
        ),
        (ROS.replace("distortion_coef", "x"), "has no distortion_coefficients"),
        (
            ROS.replace("64", "640").replace("48", "480"),
            "is for 640x480 pictures, and these are 64x48",
        ),
        (ROS.replace("image_", "x").replace("31.5", "320"), "gives no image size, and its centre"),
    ],
    ids=lambda value: value[:20],
)
def test_a_calibration_that_does_not_fit_says_why(tmp_path, text, message):
    (tmp_path / "c").write_text(text)
    with pytest.raises(InvalidError, match=message):
        through({"undistort": {"calibration": str(tmp_path / "c")}}, PICTURE)


def test_a_stage_is_on_when_it_is_only_named_and_files_are_found_beside_the_chain(
    here, monkeypatch
):
    (here / "chain.yaml").write_text(
        "Temporal:\nwhite-balance: yes\nbilateral: no\nundistort: {calibration: lens.yaml}\n"
    )
    monkeypatch.chdir("/")
    plan = Plan.of(here / "chain.yaml")
    assert [plan.has(name) for name in ("temporal", "white_balance", "bilateral")] == [
        True,
        True,
        False,
    ]
    assert (plan.chain.temporal.alpha, plan.lens.size) == (0.4, (64, 48))


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ({"sharpen": {}}, "a chain has no 'sharpen'; there are demosaic, hdr"),
        ({"temporal": {"beta": 1}}, 'no field named "beta"'),
        ({"temporal": 0.4}, "temporal takes settings by name"),
        ({"temporal": {"alpha": "NaN"}}, "temporal.alpha is from 0.1 to 1, not nan"),
        ({"resize": {"width": 8}}, "resize.height is from 1"),
        ({"resize": {"width": 16384, "height": 16384}}, "over the limit"),
        ({"undistort": {"view": "wide"}}, "choose from same, valid, all"),
        ({"white_balance": {"color_matrix": [1, 0, 0]}}, "has 9 numbers"),
        ({"tensor": {"std": 0}}, "has to be positive"),
        ({"tensor": {"mean": [124, 116, 104], "std": 58}}, "divide by 255"),
        ({"picture": False}, "has no output"),
        (["temporal"], "a chain is a mapping"),
    ],
)
def test_a_chain_that_is_wrong_says_why(chain, message):
    with pytest.raises(sensorloop.Error, match=message):
        through(chain, PICTURE)


def test_with_only_a_calibration_a_picture_is_undistorted_with_the_same_matrix(here):
    report = preprocess("one.png", "-o", "out.png", "--calibration", "lens.yaml")
    assert worst(cv2.imread("out.png"), cv2.undistort(PICTURE, MATRIX, DISTORTION)) <= 3
    assert report["channels"][0]["camera_matrix"] == MATRIX.tolist()
    assert "--force" in failure(
        "preprocess", "one.png", "-o", "out.png", "--calibration", "lens.yaml"
    )


def test_a_folder_of_real_pictures_keeps_its_names(real_data, here):
    folder = real_data / "calib/opencv"
    preprocess(folder, "-o", "out", "--calibration", folder / "left_intrinsics.yml")
    assert sorted(path.stem for path in (here / "out").iterdir()) == sorted(
        p.stem for p in folder.glob("*.jpg")
    )
    storage = cv2.FileStorage(str(folder / "left_intrinsics.yml"), cv2.FILE_STORAGE_READ)
    lens = [storage.getNode(name).mat() for name in ("camera_matrix", "distortion_coefficients")]
    expected = cv2.undistort(cv2.imread(str(folder / "left07.jpg"), cv2.IMREAD_UNCHANGED), *lens)
    assert psnr(cv2.imread("out/left07.png", cv2.IMREAD_UNCHANGED), expected) > 55


def test_a_folder_of_exposures_becomes_tensors_and_a_short_one_leaves_nothing(here):
    (here / "in").mkdir()
    shots = [exposed(PICTURE, factor) for factor in (0.5, 1, 2)]
    for number, shot in enumerate(shots, 8):
        cv2.imwrite(f"in/{number}.png", shot)
    (here / "c.yaml").write_text("hdr:\ntensor:\n")
    preprocess("in", "-o", "out.npy", "--config", "c.yaml")
    assert np.allclose(
        np.load("out.npy"), through(here / "c.yaml", *shots, output="tensor"), atol=0.01
    )
    cv2.imwrite("in/11.png", PICTURE)
    with pytest.raises(InvalidError, match="an exposure is missing"):
        preprocess("in", "-o", "more", "--config", "c.yaml")
    assert not (here / "more").exists()


def test_a_recordings_cameras_are_undistorted_by_their_own_calibrations(here):
    cameras = (
        camera(PICTURE, name="a", clock="gps"),
        camera(PICTURE, "fisheye", name="b/c", clock="gps"),
    )
    with sensorloop.Writer("in.rec") as out:
        out.channel("imu", encoding="raw").send(b"", time_ns=0)
        for sender in map(out.channel, cameras):
            for number in 4, 6:
                sender.send(PICTURE, time_ns=10 * number, sequence=number, missed=number == 6)
    preprocess("in.rec", "-o", "out.rec")
    for channel in cameras:
        samples = list(sensorloop.Recording("out.rec").samples(f"{channel.name}/preprocessed"))
        assert [(s.sequence, s.time_ns, s.missed, s.info.clock) for s in samples] == [
            (4, 40, 0, "gps"),
            (6, 60, 1, "gps"),
        ]
        assert worst(samples[1].array(), through({"undistort": {}}, PICTURE, channel=channel)) <= 1
    preprocess("in.rec", "-o", "out")
    assert sorted(path.name for path in (here / "out").iterdir())[1:3] == [
        "a-000001.png",
        "b_c-000000.png",
    ]
    preprocess("in.rec", "-o", "out.mp4", "--channel", "a")
    with av.open("out.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode()] == [(64, 48)] * 2


def test_a_ros_camera_is_undistorted_by_its_camera_info(here):
    roi = make("RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False)
    rest = {"r": np.eye(3).ravel(), "p": np.zeros(12), "binning_x": 0, "binning_y": 0, "roi": roi}
    lens = {"distortion_model": "plumb_bob", "k": MATRIX.ravel(), "d": DISTORTION}
    messages = {
        "/cam/camera_info": make("CameraInfo", height=48, width=64, **lens, **rest),
        "/cam/image_raw": image(PICTURE[..., ::-1].copy(), "rgb8"),
    }
    with sensorloop.Writer("in.rec") as out:
        for name, message in messages.items():
            out.channel(channel_for(message, name)).send(serialized(message), time_ns=0)
    preprocess("in.rec", "-o", "out.png")
    assert (
        worst(cv2.imread("out.png"), through({"undistort": {"calibration": "lens.yaml"}}, PICTURE))
        <= 1
    )


def test_a_recording_of_raw_needs_no_chain(here):
    with sensorloop.Writer("in.rec") as out:
        raw = out.channel(Channel("raw", "bayer_rggb8", width=4, height=4))
        raw.send(np.tile(np.uint8([[9, 5], [5, 1]]), (2, 2)), time_ns=0)
    preprocess("in.rec", "-o", "out.png")
    assert (cv2.imread("out.png") == (1, 5, 9)).all()


def test_what_is_made_of_an_encrypted_recording_is_encrypted(here):
    key = bytes(range(32))
    (here / "key").write_text(key.hex())
    with sensorloop.Writer("in.rec", key=key) as out:
        out.channel(Channel("raw", "bayer_rggb8", width=4, height=4)).send(bytes(16), time_ns=0)
    preprocess("in.rec", "-o", "out.rec", "--key-file", "key")
    assert len(list(sensorloop.Recording("out.rec", key).samples())) == 1
    with pytest.raises(sensorloop.WrongKeyError):
        list(sensorloop.Recording("out.rec").samples())


@pytest.mark.parametrize(
    ("arguments", "chain", "message"),
    [
        (["-o", "x.png"], None, "has no calibration; give --calibration, or --config"),
        (["-o", "x.png"], "# nothing", "c.yaml names no stage"),
        (["-o", "x.png"], r'undistort: {calibration: "a\0b"}', "cannot hold a NUL"),
        (["-o", "x.gif"], "temporal:", r"preprocess writes \.png"),
        (["-o", "x.png"], "tensor:", "x.png cannot hold camera/preprocessed/tensor"),
        (["-o", "x.png"], "pyramid:", "cannot hold both"),
        (["-o", "x.png", "--backend", "tpu"], "temporal:", "unknown backend"),
    ],
)
def test_the_command_names_what_is_wrong(here, arguments, chain, message):
    (here / "c.yaml").write_text(chain or "")
    with pytest.raises(InvalidError, match=message):
        preprocess("one.png", *arguments, *(["--config", "c.yaml"] if chain else []))
    assert not list(here.glob("x*"))
