import numpy as np
import pytest

import sensorloop
from tests.check.conftest import MS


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


@pytest.mark.parametrize("opened", [True, False])
def test_what_an_earlier_build_answered_is_not_taken_for_this_ones(check, drive, tmp_path, opened):
    with sensorloop.Writer(tmp_path / "old.rec") as out:
        out.channel("range", encoding="raw").send(b"", 0)
        out.channel("plan", encoding="struct", dtype=[("brake", "<f8")]).send(
            np.ones(1).tobytes(), 0
        )
    fields = {"recording": "old.rec", "assertions": {"count": "plan.brake > 0", "min": 1}}
    outcome = check(before="" if opened else "plan.close()", each="continue", **fields)
    assert ("0; it has to be" if opened else "plan is the drive's") in outcome.cause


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
