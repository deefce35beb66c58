"""Demosaicing, denoising, white balance and HDR, against OpenCV and NumPy."""

import cv2
import numpy as np
import pytest

from sensorloop import Channel, InvalidError
from sensorloop.encodings import BAYER_ORDERS
from tests.preprocess.pictures import CPU, exposed, noisy, psnr, scene, static, through, worst


def developed(mosaic, order, black, white, gamma=1):
    colour = cv2.cvtColor(mosaic, getattr(cv2, f"COLOR_Bayer{order.upper()}2BGR")).astype(float)
    return 255 * np.clip((colour - black) / (white - black), 0, 1) ** (1 / gamma)


@pytest.mark.parametrize("order", BAYER_ORDERS)
@pytest.mark.parametrize(("bits", "gamma"), [(8, 1), (10, 2.2), (12, 1), (16, 1)])
def test_a_mosaic_gets_opencvs_colours(order, bits, gamma):
    mosaic = np.random.default_rng(0).integers(0, 1 << bits, (22, 38), "u1" if bits == 8 else "u2")
    layout = {"width": 38, "height": 22, "bit_depth": bits, "black_level": 1 << bits - 4}
    channel = Channel("raw", f"bayer_{order}{8 * mosaic.itemsize}", **layout)
    result = through({"demosaic": {"gamma": gamma}}, mosaic, channel=channel)
    assert worst(result, developed(mosaic, order, *channel.levels, gamma)) <= 1


def test_a_plain_colour_stays_plain_up_to_the_border():
    mosaic = np.tile(np.uint8([[100, 30], [200, 100]]), (4, 9))
    result = through({}, mosaic, channel=Channel("raw", "bayer_gbrg8", width=18, height=8))
    assert (result == (30, 100, 200)).all()


@pytest.mark.parametrize(
    ("name", "size", "levels"),
    [
        ("DSC_1339_768x512_rggb.raw", (768, 512), (600, 15520)),
        ("openisp_1920x1080_rggb_u16.raw", (1920, 1080), (0, 1023)),
    ],
)
def test_real_raw_pictures_get_opencvs_colours(real_data, name, size, levels):
    mosaic = np.fromfile(real_data / "raw" / name, "<u2").reshape(size[::-1])
    channel = Channel("raw", "bayer_rggb16", width=size[0], height=size[1])
    chain = {"demosaic": {"black_level": levels[0], "white_level": levels[1]}}
    result = through(chain, mosaic, channel=channel)
    assert worst(result, developed(mosaic, "rggb", *levels)) <= 1


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(("radius", "space", "levels"), [(3, 1.5, 10), (4, 1.7, 18), (5, 2, 25)])
def test_the_bilateral_filter_is_within_55_db_of_opencvs(radius, space, levels, grey):
    picture = noisy(scene(203)[..., 0] if grey else scene(203), 6)
    chain = {"bilateral": {"radius": radius, "sigma_space": space, "sigma_range": levels}}
    expected = cv2.bilateralFilter(picture, 2 * radius + 1, levels, space)
    assert psnr(through(chain, picture), expected) > 55
    assert worst(through(chain, picture), expected) <= 1


@pytest.mark.parametrize(
    ("stage", "gain"), [("bilateral", 3), ("temporal", 4), ("non_local_means", 2.5)]
)
def test_noisy_frames_gain_psnr(road, stage, gain):
    clean, stream = road[150:300, 250:500], CPU.stream({stage: {}})
    for seed in range(8 if stage == "temporal" else 1):
        frame = noisy(clean, 6, seed)
        result = stream.process(frame)["picture"]
    assert psnr(result, clean) > psnr(frame, clean) + gain


def test_where_nothing_moves_the_temporal_filter_is_the_plain_average():
    stream, expected = CPU.stream({"temporal": {"alpha": 0.3}}), None
    for seed in range(5):
        frame = noisy(scene(), 1.5, seed)
        expected = frame if expected is None else 0.3 * frame + 0.7 * expected
        result = stream.process(frame)["picture"]
        assert worst(result, expected) <= 0.55
        expected = result
    stream.reset()
    frame = noisy(scene(), 2)
    assert np.array_equal(stream.process(frame)["picture"], frame)


def test_a_moving_object_leaves_no_trail(road):
    def trail(settings):
        stream = CPU.stream({"temporal": settings})
        for x in range(100, 300, 40):
            frame = road.copy()
            frame[260:300, x : x + 30] = 20, 20, 220
            result = stream.process(frame)["picture"]
        return worst(result, frame)

    assert trail({}) <= 1
    assert trail({"motion_threshold": 255}) > 60


def test_a_camera_that_pans_is_denoised_once_the_previous_frame_is_aligned(road):
    def quality(align):
        stream = CPU.stream({"temporal": {"align": align}})
        for n in range(8):
            clean = road[100 + 2 * n : 340 + 2 * n, 100 - 5 * n : 600 - 5 * n]
            result = stream.process(noisy(clean, 5, n))["picture"]
        return psnr(result, clean)

    assert quality(align=True) > quality(align=False) + 3


def lit(light, seed=0):
    """Dark colours, a white wall, and a lamp that saturates."""
    picture = scene(seed=seed) // 2
    picture[:20] = 180
    picture = exposed(picture, np.array(light))
    picture[100:] = 255, 240, 160
    return picture


def test_bright_unsaturated_pixels_come_out_grey_under_the_colour_matrix():
    picture, matrix = (
        lit((0.7, 1, 1.25)),
        np.array([[1.5, -0.3, -0.2], [0, 1, 0], [0.1, -0.5, 1.4]]),
    )
    assert worst(through({"white_balance": {}}, picture)[:20], np.full((20, 200, 3), 180)) <= 1
    result = through({"white_balance": {"color_matrix": matrix.tolist()}}, picture)
    expected = np.clip(picture[..., ::-1] / (1.25, 1, 0.7) @ matrix.T, 0, 255)[..., ::-1]
    assert worst(result, expected) <= 1


def test_gains_stay_from_a_half_to_two():
    picture = np.full((9, 9, 3), (20, 80, 240), np.uint8)
    assert (through({"white_balance": {}}, picture) == (40, 80, 120)).all()


def test_gains_follow_the_light_slowly_and_outlast_frames_that_show_none():
    stream = CPU.stream({"white_balance": {}})
    stream.process(lit((1, 1, 1)))
    for level in 0, 255:
        assert (stream.process(np.full((120, 200, 3), level, np.uint8))["picture"] == level).all()
    warm = lit((0.7, 1, 1))
    blues = [int(stream.process(warm)["picture"][0, 0, 0]) for _ in range(100)]
    assert 0 <= min(np.diff(blues)) <= max(np.diff([126, *blues])) <= 3
    assert blues[-1] == 180


def fused(exposures, levels):
    pictures = [np.atleast_3d(picture).astype(np.float64) for picture in exposures]
    lumas = [p @ (29, 150, 77) / 256 if p.shape[2] == 3 else p[..., 0] for p in pictures]
    weights = np.array([np.maximum(1 - 2 * np.abs(luma / 255 - 0.5), 1 / 255) for luma in lumas])

    def blend(pictures, weights, left):
        base = 0
        if left:
            small = [cv2.pyrDown(p) for p in pictures]
            base = blend(small, [cv2.pyrDown(w) for w in weights], left - 1)
            base, *blurred = (cv2.pyrUp(p, dstsize=weights[0].shape[::-1]) for p in (base, *small))
            pictures = [p - b for p, b in zip(pictures, blurred, strict=True)]
        return base + sum((p.T * w.T).T for p, w in zip(pictures, weights, strict=True))

    pictures = [picture.astype(np.float64) for picture in exposures]
    return np.clip(blend(pictures, weights / weights.sum(axis=0), levels), 0, 255)


@pytest.mark.parametrize("factors", [(0.3, 1, 3), (0.5, 4)])
def test_exposures_are_fused_by_the_formula(factors):
    exposures = [exposed(scene(203, 121), factor) for factor in factors]
    exposures[0][:4] = 255
    chain = {"exposures": len(factors), "align": False}
    assert worst(through({"hdr": chain | {"levels": 0}}, *exposures), fused(exposures, 0)) <= 1
    assert psnr(through({"hdr": chain | {"levels": 4}}, *exposures), fused(exposures, 4)) > 50


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 7])
def test_equal_exposures_fuse_to_themselves(count):
    picture = static(37, 61, 3)
    assert psnr(through({"hdr": {"exposures": count}}, *[picture] * count), picture) > 50


def test_exposures_are_aligned_onto_the_last(road):
    def shots(offsets):
        return [
            noisy(exposed(road[30 + y : 330 + y, 30 + x : 610 + x], factor), 2, seed)
            for seed, (factor, (y, x)) in enumerate(zip((0.25, 1, 2.5), offsets, strict=True))
        ]

    inner = np.s_[40:-40, 40:-40]
    steady = through({"hdr": {"align": False}}, *shots([(0, 0)] * 3))[inner]
    shaken = shots([(9, -14), (-3, 5), (0, 0)])
    assert psnr(through({"hdr": {}}, *shaken)[inner], steady) > 40
    assert psnr(through({"hdr": {"align": False}}, *shaken)[inner], steady) < 30


def test_pictures_that_have_nothing_in_common_are_not_shifted():
    exposures = [
        static(140, 200, 3, seed=0),
        static(140, 200, 3, seed=1),
        np.zeros((140, 200, 3), "u1"),
    ]
    assert np.array_equal(*(through({"hdr": {"align": a}}, *exposures) for a in (True, False)))


def test_a_missing_exposure_is_an_error_that_says_so():
    with pytest.raises(
        InvalidError, match="an exposure is missing: the chain takes 3 exposures, not 2"
    ):
        through({"hdr": {}}, scene(), scene())
