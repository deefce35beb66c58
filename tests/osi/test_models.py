import math
from collections import Counter

import numpy as np
import pytest
from osi3.osi_object_pb2 import MovingObject
from osi3.osi_sensordata_pb2 import SensorData

import sensorloop
from sensorloop_osi.session import Session
from sensorloop_osi.validation import Validator
from tests.osi.worlds import (
    HOST,
    STEP_NS,
    car,
    drive,
    frame,
    measure,
    numbers,
    sense,
    sense_all,
    standing,
    thing,
    true_ids,
)

NOISY = ["camera", "radar", "lidar"]
SURE = {"detection_probability": 1, "range_falloff": 0, "false_positives": 0}
FRAMES = 2000


def detection_rate(*vehicles, environment=None, **sensor):
    frames = drive(*vehicles, count=FRAMES, environmental_conditions=environment)
    return sum(1 in true_ids(data.moving_object) for data in sense_all(frames, **sensor)) / FRAMES


def test_the_chance_of_a_detection_falls_with_range_and_visible_share():
    settings = {"detection_probability": 0.9, "range_falloff": 0.5, "full_visible_share": 1}
    assert detection_rate(car(1, 12), **settings) == pytest.approx(0.9, abs=0.03)
    far = 0.9 * (1 - 0.5 * 0.9**4)
    assert detection_rate(car(1, 92.25), **settings) == pytest.approx(far, abs=0.03)
    wall = standing(2, 6, 2, size=(0.1, 4, 3))
    assert detection_rate(car(1, 12), wall, **settings) == pytest.approx(0.45, abs=0.03)
    assert detection_rate(car(1, 12), wall, min_visible_share=0.55) == 0


def test_fog_and_night_blind_a_camera_and_not_a_radar():
    for environment in (
        {"fog": "FOG_DENSE"},
        {"ambient_illumination": "AMBIENT_ILLUMINATION_LEVEL1"},
    ):
        assert detection_rate(car(1, 60), environment=environment, preset="camera") == 0
        assert detection_rate(car(1, 60), environment=environment, preset="radar") > 0.9
    rain = {"precipitation": "PRECIPITATION_HEAVY"}
    assert 0 < detection_rate(car(1, 75), environment=rain, preset="camera") < 0.75
    assert detection_rate(car(1, 75), preset="camera") > 0.9


def test_a_rigs_weather_takes_the_place_of_the_ground_truths():
    frames = drive(car(1, 60), count=1, environmental_conditions={"fog": "FOG_DENSE"})
    camera = {"name": "s", "preset": "camera"} | SURE
    for fog, count in ("", 0), ("Good visibility", 1):
        (measured,) = measure(frames, camera, weather={"fog": fog})
        assert len(SensorData.FromString(measured.data).moving_object) == count


@pytest.mark.parametrize("preset", NOISY)
def test_the_errors_are_as_large_as_base_rmse_says(preset):
    target = thing(1, (40, 17, 5), (0, 0, 3.14), velocity={"x": 3, "y": 1, "z": 0})
    frames = drive(target, count=FRAMES)
    exact = sense(frames[0]).moving_object[0].base
    seen = [data.moving_object[0] for data in sense_all(frames, preset=preset, **SURE)]
    for part in "position", "velocity", "dimension", "orientation":
        errors = np.array([numbers(getattr(each.base, part)) for each in seen])
        errors = np.remainder(errors - numbers(getattr(exact, part)) + math.pi * 9, math.tau * 9)
        errors = errors - math.pi * 9 if part != "orientation" else np.sin(errors - math.pi * 9)
        stated = np.array([numbers(getattr(each.base_rmse, part)) for each in seen])
        actual, claimed = (np.sqrt((each**2).mean(axis=0)) for each in (errors, stated))
        assert actual == pytest.approx(claimed, rel=0.06, abs=1e-9)
        assert (abs(errors.mean(axis=0)) <= 0.1 * claimed + 1e-9).all()
        assert claimed.any()


def test_the_noise_is_normal_in_range_and_in_angle():
    ring = [thing(10 + n, (50 * math.cos(n / 9), 50 * math.sin(n / 9), 0.75)) for n in range(50)]
    frames = drive(*ring, count=FRAMES)
    outputs = sense_all(frames, range_noise=0.5, azimuth_noise_deg=0.2, fov_deg=[360, 30])
    x, y = np.array(
        [(o.base.position.x, o.base.position.y) for d in outputs for o in d.moving_object]
    ).T
    turned = np.angle((x + 1j * y) * np.exp(-1j * np.tile(np.arange(50) / 9, FRAMES)))
    for errors in (np.hypot(x, y) - 50) / 0.5, np.degrees(turned) / 0.2:
        for limit in 0.5, 1, 2, 3, 3.7:
            expected = math.erfc(limit / math.sqrt(2)) * len(errors)
            assert abs((abs(errors) > limit).sum() - expected) < 4 * math.sqrt(expected)


def test_ghosts_come_at_their_rate_within_the_view_and_name_no_object():
    outputs = sense_all(drive(count=FRAMES), false_positives=1.5, range=50, fov_deg=[40, 10])
    ghosts = [ghost for data in outputs for ghost in data.moving_object]
    assert len(ghosts) / FRAMES == pytest.approx(1.5, abs=0.1)
    assert np.var([len(data.moving_object) for data in outputs]) == pytest.approx(1.5, abs=0.2)
    assert not true_ids(ghosts)
    assert len({ghost.header.tracking_id.value for ghost in ghosts}) == len(ghosts)
    for ghost in ghosts:
        place = complex(ghost.base.position.x, ghost.base.position.y)
        assert abs(place) <= 50
        assert abs(np.angle(place, deg=True)) <= 20
        assert ghost.header.existence_probability <= 0.5


def test_a_class_is_wrong_as_often_as_its_candidates_say():
    outputs = sense_all(drive(car(1, 20), count=FRAMES), class_confusion=0.2)
    classes = MovingObject.VehicleClassification
    counts = Counter(
        tuple((c.vehicle_classification.type, c.probability) for c in d.moving_object[0].candidate)
        for d in outputs
    )
    right = (classes.TYPE_CAR, 0.8), (classes.TYPE_VAN, 0.2)
    assert counts.keys() == {right, ((classes.TYPE_VAN, 0.8), (classes.TYPE_CAR, 0.2))}
    assert counts[right] / FRAMES == pytest.approx(0.8, abs=0.03)


def test_a_track_outlasts_misses_and_ends_after_its_time():
    present = [True] * 100 + [False] * 30 + [True] * 20
    frames = [
        frame(HOST, *[car(1, 20)] * here, time_ns=n * STEP_NS) for n, here in enumerate(present)
    ]
    outputs = sense_all(frames, preset="radar", detection_probability=0.7, false_positives=0)
    seen = {n: data.moving_object[0].header for n, data in enumerate(outputs) if data.moving_object}
    assert 60 < len(seen) < 110
    for track, numbers_ in (1, range(100)), (2, range(130, 150)):
        first, *rest = (n for n in numbers_ if n in seen)
        assert {seen[n].tracking_id.value for n in (first, *rest)} == {track}
        assert [seen[n].age for n in rest] == pytest.approx([(n - first) * 0.05 for n in rest])
        assert (
            seen[first].existence_probability
            < 0.5
            < max(seen[n].existence_probability for n in rest)
        )


def test_the_same_seed_gives_the_same_bytes_whatever_other_sensors_there_are():
    frames = drive(car(1, 20), car(2, 40, 5), count=50)
    radar = {"name": "radar", "preset": "radar", "false_positives": 1}

    def bytes_of(name, *sensors, seed=5):
        return [m.data for m in measure(frames, *sensors, seed=seed) if m.sensor == name]

    alone, twin = bytes_of("radar", radar), radar | {"name": "twin"}
    assert alone == bytes_of("radar", twin, radar, {"name": "c", "preset": "camera", "rate_hz": 7})
    assert not set(alone) & set(bytes_of("radar", radar, seed=6))
    first, second = (SensorData.FromString(data[0]) for data in (alone, bytes_of("twin", twin)))
    assert first.moving_object[0].base != second.moving_object[0].base


def line(number, *points):
    return {
        "id": {"value": number},
        "boundary_line": [{"position": {"x": x, "y": y}, "width": 0.1} for x, y in points],
        "classification": {"type": "TYPE_DASHED_LINE", "color": "COLOR_YELLOW"},
    }


def furnished(count):
    plate = {"classification": {"type": "TYPE_RAIN"}}
    limit = {"type": "TYPE_SPEED_LIMIT_BEGIN", "value": {"value": 80}}
    sign = {"main_sign": {"base": thing(0, (30, -5, 2))["base"], "classification": limit}}
    return drive(
        count=count,
        lane_boundary=[
            line(20, *((x, 2) for x in range(-50, 300, 20))),
            line(21, (-9, 0), (-5, 0)),
        ],
        traffic_sign=[sign | {"id": {"value": 30}, "supplementary_sign": [plate]}],
        traffic_light=[thing(40, (50, 3, 4)) | {"classification": {"color": "COLOR_RED"}}],
        road_marking=[thing(50, (15, 0, 0), size=(3, 1, 0))],
    )


def test_a_camera_reports_lines_signs_and_lights_and_a_radar_does_not():
    (data,) = sense_all(furnished(1), preset="camera", range_noise_share=0, **SURE)
    (boundary,), (sign,), (light,) = data.lane_boundary, data.traffic_sign, data.traffic_light
    assert true_ids([boundary, sign, light, *data.road_marking]) == [20, 30, 40, 50]
    # One point beyond each end of the view.
    along = [point.position.x for point in boundary.boundary_line]
    assert along == pytest.approx(range(-10, 140, 20), abs=0.5)
    assert [p.position.x for p in boundary.boundary_line_rmse][1:] == pytest.approx(
        [0.1] * 7, abs=0.01
    )
    assert boundary.candidate[0].classification == furnished(1)[0].lane_boundary[0].classification
    assert sign.main_sign.candidate[0].classification.value.value == 80
    assert sign.main_sign.base.position.y == pytest.approx(-5, abs=0.5)
    assert "TYPE_RAIN" in str(sign.supplementary_sign[0].candidate[0].classification)
    assert "COLOR_RED" in str(light.candidate[0].classification)
    (data,) = sense_all(furnished(1), preset="radar", **SURE)
    assert [*data.lane_boundary, *data.traffic_sign, *data.traffic_light] == []


def test_a_line_that_comes_back_into_view_is_two_stretches():
    hairpin = line(20, (10, 1), (90, 1), (200, 1), (300, 1), (300, -1), (200, -1), (10, -1))
    first, second = sense_all(drive(count=2, lane_boundary=[hairpin]))[1].lane_boundary
    assert [p.position.x for p in first.boundary_line] == [10, 90, 200]
    assert [p.position.x for p in second.boundary_line] == [200, 10]
    assert [each.header.tracking_id.value for each in (first, second)] == [1, 2]


@pytest.mark.parametrize("preset", ["ideal", *NOISY])
def test_what_a_sensor_reports_is_valid(preset):
    validator = Validator(SensorData)
    frames = furnished(40)
    for each in frames:
        each.moving_object.add(**car(1, 20))
    for measured in measure(frames, {"name": "s", "preset": preset, "false_positives": 2}):
        validator.check(measured.data)
    assert (validator.frames, validator.findings()) == (40, [])


@pytest.mark.parametrize(
    ("sensors", "message"),
    [
        ([], "1 to 64 sensors"),
        ([{"name": "a"}, {"name": "a"}], "several sensors with the name"),
        ([{"name": "a", "id": 1}, {"name": "b", "id": 1}], "several sensors with the id"),
        ([{"name": "../a"}], "has no /"),
        ([{"name": "a", "preset": "sonar"}], "unknown preset"),
        ([{"name": "a", "position": [1, 2]}], "position needs 3"),
        ([{"name": "a", "range": 0}], "above 0"),
        ([{"name": "a", "fov_deg": [400, 30]}], "at most 360"),
        ([{"name": "a", "rate_hz": 0}], "rate_hz is from"),
        ([{"name": "a", "latency_ms": -1}], "latency_ms is from"),
        ([{"name": "a", "detection_probability": 90}], "from 0 to 1, not 90"),
        ([{"name": "a", "range_noise": "NaN"}], "range_noise is from"),
        ([{"name": "a", "reports": ["clouds"]}], "cannot report"),
        ([{"name": "a", "rang": 5}], "rang"),
    ],
)
def test_a_bad_rig_is_refused(sensors, message):
    with pytest.raises(sensorloop.InvalidError, match=message):
        Session({"sensors": sensors})


def test_a_slow_sensor_keeps_the_tracks_that_it_never_misses():
    outputs = sense_all(drive(car(1, 20), count=200), preset="lidar", rate_hz=0.5, **SURE)
    headers = [data.moving_object[0].header for data in outputs]
    assert [(h.tracking_id.value, h.age) for h in headers] == [(1, 2 * n) for n in range(5)]
