import base64
import json
import re
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
from junitparser import JUnitXml

import sensorloop
from sensorloop_cli.check import cases
from tests.processes import failure, run
from tests.test_examples import EXAMPLES, code_in


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self, name):
        found = [a["src"] for tag, a in self.tags if tag == "img" and a["alt"] == name]
        data = [base64.b64decode(source.partition(",")[2]) for source in found]
        return [cv2.imdecode(np.frombuffer(each, np.uint8), cv2.IMREAD_COLOR) for each in data]


@pytest.fixture
def examples(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path / "examples")
    return tmp_path / "examples"


def test_the_reports_agree_stand_alone_and_keep_text_as_text(write_case, drive, tmp_path):
    nasty = "<script>alert(1)</script> & \x1b[2J ]]>"
    case = write_case(
        name=nasty,
        before=f"print({nasty!r})",
        assertions=[{"name": nasty, "never": "plan.brake > 0"}, {"count": "plan", "min": 1}],
    )
    result = run("check", case, "-o", tmp_path / "out", "--json")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "\x1b" not in result.stderr
    results = json.loads(result.stdout)
    assert results == json.loads((tmp_path / "out/results.json").read_text())
    (only,) = results["cases"][0]["runs"]
    assert [verdict["passed"] for verdict in only["verdicts"]] == [True, False, True]
    (suite,) = JUnitXml.fromfile(results["junit"])
    assert [test.is_passed for test in suite] == [True, False, True]
    assert (suite.tests, suite.failures) == (3, 1)
    page = Page(tmp_path / "out/report.html")
    assert {"svg", "pre"} <= {tag for tag, _ in page.tags}
    assert not [tag for tag, a in page.tags if tag == "script" or {"href", "src"} & a.keys()]
    seal = sensorloop.Recording(drive).headers[0].seal.hex()
    for text in nasty, seal, only["outputs"]["plan"]["sha256"], f"numpy: {np.__version__}":
        assert text in page.text
    with sensorloop.Recording(f"{only['folder']}/run.rec") as recorded:
        assert [sample.channel for sample in recorded.samples()] == ["plan"] * 40
    assert "exists already" in failure("check", case, "-o", tmp_path / "out")


def test_what_a_run_keeps_of_an_encrypted_drive_is_encrypted(check, tmp_path, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_KEY", "07" * 32)
    with sensorloop.Writer(tmp_path / "closed.rec", key=sensorloop.load_key()) as out:
        out.channel("plate", encoding="raw").send(b"M-XY 1234", 0)
    fields = {"recording": "closed.rec", "command": None, "record": "*"}
    assert check(assertions={"count": "plate", "min": 1}, keep=tmp_path / "runs", **fields).passed
    (kept,) = (tmp_path / "runs").rglob("*.rec")
    assert b"M-XY" not in kept.read_bytes()
    assert [bytes(s.payload) for s in sensorloop.Recording(kept).samples()] == [b"M-XY 1234"]


@pytest.mark.slow
def test_one_bad_case_fails_alone(write_case, tmp_path):
    (tmp_path / "bad.yaml").write_text("recording: [")
    result = run("check", tmp_path / "bad.yaml", write_case(), "--sweep", "seed=1,2", "--json")
    results = json.loads(result.stdout)
    assert [(case["passed"], len(case["runs"])) for case in results["cases"]] == [(0, 0), (1, 2)]
    junit = JUnitXml.fromfile(results["junit"])
    assert (result.returncode, junit.tests, junit.errors, junit.failures) == (1, 3, 1, 0)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_tutorial_goes_from_a_pass_to_the_boundary_and_gives_the_same_bytes_twice(examples):
    statuses = []
    for block in code_in("docs/check.md", "console"):
        command, *expected = block.splitlines()
        result = run(*shlex.split(command)[2:])
        statuses.append(result.returncode)
        said = [line.rstrip() for line in result.stdout.splitlines()]
        for line in expected:
            assert any(each.startswith(line) for each in said), result
        if "--search" in command:
            assert run(*shlex.split(command)[2:-1], "again").returncode == 0
    assert statuses == [0, 1, 0, 1]

    def runs(folder):
        found = json.loads((examples / folder / "results.json").read_text())["cases"][0]["runs"]
        return [(each["parameters"], each["verdicts"], each["outputs"]) for each in found]

    assert runs("results") == runs("again")
    for number in range(1, len(runs("again")) + 1):
        for file in "run.rec", "drive.rec":
            a, b = (
                [(*s[:7], bytes(s.payload)) for s in sensorloop.Recording(path).samples()]
                for path in (f"{f}/check-runs/{number}/{file}" for f in ("results", "again"))
            )
            assert a == b != []
    assert len(Page(examples / "results/report.html").pictures("truth")) == 4


@pytest.mark.slow
def test_the_report_shows_detections_on_the_frames_around_a_failure(examples):
    (examples / "cameras.yaml").write_text("""
        simulator: {seconds: 1.6, sensors: true}
        jobs: {name: radar, sense: {channel: truth, rig: {sensors: [{name: radar}]}}}
        assertions: {never: time(truth) >= 1}
    """)
    assert run("check", "cameras.yaml", "-o", "out").returncode == 1
    page = Page(examples / "out/report.html")
    assert re.findall(r"front/image at (\S+) s", page.text) == ["0.000", "0.500", "1.000", "1.500"]
    (plain,) = sensorloop.Recording("out/check-runs/1/drive.rec").samples(
        "front/image", start_ns=10**9, end_ns=10**9 + 1
    )
    shown = page.pictures("front/image")[2]
    changed = (
        abs(cv2.resize(plain.array(), shown.shape[1::-1]) - shown.astype(int)).max(axis=2) > 60
    )
    assert 0.002 < changed.mean() < 0.3


@pytest.mark.slow
def test_a_rig_is_swept_and_sumo_closes_the_loop_too(examples, services):
    pytest.importorskip("libsumo")
    options = cases.Options(
        {"simulator.type": "sumo"}, {"jobs.radar.sense.rig.sensors.radar.range": [150, 5]}
    )
    far, near = cases.check(examples / "braking.yaml", services, options).runs
    assert far.passed, far.cause
    assert near.cause.startswith("no collision")


@pytest.mark.slow
def test_a_host_that_leaves_metadrives_road_fails_and_the_next_run_repeats_it(tmp_path):
    pytest.importorskip("metadrive")
    (tmp_path / "steer.py").write_text(
        "import sensorloop, struct\n"
        "with sensorloop.connect() as loop:\n"
        "    truth, control = loop.subscribe('truth'), loop.publisher('control', encoding='raw')\n"
        "    for sample in truth: control.send(struct.pack('<2f', 0.1, 1), sample.time_ns)\n"
    )
    (tmp_path / "case.yaml").write_text("""
        simulator: {type: metadrive, seconds: 30, map: S}
        command: python steer.py
        assertions: [{count: truth, min: 20}, {never: truth.host.speed > 0, start_s: 25}]
    """)
    result = run("check", tmp_path / "case.yaml", "--sweep", "name=a,b", "--json")
    first, second = (each["verdicts"] for each in json.loads(result.stdout)["cases"][0]["runs"])
    assert [verdict["passed"] for verdict in first] == [False, True, False]
    assert first[0]["detail"].endswith("the host has left the road")
    assert first == second


@pytest.mark.slow
def test_the_documented_fixtures_work_in_a_users_project(examples, drive):
    (documented,) = code_in("docs/check.md", "python")
    (examples / "test_mine.py").write_text(f"""{documented}

def test_a_replay_and_a_latched_sample(sensorloop_services):
    import sensorloop
    with sensorloop.connect() as loop:
        samples = loop.subscribe("range")
        loop.replays.start(sensorloop_services.add_recording({str(drive)!r}), lockstep=True)
        assert samples.receive(10).sequence == 0
        loop.publisher("map", encoding="raw", latched=True).send(b"", 0)

def test_nothing_is_left(sensorloop_loop):
    assert not sensorloop_loop.channels().channels and not sensorloop_loop.recordings.list()

def test_a_crash_leaves_the_other_fixtures_in_order(sensorloop_services, sensorloop_check):
    assert not sensorloop_check("braking.yaml", {{"command": "false"}}, may_fail=True).passed

def test_too_late(sensorloop_check):
    sensorloop_check("braking.yaml", {{"faults.delay.delay_us": 500_000}})
""")
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_mine.py"
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert "1 failed, 5 passed in" in said, said
    assert "no collision: broken at 4.950 s" in said
