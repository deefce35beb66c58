import importlib.util
import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop import Flag
from sensorloop.bridges.simulators.metadrive.pictures import bgr_to_nv12
from sensorloop.bridges.simulators.metadrive.presets import CONTROL
from sensorloop.bridges.simulators.motion import EARTH_RADIUS, ORIGIN_DEG
from sensorloop.formats.osi_world import WorldStream, columns
from sensorloop.geometry import Pose
from sensorloop_osi.validation import Validator
from tests.processes import COMMAND, PATIENCE, failure, program, python, started
from tests.replay.playing import to_the_end


def real(test):
    absent = importlib.util.find_spec("metadrive") is None
    return pytest.mark.slow(pytest.mark.skipif(absent, reason="MetaDrive is not installed")(test))


def collected(loop, *command, keep=lambda sample: sample):
    """The descriptions and the samples of a whole run, by channel."""
    samples, channels, kept = loop.subscribe(), {}, defaultdict(list)
    with started(*command, "--rate", "unlimited", "--json", "--address", loop.address) as process:
        while process.poll() is None or samples.wait(0.1):
            if samples.wait(0.1):
                sample = next(samples)
                channels[sample.channel] = sample.decoder.channel
                kept[sample.channel].append(keep(sample))
        report = json.load(process.stdout)["channels"]
    assert {name: len(kept[name]) for name in report} == {
        n: t["samples"] for n, t in report.items()
    }
    return channels, kept


def test_nv12_is_bt601_with_the_chroma_of_each_two_by_two_averaged():
    picture = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    blue, green, red = picture.transpose(2, 0, 1) / 255
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    chroma = np.dstack([(blue - luma) / 1.772, (red - luma) / 1.402])
    means = chroma.reshape(4, 2, 6, 2, 2).mean(axis=(1, 3)).reshape(4, 12)
    assert bgr_to_nv12(picture) == pytest.approx(
        np.vstack([16 + 219 * luma, 128 + 224 * means]), abs=1
    )


@real
def test_the_openpilot_preset_has_true_rates_and_its_sensors_agree_with_the_truth(loop):
    def keep(sample):
        return sample._replace(payload=b"") if sample.channel.endswith("image") else sample

    options = "--preset", "openpilot", "--placeholder-cameras", "--map", "CS", "--seconds", 10.05
    channels, samples = collected(loop, COMMAND, "bridge", "metadrive", *options, keep=keep)
    rates = {"truth": 20, "narrow/image": 20, "wide/image": 20, "imu": 104, "gnss": 10}
    assert {name: channel.rate_hz for name, channel in channels.items()} == rates
    for name, rate in rates.items():
        assert np.diff([s.time_ns for s in samples[name]]) == pytest.approx(1e9 / rate, abs=1)
        made_up = channels[name].metadata.get("placeholder") == "true"
        assert made_up == name.endswith("image")
        assert {s.flags for s in samples[name]} == {Flag.INVALID * made_up}
    wide = channels["wide/image"]
    assert (wide.encoding, wide.width, wide.height) == ("nv12", 1928, 1208)

    stream, validator = WorldStream(), Validator(GroundTruth)
    worlds = [stream.read(bytes(sample.payload)) for sample in samples["truth"]]
    validator.check(worlds[-1].data)
    assert validator.findings() == []
    frames = [world.vehicle_frame() for world in worlds]
    host = np.array([world.moving[world.host] for world in worlds])
    places, velocities = columns(host, "x y"), columns(host, "vx vy")
    assert np.diff(places, axis=0) * 20 == pytest.approx(
        (velocities[1:] + velocities[:-1]) / 2, abs=0.1
    )
    assert (host["z"] - host["height"] / 2)[-1] < 0.6
    truth = GroundTruth.FromString(worlds[-1].data)
    (assigned,) = truth.moving_object[worlds[-1].host].moving_object_classification.assigned_lane_id
    (line,) = (lane.classification.centerline for lane in truth.lane if lane.id == assigned)
    along = np.linspace([(p.x, p.y) for p in line[:-1]], [(p.x, p.y) for p in line[1:]], 200)
    assert np.linalg.norm(along - places[-1], axis=2).min() < 1

    imu = np.concatenate([sample.array() for sample in samples["imu"]])
    assert samples["imu"][0].time_ns + samples["imu"][0].exposure_ns == samples["imu"][1].time_ns
    turned = host["yaw"][-1] - host["yaw"][0]
    assert abs(turned) > 0.1
    assert imu["gyro"][:, 2].sum() / 104 == pytest.approx(turned, abs=0.01)
    gravity = 9.81 * np.sin(host["pitch"]).sum() / 20
    speed = imu["accel"][:, 0].sum() / 104 + gravity
    assert speed == pytest.approx(np.hypot(*velocities[-1]), abs=0.2)
    assert imu["accel"][104:, 2].mean() == pytest.approx(9.81, abs=0.05)
    (fix,) = samples["gnss"][-1].array()
    north = np.radians(fix["latitude"] - ORIGIN_DEG[0]) * EARTH_RADIUS
    assert north == pytest.approx(frames[-1].position[1], abs=1.5)


@real
def test_in_lockstep_the_host_does_as_it_is_told_until_it_leaves_the_road(loop):
    truths, control = (
        loop.subscribe("truth"),
        loop.publisher("control", encoding="struct", dtype=CONTROL),
    )
    with started(
        COMMAND, "bridge", "metadrive", "--lockstep", "--address", loop.address
    ) as process:
        assert truths.wait(3 * PATIENCE)
        hosts = []

        def answer(sample):
            hosts.append(GroundTruth.FromString(sample.payload).moving_object[0].base)
            for steering in np.nan, 0.2:
                control.send(np.array([(steering, 1)], CONTROL), sample.time_ns)

        to_the_end(truths, answer)
        assert process.wait(PATIENCE) == 0
    assert hosts[-1].orientation.yaw > 0.2
    assert hosts[-1].position.y > hosts[0].position.y + 1


@real
def test_the_brakes_are_as_strong_at_any_rate_of_the_physics():
    code = """
        from sensorloop.bridges.simulators.metadrive.engine import Engine
        for rate in 50, 520:
            engine = Engine("SSS", 0, 0, rate, (), {})
            for frame in range(45):
                engine.decide([0, 1 if frame < 40 else -0.2])
                for _ in range(rate // 10):
                    engine.step_physics()
                engine.conclude()
                if frame in (39, 44):
                    print(engine.host.speed)
            engine.close()
    """
    with python(code) as process:
        usual, fine = np.array(process.communicate()[0].split(), float).reshape(2, 2)
    assert usual[0] - 1 > usual[1] > 1
    assert fine == pytest.approx(usual, rel=0.03)


@real
def test_rendered_pictures_show_vehicles_where_the_truth_of_that_step_has_them(loop):
    script = Path(__file__).with_name("metadrive_stand_ins.py")
    options = "--preset", "cameras", "--map", "SS", "--traffic", 0.2, "--seconds", 5
    command = program("xvfb-run"), "--auto-servernum", sys.executable, script, *options
    channels, samples = collected(loop, *command)
    for name in "narrow/image", "wide/image":
        lens, checked = channels[name].calibration, 0
        for picture, truth in zip(samples[name], samples["truth"], strict=True):
            world = WorldStream().read(bytes(truth.payload))
            camera = world.vehicle_frame().then(Pose.mounted(lens.position, lens.orientation_deg))
            ahead, left, up = camera.to_local(columns(world.moving, "x y z")).T
            fx, fy, cx, cy = lens.intrinsics
            expected = np.column_stack([cy - fy * up / ahead, cx - fx * left / ahead])[ahead > 1]
            reach = 0.3 * fx / ahead[ahead > 1] + 1.5
            blue, _, red = picture.array().transpose(2, 0, 1).astype(int)
            pixels = np.argwhere(red - blue > 60)
            assert (abs(pixels[:, None] - expected).max(axis=2) < reach).any(axis=1).all()
            assert (picture.time_ns, picture.flags) == (truth.time_ns, 0)
            checked += len(pixels)
        assert checked > 10


@real
def test_what_cannot_run_is_refused_and_nothing_is_downloaded(loop):
    command = "bridge", "metadrive", "--address", loop.address
    assert "letters of" in failure(*command, "--map", "S?")
    if not (Path(importlib.util.find_spec("metadrive").origin).parent / "assets").exists():
        assert "pull_asset" in failure(*command, "--preset", "openpilot")
