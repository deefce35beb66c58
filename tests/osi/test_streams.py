"""Time, memory, views and plug-in models."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

import sensorloop
from sensorloop.formats.osi_messages import nanoseconds
from sensorloop.formats.osi_trace import read_ground_truth
from sensorloop_osi.plugin import models_in
from sensorloop_osi.session import Session
from sensorloop_osi.validation import Validator
from tests.osi.worlds import (
    ALL_ROUND,
    HOST,
    LORRY,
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

MS = 10**6


def times(times_ns, **sensor):
    outputs = sense_all([frame(HOST, time_ns=time_ns) for time_ns in times_ns], **sensor)
    return [(nanoseconds(d.last_measurement_time), nanoseconds(d.timestamp)) for d in outputs]


@given(st.sets(st.integers(0, 2000), min_size=1), st.sampled_from([1, 4, 10, 25, 200]))
def test_a_trigger_takes_the_newest_frame_that_is_not_later_and_none_twice(frames_ms, rate):
    expected = {}
    for trigger in range(0, max(frames_ms) + 1, 1000 // rate):
        if earlier := [time for time in frames_ms if time <= trigger]:
            expected.setdefault(max(earlier) * MS, (trigger + 30) * MS)
    found = times([time * MS for time in sorted(frames_ms)], rate_hz=rate, latency_ms=30)
    assert found == list(expected.items())


def test_jitter_of_a_nanosecond_changes_no_choice_of_frame():
    stamps = [n * STEP_NS + (0, 1, -1)[n % 3] for n in range(40)]
    assert times(stamps, rate_hz=10) == [(stamp, stamp) for stamp in stamps[::2]]


def test_a_rate_that_divides_no_second_does_not_drift():
    start = 1_800_000_000 * 10**9
    assert times(range(start, start + 10**10 + 1, 10 * MS), rate_hz=30)[300][1] == start + 10**10


def test_a_measurement_is_held_back_until_simulation_time_reaches_it():
    session = Session({"sensors": [{"name": "late", "latency_ms": 70}, {"name": "now"}]})
    ready = [session.sense(each.SerializeToString()) for each in drive(count=3)]
    assert [
        [(m.sensor, m.ready_ns // MS) for m in each] for each in (*ready, session.finish())
    ] == [
        [("now", 0)],
        [("now", 50)],
        [("late", 70), ("now", 100)],
        [("late", 120), ("late", 170)],
    ]


def test_a_run_that_starts_again_gives_the_same_again():
    frames = drive(car(1, 20), count=9)
    radar = {"name": "s", "preset": "radar", "rate_hz": 8, "latency_ms": 200}
    assert [m.data for m in measure(frames * 2, radar)] == [
        m.data for m in measure(frames, radar)
    ] * 2


def test_what_is_sent_once_is_remembered_and_what_is_repeated_can_be_removed():
    post = {"stationary_object": [standing(9, 5)]}

    def counts(*frames):
        return [len(data.stationary_object) for data in sense_all(frames)]

    assert counts(frame(HOST, **post), frame(HOST, host=None), frame(HOST)) == [1, 1, 1]
    assert counts(frame(HOST, **post), frame(HOST, **post), frame(HOST, host=None)) == [1, 1, 1]
    assert counts(frame(HOST, **post), frame(HOST, **post), frame(HOST)) == [1, 1, 0]


def test_ids_may_be_zero_huge_or_shared_between_sorts():
    truth = frame(standing(0, 0), car(2**64 - 2, 20), host=0, stationary_object=[standing(0, 9, 4)])
    truth.host_vehicle_id.ClearField("value")
    data = sense(truth)
    assert true_ids([*data.moving_object, *data.stationary_object]) == [2**64 - 2, 0]


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (frame(HOST, car(8, 9), host=None), "names no host; set --host-id.*one of: 7, 8$"),
        (frame(HOST, host=2**64 - 1), "names no host"),
        (frame(HOST, host=3), "lacks its host, 3"),
        (frame(), "no moving object"),
        (frame(HOST | {"vehicle_attributes": {"bbcenter_to_rear": {"x": math.inf}}}), "host's"),
        (frame(standing(7, 0, orientation_rate={"yaw": math.nan})), "turn rate"),
        (frame(HOST, car(8, math.nan)), "moving_object 8 has a position"),
        (SensorView(global_ground_truth=frame(HOST)), "is an osi3.SensorView, not"),
        (sense(frame(HOST)), "is an osi3.SensorData, not"),
    ],
)
def test_a_frame_that_cannot_be_sensed_says_why_and_spoils_no_other(truth, message):
    session = Session({"sensors": [ALL_ROUND]})
    with pytest.raises(sensorloop.InvalidError, match=message):
        session.sense(truth.SerializeToString())
    assert session.sense(frame(HOST).SerializeToString())


def test_static_content_counts_even_from_a_frame_that_is_refused():
    session = Session({"sensors": [ALL_ROUND]})
    with pytest.raises(sensorloop.InvalidError, match="no moving object"):
        session.sense(frame(stationary_object=[standing(9, 5)]).SerializeToString())
    (measured,) = session.sense(frame(HOST, host=None).SerializeToString())
    assert true_ids(SensorData.FromString(measured.data).stationary_object) == [9]
    for truth in frame(HOST, stationary_object=[standing(4, math.inf)]), frame(HOST, host=None):
        with pytest.raises(sensorloop.InvalidError, match="stationary_object 4"):
            session.sense(truth.SerializeToString())


def test_a_view_holds_the_host_its_data_and_only_what_shows():
    turn = {"velocity": {"x": 0, "y": 10}, "orientation_rate": {"yaw": 0.5}}
    host = thing(7, (100, 0, 0.75), (0, 0, math.pi / 2), **turn)
    host["vehicle_attributes"] = {"bbcenter_to_rear": {"x": -2}}
    others = standing(1, 100, 20, LORRY), car(2, 100, 40), car(3, 100, -20), car(4, 100, 500)
    centre = [{"x": 100, "y": y} for y in range(-90, 900, 60)]
    lanes = [{"id": {"value": 5}, "classification": {"centerline": centre}}, {"id": {"value": 6}}]
    truth = frame(*others, host, time_ns=5, lane=lanes, stationary_object=[standing(9, 0)])
    (measured,) = measure([truth], {"name": "s", "id": 3, "position": [1, 0, 0]}, views=True)
    view = SensorView.FromString(measured.view)
    seen, motion = view.global_ground_truth, view.host_vehicle_data.vehicle_motion
    assert list(seen.moving_object) == [truth.moving_object[4], truth.moving_object[0]]
    assert not seen.stationary_object
    assert [[p.y for p in lane.classification.centerline] for lane in seen.lane] == [
        [-30, 30, 90, 150]
    ]
    assert (view.sensor_id.value, view.host_vehicle_id.value, view.timestamp.nanos) == (3, 7, 5)
    assert view.mounting_position.position.x == 1
    assert numbers(motion.position) == pytest.approx((100, -2, 0.75))
    assert numbers(motion.velocity) == pytest.approx((10, -1, 0))


@pytest.mark.parametrize("name", ["swarm", "traffic_lights"])
def test_sensing_a_view_gives_what_sensing_the_ground_truth_gave(real_data, name):
    frames = list(read_ground_truth(real_data / f"osi/esmini_gt_{name}.osi.xz"))[::12]
    camera = {"name": "s", "preset": "camera"}
    mounted = camera | {"position": [2, 0.3, 1], "orientation_deg": [1, 2, 10]}
    direct, validator = measure(frames, mounted, views=True), Validator(SensorView)
    again = measure([SensorView.FromString(m.view) for m in direct], camera)
    first, second = (
        {
            (each.ready_ns, *true_ids([seen]), seen.base.SerializeToString())
            for each in run
            for data in [SensorData.FromString(each.data)]
            for seen in (*data.moving_object, *data.stationary_object, *data.traffic_light)
        }
        for run in (direct, again)
    )
    # Hidden objects shift the slices, and so a share in its third decimal.
    assert len(first ^ second) < len(first) / 200
    for measured in direct:
        validator.check(measured.view)
    # The swarm itself has wheels that turn infinitely fast.
    assert {f.rule for f in validator.findings() if f.severity == "error"} <= {"nan"}


MODEL = """
from osi3.osi_sensordata_pb2 import SensorData

class Counter:
    def __init__(self, sensor):
        self.scale = sensor.parameters["scale"]

    def sense(self, view):
        data = SensorData()
        for each in view.global_ground_truth.moving_object:
            data.moving_object.add().base.position.x = each.id.value * self.scale
        return data

class Silent(Counter):
    def sense(self, view):
        pass

class Broken(Counter):
    def sense(self, view):
        return 1 / 0
"""


def plugged(folder, model):
    (folder / "mine.py").write_text(MODEL)
    sensor = {"name": "s", "model": model, "parameters": {"scale": 2}, "latency_ms": 5, "id": 4}
    return measure(drive(car(1, 20), car(2, -20), count=1), sensor, models=models_in(folder))


def test_a_model_of_ones_own_gets_the_view_and_its_data_is_stamped(tmp_path):
    data = SensorData.FromString(plugged(tmp_path, "mine.py:Counter")[0].data)
    assert [each.base.position.x for each in data.moving_object] == [14, 2]
    assert (data.timestamp.nanos, data.sensor_id.value, data.version.version_major) == (
        5 * MS,
        4,
        3,
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mine:Broken", "mine.py, line 20: ZeroDivisionError"),
        ("mine:Silent", "gave a NoneType"),
        ("mine:Other", "has no class or function Other"),
        ("theirs:Counter", "there is no"),
        ("../mine.py:Counter", "is outside"),
        ("mine.py", "FILE.py:NAME"),
    ],
)
def test_a_model_that_fails_is_named(tmp_path, model, message):
    with pytest.raises(sensorloop.Error, match=message):
        plugged(tmp_path, model)


def test_times_before_zero_are_kept():
    stamps = [-1500 * MS, -1000 * MS, -500 * MS, 0]
    assert times(stamps) == [(stamp, stamp) for stamp in stamps]
