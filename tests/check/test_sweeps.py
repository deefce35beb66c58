import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop_cli.check.cases import CaseFile, Options
from sensorloop_cli.check.results import Run, Verdict
from sensorloop_cli.check.sweep import Search, Variation, bisect, changed


def judged_by(passes):
    return lambda parameters: Run(parameters, [Verdict("it", passes(parameters["x"]), "")])


@given(
    st.integers(-50, 50),
    st.integers(1, 300),
    st.integers(1, 40),
    st.integers(-5, 305),
    st.booleans(),
)
def test_a_search_ends_between_two_neighbours(first, span, step, edge, rising):
    sign = 1 if rising else -1
    search = Search(**{"from": first}, to=first + sign * span, step=step)
    values = [*range(first, first + sign * span, sign * step), first + sign * span]
    tried = []
    run = judged_by(lambda x: tried.append(x) or sign * (x - first) < edge)
    found = bisect("x", search, {}, run).as_dict()
    assert len(tried) == len(set(tried)) <= Variation(search={"x": search}).most_runs
    good = [x for x in values if sign * (x - first) < edge]
    assert found["passes_at"] == (good[-1] if good else None)
    assert found["fails_from"] == next((x for x in values if x not in good), None)
    assert found["passed"] == bool(good)


@pytest.mark.parametrize(
    ("passes", "required", "passed"),
    [
        (lambda x: x < 0.35, 0.34, True),
        (lambda x: x < 0.35, 0.36, False),
        (lambda x: x != 0.25, 0.25, False),
    ],
)
def test_a_search_fails_if_the_required_value_does(passes, required, passed):
    search = Search(**{"from": 0}, to=1, step=0.1, required=required)
    found = bisect("x", search, {}, judged_by(passes))
    assert (found.passed, bool(found.fails)) == (passed, True)


def test_a_path_goes_by_number_name_or_type_and_changes_nothing_else():
    shared = {"range": 1}
    fields = {
        "Faults": [{"type": "delay"}],
        "jobs": [{"name": "a", "rig": shared}, {"rig": shared}],
    }
    paths = {"faults.delay.delay_us": 5, "jobs.a.rig.range": 2, "jobs.1.new.key": 3}
    assert changed(fields, paths) == {
        "Faults": [{"type": "delay", "delay_us": 5}],
        "jobs": [{"name": "a", "rig": {"range": 2}}, {"rig": {"range": 1}, "new": {"key": 3}}],
    }
    assert shared == {"range": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("asertions: []", "there is no 'asertions'; there are name, recording"),
        ("simulator: {seconds: 1}", "with a simulator cannot be given a recording"),
        ("assertions: [{always: x >}]", "assertions.0"),
        ("assertions: [{count: plan}]", "needs min, max or equals"),
        ("assertions: [{always: a.b, never: a.b}]", "has one of"),
        ("assertions: [{expect: a.b, within_s: 1}]", "either after or mark"),
        ("assertions: [{score: recal, channel: a, min: 0}]", "one of precision"),
        ("jobs: [{name: a, record: {}}]", "plays and records by itself"),
        ("faults: [{channel: a, type: delay, delay_ms: 5}]", "delay_ms.*are id, .* delay_us"),
        ("timeout_s: .nan", "timeout_s"),
        ("command: python 'a", "closing quotation"),
        ("sweep: {sed: [1]}", "there is no 'sed'"),
        ("sweep: {seed: [1, x]}", "seed"),
        ("sweep: {seed: {from: 0, to: 1e15, step: 1}}", "the limit is 10,000"),
        ("sweep: {seed: {from: 0, to: 200, step: 1}, name: {from: 0, to: 200, step: 1}}", "limit"),
        ("{faults: [{type: drop}], sweep: {faults.delay.delay_us: 1}}", "no 'delay'; it has 0"),
        ("search: {seed: {from: 0, to: 10}}", "seed: .* fractional"),
        ("env: {DEBUG: on}", "env.DEBUG: .* need quotes"),
        ("search: {seed: {from: 0, to: 5, required: 6}}", "between from and to"),
    ],
)
def test_a_mistake_in_a_case_is_named_before_anything_runs(write_case, text, cause):
    with pytest.raises(sensorloop.Error, match=cause):
        CaseFile(write_case(text), Options())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("recording: other.rec", "no such file"),
        ("command: no-such-program", "cannot run no-such-program"),
        ("faults: [{channel: radar, type: drop}]", "no channel that matches radar"),
        ("assertions: [{score: 'none.py:f', min: 0}]", "there is no"),
    ],
)
def test_so_is_one_that_shows_only_with_the_files(check, text, cause):
    assert cause in check(text).error


def test_a_copy_of_a_drive_that_has_lost_its_end_is_refused(check, drive):
    drive.write_bytes(drive.read_bytes()[:-4096])
    assert "cut off" in check().error


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a:\n\tb: 1", "line 2: YAML takes spaces"), ("a:\xa01\nb: 1", "line 1 has a no-break space")],
)
def test_a_space_that_is_none_is_named(tmp_path, text, cause):
    (tmp_path / "case.yaml").write_text(text, "utf-8")
    with pytest.raises(sensorloop.Error, match=cause):
        CaseFile(tmp_path / "case.yaml", Options())


def test_a_command_that_was_pasted_from_a_page_has_its_words(write_case):
    case = CaseFile(write_case(command="python\xa0a.py '#1\xa0b' #2"), Options()).case({})
    assert case.command == ("python", "a.py", "#1\xa0b", "#2")


@pytest.mark.slow
def test_a_search_runs_for_each_point_of_a_grid(check):
    outcome = check("""
        faults: [{channel: range, type: delay, delay_us: 0}]
        assertions: [{expect: plan.brake > 0, after: range.metres < 10, within_s: 0}]
        sweep: {assertions.0.within_s: [0.1, 0.25]}
        search: {faults.0.delay_us: {from: 0, to: 400000, step: 50000, required: 200000}}
    """)
    found = [each.as_dict() for each in outcome.boundaries]
    assert [(each["fails_from"], each["passed"]) for each in found] == [
        (150_000, False),
        (300_000, True),
    ]
    assert not outcome.passed
