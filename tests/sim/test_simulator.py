import hashlib
from collections import Counter
from itertools import combinations, islice

import numpy as np
import pytest

from sensorloop.bridges.simulators import motion
from sensorloop.formats.osi_world import WorldStream, boxes_of
from sensorloop.geometry import Pose
from sensorloop_sim.highway import Highway
from sensorloop_sim.scene import Label
from sensorloop_sim.simulator import Simulator


@pytest.fixture(scope="module")
def simulator():
    return Simulator(seed=3)


@pytest.fixture(scope="module")
def steps(simulator):
    return list(simulator.run(islice(Highway(3), 21)))


def world_of(step):
    return WorldStream().read(next(r.payload for r in step.readings if r.channel == "truth"))


def on_a_box(points, boxes, tolerance):
    local = np.einsum("nji,pnj->pni", boxes.rotations, points[:, None] - boxes.centres)
    return (np.abs((np.abs(local) - boxes.sizes / 2).max(axis=2)) < tolerance).any(axis=1)


def to_world(points, world, calibration):
    pose = world.vehicle_frame().then(
        Pose.mounted(calibration.position, calibration.orientation_deg)
    )
    return points @ pose.rotation.T + pose.position


def test_the_seed_decides_every_byte():
    def digest(seed):
        steps = Simulator(seed).run(islice(Highway(seed), 3))
        return hashlib.sha256(
            b"".join(bytes(r.payload) for s in steps for r in s.readings)
        ).digest()

    assert digest(1) == digest(1) != digest(2)


def test_each_sensor_has_its_own_rate(steps):
    counts = Counter(r.channel for step in steps[1:] for r in step.readings)
    assert {name: counts[name] for name in ("imu", "can", "front/image", "lidar", "gnss")} == {
        "imu": 200,
        "can": 100,
        "front/image": 20,
        "lidar": 10,
        "gnss": 5,
    }


@pytest.mark.parametrize("camera", ["front", "rear"])
def test_labels_and_depth_agree_with_the_ground_truth(simulator, steps, camera):
    readings = {r.channel: r.payload for r in steps[-1].readings}
    labels, depth = readings[f"{camera}/labels"], readings[f"{camera}/depth"]
    calibration, world = simulator.channels[f"{camera}/depth"].calibration, world_of(steps[-1])
    fx, fy, cx, cy = calibration.intrinsics

    def points_of(label):
        rows, columns = np.nonzero((labels == label.value).all(axis=2))
        rays = np.stack([np.ones(len(rows)), (cx - columns) / fx, (cy - rows) / fy], axis=1)
        assert len(rays) > 50
        return to_world(rays * depth[rows, columns, None], world, calibration)

    assert on_a_box(points_of(Label.VEHICLE), boxes_of(world.moving), 1e-3).all()
    road = points_of(Label.ROAD)
    assert np.abs(road[:, 2]).max() < 1e-3
    assert np.abs(road[:, 1]).max() < 6.5
    assert np.array_equal(np.isinf(depth), (labels == Label.SKY.value).all(axis=2))
    assert np.array_equal(
        (readings[f"{camera}/image"] == 235).all(axis=2), (labels == 255).all(axis=2)
    )


def test_lidar_points_lie_on_the_ground_or_on_objects(simulator, steps):
    sweep, world = (
        next(r.payload for r in steps[-1].readings if r.channel == "lidar"),
        world_of(steps[-1]),
    )
    points = to_world(
        np.stack([sweep[a] for a in "xyz"], 1), world, simulator.channels["lidar"].calibration
    )
    raised = points[np.abs(points[:, 2]) > 1e-3]
    assert len(raised) > 50
    assert (
        on_a_box(raised, boxes_of(world.moving), 1e-3)
        | on_a_box(raised, boxes_of(world.static["stationary_object"].items), 1e-3)
    ).all()


def test_imu_gnss_and_can_tell_the_hosts_motion(steps):
    def records(name):
        return np.concatenate(
            [r.payload for step in steps for r in step.readings if r.channel == name]
        )

    first, last = (w.moving[w.host] for w in map(world_of, (steps[0], steps[-1])))
    forward, _, up = records("imu")["accel"].mean(axis=0)
    assert (forward, up) == pytest.approx((last["vx"] - first["vx"], 9.81), abs=0.02)
    assert records("can")["data"][-1, :2].view("<u2")[0] / 100 == pytest.approx(
        last["vx"], abs=0.02
    )
    assert records("gnss")["course"] == pytest.approx(90, abs=1)
    east = (
        np.radians(records("gnss")["longitude"][-1] - 11)
        * motion.EARTH_RADIUS
        * np.cos(np.radians(48))
    )
    assert east == pytest.approx(world_of(steps[-1]).vehicle_frame().position[0], abs=1.5)


@pytest.mark.parametrize("seed", range(3))
def test_traffic_lasts_and_never_collides(seed):
    for truth in islice(Highway(seed), 0, 2400, 20):
        assert len(truth.moving_object) > 5
        for a, b in combinations((vehicle.base for vehicle in truth.moving_object), 2):
            apart = abs(a.position.x - b.position.x) > (a.dimension.length + b.dimension.length) / 2
            assert (
                apart
                or abs(a.position.y - b.position.y) > (a.dimension.width + b.dimension.width) / 2
            )
