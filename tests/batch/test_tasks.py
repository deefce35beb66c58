"""Pipelines, inputs and resuming, with tasks done in this process."""

import os
import re
import uuid
from pathlib import Path

import pytest

import sensorloop
from sensorloop_cli.batch.inputs import inputs_of
from sensorloop_cli.batch.pipeline import KINDS, read_pipeline
from sensorloop_cli.batch.task import LOCK, Task
from tests.batch.conftest import drive, write

FUNCTIONS = """
    import shutil
    from pathlib import Path

    import numpy as np

    def copy(path, out, fail=False):
        with open("calls", "a") as calls:
            print("copy", file=calls)
        shutil.copy(path, out / "copy.rec")
        if fail:
            raise KeyError("half way")

    def size(path, out, factor=1):
        with open("calls", "a") as calls:
            print("size", file=calls)
        assert factor, "no factor"
        return {"bytes": np.int64(path.stat().st_size * factor), "of": path.name}
    """
STEPS = "[function: mine.py:copy, {function: mine.py:size, depends: model.bin}]"


def perform(steps=STEPS, source="a.rec", force=False):
    """The row, and the functions that were called."""
    write("pipeline.yaml", f"steps: {steps}")
    write("calls", "")
    (out := Path("out").absolute()).mkdir(exist_ok=True)
    (out / LOCK).write_text(run := uuid.uuid4().hex)
    stages = read_pipeline(Path("pipeline.yaml"))
    row = Task("a.rec", Path(source).absolute(), stages, out, run, force).perform()
    return row, Path("calls").read_text().split()


@pytest.fixture
def done():
    write("mine.py", FUNCTIONS)
    write("model.bin", "weights")
    size = drive("a.rec").stat().st_size
    row, calls = perform()
    assert row.values == {"copy": {}, "size": {"bytes": size, "of": "copy.rec"}}
    assert calls == ["copy", "size"]
    return row


def altered_in_place():
    """As `cp -p` of another file of the same size leaves it."""
    before = (path := Path("a.rec")).stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(path.read_bytes()[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "again"),
    [
        (lambda: None, []),
        (lambda: write("model.bin", "weights"), []),
        (lambda: write("model.bin", "WEIGHTS"), ["size"]),
        (lambda: write("mine.py", FUNCTIONS + "pass"), ["copy", "size"]),
        (lambda: drive("a.rec", 30), ["copy", "size"]),
        (altered_in_place, ["copy", "size"]),
        (lambda: Path("out/a.rec/copy/copy.rec").unlink(), ["copy", "size"]),
        (lambda: os.truncate("out/a.rec/copy/copy.rec", 9), ["copy", "size"]),
        (lambda: write("out/a.rec/size/.receipt.json", '{"sour'), ["size"]),
    ],
)
def test_a_step_is_done_again_when_what_it_rests_on_has_changed(done, change, again):
    change()
    row, calls = perform()
    assert (calls, row.resumed, row.failures) == (again, 2 - len(again), {})


def test_a_step_is_done_again_with_the_new_code_of_what_its_file_imports():
    drive("a.rec")
    Path("rules").mkdir()
    write("mine.py", "def rate(path, out):\n    from rules import brake\n    return brake.LIMIT")
    write("rules/brake.py", "from .numbers import LIMIT")
    write("unused.py", "")
    for limit in 1, 22:
        write("rules/numbers.py", f"LIMIT = {limit}")
        assert perform("[function: mine.py:rate]")[0].values == {"rate": {"": limit}}
    write("unused.py", "pass")
    assert perform("[function: mine.py:rate]")[0].resumed == 1


def test_whatever_a_function_raises_fails_its_input_alone():
    drive("a.rec")
    write("mine.py", "import pytest\ndef judge(path, out):\n    pytest.fail('no good')")
    assert perform("[function: mine.py:judge]")[0].failures["judge"].startswith("Failed: no good")


def test_a_changed_option_redoes_its_step_alone_and_force_redoes_all(done):
    row, calls = perform(STEPS.replace("depends", "arguments: {factor: 2}, depends"))
    assert (calls, row.values["size"]["bytes"]) == (["size"], 2 * done.values["size"]["bytes"])
    assert perform(force=True)[1] == ["copy", "size"]


def test_a_step_that_raises_leaves_nothing_and_ends_its_input(done):
    before = sorted(Path("out").rglob("*"))
    row, calls = perform(
        STEPS.replace("function: mine.py:copy", "{function: mine.py:copy, arguments: {fail: true}}")
    )
    assert calls == ["copy"]
    assert row.failures == {"copy": "KeyError: 'half way' (see traceback.txt)"}
    assert "mine.py" in Path("out/a.rec/traceback.txt").read_text()
    assert perform()[1] == []
    assert sorted(Path("out").rglob("*")) == before


def test_later_steps_run_after_a_verdict_which_the_next_run_tries_again(done):
    steps = "[{function: mine.py:size, arguments: {factor: 0}}, function: mine.py:copy]"
    for _ in range(2):
        row, calls = perform(steps)
        assert (calls, row.failures, [*row.values]) == (
            ["size"],
            {"size": "no factor"},
            ["size", "copy"],
        )


def test_other_inputs_results_and_other_peoples_files_are_replaced_only_by_force(done):
    row, _ = perform(source=drive("other/a.rec"))
    assert "/a.rec; --force replaces it" in row.failures["copy"]
    notes = write("out/a.rec/size/notes.txt", "mine")
    assert not perform()[0].failures
    write("model.bin", "other weights")
    assert "notes.txt is in the way" in perform()[0].failures["size"]
    assert notes.exists()
    assert not perform(force=True)[0].failures


def test_a_step_can_go_back_to_an_earlier_product(done):
    row, _ = perform("[function: mine.py:copy, {function: mine.py:size, input: source}]")
    assert row.values["size"]["of"] == "a.rec"
    row, _ = perform("[verify, {verify: , input: verify}]")
    assert row.failures == {"verify_2": "the step verify has made nothing to go on with"}


def test_a_worker_with_other_files_does_nothing(done):
    task = Task("b", Path("a.rec"), read_pipeline(Path("pipeline.yaml")), Path("out"), "run", False)
    assert "does not see this run's out" in task.perform().failures["source"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has to hold `steps:`"),
        ("steps: []", "has to hold `steps:`"),
        ("steps: [verify]\nworkers: 2", "and nothing else"),
        ("steps: [verify, verfy]", "step 2: a step is one of import, encode"),
        ("steps: [[verify]]", "a step is one of"),
        ("steps: [{verify: , probe: }]", "not verify, probe"),
        ("steps: [verify: yes]", "verify takes `name: value` options"),
        ("steps: [encode: {crf: 3}]", "there is no 'crf'; there are name, "),
        ("steps: [encode: {qp: 99}]", "qp is from 1 to 51"),
        ("steps: [export: avi]", "unknown format 'avi'"),
        ("steps: [export]", "format: Field required"),
        ("steps: [preprocess: chain.yaml]", "there is no /.*/chain.yaml"),
        ("steps: [probe: {ignore: late}]", "there is no kind 'late'"),
        ("steps: [function: mine.py]", "FILE.py:FUNCTION"),
        ("steps: [find: imu.accel.x <]", "step 1"),
        ("steps: [{export: mp4, format: csv}]", "'format' is given twice"),
        ("steps: [check: pipeline.yaml]", "step 1: .*there is no 'steps'"),
        ("steps: [diff: import]", "no earlier step is called 'import'"),
        ("steps: [verify: {name: ../up}]", "name: String should match"),
        ("steps: [verify, probe: {name: verify}]", "the name 'verify' is taken"),
    ],
)
def test_a_wrong_pipeline_is_refused_with_its_cause(text, cause):
    with pytest.raises(sensorloop.Error, match=cause):
        read_pipeline(write("pipeline.yaml", text))


def test_a_step_is_the_same_however_it_is_spelt():
    spellings = [
        "osi sense: {host_id: 3}",
        "OSI-Sense: {host-id: 3, rig: }",
        "{osi_sense: , host_id: '3', timeout_s: 5}",
    ]
    stages = read_pipeline(write("pipeline.yaml", f"steps: [{', '.join(spellings)}]"))
    assert [stage.name for stage in stages] == ["osi-sense", "osi-sense_2", "osi-sense_3"]
    assert len({stage.definition for stage in stages}) == 1


def test_the_docs_name_every_step_and_option():
    text = (Path(__file__).parents[2] / "docs/batch.md").read_text()
    words = set(re.findall(r"`([\w ]+)`", text))
    assert {*KINDS, *(name for step in KINDS.values() for name in step.model_fields)} <= words


def test_the_parts_of_several_hosts_are_one_input():
    drive("in/a.rec"), drive("in/monday/a_1@000000.rec"), drive("in/monday/b_1@000000.rec")
    out = Path("out").absolute()
    assert [*inputs_of(["in"], out, [])] == ["a.rec", "monday"]
    assert [*inputs_of(["in/monday"], out, [])] == ["monday"]


def test_inputs_are_found_and_get_distinct_names():
    for name in "x/a.rec", "x/b.rec", "x/c/000000.rec", "y/z/a.rec", "[1].rec", "out/made.rec":
        drive(name)
    Path("link.rec").symlink_to("x/b.rec")
    out = Path("out").absolute()
    words = ["x", "y/**/*.rec", "*/?ade*.rec", "link.rec", "[1].rec", "gone", "results.csv"]
    with pytest.raises(sensorloop.NotFoundError, match="nothing matches"):
        inputs_of(words, out, [])
    found = inputs_of(words[:2] + words[3:], out, ["results.csv"])
    assert [*found] == ["x_a.rec", "b.rec", "c", "y_z_a.rec", "[1].rec", "gone", "results.csv_2"]
    with pytest.raises(sensorloop.InvalidError, match="hold one another"):
        inputs_of(["y"], Path("y/out").absolute(), [])
