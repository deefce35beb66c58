import numpy as np
import pytest

import sensorloop
from tests.check.conftest import MS, RANGE
from tests.query.recordings import record
from tests.query.test_protobuf import base, track, world


def details(outcome):
    assert not outcome.error
    (run,) = outcome.runs
    assert run.verdicts[0].passed, run.verdicts[0].detail + run.log
    return [(verdict.passed, verdict.detail) for verdict in run.verdicts[1:]]


def test_each_sort_of_assertion_passes_and_fails(check, tmp_path):
    (tmp_path / "own.py").write_text(
        "def answers(run, drive, channel):\n"
        "    return len(list(run.samples(channel))) / len(list(drive.samples()))\n"
        "def broken(run, drive):\n    return 1 / 0\n"
        "def undefined(run, drive):\n    return float('nan')\n"
    )
    outcome = check("""
        assertions:
          - always: range.metres > 0
          - always: plan.brake == 0
          - {always: plan.brake == 0, end_s: 1.05}
          - never: plan.brake > 1
          - {never: range.metres < 19, start_s: 0.5}
          - always: (plan.brake == 1) == (range.metres < 10)
          - {count: plan, equals: 40}
          - {count: plan.brake > 0, max: 18}
          - {count: plan.brake > 0, of: events, min: 1, max: 1}
          - {expect: plan.brake > 0, after: range.metres < 10, within_s: 0}
          - {expect: plan.brake > 0, after: range.metres < 12, within_s: 0.19}
          - {expect: plan.brake > 0, after: range.metres < 12, within_s: 0.2}
          - {expect: plan.brake > 0, mark: near, within_s: 0}
          - {expect: plan.brake == 0, after: range.metres < 9, within_s: 1}
          - {expect: range.metres == 10, after: range.metres < 9, within_s: 0, early_s: 0.2}
          - {expect: plan.brake > 0, after: range.metres < 0, within_s: 1}
          - {score: "own.py:answers", arguments: {channel: plan}, equals: 1}
          - {score: "own.py:broken", min: 0}
          - {score: "own.py:undefined", max: 1}
          - never: plan.bake > 1
          - never: pan.brake > 1
          - {never: plan.brake > 0, start_s: 3}
    """)
    found = details(outcome)
    assert found[:17] == [
        (True, "holds in 40 samples"),
        (False, "broken at 1.050 s, in 19 of 40 samples"),
        (True, "holds in 21 samples"),
        (True, "holds in 40 samples"),
        (False, "broken at 0.500 s, in 30 of 30 samples"),
        (True, "holds in 80 samples"),
        (True, "40"),
        (False, "19; it has to be at most 18"),
        (True, "1"),
        (True, "0.000 s after the event"),
        (False, "it came 0.200 s after the event at 0.850 s"),
        (True, "0.200 s after the event"),
        (True, "0.000 s after the event"),
        (False, "it never came after the event at 1.150 s"),
        (True, "0.150 s before the event"),
        (False, "the event never happens"),
        (True, "1"),
    ]
    causes = (
        "line 4: ZeroDivisionError",
        "nan; it has",
        "bake",
        "no channel pan",
        "outside the drive",
    )
    for (passed, detail), cause in zip(found[17:], causes, strict=True):
        assert not passed
        assert cause in detail


def test_an_answer_counts_from_its_arrival_and_the_drive_is_judged_without_its_faults(check):
    outcome = check("""
        faults:
          - {channel: range, type: delay, delay_us: 137000}
          - {channel: range, type: freeze, start_s: 1.5}
          - {channel: range, type: drop, end_s: 0.5}
        assertions:
          - {expect: plan.brake > 0, after: range.metres < 10, within_s: 0.1}
          - never: range.metres < 1
          - {never: range.metres < 1, delivered: true}
          - {count: range, equals: 40}
          - {count: range, equals: 30, delivered: true}
    """)
    assert details(outcome) == [
        (False, "it came 0.137 s after the event at 1.050 s"),
        (False, "broken at 1.950 s, in 1 of 40 samples"),
        (True, "holds in 30 samples"),
        (True, "40"),
        (True, "30"),
    ]
    assert [fault["samples"] for fault in outcome.runs[0].faults] == [40, 10, 10]


def test_a_silent_output_keeps_a_never_and_proves_no_always(check):
    outcome = check(
        "assertions: [{never: plan.brake > 0}, {always: plan.brake > 0}]", each="continue"
    )
    assert [passed for passed, _ in details(outcome)] == [True, False]


def test_what_happens_before_a_late_outputs_first_sample_is_judged(check):
    outcome = check(
        """
        assertions:
          - always: range.metres >= 10 or plan.brake == 1
          - {always: range.metres >= 10 or plan.brake == 1, start_s: 1.5}
          - always: not has(plan) or plan.brake == 1 or range.metres > 10
          - never: range.metres == 8 or plan.brake > 1
        """,
        each="if sample.sequence < 30: continue",
    )
    assert details(outcome) == [
        (False, "broken at 1.050 s, in 9 of 50 samples: a value is missing; see has()"),
        (True, "holds in 20 samples"),
        (True, "holds in 50 samples"),
        (False, "broken at 1.200 s, in 1 of 21 samples"),
    ]


def test_each_score_imports_its_own_neighbours(check, tmp_path):
    for number in 1, 2:
        (folder := tmp_path / str(number)).mkdir()
        (folder / "neighbour.py").write_text(f"NUMBER = {number}")
        (folder / "own.py").write_text("def f(*_):\n  import neighbour; return neighbour.NUMBER")
    scores = [{"score": f"{number}/own.py:f", "min": 0} for number in (1, 2)]
    assert details(check(command=None, assertions=scores)) == [(True, "1"), (True, "2")]


def test_a_part_of_a_drive_knows_what_its_first_frame_alone_has_said(check, tmp_path):
    host = {"host_vehicle_id": {"value": 7}}
    wall = {"stationary_object": [{"base": base(100, 50)}]}
    truths = [world(**host, **wall), *[world(**host)] * 3]
    record(tmp_path / "osi.rec", track("truth", truths, np.arange(4) * 1000 * MS))
    outcome = check(
        command=None,
        recording={"path": "osi.rec", "start_s": 2},
        assertions={"never": "min(truth.stationary.gap) <= 0"},
    )
    assert details(outcome) == [(False, "broken at 2.000 s, in 2 of 2 samples")]


ALARM = "loop.publisher('alarm', encoding='raw').send(b'', sample.time_ns)"


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"each": f"sample.sequence or {ALARM}"}, (True, "1")),
        ({"each": f"sample.sequence or {ALARM}", "record": "*"}, (True, "1")),
        ({}, (False, "the algorithm has not published alarm")),
        ({"reference": "al*"}, (True, "2")),
    ],
)
def test_what_an_earlier_build_answered_is_not_taken_for_this_ones(
    check, tmp_path, fields, verdict
):
    with sensorloop.Writer(tmp_path / "old.rec") as out:
        out.channel("range", encoding="struct", dtype=RANGE).send(np.ones(1).tobytes(), 0)
        out.channel("alarm", encoding="raw").send_many([b"", b""], [0, 1])
    outcome = check(recording="old.rec", assertions={"count": "alarm", "min": 1}, **fields)
    assert [(passed, text.split(",")[0]) for passed, text in details(outcome)] == [verdict]


@pytest.mark.slow
def test_a_detector_that_falls_silent_does_not_keep_its_score(check):
    outcome = check("""
        recording:
        command:
        simulator: {seconds: 3}
        jobs: {name: a, sense: {channel: truth, rig: {sensors: [{name: a, preset: ideal}]}}}
        faults:
          - {channel: truth, type: outage, start_s: 1.5}
          - {channel: truth, type: drop, probability: 0}
        assertions:
          - {score: recall, channel: truth/a, min: 1}
          - {score: recall, channel: truth/a, min: 1, end_s: 2}
          - {score: recall, channel: truth/a, min: 1, max_gap_s: 1.5}
    """)
    assert details(outcome) == [
        (False, "no measurement from 1.450 to 2.950 s; max_gap_s is 1"),
        *[(True, "1 over 30 measurements")] * 2,
    ]
    assert outcome.runs[0].notes == ["the fault drop on truth has touched no sample"]


@pytest.mark.slow
def test_a_part_of_a_drive_with_other_names_two_clocks_and_ticks(check, tmp_path):
    with sensorloop.Writer(tmp_path / "clocks.rec") as out:
        out.relate_clock("gps", 0, 10**18)
        out.relate_clock("ptp", 7 * 10**9, 10**18)
        speed = out.channel("speed", encoding="struct", dtype=[("v", "<f8")], clock="gps")
        radar = out.channel("radar", encoding="struct", dtype=[("metres", "<f8")], clock="ptp")
        for n in range(40):
            speed.send(np.float64(n).tobytes(), n * 50 * MS)
            radar.send(np.float64(20 - n / 2).tobytes(), 7 * 10**9 + n * 50 * MS)
    outcome = check("""
        recording:
          {path: clocks.rec, rename: {radar: range}, start_s: 0.5, end_s: 1.5, clock_channel: tick}
        faults: {channel: range, type: delay, delay_us: 30000}
        reference: speed
        assertions:
          - {expect: plan.brake > 0, after: speed.v > 20, within_s: 1}
          - {count: speed, equals: 20}
          - {count: plan, equals: 20}
          - {count: tick, min: 95, max: 100, delivered: true}
          - never: range.metres < 10
    """)
    found = details(outcome)
    assert found[0] == (True, "0.030 s after the event")
    assert [passed for passed, _ in found] == [True, True, True, True, False]
    assert outcome.runs[0].verdicts[-1].second == 1.05


@pytest.mark.slow
def test_a_score_tells_a_chain_from_none(check, tmp_path):
    noise = np.random.default_rng(0).normal(128, 10, (20, 48, 64, 3)).astype(np.uint8)
    with sensorloop.Writer(tmp_path / "camera.rec") as out:
        camera = out.channel("cam", encoding="bgr8", width=64, height=48)
        camera.send_many(noise, np.arange(20) * 50 * MS)
    (tmp_path / "own.py").write_text(
        "def noise(run, drive):\n    return list(run.samples())[-1].array().std()\n"
    )
    outcome = check("""
        recording: camera.rec
        command:
        jobs: [{name: clean, preprocess: {channels: [cam]}}]
        assertions: [{score: "own.py:noise", max: 8}]
        sweep: {jobs.clean.preprocess.chain: [{}, {temporal: {alpha: 0.3}}]}
    """)
    assert not outcome.error
    without, cleaned = (run.verdicts[1] for run in outcome.runs)
    assert (without.passed, cleaned.passed) == (False, True)
    assert without.value == pytest.approx(noise[-1].std())
