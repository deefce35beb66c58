import json

import numpy as np
import pytest

from sensorloop import Recording, Writer, layouts
from sensorloop.rec.verify import verify
from tests.processes import failure, run
from tests.query.recordings import MS

BRAKING = "imu.accel.x < -4"
# It brakes from 2.0 to 2.2 s, at 2.5 s, and from 8.0 to 8.1 s.
HARD = [20, 21, 22, 25, 80, 81]


def drive(path, hard=HARD, late_ns=0, **options):
    table = np.zeros(100, layouts.IMU)
    table["accel"][hard, 0] = -5
    times = (np.arange(100) + 1000) * 100 * MS + late_ns
    with Writer(path, **options) as out:
        out.channel("imu", encoding="struct", dtype=layouts.IMU).send_many(table, times_ns=times)
        out.channel("other", encoding="raw").send_many([b""] * 100, times_ns=times)
    return path


def found(*arguments):
    done = run("find", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def tenths(times):
    return [time_ns // (100 * MS) - 1000 for time_ns in times]


def test_find_lists_events(tmp_path):
    path = drive(tmp_path / "drive.rec")
    lines = run("find", path, "-imu.accel.x > 4", "--start", 2.1).stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:]] == [
        ["2.100", "0.100", "2"], ["2.500", "0.000", "1"], ["8.000", "0.100", "2"], ["3", "events"],
    ]  # fmt: skip
    events = found(path, BRAKING, "--merge", 0.5, "--min-duration", 0.2)["events"]
    assert events == [{"start_ns": 102_000 * MS, "end_ns": 102_500 * MS, "samples": 4}]
    assert "a duration is" in failure("find", path, BRAKING, "--merge", 1e300)
    assert "it has accel, gyro" in failure("find", path, "imu.acel.x < 0")


@pytest.mark.slow
def test_find_cuts_clips_and_overwrites_none(tmp_path):
    arguments = drive(tmp_path / "drive.rec"), BRAKING, "--clips", tmp_path / "clips"
    files = found(*arguments, "--before", 1, "--after", 0.5, "--channel", "oth*")["files"]
    clips = list(map(Recording, files))
    assert [tenths(s.time_ns for s in clip.samples()) for clip in clips] == [
        list(range(10, 31)),
        list(range(70, 87)),
    ]
    assert [tenths(mark.time_ns for mark in clip.marks) for clip in clips] == [[20, 25], [80]]
    assert "--force" in failure("find", *arguments)


@pytest.mark.slow
def test_find_marks_a_folder_in_place_and_a_file_in_a_copy(tmp_path):
    file, folder = drive(tmp_path / "drive.rec"), drive(tmp_path / "drive", segment_bytes=1e9)
    assert "-o OUT.rec" in failure("find", file, BRAKING, "--mark", "braking")
    found(file, BRAKING, "--mark", "braking", "-o", tmp_path / "marked.rec")
    assert [len(found(folder, BRAKING, "--mark", "braking")["files"]) for _ in "12"] == [1, 0]
    for path in tmp_path / "marked.rec", folder:
        marks = Recording(path).marks
        assert tenths(mark.time_ns for mark in marks if mark.name == "braking") == [20, 25, 80]
        assert marks[0].details == {"expression": BRAKING, "seconds": 0.2, "samples": 3}
        report = verify(path)
        assert (report.samples, report.sealed, report.problems) == (200, True, [])


def test_diff_names_the_first_divergence_and_exits_1(tmp_path):
    a, b = drive(tmp_path / "a.rec"), drive(tmp_path / "b.rec", HARD[1:], late_ns=2 * MS)
    done = run("diff", a, b, "--time-tolerance-ms", 2)
    said = "first divergence: imu at 102.000000 s (sequence 20): accel[0] is -5.0 in A and 0.0 in B"
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, said)
    done = run("diff", a, b, "--align", "--tolerance", "imu.accel.x=5", "--json")
    assert (done.returncode, json.loads(done.stdout)["same"]) == (0, True)
    assert "write a tolerance as" in failure("diff", a, b, "--tolerance", "0,1")
