import pytest

import sensorloop
from sensorloop.job import as_job
from sensorloop_runtime.config import load_settings

CLEAN = """\
port: 6000
data: drives
log_level: debug
jobs:
  - name: 2027-01-04
    record:
      channels: [a]
"""


@pytest.fixture
def load(tmp_path):
    def from_bytes(content, **overrides):
        (tmp_path / "c.yaml").write_bytes(content)
        return load_settings(tmp_path / "c.yaml", **overrides)

    return from_bytes


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n# The test rig\n\n{CLEAN}\nhttp_port:\n".encode(),
        CLEAN.replace("6000", '"6000"').replace("debug", "DEBUG").replace("[a]", "a").encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(load, tmp_path, content):
    settings = load(content)
    assert (settings.port, settings.http_port, settings.log_level) == (6000, 8080, "debug")
    assert settings.data == tmp_path / "drives"
    (job,) = map(as_job, settings.jobs)
    assert (job.name, job.record.channels) == ("2027-01-04", ["a"])


def test_the_command_line_wins(load):
    assert load(CLEAN.encode(), port=7000, http_port=None).port == 7000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot: 1", "prot: no such setting; there are port"),
        ("port: 99999", "port: Input should be less"),
        ("port: 1\nport: 2", "line 2: 'port' is given twice"),
        ("jobs:\n\t- name: a", "line 2"),
        ('token_file: "a\\0b"', "cannot hold a NUL"),
        ("- a", "name: value"),
        ("jobs: [{name: a}]", "needs one of"),
        ("jobs: [{name: a, record: {chanels: [b]}}]", "chanels"),
        ("jobs: [{name: a, record: }, {name: a, record: }]", "2 jobs"),
        ("jobs: [{name: a, record: {channels: [*/image]}}]", "quotes"),
        ("jobs: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_its_fault(load, content, message):
    with pytest.raises(sensorloop.Error, match=message):
        load(content.encode())
