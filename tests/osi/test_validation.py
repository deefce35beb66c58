import math

import pytest
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.formats.osi_trace import traces_in
from sensorloop_osi.validation import Validator
from sensorloop_sim.highway import Highway
from tests.osi.worlds import sense_all


def findings(messages):
    validator = Validator(type(messages[0]))
    for message in messages:
        validator.check(message.SerializeToString())
    return validator.findings()


def sound():
    return [truth for _, truth in zip(range(4), Highway(0), strict=False)]


def spoil(message, path, value):
    *parents, leaf = path.split(".")
    for name in parents:
        message = message[int(name)] if name.isdigit() else getattr(message, name)
    if value is None:
        message.ClearField(leaf)
    else:
        setattr(message, leaf, value)


def test_the_built_in_simulator_is_valid():
    assert findings(sound()) == []


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("timestamp", None, "error required timestamp"),
        ("moving_object.1.id", None, "error required moving_object.id"),
        ("moving_object.1.base.position", None, "error required moving_object.base.position"),
        ("moving_object.1.id.value", 100, "error duplicate moving_object.id"),
        ("lane.0.id.value", 100, "warning duplicate lane.id"),
        ("lane.0.id.value", 2**64 - 1, "error range lane.id"),
        ("timestamp.nanos", 1, "error time timestamp"),
        ("timestamp.nanos", 50_000_000, "warning time timestamp"),
        ("moving_object.3.base.velocity.y", math.nan, "error nan moving_object.base.velocity.y"),
        (
            "lane.0.classification.centerline.2.x",
            -math.inf,
            "error nan lane.classification.centerline.x",
        ),
        (
            "moving_object.0.base.dimension.width",
            -1,
            "error range moving_object.base.dimension.width",
        ),
        (
            "environmental_conditions.temperature",
            20,
            "error range environmental_conditions.temperature",
        ),
        ("moving_object.2.base.dimension", None, "warning required moving_object.base.dimension"),
        ("lane.1.classification", None, "warning enum lane.classification"),
        ("moving_object.2.type", None, "warning enum moving_object.type"),
        ("lane.1.classification.type", 0, "warning enum lane.classification.type"),
        ("version.version_minor", 5, "error version version"),
        ("host_vehicle_id.value", 5, "error reference host_vehicle_id"),
        (
            "moving_object.0.vehicle_attributes.bbcenter_to_rear.x",
            1.4,
            "warning range moving_object.vehicle_attributes.bbcenter_to_rear.x",
        ),
    ],
)
def test_a_fault_is_found_with_its_frame_and_field(path, value, expected):
    frames = sound()
    spoil(frames[2], path, value)
    (finding,) = findings(frames)
    assert f"{finding.severity} {finding.rule} {finding.field}" == expected
    assert (finding.first_frame, finding.last_frame, finding.count) == (3, 3, 1)


@pytest.mark.parametrize(
    ("path", "value", "field"),
    [
        ("sensor_id", None, "sensor_id"),
        ("moving_object.0.base", None, "moving_object.base"),
        ("last_measurement_time.seconds", 9, "last_measurement_time"),
        (
            "moving_object.0.header.existence_probability",
            2,
            "moving_object.header.existence_probability",
        ),
        ("moving_object.0.candidate.0.probability", 0.5, "moving_object.candidate.probability"),
        ("lane_boundary.1.header.tracking_id.value", 1, "lane_boundary.header.tracking_id"),
    ],
)
def test_faults_in_sensor_data_are_found(path, value, field):
    outputs = sense_all(sound())
    spoil(outputs[1], path, value)
    assert [(finding.field, finding.first_frame) for finding in findings(outputs)] == [(field, 2)]


def test_cases_are_grouped_and_a_stream_needs_its_version_and_host_once():
    frames = sound()
    for truth in frames[1:]:
        truth.ClearField("version")
        truth.ClearField("host_vehicle_id")
        for vehicle in truth.moving_object[:2]:
            vehicle.base.position.z = math.nan
    assert [(f.count, f.first_frame, f.last_frame) for f in findings(frames)] == [(6, 2, 4)]
    assert {"version", "host_vehicle_id"} < {finding.field for finding in findings(frames[1:])}


@pytest.mark.parametrize("kind", [GroundTruth, SensorData])
def test_bytes_that_do_not_parse_are_a_finding(kind):
    validator = Validator(kind)
    validator.check(b"\xff")
    assert [finding.rule for finding in validator.findings()] == ["malformed"]


def test_real_traces_have_the_faults_that_they_are_known_for(real_data):
    def faults(name):
        trace = traces_in(next((real_data / "osi").glob(name)))[0]
        return {(f.severity, f.field) for f in findings(list(trace.messages())[:30])}

    assert faults("*minimal_valid*") == set()
    assert {severity for severity, _ in faults("*gt_cut-in*")} == {"warning"}
    assert faults("qc_*") >= {("error", "sensor_id"), ("error", "mounting_position")}
    assert ("warning", "global_ground_truth.lane.id") in faults("pmsf*")
