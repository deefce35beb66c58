"""Recordings with times of publication of our choosing, and none of the replay's flags."""

import struct

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorloop import Channel, Flag, Recording, Schema, Writer, layouts, probe
from sensorloop.batch import EXPOSURE, FLAGS, MISSED, PUBLISH, SEQUENCE, SIZE, TIME, Batch, new_rows
from sensorloop.media.pattern import frames_in, pattern
from sensorloop_encoder import Encoder
from sensorloop_runtime.config import EncoderConfig

MS, HOST_NS = 10**6, 1_800_000_000 * 10**9


def sensor(name, hz=100, seconds=10, latency_ms=2, jitter_ms=0.3, seed=0, **fields):
    """A sound one, as a dict of columns to spoil."""
    count, random = round(hz * seconds), np.random.default_rng([seed, *name.encode()])
    times = 5000 * MS + np.rint(np.arange(count) * 1e9 / hz).astype(np.int64)
    delays = (latency_ms + random.exponential(jitter_ms, count)) * MS
    return {
        "channel": Channel(name, **{"encoding": "raw", "rate_hz": hz} | fields),
        "payloads": [random.bytes(24) for _ in range(count)],
        SEQUENCE: np.arange(count),
        TIME: times,
        PUBLISH: np.maximum.accumulate(HOST_NS + times + delays.astype(np.int64)),
        **{column: np.zeros(count, np.int64) for column in (EXPOSURE, FLAGS, MISSED)},
    }


def taken(columns, rows):
    rows = np.arange(len(columns[TIME]))[rows]
    kept = {key: value[rows] for key, value in columns.items() if isinstance(key, int)}
    return kept | {
        "channel": columns["channel"],
        "payloads": [columns["payloads"][n] for n in rows],
    }


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "x.rec"

    def examine(*sensors, piece=97, **limits):
        with Writer(path, seal=False, overwrite=True) as out:
            for columns in sensors:
                payloads = columns["payloads"]
                rows = new_rows(len(payloads))
                for key in filter(lambda key: isinstance(key, int), columns):
                    rows[:, key] = columns[key]
                rows[:, SIZE] = list(map(len, payloads))
                batch = Batch.packed(columns["channel"], rows, memoryview(b"".join(payloads)))
                for start in range(0, len(rows), piece):
                    out.write([batch.take(slice(start, start + piece))])
        with Recording(path) as rec:
            report = probe.examine(probe.of_recording(rec), probe.Limits(**limits))
        report.counts = {(f.channel, f.kind): len(f.samples) for f in report.findings}
        return report

    return examine


def others():
    return sensor("gnss", 10), sensor("wheel", 50)


def records(values, dtype=layouts.IMU):
    rows = np.zeros(len(values), dtype)
    for name in dtype.names:
        rows[name].T[...] = values.T
    return [row.tobytes() for row in rows]


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 5, 20, 104]), st.floats(0.1, 60), st.floats(0.01, 8)),
        min_size=1,
        max_size=5,
    ),
    st.floats(1, 12),
    st.integers(0, 1000),
)
def test_sound_sensors_give_no_finding_whatever_their_latency(examined, kinds, seconds, seed):
    sensors = [sensor(f"s{n}", hz, seconds, *delay, seed) for n, (hz, *delay) in enumerate(kinds)]
    assert examined(*sensors).counts == {}


def test_the_figures_are_those_of_the_samples(examined):
    imu = sensor("imu", clock="ptp", latency_ms=7, jitter_ms=0.01)
    imu[TIME] += HOST_NS + 37_000 * MS + np.resize([0, MS], 1000)
    (row,) = examined(taken(imu, np.r_[:500, 600:1000])).channels
    assert (row["samples"], row["nominal_hz"], row["gaps"]) == (900, 100, 1)
    assert (row["distinct_hz"], row["jitter_ms"]) == pytest.approx((90, 1), rel=0.002)
    assert (row["latency_ms"]["p95"], row["latency_beside"]) == (pytest.approx(7, abs=0.05), "host")


@pytest.mark.parametrize("rate_hz", [100, 0])
def test_a_gap_is_found_whether_it_was_reported_or_not(examined, rate_hz):
    imu = taken(sensor("imu", rate_hz=rate_hz), np.r_[:100, 101:300, 320:1000])
    assert examined(imu).counts == {("imu", "gap"): 2}
    imu[SEQUENCE], imu[MISSED][[100, 700]] = np.arange(979), 1
    (finding,) = examined(imu).findings
    assert finding.samples.tolist() == [100, 299, 700]
    assert finding.detail == "22 samples are missing, of which 2 were reported"


def test_irregular_samples_and_stamps_on_a_coarser_grid_are_no_gap(examined):
    random = np.random.default_rng(0)
    events = taken(sensor("events", rate_hz=0), np.sort(random.choice(1000, 200, replace=False)))
    events[SEQUENCE] = np.arange(200)
    frames = np.rint(np.arange(170) * 20 / 17).astype(int)
    radar = taken(sensor("radar", 20, rate_hz=17, source="truth"), frames)
    assert examined(events, radar).counts == {}
    events[SEQUENCE][50:] += 3
    assert examined(events).counts == {("events", "gap"): 1}


def test_order_numbers_and_flags(examined):
    swapped = taken(sensor("a"), np.r_[:10, 11, 10, 12:1000])
    swapped[PUBLISH].sort()
    twice, invalid = taken(sensor("b"), np.r_[:11, 10:1000]), sensor("c")
    invalid[FLAGS][5:8] = Flag.INVALID
    reused = sensor("d")
    reused[SEQUENCE][500:] -= 1
    dummy = sensor("e", metadata={"placeholder": "true"})
    assert examined(swapped, twice, invalid, reused, dummy).counts == {
        ("a", "backwards"): 1,
        ("b", "sequence-reused"): 1,
        ("c", "invalid"): 3,
        ("d", "sequence-reused"): 1,
        ("e", "invalid"): 1000,
    }


SMOOTH = np.sin(np.arange(1000) / 150) * 9 + np.arange(1000) / 7
NOISE = np.random.default_rng(0).normal(size=(1000, 3))
COARSE = np.dtype([("speed", "<i2")])
STOPPING = np.cumsum(np.clip(np.abs(np.arange(1000) - 500) - 100, 0, 200) / 7)
ABRUPT = np.cumsum((np.abs(np.arange(1000) - 500) > 100) / 7)
FROZEN = np.r_[:300, [299] * 40, 340:1000]


@pytest.mark.parametrize("piece", [1, 97])
@pytest.mark.parametrize(
    ("values", "dtype", "rows", "count"),
    [
        (NOISE, layouts.IMU, np.arange(1000) // 5, 800),
        (NOISE, layouts.IMU, np.arange(1000) * 20 // 104, 807),
        (SMOOTH, layouts.GNSS, np.arange(1000) // 10 * 10, 900),
        (np.arange(1000.0), COARSE, np.arange(1000) // 5, 800),
        (NOISE, layouts.IMU, FROZEN, 40),
        (NOISE, layouts.IMU, np.r_[:500, 499, 501:1000], 1),
        (NOISE, layouts.IMU, np.r_[:900, [899] * 100], 100),
        (SMOOTH, layouts.GNSS, FROZEN, 40),
        (SMOOTH * 50, COARSE, FROZEN, 40),
        (NOISE[:, 0] * 30, COARSE, FROZEN, 40),
        (NOISE[:, 0] * 2, COARSE, slice(None), 0),
        (SMOOTH, COARSE, slice(None), 0),
        (STOPPING, layouts.GNSS, slice(None), 0),
        (ABRUPT, layouts.GNSS, slice(None), 0),
        (ABRUPT * 14, COARSE, slice(None), 0),
        (np.arange(1000) // 5 % 2 * 0.1, layouts.GNSS, slice(None), 0),
        (np.rint(NOISE[:, 0].cumsum() / 5) * 0.1, layouts.GNSS, slice(None), 0),
        (np.zeros(1000), layouts.IMU, slice(None), 0),
        (np.arange(1000) // 300 * 1.0, layouts.IMU, slice(None), 0),
    ],
)
def test_a_payload_that_is_sent_again_is_told_from_a_value_that_rests(
    examined, values, dtype, rows, count, piece
):
    columns = sensor("x", encoding="struct", dtype=dtype)
    columns["payloads"] = records(values[rows], dtype)
    report = examined(columns, piece=piece)
    assert report.counts == ({("x", "repeated"): count} if count else {})
    assert report.channels[0]["distinct_hz"] == pytest.approx(100 - count / 10, rel=0.12)


@pytest.mark.parametrize("size", [8, 24, 5000, None])
def test_opaque_payloads_of_any_size_are_compared_whole(examined, size):
    random, columns = np.random.default_rng(1), sensor("x", seconds=2)
    distinct = [random.bytes(size or 10 + n) for n in range(40)]
    assert examined(columns | {"payloads": [distinct[n // 5] for n in range(200)]}).counts == {
        ("x", "repeated"): 160
    }
    apart = [distinct[n // 5][:-1] + bytes([n]) for n in range(200)]
    assert examined(columns | {"payloads": apart}).counts == {}


@pytest.mark.parametrize("zero_ns", [0, HOST_NS])
def test_a_camera_that_is_stamped_when_it_is_published(examined, zero_ns):
    camera = sensor("cam", 20, jitter_ms=2, kind="camera")
    assert examined(camera).counts == {}
    assert examined(camera, needs_exposure=True).counts == {("cam", "zero-exposure"): 200}
    camera[TIME] = camera[PUBLISH] - zero_ns - np.random.default_rng(0).integers(3000, 9000, 200)
    assert examined(camera).counts == {
        ("cam", "publish-time-as-stamp"): 200,
        ("cam", "zero-exposure"): 200,
    }


def test_an_exposure_that_goes_missing(examined):
    camera = sensor("cam", 20, kind="camera")
    camera[EXPOSURE][3:] = 5 * MS
    assert examined(camera).counts == {("cam", "zero-exposure"): 3}


def test_an_import_or_a_replay_of_unsteady_stamps_is_not_stamped_at_publication(examined):
    imu = sensor("imu", jitter_ms=0.5)
    imu[TIME] = imu[PUBLISH].copy()
    assert examined(imu).counts == {}
    imu[PUBLISH] += 3600_000 * MS + np.random.default_rng(0).integers(0, 100, 1000)
    assert examined(imu).counts == {}


@pytest.mark.parametrize("offset_ms", [-300, 300, 10**9])
def test_a_channel_whose_clock_is_set_otherwise(examined, offset_ms):
    camera = sensor("cam", 20)
    camera[TIME] += offset_ms * MS
    assert examined(camera, *others()).counts.keys() == {("cam", "clock-mismatch")}


def test_latency_is_allowed_up_to_the_limit_and_the_exposure(examined):
    camera = sensor("cam", 20, latency_ms=130)
    assert examined(camera, *others()).counts.keys() == {("cam", "clock-mismatch")}
    assert examined(camera, *others(), latency_ns=150 * MS).counts == {}
    camera[EXPOSURE] += 40 * MS
    assert examined(camera, *others()).counts == {}


def test_simulated_and_real_time_do_not_mix(examined):
    assert examined(sensor("cam", clock="simulation"), *others()).counts == {
        ("cam", "clock-mismatch"): 1000
    }


@pytest.mark.parametrize("pace", [0.3, 5, 1000])
def test_a_simulation_may_run_at_any_pace_and_stand_still(examined, pace):
    sensors = [
        sensor(name, hz, clock="simulation") for name, hz in (("a", 100), ("b", 20), ("c", 5))
    ]
    for columns in sensors:
        elapsed = (columns[PUBLISH] - HOST_NS) / pace + 3000 * MS * (columns[TIME] > 9010 * MS)
        columns[PUBLISH] = HOST_NS + elapsed.astype(np.int64)
    assert examined(*sensors).counts == {}


@pytest.mark.parametrize("alone", [True, False])
def test_drift_is_found_and_measured(examined, alone):
    imu = sensor("imu", seconds=60, clock="internal" if alone else "simulation")
    beside = [] if alone else [sensor(n, 20, 60, clock="simulation") for n in "ab"]
    imu[TIME] += (imu[TIME] * 200e-6).astype(np.int64)
    (finding,) = examined(imu, *beside).findings
    assert finding[:2] == ("imu", "drift")
    ppm, _, how = finding.detail.split()[3:6]
    assert (int(ppm), how) == (pytest.approx(200, abs=15), "faster")
    assert examined(imu, *beside, drift_ppm=300).counts == {}


def test_a_file_that_was_written_from_memory_gives_no_finding(tmp_path):
    with Writer(tmp_path / "x.rec") as out:
        for name, hz in ("camera", 20), ("imu", 200):
            channel = out.channel(name, encoding="raw", rate_hz=hz)
            for n in range(5 * hz):
                channel.send(n.to_bytes(4), n * 10**9 // hz)
    with Recording(tmp_path / "x.rec") as rec:
        assert probe.examine(probe.of_recording(rec)).findings == []


@given(st.integers(0, 10**6), st.integers(56, 400), st.integers(4, 60), st.integers(1, 999))
def test_the_pattern_shows_a_tear_at_any_row(number, width, height, later):
    picture = pattern(number, width, height)
    assert frames_in(picture) == 1
    picture[2 + later % (height - 3) :] = pattern(number + later, width, 4)[0]
    assert frames_in(picture) == 2
    assert frames_in(np.random.default_rng(number).integers(0, 256, picture.shape, np.uint8)) == 0


def test_a_camera_on_a_car_that_brakes_to_a_stop_rests(examined):
    scene = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 90), np.uint8), (3000, 96))
    camera = sensor("cam", 20, encoding="mono8", width=96, height=96)
    places = np.cumsum(np.clip(np.abs(np.arange(200) - 100) - 20, 0, 25) / 2).astype(int)
    camera["payloads"] = [scene[:, x : x + 96].tobytes() for x in places]
    assert examined(camera).counts == {}


@pytest.mark.parametrize("codec", [None, "h264", "jpeg"])
def test_torn_and_frozen_pictures_show_through_an_encoder(examined, codec):
    camera = sensor("cam", 20, 3, encoding="bgr8", width=224, height=96)
    frames = [pattern(n, 224, 96) for n in np.r_[:40, [39] * 8, 48:60]]
    for n in 10, 20:
        frames[n][37:] = frames[n - 1][37:]
    camera["payloads"] = [frame.tobytes() for frame in frames]
    if codec:
        with Encoder(EncoderConfig(backend="software")) as encoder:
            stream = encoder.stream(camera["channel"], {"codec": codec}, "cam")
            packets = list(map(stream.encode, frames))
        camera |= {"channel": packets[0].channel, "payloads": [p.payload for p in packets]}
        camera[FLAGS][:] = [packet.keyframe for packet in packets]
    assert examined(camera).counts == {("cam", "torn"): 2, ("cam", "repeated"): 8}


def replayed(name, hz, **fields):
    columns = sensor(name, hz, **fields)
    return columns | {PUBLISH: HOST_NS + columns[TIME]}


@pytest.mark.parametrize("count", [1, 2])
def test_a_replay_that_stalls_while_it_alters_payloads_is_in_time(examined, count):
    sensors = [replayed("imu", 100), replayed("gnss", 5)][:count]
    sensors[0][FLAGS][100:] = Flag.INJECTED
    for columns in sensors:
        columns[PUBLISH] += 700 * MS * (columns[TIME] > 9050 * MS)
    assert examined(*sensors).counts == {}


@pytest.mark.parametrize("rows", [slice(None), slice(300, 600)])
@pytest.mark.parametrize("names", ["a", "ab"])
def test_an_offset_that_a_replay_gives_to_every_channel(examined, names, rows):
    sensors = [replayed(name, 100) for name in names]
    for columns in sensors:
        columns[TIME][rows] += 3 * MS
        columns[FLAGS][rows] = Flag.INJECTED
    assert examined(*sensors).counts.keys() == {(name, "clock-mismatch") for name in names}


def test_a_sensor_that_is_frozen_all_along(examined):
    imu = replayed("imu", 100) | {"payloads": [b"same"] * 1000}
    imu[FLAGS][:] = Flag.INJECTED
    picture = {"encoding": "mono8", "width": 2, "height": 2}
    still = {"payloads": [b"same"] * 200}
    real, simulated = (replayed(n, 20, simulated=n == "sim", **picture) for n in ("real", "sim"))
    assert examined(imu, real | still, simulated | still).counts == {
        ("imu", "repeated"): 999,
        ("real", "repeated"): 199,
    }


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize(("noise", "clip", "count"), [(0, 1, 29), (1, 30, 0), (30, 10, 0)])
def test_video_that_is_frozen_all_along_is_told_from_a_still_scene_and_a_loop(
    examined, codec, noise, clip, count
):
    random = np.random.default_rng(0)
    scene = cv2.resize(random.integers(40, 200, (12, 12, 3), np.uint8), (96, 96))
    frames = (scene + random.normal(0, noise, (clip, *scene.shape))).clip(0, 255).astype(np.uint8)
    camera = sensor("cam", 20, 1.5, encoding="bgr8", width=96, height=96)
    with Encoder(EncoderConfig(backend="software")) as encoder:
        stream = encoder.stream(camera["channel"], {"codec": codec, "gop": 10}, "cam/encoded")
        packets = [stream.encode(frames[n % clip]) for n in range(30)]
    camera |= {"channel": packets[0].channel, "payloads": [p.payload for p in packets]}
    camera[FLAGS][:] = [packet.keyframe for packet in packets]
    assert examined(camera).counts == ({("cam/encoded", "repeated"): count} if count else {})


@pytest.mark.parametrize("behind_ms", [3000, 10**7])
def test_a_replay_under_a_prefix_has_a_time_of_its_own(examined, behind_ms):
    old = [sensor(f"old/{name}", metadata={"replay_prefix": "old/"}) for name in "ab"]
    old.append(sensor("old/a/derived", source="old/a"))
    for columns in old:
        columns[TIME] -= behind_ms * MS
    assert examined(*others(), *old).counts == {}
    old[1][TIME] -= 500 * MS
    assert examined(*others(), *old).counts.keys() == {("old/b", "clock-mismatch")}


def test_numbers_that_jump_between_the_laps_of_a_range_are_no_gap(examined):
    imu = replayed("imu", 100)
    imu[SEQUENCE][500:] += 2000
    assert examined(imu).counts == {}


def test_a_smooth_value_in_opaque_bytes_may_stop(examined):
    angles = np.minimum(np.arange(1000), 800) * 0.0321 + 1
    payloads = [np.float32([1, angle]).tobytes() for angle in angles]
    assert examined(sensor("pose") | {"payloads": payloads}).counts == {}


def test_a_ros_image_that_is_sent_again_under_a_new_header(examined):
    schema = Schema("sensor_msgs/Image", "ros1msg", b"")
    camera = sensor("cam", 20, encoding="ros1", schema=schema)
    pictures = np.random.default_rng(0).integers(0, 256, (50, 64), np.uint8).repeat(4, axis=0)
    camera["payloads"] = [
        struct.pack("<7I5sB2I", n, n, 0, 0, 8, 8, 5, b"mono8", 0, 8, 64) + picture.tobytes()
        for n, picture in enumerate(pictures)
    ]
    assert examined(camera).counts == {("cam", "repeated"): 150}
    camera["payloads"][199] = b"damaged"
    assert examined(camera).counts == {("cam", "repeated"): 149}


@pytest.mark.filterwarnings("error")
def test_values_at_the_ends_of_their_range(examined):
    depth = sensor("depth", 10, 1, encoding="mono32f", width=1, height=1)
    bits = np.uint32([0x7F7FFFFF, 0xFF7FFFFF, 0x7F800001, 0x7F800000, 0] * 2)
    payloads = {"payloads": [number.tobytes() for number in bits]}
    value = sensor("value", 10, 1, encoding="struct", dtype=np.dtype([("x", "<f4")]))
    assert examined(depth | payloads, value | payloads).counts == {}


def test_a_sample_that_a_replay_reorders_is_on_the_right_clock(examined):
    imu = taken(replayed("imu", 100), np.r_[:10, 11, 10, 12:1000])
    imu[PUBLISH][11], imu[FLAGS][11] = imu[PUBLISH][10] + 1, Flag.INJECTED
    assert examined(imu, replayed("gnss", 10)).counts == {("imu", "backwards"): 1}
