import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorloop.formats.osi_messages import TRUTHS
from sensorloop.formats.osi_trace import open_trace
from sensorloop_osi.session import Session
from tests.osi.worlds import (
    ALL_ROUND,
    HOST,
    LORRY,
    frame,
    measure,
    reference_rotation,
    sense,
    standing,
    thing,
    true_ids,
)

RAYS = 20_000


def shares(truth, field="moving_object", **sensor):
    (measurement,) = measure([truth], ALL_ROUND | sensor)
    things, sights = measurement.sighting.of(field)
    return dict(zip(things.rows["id"].tolist(), sights["share"].tolist(), strict=True))


def depths(rays, box):
    centre, angles, size = box
    rotation = reference_rotation(angles)
    local, middle = rays @ rotation, centre @ rotation
    with np.errstate(divide="ignore"):
        a, b = (middle - size / 2) / local, (middle + size / 2) / local
    enters, leaves = np.minimum(a, b).max(axis=1), np.maximum(a, b).min(axis=1)
    return np.where((enters > 0) & (enters <= leaves), enters, np.inf)


def cast(boxes, number, fov_deg):
    """A box's visible share, from rays spread evenly over the cone around it."""
    centre, _, size = boxes[number]
    distance, radius = np.linalg.norm(centre), np.linalg.norm(size) / 2
    rim = math.sqrt(1 - (radius / distance) ** 2) if distance > radius else -1
    x, turn = np.linspace(1, rim, RAYS), np.arange(RAYS) * math.pi * (3 - math.sqrt(5))
    cone = np.stack([x, np.sqrt(1 - x * x) * np.cos(turn), np.sqrt(1 - x * x) * np.sin(turn)], 1)
    aim = 0, -math.asin(centre[2] / distance), math.atan2(centre[1], centre[0])
    rays = cone @ reference_rotation(aim).T
    own = depths(rays, boxes[number])
    rays, own = rays[own < np.inf], own[own < np.inf]
    free = abs(np.arctan2(rays[:, 1], rays[:, 0])) <= math.radians(fov_deg[0]) / 2
    free &= abs(np.arcsin(rays[:, 2])) <= math.radians(fov_deg[1]) / 2
    for other in boxes:
        free &= depths(rays, other) >= own
    return free.mean()


def scatter(seed, tumbling):
    """Boxes that touch neither each other nor the sensor."""
    random, boxes = np.random.default_rng(seed), []
    while len(boxes) < 14:
        size = random.uniform((1, 0.5, 0.5), (10, 3, 4))
        centre = random.uniform((-25, -12, -8), (35, 12, 8))
        angles = random.uniform(-math.pi, math.pi, 3)
        if not tumbling:
            centre[2], angles[:2] = size[2] / 2 - 0.6, angles[:2] / 100
        spheres = [(np.zeros(3), 0), *((c, np.linalg.norm(s) / 2) for c, _, s in boxes)]
        if all(np.linalg.norm(centre - c) > r + np.linalg.norm(size) / 2 for c, r in spheres):
            boxes.append((centre, angles, size))
    return boxes


@pytest.mark.parametrize("tumbling", [False, True], ids=["on the ground", "tumbling"])
@pytest.mark.parametrize("fov_deg", [(360, 180), (100, 20), (300, 50)], ids=str)
def test_visible_shares_agree_with_a_ray_caster(tumbling, fov_deg):
    ours, theirs = [], []
    for seed in range(6):
        boxes = scatter(seed, tumbling)
        things = [thing(100 + n, *box) for n, box in enumerate(boxes)]
        truth = frame(thing(7, (0, 0, 0)), *things[::2], stationary_object=things[1::2])
        found = shares(truth, fov_deg=fov_deg) | shares(truth, "stationary_object", fov_deg=fov_deg)
        ours += [found[100 + n] for n in range(len(boxes))]
        theirs += [cast(boxes, n, fov_deg) for n in range(len(boxes))]
    ours, theirs = np.array(ours), np.array(theirs)
    assert ((theirs > 0.05) & (theirs < 0.95)).sum() > 8
    assert abs(ours - theirs).max() < 0.05
    assert abs(ours - theirs).mean() < 0.005
    assert (ours[theirs > 0.005] > 0).all()
    assert (ours[theirs == 0] < 0.002).all()


def test_a_lorry_behind_a_car_is_seen_and_a_car_behind_a_lorry_is_not():
    behind_a_car = shares(frame(HOST, standing(1, 15), standing(2, 35, size=LORRY)))
    assert behind_a_car[1] == 1
    assert 0.3 < behind_a_car[2] < 0.7
    behind_a_lorry = frame(HOST, standing(1, 40), standing(2, 20, size=LORRY))
    assert true_ids(sense(behind_a_lorry).moving_object) == [2]


@given(st.floats(-math.pi, math.pi), st.floats(0.001, 0.5))
def test_a_slit_between_two_walls_shows_what_is_behind_in_any_direction(yaw, slit):
    def seen(gap):
        places = (10, 2 + gap / 2, 0), (10, -2 - gap / 2, 0), (30, 0, 0)
        sizes = (0.1, 4, 6), (0.1, 4, 6), (4, 2, 1.5)
        turn = reference_rotation((0, 0, yaw))
        things = [thing(n, turn @ places[n], (0, 0, yaw), sizes[n]) for n in range(3)]
        return shares(frame(thing(7, (0, 0, 0)), *things))[2]

    assert seen(slit) == pytest.approx(slit / 10.05 * 28 / 2, rel=0.02)
    assert seen(0) == 0


def test_an_object_is_seen_when_part_of_it_is_within_range_and_view():
    places = (101.9, 0, 0), (102.1, 0, 0), (-20, 0, 0), (10, 9.3, 0), (10, 9.5, 0), (10, 0, 5)
    frames = (frame(thing(7, (0, 0, 0)), thing(1, place)) for place in places)
    counts = [len(sense(each, range=100, fov_deg=[70, 30]).moving_object) for each in frames]
    assert counts == [1, 0, 0, 1, 0, 0]


def test_a_bridge_overhead_is_seen_and_hides_only_what_is_above():
    bridge = [thing(1, (0, 0, 6), size=(20, 40, 1))]
    truth = frame(HOST, standing(2, 30), thing(3, (3, 0, 20)), stationary_object=bridge)
    assert shares(truth) == {7: 0, 2: 1, 3: 0}
    assert shares(truth, "stationary_object") == {1: pytest.approx(1)}


def outline(number, corners, height, x=0):
    polygon = [{"x": px, "y": py} for px, py in corners]
    return standing(number, x, size=(0, 0, height), base_polygon=polygon)


def test_an_outline_hides_by_its_own_shape_and_not_by_its_box():
    hook = outline(1, [(-5, 3), (40, 3), (40, -20), (41, -20), (41, 4), (-5, 4)], 3)
    truth = frame(
        HOST, standing(2, 30), standing(3, 60), standing(4, 20, 9), stationary_object=[hook]
    )
    data = sense(truth)
    assert true_ids(data.moving_object) == [2]
    assert len(data.stationary_object[0].base.base_polygon) == 6
    assert 0.9 < shares(truth, "stationary_object")[1] < 1


@pytest.mark.parametrize(
    "between",
    [
        standing(1, 10, size=(0, 0, 3)),
        standing(1, 0, size=(10, 10, 5)),
        outline(1, [(-5, -5), (5, -5), (5, 5), (-5, 5)], 5),
        standing(1, 10, size=(1, 9, 3)) | {"classification": {"density": "DENSITY_OPEN"}},
    ],
    ids=["a line", "a box around the sensor", "an outline around it", "an open structure"],
)
def test_some_things_are_seen_and_hide_nothing(between):
    truth = frame(HOST, standing(2, 30), stationary_object=[between])
    assert shares(truth)[2] == 1
    assert true_ids(sense(truth).stationary_object) == [1]


def test_two_objects_in_one_place_are_both_seen():
    assert true_ids(sense(frame(HOST, standing(1, 9), standing(2, 9))).moving_object) == [1, 2]


def test_esminis_parking_spaces_do_not_hide_the_cars_in_them(real_data):
    first = next(open_trace(real_data / "osi/esmini_gt_parking_demo.osi.xz", TRUTHS).read())
    (measurement,) = Session({"sensors": [ALL_ROUND]}).sense(first)
    assert (measurement.sighting.of("moving_object")[1]["share"] > 0).sum() >= 4


def against_the_ray_caster(*boxes):
    boxes = [tuple(map(np.array, (centre, (0, 0, yaw), size))) for centre, yaw, size in boxes]
    found = shares(frame(thing(7, (0, 0, 0)), *(thing(100 + n, *b) for n, b in enumerate(boxes))))
    return found[100], cast(boxes, 0, (360, 180))


@pytest.mark.parametrize(
    "boxes",
    [
        [((15, 0, 0.3), 0, (0.5, 0.5, 1.8)), ((15, 0, -0.05), 0, (3, 9, 1.1))],
        [((20, 1, -0.75), 0.3, (4.5, 1.8, 1.5)), ((20, 0, -2), 0, (20, 9, 2.8))],
        [((9, 3, -1.1), 0, (0.3, 0.3, 0.7)), ((9, 3, -1.3), 0.5, (4, 2, 0.5))],
    ],
    ids=["a person in a hedge", "a car on a bridge with parapets", "a cone on an island"],
)
def test_what_sticks_out_of_another_box_is_seen(boxes):
    ours, theirs = against_the_ray_caster(*boxes)
    assert 0.2 < theirs < 0.8
    assert ours == pytest.approx(theirs, abs=0.04)


def test_a_fence_of_many_pickets_hides_its_share():
    pickets = [((10, y, 0), 0, (0.02, 0.03, 9)) for y in np.linspace(-3, 3, 100)]
    ours, theirs = against_the_ray_caster(((20, 0, 1), math.pi / 2, LORRY), *pickets)
    assert ours == pytest.approx(theirs, abs=0.02)


def test_queues_seen_from_above_agree_with_the_ray_caster():
    size = np.array((4.5, 1.8, 1.5))
    boxes = [
        (np.array((8.0 + 6 * n, y, -1.15)), np.zeros(3), size) for n in range(25) for y in (0, 3.5)
    ]
    found = shares(frame(thing(7, (0, 0, 0)), *(thing(100 + n, *b) for n, b in enumerate(boxes))))
    for number in 9, 20, 33, 48, 49:
        assert found[100 + number] == pytest.approx(cast(boxes, number, (360, 180)), abs=0.01)


def test_a_rectangular_outline_has_a_top():
    deck = outline(1, [(-30, -10), (30, -10), (30, 10), (-30, 10)], -0.5)
    assert shares(frame(HOST, thing(2, (12, 0, -5)), stationary_object=[deck]))[2] == 0
