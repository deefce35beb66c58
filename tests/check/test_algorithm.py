import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.processes import COMMAND, eventually, started

LAST = "sample.sequence == 39"
STATUS_1, ANOTHER = "the algorithm ended with status 1", "more = loop.subscribe('x'"
MISDEEDS = {
    "raises": ({"each": "assert sample.sequence < 9"}, f"by 0.500 s: {STATUS_1}", "Assertion"),
    "raises-last": ({"each": f"assert not {LAST}"}, f"by 1.950 s: {STATUS_1}", "Assertion"),
    "killed": ({"each": "print('bye') or os.kill(os.getpid(), 9)"}, "by signal 9", "bye"),
    "leaves": ({"each": "sample.sequence < 9 or sys.exit()"}, "0 before the drive's end", ""),
    "no-start": ({"before": "import no_such_module"}, STATUS_1, "no_such_module"),
    "hangs": ({"each": "time.sleep(99)", "timeout_s": 0.5}, "a step in 0.5 s", "line 9"),
    "not-ready": ({"before": "time.sleep(99)", "start_timeout_s": 1}, "not ready after 1 s", ""),
    "late": ({"each": f"{ANOTHER})"}, "has subscribed to x after the start", ""),
    "latest": ({"before": f"{ANOTHER}, latest=True)"}, "subscribe without latest", ""),
    "typo": ({"before": "samples = loop.subscribe('ranch')"}, "matches ranch; it has range", ""),
    "stray": (
        {"before": "plan.close(); plan = sensorloop.connect(name='x').publisher(plan.channel)"},
        "publishes plan and subscribes to nothing",
        "",
    ),
    "answers-itself": (
        {
            "before": "samples = loop.subscribe('range', 'plan')",
            "each": "sample = first = sample if sample.channel == 'range' else first",
            "timeout_s": 0.5,
        },
        "has not finished a step",
        "",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("lines", "cause", "log"), MISDEEDS.values(), ids=MISDEEDS)
def test_an_algorithm_that_misbehaves_fails_its_case_with_its_log(check, lines, cause, log):
    (run,) = check(assertions={"never": "plan.brake > 1"}, **lines).runs
    assert [verdict.passed for verdict in run.verdicts] == [False]
    assert cause in run.cause
    assert log in run.log


@pytest.mark.slow
def test_one_that_gets_nothing_fails_although_a_job_takes_the_drive(check):
    outcome = check(
        recording=None,
        simulator={"seconds": 0.2},
        jobs={"name": "a", "sense": {"channel": "truth", "rig": {"sensors": [{"name": "a"}]}}},
        assertions={"never": "plan.brake > 0"},
    )
    assert outcome.cause.endswith("nothing in the run matches range; it has plan, truth, truth/a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channel", "note"),
    [("trafic/command", "drove the host itself"), ("traffic/command", "there is no vehicle 7")],
)
def test_commands_that_have_no_effect_are_pointed_out(check, channel, note):
    # A TrafficCommand for the participant 7, with one empty action.
    send = f"loop.publisher({channel!r}, encoding='raw').send(bytes.fromhex('1a0208072200'), 0)"
    (run,) = check(
        recording=None,
        simulator={"seconds": 0.2},
        before="samples = loop.subscribe('truth')",
        each=f"sample.sequence or {send}; continue",
    ).runs
    assert note in run.notes[-1]


def test_one_that_ends_after_its_last_sample_passes(check):
    assert check(each=f"{LAST} and sys.exit()").passed


def test_a_slow_start_and_slow_steps_change_no_byte(check):
    quick = check(seed=1, faults={"channel": "range", "type": "drop", "probability": 0.5})
    slow = check(
        seed=1,
        faults={"channel": "range", "type": "drop", "probability": 0.5},
        before="time.sleep(.3); loop.publisher('state', encoding='raw', latched=True).send(b'', 0)",
        each="time.sleep(sample.sequence % 3 / 200)",
    )
    other = check(seed=2, faults={"channel": "range", "type": "drop", "probability": 0.5})
    plans = [outcome.runs[0].outputs["plan"] for outcome in (quick, slow, other)]
    assert plans[0] == plans[1] != plans[2]
    assert 5 < plans[0]["samples"] < 35
    assert ["state" in each.runs[0].outputs for each in (slow, other)] == [True, False]


def test_the_users_own_services_and_token_stay_out_of_it(check, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_TOKEN_FILE", "/no/such/token")
    monkeypatch.setenv("SENSORLOOP_CA_FILE", "/no/such/certificate")
    outcome = check(
        env={"GAIN": 2}, seed=7, before="print(os.environ['GAIN'], os.environ['SENSORLOOP_SEED'])"
    )
    assert (outcome.passed, outcome.runs[0].log) == (True, "2 7\n")


@pytest.mark.slow
def test_a_sensor_model_that_hangs_fails_its_case_and_not_the_next(check, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time\nclass Stuck:\n    def __init__(self, _): pass\n"
        "    def sense(self, _): time.sleep(999)\n"
    )
    rig = {"sensors": [{"name": "own", "model": "stuck.py:Stuck"}]}
    outcome = check(
        recording=None,
        command=None,
        simulator={"seconds": 1},
        timeout_s=1,
        jobs={"name": "own", "sense": {"channel": "truth", "rig": rig}},
        assertions={"count": "truth/own", "min": 1},
    )
    assert "osi job own" in outcome.cause
    assert check().passed


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_check_that_is_ended(write_case, tmp_path, monkeypatch, how):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    child = "import subprocess; subprocess.Popen(['sleep', '99'], start_new_session=True)"
    case = write_case(before=child, each="open('began', 'w'); time.sleep(99)")
    with started(COMMAND, "check", case) as process:
        eventually((tmp_path / "began").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, how)
        assert process.wait(20) != 0
        assert len(family) == 4
        eventually(lambda: not any(_lives(member) for member in family))
    assert how == signal.SIGKILL or not list(scratch.iterdir())


def test_one_that_leaves_its_process_group_is_ended_too(check):
    (run,) = check(command="timeout 99 python algorithm.py", before="print(os.getpid())").runs
    assert run.passed
    with suppress(psutil.NoSuchProcess):
        algorithm = psutil.Process(int(run.log))
        eventually(lambda: not _lives(algorithm))


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
