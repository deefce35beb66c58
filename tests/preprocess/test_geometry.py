"""Undistortion, resizing, pyramids and layouts, against OpenCV and NumPy."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensorloop import Channel, InvalidError
from tests.preprocess.pictures import CPU, LENSES, camera, matrix_of, scene, static, through, worst

sides = st.integers(2, 70)


def undistorted(picture, channel, new=None, method=cv2.INTER_LINEAR):
    lens, old = channel.calibration, matrix_of(channel)
    module = cv2.fisheye if lens.distortion_model == "fisheye" else cv2
    size, new = picture.shape[1::-1], old if new is None else new
    maps = module.initUndistortRectifyMap(
        old, np.array(lens.distortion), np.eye(3), new, size, cv2.CV_32FC1
    )
    return cv2.remap(picture, *maps, method)


@pytest.mark.parametrize("view", ["same", "valid", "all"])
@pytest.mark.parametrize("model", LENSES)
def test_undistortion_is_opencvs_for_the_camera_matrix_that_the_output_carries(model, view):
    picture = static(121, 203, 3)
    channel = camera(picture, model)
    stream = CPU.stream({"undistort": {"view": view}}, channel)
    result, out = stream.process(picture)["picture"], stream.channels["picture"]
    assert worst(result, undistorted(picture, channel, matrix_of(out))) <= 1
    assert np.array_equal(matrix_of(out), matrix_of(channel)) == (view == "same")
    assert out.calibration.distortion == ()
    assert out.calibration.position == (1, 0, 2)
    assert (out.name, out.source) == ("front/preprocessed", "front")
    if view == "valid":
        assert stream.process(np.full_like(picture, 200))["picture"][1:-1, 1:-1].min() > 190


@settings(max_examples=25)
@given(sides, sides, st.floats(-0.5, 0.5), st.booleans())
def test_any_size_is_undistorted_up_to_its_borders(width, height, k1, grey):
    picture = static(height, width) if grey else static(height, width, 3)
    channel = camera(picture, distortion=(k1, 0, 0, 0))
    assert (
        worst(through({"undistort": {}}, picture, channel=channel), undistorted(picture, channel))
        <= 1
    )


def test_chessboard_rows_come_out_straight(real_data):
    def bend(picture):
        found, corners = cv2.findChessboardCornersSB(picture, (9, 6), flags=cv2.CALIB_CB_ACCURACY)
        assert found
        rows = corners.reshape(6, 9, 2)
        return max(np.linalg.svd(row - row.mean(axis=0))[1][1] / 3 for row in rows)

    folder = real_data / "calib/opencv"
    stream = CPU.stream({"undistort": {"calibration": str(folder / "left_intrinsics.yml")}})
    for name in "left03.jpg", "left05.jpg", "left12.jpg":
        picture = cv2.imread(str(folder / name), cv2.IMREAD_GRAYSCALE)
        assert bend(picture) > 0.8
        assert bend(stream.process(picture)["picture"]) < 0.25


@pytest.mark.parametrize(
    ("name", "fields", "chain"),
    [
        ("a", {"palette": bytes(range(1, 13))}, {}),
        ("front/labels", {}, {}),
        ("a", {}, {"labels": True}),
    ],
)
def test_labels_are_never_mixed_or_filtered(name, fields, chain):
    colours = np.arange(1, 13, dtype=np.uint8).reshape(4, 3)[:, ::-1]
    picture = colours[static(60, 90) % 4]
    channel = camera(picture, name=name, distortion=(0.3, 0, 0, 0), **fields)
    filters = dict.fromkeys(
        ["bilateral", "temporal", "white_balance", "non_local_means", "undistort"]
    )
    resize = {"width": 45, "height": 40, "letterbox": True}
    outputs = {"pyramid": {"laplacian": True}, "resize": resize, "picture": True}
    stream = CPU.stream(chain | filters | outputs | {"tensor": {"mean": 0.5}}, channel)
    stream.process(picture[::-1])
    made, nearest = stream.process(picture), undistorted(picture, channel, method=cv2.INTER_NEAREST)
    assert made.keys() == {"picture", "gaussian1", "gaussian2", "gaussian3", "tensor"}
    assert np.array_equal(made["gaussian2"], nearest[::4, ::4])
    assert np.array_equal(made["picture"][5:35], nearest[1::2, 1::2])
    assert not made["picture"][:5].any()
    assert np.array_equal(made["tensor"][0], made["picture"].transpose(2, 0, 1)[::-1])
    assert stream.channels["picture"].palette == ((fields and fields["palette"] + bytes(3)) or b"")


@pytest.mark.parametrize(("encoding", "top"), [("mono16", 65535), ("mono32f", np.inf)])
def test_depth_keeps_its_values_unless_it_is_said_to_be_no_labels(encoding, top):
    channel = camera(static(40, 50), encoding=encoding)
    depth = (static(40, 50) * 200.5).astype(channel.pixel_dtype)
    smooth = through({"undistort": {}, "labels": False}, depth, channel=channel)
    assert worst(smooth, undistorted(depth, channel)) <= 205
    depth[20] = top
    result = through({"undistort": {}, "temporal": {}}, depth, channel=channel)
    assert np.array_equal(result, undistorted(depth, channel, method=cv2.INTER_NEAREST))
    with pytest.raises(InvalidError, match="filters and nv12 take 8 bits"):
        through({"temporal": {}, "labels": False}, depth)


@pytest.mark.parametrize("letterbox", [False, True])
def test_a_point_is_where_each_outputs_camera_matrix_puts_it(letterbox):
    rows, columns = np.mgrid[:121, :203]
    spot = np.rint(255 * np.exp(-((columns - 130) ** 2 + (rows - 50) ** 2) / 100)).astype(np.uint8)
    channel = camera(spot)
    resize = {"width": 96, "height": 96, "letterbox": letterbox, "fill": 0}
    stream = CPU.stream({"pyramid": {"levels": 2}, "resize": resize}, channel)
    ray = np.linalg.solve(matrix_of(channel), (130, 50, 1))
    for name, picture in stream.process(spot).items():
        moments = cv2.moments(picture)
        centre = moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]
        assert centre == pytest.approx((matrix_of(stream.channels[name]) @ ray)[:2], abs=0.05)


def test_a_letterbox_keeps_the_proportions_between_grey_bars():
    picture = scene()
    result = through({"resize": {"width": 100, "height": 100, "letterbox": True}}, picture)
    assert worst(result[20:80], cv2.resize(picture, (100, 60))) <= 1
    assert set(np.unique([result[:20], result[80:]])) == {114}


def test_a_laplacian_pyramid_gives_the_picture_back_exactly():
    picture = static(45, 70, 3)
    made = CPU.stream({"pyramid": {"levels": 3, "laplacian": True}}).process(picture)
    assert np.array_equal(made["gaussian2"], cv2.pyrDown(cv2.pyrDown(picture)))
    level = made["gaussian3"]
    for detail in (made[f"laplacian{n}"] for n in (2, 1, 0)):
        level = (cv2.pyrUp(level, dstsize=detail.shape[1::-1]) + detail).astype(np.uint8)
    assert np.array_equal(level, picture)
    with pytest.raises(InvalidError, match="70x45 pictures have at most 5 pyramid levels, not 6"):
        through({"pyramid": {"levels": 6}}, picture)


@pytest.mark.parametrize(("order", "step"), [("", -1), ("BGR", 1)])
def test_a_tensor_is_normalised_nchw_and_has_dlpack(order, step):
    picture, mean, std = static(30, 45, 3), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    made = CPU.stream({"tensor": {"mean": mean, "std": std, "order": order}}).process(picture)
    expected = ((picture[..., ::step] / 255 - mean) / std).transpose(2, 0, 1)[None]
    assert made.keys() == {"tensor"}
    assert made["tensor"].dtype == np.float32
    assert worst(np.from_dlpack(made["tensor"]), expected) < 1e-5
    grey = through({"tensor": {"std": 0.5}}, picture[..., 0], output="tensor")
    assert worst(grey, picture[None, None, ..., 0] / 127.5) < 1e-5


def test_nv12_is_what_opencv_reads_as_that():
    picture = static(15, 20, 3).repeat(2, axis=0).repeat(2, axis=1)
    result = through({"nv12": True}, picture, output="nv12")
    assert worst(cv2.cvtColor(result, cv2.COLOR_YUV2BGR_NV12), picture) <= 2
    with pytest.raises(InvalidError, match="nv12 needs an even size, not 40x29"):
        through({"nv12": True}, picture[1:])


def test_outputs_stay_intact_while_any_view_of_them_is_held():
    stream = CPU.stream({"temporal": {"alpha": 1}, "tensor": {}, "picture": True})
    held = []
    for level in range(8):
        made = stream.process(np.full((9, 9, 3), level, np.uint8))
        held.append((made["picture"][2:, 1], np.from_dlpack(made["tensor"])[0, 1]))
    assert [(a.max(), round(255 * b.max())) for a, b in held] == [(n, n) for n in range(8)]


def test_a_frame_that_no_stage_touches_is_not_handed_back_itself():
    frame = static(9, 9)
    assert not np.shares_memory(through({"labels": True, "temporal": {}}, frame), frame)


def test_bands_on_several_cores_join_without_a_seam():
    picture = static(401, 523, 3)
    channel = camera(picture)
    assert (
        worst(through({"undistort": {}}, picture, channel=channel), undistorted(picture, channel))
        <= 1
    )


@pytest.mark.parametrize(
    ("frame", "channel", "message"),
    [
        (static(8, 8, 4), None, "a frame is 8-bit BGR"),
        (static(1, 8, 3), None, "at least 2x2"),
        (static(8), None, "a frame is"),
        (np.zeros((8, 8)), None, "not float64"),
        ([[1, 2]], None, "NumPy array"),
        (static(8, 6, 3), Channel("c", "bgr8", width=8, height=8), "is no 8x8 bgr8 frame"),
        (static(8, 8, 3), Channel("c", "bayer_rggb8", width=8, height=8), "is no 8x8 bayer"),
    ],
)
def test_what_is_no_frame_is_refused(frame, channel, message):
    with pytest.raises(InvalidError, match=message):
        through({}, frame, channel=channel)
