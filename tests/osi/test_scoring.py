import pytest
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.formats.osi_messages import TRUTHS
from sensorloop.formats.osi_trace import open_trace
from sensorloop.v1.osi_pb2 import Rig
from sensorloop_osi.pairing import Pairing
from sensorloop_osi.scoring import Score
from tests.osi.worlds import LORRY, car, drive, sense_all, standing, trace

# In view, hidden by the lorry, in view, and behind the host.
TRAFFIC = standing(1, 20, size=LORRY), car(2, 40), car(3, 60, 20, velocity={"x": 5}), car(4, -30)
FRAMES = drive(*TRAFFIC, count=10)


@pytest.fixture
def score(tmp_path):
    def scored(outputs, frames=FRAMES, rig=(), **options):
        (tmp_path / "truth").write_bytes(trace(frames))
        (tmp_path / "data").write_bytes(trace(outputs))
        truth = open_trace(tmp_path / "truth", TRUTHS)
        pairing = Pairing(truth, open_trace(tmp_path / "data", [SensorData]), Rig(sensors=rig))
        result = Score(**options)
        for pair in pairing:
            result.add(pair)
        return result.report() | {"outside": pairing.outside}

    return scored


def some(report, names):
    return [report[name] for name in names.split()]


def test_an_ideal_sensor_is_perfect_and_what_is_hidden_is_no_miss(score):
    report = score(sense_all(FRAMES, position=[2, 0, 0], orientation_deg=[0, 0, 5], latency_ms=70))
    assert some(report, "precision recall position_rmse velocity_rmse") == pytest.approx(
        [1, 1, 0, 0]
    )
    assert some(report, "visible missed could_not_be_seen id_switches outside") == [20, 0, 10, 0, 0]
    by_range = [some(row, "visible could_not_be_seen") for row in report["by_range"]]
    assert by_range == [[10, 0], [0, 10], [10, 0], [0, 0], [0, 0]]
    assert report["by_range"][3]["recall"] is None


@pytest.mark.parametrize("labelled", [True, False], ids=["by id", "by position"])
def test_each_sort_of_error_is_counted(score, labelled):
    outputs = sense_all(FRAMES)
    for number, data in enumerate(outputs):
        lorry, other = data.moving_object
        lorry.base.position.y += 1.5
        other.base.velocity.x += 2
        other.header.tracking_id.value = 50 + number // 4
        for each in () if labelled else data.moving_object:
            each.header.ClearField("ground_truth_id")
    del outputs[9].moving_object[0]
    outputs[0].moving_object.append(outputs[0].moving_object[1])
    outputs[1].moving_object.add().base.position.x = 90
    outputs[2].moving_object.add().base.position.x = 40
    report = score(outputs)
    counts = "detected missed false_positives detected_unseen id_switches"
    assert some(report, counts) == [19, 1, 2, 1, 2]
    assert some(report, "precision recall") == [20 / 22, 19 / 20]
    assert report["by_range"][0]["position_rmse"] == pytest.approx(1.5)
    assert report["velocity_rmse"] == pytest.approx(2)


def test_the_view_comes_from_the_rig_or_the_data_and_is_otherwise_all_round(score):
    outputs = sense_all(FRAMES, range=30)
    assert some(score(outputs), "visible missed") == [10, 0]
    assert some(score(outputs, rig=[{"name": "any"}]), "visible missed") == [20, 10]
    for data in outputs:
        data.ClearField("virtual_detection_area")
    assert some(score(outputs), "visible missed") == [30, 20]


def test_measurements_outside_the_truths_time_do_not_count(score):
    assert some(score(sense_all(FRAMES), FRAMES[2:6]), "measurements outside") == [5, 5]


def test_a_noisy_sensor_scores_as_it_was_set(score):
    frames = drive(*TRAFFIC, count=600)
    outputs = sense_all(frames, detection_probability=0.8, range_noise=0.5, false_positives=0.4)
    report = score(outputs, frames)
    assert some(report, "recall precision") == pytest.approx([0.8, 0.8], abs=0.03)
    assert report["by_range"][0]["position_rmse"] == pytest.approx(0.5, abs=0.1)
