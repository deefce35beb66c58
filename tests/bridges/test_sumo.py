import json
import math
import subprocess
import sys
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficupdate_pb2 import TrafficUpdate

import sensorloop
from sensorloop import Recording
from sensorloop.formats.osi_messages import timestamp
from sensorloop_osi.validation import Validator
from tests.processes import PATIENCE, failure, run, started

pytest.importorskip("libsumo")
from sensorloop.bridges.simulators.sumo import scenario
from sensorloop.bridges.simulators.sumo.bridge import Sumo
from sensorloop.bridges.simulators.sumo.library import NETCONVERT

EXAMPLE = Path(__file__).parents[2] / "clients" / "examples" / "emergency_braking.py"
HOST, LEAD = 100, 110


@pytest.fixture(scope="module")
def circuit(tmp_path_factory):
    return scenario.generate(tmp_path_factory.mktemp("circuit"), 12, seed=1)


@pytest.fixture(scope="module")
def hill(tmp_path_factory):
    """A road that climbs by 1 in 10 to the north-west, with two cars and a walker."""
    folder = tmp_path_factory.mktemp("hill")
    for name, text in {
        "n.xml": """<nodes><node id="a" x="0" y="0" z="0"/>
            <node id="b" x="-60" y="80" z="10"/></nodes>""",
        "e.xml": """<edges>
            <edge id="up" from="a" to="b" spreadType="center" sidewalkWidth="2"/></edges>""",
        "hill.rou.xml": """<routes><route id="r" edges="up"/>
            <person id="ann" depart="0"><walk edges="up" arrivalPos="9"/></person>
            <vehicle id="ego" route="r" depart="0.1" departPos="50" departSpeed="10"/>
            <vehicle id="007" route="r" depart="1" departSpeed="10"/></routes>""",
    }.items():
        (folder / name).write_text(text)
    options = (
        "-n n.xml -e e.xml -o hill.net.xml --precision 4 --offset.disable-normalization -X never"
    )
    subprocess.run([NETCONVERT, *options.split()], cwd=folder, check=True, capture_output=True)
    return [folder / "hill.net.xml", folder / "hill.rou.xml"]


def truths(sumo):
    return (GroundTruth.FromString(step.readings[0].payload) for step in sumo.steps())


def xyz(vector):
    return np.array([vector.x, vector.y, vector.z])


def name_of(thing):
    return thing.source_reference[0].identifier[0]


class Drive:
    def __init__(self, sumo):
        self.sumo, self._steps = sumo, sumo.steps()
        self.start = self.after(0.05)

    def command(self, vehicle=HOST, **actions):
        """The reasons for what is dismissed."""
        header = {"action_header": {"action_id": {"value": 1}}}
        listed = [{f"{name}_action": header | fields} for name, fields in actions.items()]
        command = TrafficCommand(traffic_participant_id={"value": vehicle}, action=listed)
        return [it.failure_reason for it in self.sumo.command(command).dismissed_action]

    def after(self, seconds):
        *_, step = islice(self._steps, round(seconds * 20))
        self.truth = GroundTruth.FromString(step.readings[0].payload)
        self.update = TrafficUpdate.FromString(step.readings[1].payload)
        return self.update.update[0].base


@pytest.fixture
def drive(circuit):
    with Sumo(circuit, host=str(HOST)) as sumo:
        yield Drive(sumo)


def test_each_box_has_its_front_where_sumos_own_output_has_it(circuit, tmp_path):
    output = ["--fcd-output", str(tmp_path / "fcd.xml"), "--precision", "4"]
    with Sumo(circuit, options=output) as sumo:
        frames = list(islice(truths(sumo), 200))
    steps, yaws = ElementTree.parse(tmp_path / "fcd.xml").findall("timestep"), []
    for truth, step in zip(frames, steps, strict=True):
        assert truth.timestamp == timestamp(round(float(step.get("time")) * 1000) * 10**6)
        bases = {name_of(thing): thing.base for thing in truth.moving_object}
        assert len(bases) == len(step) == 12
        for vehicle in step:
            base, north = bases[vehicle.get("id")], math.radians(float(vehicle.get("angle")))
            ahead = np.array([math.sin(north), math.cos(north)])
            front = xyz(base.position)[:2] + ahead * base.dimension.length / 2
            assert math.dist(front, [float(vehicle.get(axis)) for axis in "xy"]) < 0.001
            yaws.append(base.orientation.yaw)
            assert math.dist(ahead, (math.cos(yaws[-1]), math.sin(yaws[-1]))) < 1e-5
    assert len(set(np.round(yaws))) > 4


def test_on_a_slope_the_centre_is_above_the_lane_within_a_centimetre(hill):
    with Sumo(hill, host="ego") as sumo:
        frames = list(truths(sumo))
    assert not frames[0].HasField("host_vehicle_id")
    truth, ahead = frames[2], np.array([-60, 80, 10]) / math.hypot(100, 10)
    car, walker = truth.moving_object
    (lane,) = (lane for lane in truth.lane if lane.classification.type == 2)
    up = np.cross(ahead, [-0.8, -0.6, 0])
    centre = xyz(lane.classification.centerline[0]) + (50 - 5 / 2) * ahead + 1.5 / 2 * up
    assert math.dist(xyz(car.base.position), centre) < 0.01
    assert xyz(car.base.velocity) == pytest.approx(10 * ahead, abs=0.001)
    assert car.base.orientation.pitch == pytest.approx(-math.atan(0.1), abs=1e-4)
    assert car.moving_object_classification.assigned_lane_id[0] == lane.id
    assert (name_of(car), car.id, name_of(walker)) == ("ego", truth.host_vehicle_id, "ann")
    assert walker.type == walker.TYPE_PEDESTRIAN
    # It ends with its host, while the second car is still on its way.
    assert {"ego", "007"} <= set(map(name_of, frames[-1].moving_object))


def test_without_a_host_each_vehicle_is_that_in_turn_until_sumo_ends(hill):
    with Sumo(hill) as sumo:
        hosts = [
            [name_of(o) for o in t.moving_object if o.id == t.host_vehicle_id] for t in truths(sumo)
        ]
    assert list(dict.fromkeys(name for names in hosts for name in names)) == ["ego", "007"]
    with pytest.raises(sensorloop.Error, match="'nobody'"), Sumo(hill, host="nobody") as sumo:
        list(sumo.steps())


def test_frames_are_valid_osi_with_lanes_around_the_host(drive):
    validator = Validator(GroundTruth)
    for _ in range(3):
        drive.after(0.05)
        validator.check(drive.truth.SerializeToString())
    assert validator.findings() == []
    lanes = {name_of(lane): lane for lane in drive.truth.lane}
    lines = {line.id.value: line for line in drive.truth.lane_boundary}
    about = lanes["south_1"].classification
    sides = [
        lines[ids[0].value] for ids in (about.right_lane_boundary_id, about.left_lane_boundary_id)
    ]
    assert [side.boundary_line[0].position.y for side in sides] == pytest.approx(
        [-1.8, 1.8], abs=0.01
    )
    assert about.left_adjacent_lane_id[0] == lanes["south_2"].id
    assert "east_1" not in lanes
    drive.after(15)
    assert "east_1" in map(name_of, drive.truth.lane)


def test_a_speed_is_reached_in_its_time_and_held_until_the_action_ends(drive):
    assert drive.command(speed={"absolute_target_speed": 5, "duration": 2}) == []
    halfway = drive.after(1)
    assert (halfway.velocity.x, halfway.acceleration.x) == pytest.approx((15, -10))
    assert drive.after(3).position.x - drive.start.position.x == pytest.approx(30 + 10, abs=0.01)
    drive.command(end_actions={"target_action_id": [{"value": 1}]})
    assert drive.after(2).velocity.x > 6


def test_a_lane_change_takes_its_time(drive):
    drive.command(lane_change={"relative_target_lane": 1, "duration": 2})
    halfway = drive.after(1)
    assert -2.2 < halfway.position.y < -1.4
    assert halfway.velocity.y == pytest.approx(-1.8, abs=0.1)
    assert drive.after(1.5).position.y == pytest.approx(-3.6, abs=0.01)
    assert drive.command(lane_change={"relative_target_lane": 1}) == [
        "there is no lane 1 to the right"
    ]


def test_a_teleported_vehicle_is_there_within_a_centimetre_and_drives_on(drive):
    drive.command(teleport={"position": {"x": 600, "y": 3.2}})
    there = drive.after(0.05)
    assert math.dist(xyz(there.position)[:2], (600, 3.2)) < 0.01
    assert there.velocity.x == pytest.approx(25)
    assert 620 < drive.after(1).position.x < 630


def test_a_trajectory_is_followed_on_time(drive):
    x = drive.start.position.x
    path = [(1, x + 20, 0), (2, x + 40, 2), (3, x + 50, 2)]
    points = [{"timestamp": {"seconds": t}, "position": {"x": x, "y": y}} for t, x, y in path]
    assert drive.command(follow_trajectory={"trajectory_point": points}) == []
    base = drive.after(1.5)
    found = *xyz(base.position)[:2], *xyz(base.velocity)[:2]
    assert found == pytest.approx((x + 30, 1, 20, 2), abs=0.01)
    assert drive.after(2.5).position.x == pytest.approx(x + 60, abs=0.01)


def test_commanded_vehicles_come_back_in_the_update_and_others_are_refused(drive):
    assert drive.command(5, speed={}) == ["there is no vehicle 5"]
    assert "not supported" in drive.command(follow_path={})[0]
    drive.command(LEAD, speed={"dynamics_shape": "DYNAMICS_SHAPE_STEP"})
    drive.after(0.05)
    _, lead = drive.update.update
    assert (lead.id.value, lead.base.velocity.x) == (LEAD, 0)
    assert lead in drive.truth.moving_object


def test_bad_files_are_named(hill, tmp_path):
    (broken := tmp_path / "broken.net.xml").write_text("<net")
    for files, cause in (
        ([tmp_path / "no.sumocfg"], "no such file"),
        (hill[:1], "and routes"),
        ([broken, hill[1]], "SUMO: .*broken.net.xml"),
    ):
        with pytest.raises(sensorloop.Error, match=cause):
            Sumo(files)


@pytest.mark.slow
def test_the_command_runs_a_configuration_to_its_end(loop, hill, tmp_path):
    (config := tmp_path / "hill.sumocfg").write_text(
        f'<configuration><n value="{hill[0]}"/><r value="{hill[1]}"/><end value="2"/>'
        '<verbose value="true"/></configuration>'
    )
    done = run("bridge", "sumo", config, "--rate", "unlimited", "--json", "--address", loop.address)
    assert json.loads(done.stdout)["channels"]["truth"]["samples"] == 40
    assert "2 to " in failure("bridge", "sumo", "--vehicles", 9999, "--address", loop.address)


@pytest.mark.slow
def test_a_lockstep_replay_of_the_closed_loop_brakes_at_the_same_time(cluster, up, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", cluster.address)

    def braking(name, *command):
        """What the example says, and its commands as they were recorded."""
        cluster.jobs.create({"name": name, "record": {}})
        with started(sys.executable, EXAMPLE) as example:
            assert example.stdout.readline() == "waiting for the simulator\n"
            done = run(*command)
            assert done.returncode == 0, done.stderr
            said = example.communicate(timeout=PATIENCE)[0].splitlines()
        cluster.jobs.stop(name)
        with Recording(up.data / "recordings" / name) as rec:
            return said, [(s.time_ns, bytes(s.payload)) for s in rec.samples("traffic/command")]

    said, commands = braking("live", "bridge", "sumo", "--lockstep", "--seconds", 12)
    assert braking("again", "play", "live", "truth", "--lockstep") == (said, commands)
    actions = [(t, a) for t, c in commands[2:] for a in TrafficCommand.FromString(c).action]
    ((braking_ns, action),) = actions
    assert action.speed_action.absolute_target_speed == 0
    assert said[0].startswith(f"braking at {braking_ns / 1e9:.2f} s")
    with Recording(up.data / "recordings" / "live") as rec:
        *_, last = rec.samples("traffic/update")
        host, lead = (thing.base for thing in TrafficUpdate.FromString(last.payload).update)
    assert host.velocity.x == lead.velocity.x == 0
    assert 1 < lead.position.x - host.position.x - 4.6 < 15


def test_options_that_start_no_simulation_are_refused():
    with pytest.raises(sensorloop.Error, match="start no simulation"):
        Sumo(options=["--version"])
