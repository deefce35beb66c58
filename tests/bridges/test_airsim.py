import io
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop import Channel, Flag
from sensorloop.bridges.simulators.airsim import rpc
from sensorloop.bridges.simulators.airsim.bridge import AirSim, _paced
from sensorloop.bridges.simulators.airsim.rig import rig_of
from sensorloop.bridges.simulators.airsim.unpacking import Unpacker
from sensorloop.bridges.simulators.feed import Feed, Reading
from sensorloop.bridges.simulators.running import follow
from sensorloop_runtime.host import free_port
from tests.bridges.airsim_stand_in import (
    DEPTH,
    PALETTE,
    PERIODS_NS,
    SCENE_BGR,
    TARGET_BOX,
    ZERO_NS,
    StandIn,
)
from tests.processes import COMMAND, PATIENCE, eventually, failure, python, started, take

FRONT = {"name": "front", "pictures": ["scene", "labels", "depth"], "size": [128, 64]}
TARGET = {"target": {"mesh": "Drone", "id": 42}, "palette": "seg_rgbs.txt"}


@pytest.fixture
def bridge(loop, tmp_path):
    (tmp_path / "seg_rgbs.txt").write_text("".join(f"{n}\t{list(c)}\n" for n, c in PALETTE.items()))

    @contextmanager
    def running(address, **fields):
        notes, stop = [], threading.Event()
        feed = Feed(loop, notes.append, live=True)
        streams = AirSim(address, rig_of(fields, tmp_path / "rig.yaml"), notes.append).streams
        with ThreadPoolExecutor() as threads:
            feed.run = threads.submit(follow, streams, feed, stop, reconnect_seconds=PATIENCE)
            try:
                yield feed, notes
            finally:
                stop.set()
            feed.run.result(PATIENCE)

    return running


def first_of(samples, count):
    """The first sample of each of so many channels."""
    found = {}
    while len(found) < count:
        sample = samples.receive(PATIENCE)
        found.setdefault(sample.channel, sample)
    return found


@pytest.mark.slow
def test_the_real_cosys_client_takes_the_stand_in_for_the_simulator():
    pytest.importorskip("cosysairsim")
    program = """
        import json, cosysairsim as airsim
        client, kinds = airsim.VehicleClient("127.0.0.1", int(sys.argv[1])), airsim.ImageType
        assert client.ping() and client.simSetSegmentationObjectID("Drone", 42)
        scene, labels, depth = client.simGetImages([
            airsim.ImageRequest("0", kinds.Scene, False, False),
            airsim.ImageRequest("0", kinds.Segmentation, False, False),
            airsim.ImageRequest("0", kinds.DepthPlanar, True, False),
        ])
        imu, gps, lidar = client.getImuData(), client.getGpsData(), client.getLidarData()
        for answer in scene, imu, gps, gps.gnss, gps.gnss.geo_point, lidar, lidar.pose:
            declared = {n for n, v in vars(type(answer)).items() if n[0] != "_" and not callable(v)}
            assert declared == vars(answer).keys() - {"camera_name"}, answer
        print(json.dumps([
            list(scene.image_data_uint8[:3]),
            np.frombuffer(labels.image_data_uint8, np.uint8).reshape(64, 128, 3)[20, 30].tolist(),
            airsim.get_pfm_array(depth)[-1, -1].item(),
            imu.linear_acceleration.z_val, gps.gnss.geo_point.latitude, lidar.pose.position.x_val,
            client.simGetCameraInfo("0").fov, client.getSettingsString(),
        ]))
    """
    with StandIn("cosys") as simulator, python(program, simulator.port) as client:
        said = json.loads(client.communicate()[0])
    assert said == [[*SCENE_BGR[::-1]], [*PALETTE[42]], 90, -9.75, 47.641468, 10, 90, "{}"]


@pytest.mark.parametrize(
    ("dialect", "nvenc", "told"),
    [
        ("airsim", None, "AirSim, as plain pictures"),
        ("cosys", None, "Cosys-AirSim, as plain pictures"),
        ("colosseum", None, "Colosseum, as plain pictures"),
        ("colosseum", False, "Colosseum, as plain pictures"),
        ("colosseum", True, "Colosseum, as bitstreams"),
    ],
)
def test_every_dialect_gives_the_same_samples(loop, bridge, dialect, nvenc, told):
    samples, rig = loop.subscribe(), {"cameras": [FRONT], "imu": None, "gps": None, "lidars": [{}]}
    with (
        StandIn(dialect, nvenc) as simulator,
        bridge(simulator.address, **rig, **TARGET) as (_, notes),
    ):
        got = first_of(samples, 7)
        described = {
            c.channel.name: Channel.from_proto(c.channel) for c in loop.channels().channels
        }
    assert f"front: from {told}" in notes
    assert abs(got["front/image"].array() - np.array(SCENE_BGR)).max() <= (3 if nvenc else 0)
    assert (got["front/labels"].array() == simulator.picture(5)).all()
    assert (got["front/depth"].array() == DEPTH).all()
    assert got["front/target"].array().tolist() == [(42, *TARGET_BOX, 900, 7)]
    assert got["front/target"].time_ns == got["front/labels"].time_ns
    assert described["front/image"].calibration.intrinsics == pytest.approx((64, 64, 63.5, 31.5))
    (imu,), (fix,) = got["imu"].array(), got["gnss"].array()
    assert (imu["accel"].tolist(), imu["gyro"].tolist()) == ([1, -2, 9.75], [0, 0, -0.5])
    assert fix.tolist() == (47.641468, -122.140165, 122, 3, 270)
    assert np.array(got["lidar"].array().tolist()) == pytest.approx(
        np.tile([5, 1, -2], (30, 1)), abs=1e-5
    )
    assert all(0 <= sample.time_ns - ZERO_NS < PATIENCE * 1e9 for sample in got.values())
    passed_on = {bytes(got[f"front/{name}"].payload) for name in ("image", "labels", "depth")}
    assert (passed_on <= simulator.bitstreams) == bool(nvenc)


def test_pictures_go_on_when_the_encoder_fails(loop, bridge):
    samples = loop.subscribe("front/image")
    with StandIn("colosseum", True) as simulator, bridge(simulator.address, cameras=[FRONT]):
        taken, simulator.nvenc = take(samples, 1), False
        while bytes(taken[-1].payload) in simulator.bitstreams:
            taken += take(samples, 1)
    assert [sample.sequence for sample in taken] == list(range(len(taken)))
    assert (taken[-1].array() == SCENE_BGR).all()


def test_a_lidar_in_its_own_frame_is_not_turned_again(loop, bridge):
    sensors = {"Sensors": {"top": {"SensorType": 6, "DataFrame": "SensorLocalFrame"}}}
    samples, settings = loop.subscribe("lidar"), {"Vehicles": {"Car": sensors}}
    with StandIn("airsim", settings=settings) as simulator, bridge(simulator.address, lidars=[{}]):
        assert take(samples, 1)[0].array()[0].tolist() == (5, 1, -2)


@pytest.mark.parametrize("flags", [(True, 0), (False, 3)])
def test_a_fix_is_valid_only_if_both_flags_say_so_and_is_sent_once(loop, bridge, flags):
    samples = loop.subscribe("gnss")
    with StandIn("airsim") as simulator:
        simulator.gps_flags = flags
        with bridge(simulator.address, gps={"rate_hz": 100}) as (feed, _):
            fixes = take(samples, 2)
            eventually(lambda: feed.tallies["gnss"].repeats)
    assert [fix.flags for fix in fixes] == [Flag.INVALID] * 2
    assert fixes[1].time_ns - fixes[0].time_ns >= PERIODS_NS["gps"]


@pytest.mark.parametrize("phase", [0.01, 0.3, 0.6, 0.8, 0.97])
def test_no_fix_is_skipped_wherever_in_its_period_the_bridge_starts(monkeypatch, phase):
    clock, delays = SimpleNamespace(now=1 + phase), cycle([0, 0, 0.01, 0.3])

    def wait(seconds):
        clock.now += max(seconds, 0) + next(delays)

    clock.monotonic, clock.wait = lambda: clock.now, wait
    monkeypatch.setattr("sensorloop.bridges.simulators.airsim.bridge.time", clock)
    fixes = _paced(lambda: [Reading(None, int(clock.now), b"")], 1, True, clock)
    assert {fix.time_ns for fix in islice(fixes, 40)} >= set(range(1, 25))


def test_a_camera_that_hangs_holds_up_neither_the_imu_nor_the_end(loop, bridge, monkeypatch):
    monkeypatch.setattr(rpc, "CALL_SECONDS", 10 * PATIENCE)
    samples = loop.subscribe("imu")
    with StandIn("airsim") as simulator:
        simulator.rendering.clear()
        with bridge(simulator.address, cameras=[FRONT], imu=None) as (feed, _):
            eventually(lambda: simulator.calls["simGetImages"])
            take(samples, 5)
    assert list(feed.tallies) == ["imu"]


def test_a_picture_that_was_not_rendered_is_a_gap(loop, bridge):
    samples = loop.subscribe("front/image")
    with StandIn("airsim") as simulator, bridge(simulator.address, cameras=[{"name": "front"}]):
        take(samples, 1)
        simulator.blank_frames = 2
        assert next(sample.missed for sample in samples if sample.missed) == 2


def test_the_target_is_marked_once_and_again_in_a_simulator_that_comes_back(loop, bridge):
    port, samples = free_port(), loop.subscribe("rear/target")
    cameras = [{"name": name, "pictures": "labels"} for name in ("front", "rear")]
    with bridge(f"127.0.0.1:{port}", cameras=cameras, **TARGET):
        with StandIn("airsim", port=port) as simulator:
            boxes = take(samples, 3)
            eventually(lambda: simulator.calls["simGetCameraInfo"] == 2)
        assert simulator.calls["simSetSegmentationObjectID"] == 1
        with StandIn("cosys", port=port) as simulator:
            eventually(lambda: simulator.calls["simGetImages"] > 12)
    while samples.wait(0.1):
        boxes.append(next(samples))
    assert simulator.calls["simSetSegmentationObjectID"] == 1
    assert [box.sequence for box in boxes] == list(range(len(boxes)))
    assert {box.array()["pixels"].item() for box in boxes} == {900}


@pytest.mark.parametrize(
    ("rig", "cause"),
    [
        ({"cameras": [{"name": "front", "size": "1920x1080"}]}, "renders scene at 128x64"),
        ({"cameras": [{"name": "roof"}]}, "no pictures from the camera 'roof'"),
        ({"cameras": [FRONT], **TARGET, "target": {"mesh": "Kite", "id": 1}}, "no mesh 'Kite'"),
        ({"cameras": [FRONT], **TARGET, "target": {"mesh": "Drone", "id": 2}}, "id 2 is not in"),
        ({"cameras": [FRONT], **TARGET, "palette": "~no-one/rgbs.txt"}, "~no-one/rgbs.txt"),
        ({"cameras": [FRONT | {"exact_labels": False}], **TARGET}, "have to be exact"),
        ({"cameras": [FRONT], "target": TARGET["target"]}, "needs `palette`"),
        ({"cameras": [FRONT | {"fps": 3}]}, "cameras.0: no setting 'fps'; there are name, "),
        ({"cameras": [FRONT, FRONT]}, "two sensors are called 'front'"),
        ({"imu": {"rate_hz": 0}}, "imu.rate_hz: "),
        ({"imu": False}, "names no sensor"),
    ],
)
def test_a_rig_that_cannot_be_is_refused_with_the_cause(bridge, rig, cause):
    def run():
        with StandIn("airsim") as simulator, bridge(simulator.address, **rig) as (feed, _):
            feed.run.result(PATIENCE)

    with pytest.raises(sensorloop.Error, match=re.escape(cause)):
        run()


def test_the_rig_in_the_manual_is_good():
    manual = Path(__file__).parents[2] / "docs" / "bridges.md"
    (text,) = re.findall(r"```yaml\n(.*?)```", manual.read_text(), re.DOTALL)
    assert rig_of(yaml.safe_load(text), manual).palette == manual.with_name("seg_rgbs.txt")


floats = st.floats(width=32, allow_nan=False)
leaves = floats | st.integers(0, 300) | st.text(max_size=3) | st.binary(max_size=3)
long_lists = st.tuples(floats, leaves).map(lambda pair: [pair[0]] * 70 + [pair[1]])
members = st.lists(leaves | long_lists | st.just(bytes(range(256)) * 256), max_size=4)


@given(members, members, st.integers(3, 5000))
def test_unpacking_gives_what_the_library_gives_however_the_bytes_arrive(first, second, piece):
    data = msgpack.packb([first, {"key": second}], use_single_float=True)
    stream = io.BytesIO(data)
    unpacked = Unpacker(
        lambda into: stream.readinto(into[: piece + stream.tell() // 9]) or pytest.fail("it waits")
    ).next()
    assert msgpack.packb(unpacked, use_single_float=True, default=np.ndarray.tolist) == data


@pytest.mark.slow
def test_the_command_ends_when_the_simulator_does(loop):
    samples, options = loop.subscribe(), ("--address", loop.address, "--reconnect", 0.2, "--json")
    with StandIn("cosys") as simulator:
        command = COMMAND, "bridge", "airsim", "--at", simulator.address, *options
        with started(*command) as process:
            first_of(samples, 3)
            simulator.__exit__()
            report = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert (process.returncode, list(report["channels"])) == (0, ["front/image", "gnss", "imu"])
    assert f"does not answer at {simulator.address}" in failure(*command[1:])
