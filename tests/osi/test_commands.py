import json
import tracemalloc

import av
import cv2
import numpy as np
import pytest
import yaml
from google.protobuf.json_format import ParseDict
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView
from typer.testing import CliRunner

import sensorloop
from sensorloop.formats.osi_messages import TRUTHS
from sensorloop.formats.osi_trace import open_trace, traces_in
from sensorloop_cli.main import app
from sensorloop_osi import plot
from tests.osi.worlds import HOST, LORRY, car, drive, frame, measure, standing, trace
from tests.processes import failure, run
from tests.test_examples import code_in

FRAMES = drive(standing(1, 20, size=LORRY), car(2, 40), car(3, -30), count=6)
RADAR, CAMERA = (
    {"name": "radar", "preset": "radar"},
    {"name": "cam", "preset": "camera", "rate_hz": 10},
)


def osi(*arguments):
    """In this process, which has the kernels loaded."""
    result = CliRunner().invoke(app, ["osi", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.osi").write_bytes(trace(FRAMES))
    (tmp_path / "one.yaml").write_text(yaml.dump({"sensors": [RADAR]}))
    (tmp_path / "two.yaml").write_text(yaml.dump({"sensors": [RADAR, CAMERA]}))
    return tmp_path


def test_the_command_writes_what_a_session_gives_and_overwrites_nothing(files):
    assert (
        run("osi", "sense", "t.osi", "-o", "o.osi", "--rig", "one.yaml", "--seed", 3).returncode
        == 0
    )
    written = list(open_trace("o.osi", [SensorData]).read())
    assert written == [m.data for m in measure(FRAMES, RADAR, seed=3)]
    assert "--force" in failure("osi", "sense", "t.osi", "-o", "o.osi")
    with pytest.raises(sensorloop.InvalidError, match="the trace that is read"):
        osi("sense", "t.osi", "-o", "t.osi", "--force")


def test_several_sensors_get_a_file_each_or_share_an_mcap(files):
    report = osi(
        "sense", "t.osi", "-o", "a.b.osi.xz", "--views", "v/v.osi", "--rig", "two.yaml", "--json"
    )
    assert [(s["file"], s["measurements"]) for s in report["sensors"]] == [
        ("a.b_radar.osi.xz", 6),
        ("a.b_cam.osi.xz", 3),
    ]
    assert traces_in("v/v_cam.osi")[0].type is SensorView
    osi("sense", "t.osi", "-o", "all.mcap", "--views", "all.mcap", "--rig", "two.yaml")
    topics = [f"{name}/Sensor{kind}" for name in ("radar", "cam") for kind in ("Data", "View")]
    assert [each.channel for each in traces_in("all.mcap")] == topics
    scores = osi("evaluate", "t.osi", "all.mcap", "--rig", "two.yaml", "--json")["sensors"]
    assert [(s["name"], s["could_not_be_seen"]) for s in scores] == [("radar", 6), ("cam", 3)]
    assert "could not be seen" in osi("evaluate", "t.osi", "a.b_cam.osi.xz")


def test_a_trace_that_fails_leaves_no_output(files):
    (files / "cut.osi").write_bytes(trace(FRAMES)[:-5])
    (files / "old.osi").write_bytes(trace([frame(HOST, car(8, 9), host=None)]))
    before = set(files.iterdir())
    with pytest.raises(sensorloop.InvalidError, match="cut off in frame 6"):
        osi("sense", "cut.osi", "-o", "o.mcap")
    assert failure("osi", "sense", "old.osi", "-o", "o.osi").endswith("host_id, to one of: 7, 8")
    assert set(files.iterdir()) == before
    osi("sense", "old.osi", "-o", "o.osi", "--host-id", 8)
    assert next(open_trace("o.osi", [SensorData]).messages()).moving_object[0].base.position.x == -9


def test_validate_fails_on_errors_and_on_a_cut_and_if_strict_on_warnings(files):
    frames = [GroundTruth(version={"version_major": 3}) for _ in FRAMES]
    for truth, content in zip(frames, drive(count=6), strict=True):
        truth.MergeFrom(content)
    (files / "t.osi").write_bytes(trace(frames))
    (finding,) = osi("validate", "t.osi", "--json")["findings"]
    assert (finding["field"], finding["count"], finding["last_frame"]) == (
        "moving_object.type",
        6,
        6,
    )
    assert "errors 0, warnings 1" in failure("osi", "validate", "t.osi", "--strict")
    (files / "t.osi").write_bytes(trace(frames)[:-1])
    assert "cut off in frame 6" in failure("osi", "validate", "t.osi")
    assert "holds GroundTruth, not SensorData" in failure(
        "osi", "validate", "t.osi", "--type", "sd"
    )


def test_dump_gives_text_and_json_that_parse_back():
    assert [ParseDict(each, GroundTruth()) for each in osi("dump", "t.osi", "--json")] == FRAMES
    text = osi("dump", "t.osi", "--frame", 2, "-n", 1)
    assert text == f"# frame 2: osi3.GroundTruth\n{FRAMES[1]}\n"


def test_a_plot_shows_each_object_in_the_colour_of_its_state():
    osi("sense", "t.osi", "-o", "o.osi", "--rig", "one.yaml")
    osi("plot", "t.osi", "-o", "a.png", "--rig", "one.yaml", "--radius", 50, "--time", 0.1)
    osi("plot", "t.osi", "-o", "b.png", "--detections", "o.osi", "--radius", 50, "--time", 0.1)
    picture = cv2.imread("a.png")
    row, scale = picture[plot.HEIGHT // 2], (plot.WIDTH - 2 * plot.MARGIN) / 100
    colours = [tuple(row[round(plot.WIDTH / 2 + x * scale)]) for x in (0, 20, 40, -30, 34, -10)]
    assert colours == [
        plot.HOST,
        plot.VISIBLE,
        plot.HIDDEN,
        plot.OUTSIDE,
        plot.VIEW,
        plot.BACKGROUND,
    ]
    assert (abs(picture[40:].astype(int) - plot.DETECTED).sum(axis=2) < 90).any()
    assert np.abs(cv2.imread("b.png").astype(int) - picture).mean() < 0.01


def test_a_plot_can_be_a_video():
    osi("plot", "t.osi", "-o", "a.mp4", "--rig", "two.yaml", "--time", 0.05, "--seconds", 0.2)
    with av.open("a.mp4") as video:
        assert [round(each.time, 3) for each in video.decode(video=0)] == [0, 0.05, 0.1, 0.15]


@pytest.mark.slow
def test_memory_does_not_grow_with_a_traces_length(files):
    def peak(count):
        frames = [frame(HOST, car(100 + n // 3, 20), time_ns=n * 10**8) for n in range(count)]
        (files / "t.osi").write_bytes(trace(frames))
        tracemalloc.start()
        osi("sense", "t.osi", "-o", "o.osi", "--rig", "one.yaml", "--force")
        osi("evaluate", "t.osi", "o.osi")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(400) + 200_000 > peak(1600)


def test_the_documented_rig_and_model_run(files):
    (files / "rig.yaml").write_text("\n".join(code_in("docs/osi.md", "yaml")[:1]))
    model = next(code for code in code_in("docs/osi.md", "python") if "class " in code)
    (files / "nearest.py").write_text(model)
    report = osi("sense", "t.osi", "-o", "o.mcap", "--rig", "rig.yaml", "--json")
    assert all(sensor["measurements"] for sensor in report["sensors"])
    assert next(open_trace("o.mcap", [SensorData], "own/SensorData").messages()).moving_object


@pytest.mark.slow
def test_every_real_trace_is_sensed_with_no_options(real_data):
    paths = [path for path in (real_data / "osi").iterdir() if "datagrams" not in path.name]
    assert len(paths) == 10
    for path in paths:
        report = osi("sense", path, "-o", "o.osi", "--force", "--json")
        frames = sum(1 for _ in open_trace(path, TRUTHS).read())
        assert report["frames"] == report["sensors"][0]["measurements"] == frames
        last = list(open_trace("o.osi", [SensorData]).messages())[-1]
        assert last.moving_object or last.lane_boundary


def test_lines_are_placed_as_another_makers_sensor_places_them(real_data):
    """Its points scatter about the truth by 0.16 m along and 0.05 m across."""
    path = real_data / "osi/pmsf_multi_sv_sd_lanes.mcap"
    theirs = list(open_trace(path, [SensorData]).messages())[200]
    mount = {"position": [2.5, 0.5, 0], "orientation_deg": list(np.degrees([-0.1, 0.1, 0.2]))}
    sensor = {"name": "s", "range": 1e4, "fov_deg": [360, 180], **mount}
    ours = SensorData.FromString(measure(theirs.sensor_view, sensor)[0].data)
    a, b = (
        np.array(
            [
                (p.x, p.y, p.z)
                for line in data.lane_boundary
                for e in line.boundary_line
                for p in [e.position]
            ]
        )
        for data in (theirs, ours)
    )
    assert np.median(np.linalg.norm(a[:, None] - b, axis=2).min(axis=1)) < 0.2


def test_a_rig_of_one_sensor_does_not_misplace_the_others_in_a_file(files):
    sensors = [{"name": "front"}, {"name": "rear", "orientation_deg": [0, 0, 180]}]
    for count, name in enumerate(("one.yaml", "two.yaml"), 1):
        (files / name).write_text(yaml.dump({"sensors": sensors[:count]}))
    osi("sense", "t.osi", "-o", "o.mcap", "--rig", "two.yaml")
    scores = osi("evaluate", "t.osi", "o.mcap", "--rig", "one.yaml", "--json")["sensors"]
    assert [(s["recall"], round(s["position_rmse"], 6)) for s in scores] == [(1, 0), (1, 0)]
